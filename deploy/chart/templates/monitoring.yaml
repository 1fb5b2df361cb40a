{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "etcd-sidecar.metadata" (dict "root" . "labels" .Values.podMonitor.labels) }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {etcd-sidecar/injected: "true"}
  podMetricsEndpoints:
    - port: etcd-sidecar
      interval: {{ .Values.podMonitor.interval | quote }}
      relabelings: {{ toJson (.Values.podMonitor.relabelings | default list) }}
      metricRelabelings: {{ toJson (.Values.podMonitor.metricRelabelings | default list) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "etcd-sidecar.metadata" (dict "root" . "suffix" "-webhook" "labels" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "etcd-sidecar.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: https
      scheme: https
      interval: {{ .Values.podMonitor.interval | quote }}
      relabelings: {{ toJson (.Values.podMonitor.relabelings | default list) }}
      tlsConfig:
        serverName: {{ include "etcd-sidecar.host" . }}
        ca:
          secret: {name: {{ include "etcd-sidecar.servingSecret" . }}, key: ca.crt}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "etcd-sidecar.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "etcd-sidecar.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.dashboard.labels) }}
data:
  etcd-sidecar.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
