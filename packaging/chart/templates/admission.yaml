apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: interceptor
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/ephemeralcontainers, pods/status]
  matchConditions:
    # Other updates change nothing that is checked here, so a pod that predates the chart can still
    # be updated and deleted.
    - name: relevant-change
      expression: >-
        oldObject == null || request.?subResource.orValue('') == 'ephemeralcontainers' ||
        object.metadata.?annotations[?'interceptor.local/policy'] !=
        oldObject.metadata.?annotations[?'interceptor.local/policy']
  variables:
    - name: policy
      expression: object.metadata.?annotations[?'interceptor.local/policy']
    - name: runtimeClass
      expression: object.spec.?runtimeClassName.orValue('')
    - name: volumes
      expression: object.spec.?volumes.orValue([])
  validations:
    - expression: >-
        oldObject == null || variables.policy == oldObject.metadata.?annotations[?'interceptor.local/policy']
      message: the annotation interceptor.local/policy can't change; create a new pod
    - expression: "!variables.policy.hasValue() || variables.runtimeClass != ''"
      message: "a pod with the annotation interceptor.local/policy needs runtimeClassName: interceptor"
    - expression: "!variables.policy.hasValue() || variables.runtimeClass in ['', 'interceptor']"
      message: >-
        a pod with the annotation interceptor.local/policy needs runtimeClassName: interceptor.
        gVisor and Kata are not supported, because their own network stacks bypass the capture
    - expression: variables.policy.hasValue() || variables.runtimeClass != 'interceptor'
      message: "a pod with runtimeClassName: interceptor needs the annotation interceptor.local/policy"
    - expression: >-
        !variables.policy.hasValue() || !(object.spec.?hostNetwork.orValue(false) ||
        object.spec.?hostPID.orValue(false) || object.spec.?hostIPC.orValue(false) ||
        object.spec.?shareProcessNamespace.orValue(false) || variables.volumes.exists(v, has(v.hostPath)))
      message: a protected pod can't use hostNetwork, hostPID, hostIPC, shareProcessNamespace or a hostPath volume
    - expression: >-
        !variables.volumes.exists(v,
          v.?secret.?secretName.orValue('').startsWith('interceptor-token-') ||
          v.?projected.?sources.orValue([]).exists(s, s.?secret.?name.orValue('').startsWith('interceptor-token-')))
      message: a pod can't mount a Secret whose name starts with interceptor-token-
    {{- range list "containers" "initContainers" "ephemeralContainers" }}
    - expression: >-
        !object.spec.?{{ . }}.orValue([]).exists(c,
          c.?env.orValue([]).exists(e, e.?valueFrom.?secretKeyRef.?name.orValue('').startsWith('interceptor-token-')) ||
          c.?envFrom.orValue([]).exists(e, e.?secretRef.?name.orValue('').startsWith('interceptor-token-')))
      message: {{ . }} can't take a variable from a Secret whose name starts with interceptor-token-
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: interceptor
spec:
  policyName: interceptor
  validationActions: [Deny]
