{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: interceptor
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: interceptor}
  updateStrategy:
    # The new engine takes over from the running one. So no port is declared: two pods on a node
    # can't declare the same host port.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: interceptor}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum }}
        {{- if .Values.metrics.port }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ quote .Values.metrics.port }}
        {{- end }}
    spec:
      serviceAccountName: interceptor
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      dnsConfig:
        options: [{name: ndots, value: "1"}]
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      initContainers:
        - name: install
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [interceptor-kubernetes, install, --containerd-config, {{ quote .Values.containerd.config }}, --]
          args: {{ toJson .Values.containerd.restartCommand }}
          securityContext: {privileged: true}
          terminationMessagePolicy: FallbackToLogsOnError
      containers:
        - name: agent
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [interceptor-kubernetes, agent, --config=/etc/interceptor/config.json, --]
          args:
            - --audit-log=/var/log/interceptor/audit.jsonl
            {{- if .Values.metrics.port }}
            - --metrics-listen=$(NODE_IP):{{ .Values.metrics.port }}
            {{- end }}
            {{- range .Values.engineOptions }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          securityContext: {privileged: true}
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          # In a rolling update, the old engine would answer a probe over the network.
          startupProbe:
            exec: {command: [interceptor-kubernetes, ready]}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 600
          volumeMounts:
            - {name: config, mountPath: /etc/interceptor, readOnly: true}
            - {name: state, mountPath: /run/interceptor}
            - {name: nri, mountPath: /run/nri, readOnly: true}
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: log, mountPath: /var/log/interceptor}
            {{- if .Values.brokerAuthSecret }}
            - {name: broker, mountPath: /etc/broker, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: interceptor}}
        - {name: state, hostPath: {path: /run/interceptor, type: DirectoryOrCreate}}
        - {name: nri, hostPath: {path: /run/nri, type: DirectoryOrCreate}}
        - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: log, hostPath: {path: /var/log/interceptor, type: DirectoryOrCreate}}
        {{- with .Values.brokerAuthSecret }}
        - {name: broker, secret: {secretName: {{ quote . }}, defaultMode: 256}}
        {{- end }}
