apiVersion: v2
name: interceptor
description: Lets a pod call services as a user without ever holding that user's token
version: 0.1.0
appVersion: 0.1.0
# ValidatingAdmissionPolicy is stable from this version.
kubeVersion: ">=1.30.0-0"
