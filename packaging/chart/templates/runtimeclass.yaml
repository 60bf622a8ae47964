apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: interceptor
handler: interceptor
scheduling:
  nodeSelector: {{ toJson .Values.nodeSelector }}
  tolerations: {{ toJson .Values.tolerations }}
