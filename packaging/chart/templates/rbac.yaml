apiVersion: v1
kind: ServiceAccount
metadata:
  name: interceptor
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: interceptor
rules:
  - {apiGroups: [""], resources: [pods, services], verbs: [list, watch]}
  - {apiGroups: [interceptor.local], resources: [sandboxpolicies], verbs: [list, watch]}
  - {apiGroups: [interceptor.local], resources: [sandboxpolicies/status], verbs: [patch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: interceptor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: interceptor}
subjects:
  - {kind: ServiceAccount, name: interceptor, namespace: {{ quote .Release.Namespace }}}
---
# Bound in single namespaces, never in the whole cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: interceptor-secret-reader
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
{{- range .Values.secretNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: interceptor-secret-reader
  namespace: {{ quote . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: interceptor-secret-reader}
subjects:
  - {kind: ServiceAccount, name: interceptor, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
