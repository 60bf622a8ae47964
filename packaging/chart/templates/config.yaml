{{- $config := pick .Values "brokerServices" "clusterDomain" "limits" "sharedNamespaces" "upstream" | deepCopy }}
{{- if .Values.caCertificates }}
{{- $_ := set $config.upstream "ca_file" "/etc/interceptor/ca.pem" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: interceptor
  namespace: {{ .Release.Namespace }}
data:
  config.json: {{ toJson $config | quote }}
  ca.pem: {{ quote .Values.caCertificates }}
