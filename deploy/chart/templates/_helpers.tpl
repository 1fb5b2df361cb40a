{{/* Short enough for the suffixes that the templates add. */}}
{{- define "etcd-sidecar.name" -}}
{{- ternary .Release.Name (printf "%s-etcd-sidecar" .Release.Name) (contains "etcd-sidecar" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "etcd-sidecar.host" -}}
{{ include "etcd-sidecar.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "etcd-sidecar.servingSecret" -}}
{{ include "etcd-sidecar.name" . }}-{{ ternary "issued" "generated" .Values.certManager.enabled }}
{{- end -}}

{{- define "etcd-sidecar.selector" -}}
app.kubernetes.io/name: etcd-sidecar
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "etcd-sidecar.labels" -}}
{{ include "etcd-sidecar.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes the context as `root`, and optionally a `suffix` for the name, a `namespace` and more `labels`. */}}
{{- define "etcd-sidecar.metadata" -}}
metadata:
  name: {{ include "etcd-sidecar.name" .root }}{{ .suffix | default "" }}
  namespace: {{ .namespace | default .root.Release.Namespace | quote }}
  labels:
    {{- merge (dict) (.labels | default dict) (include "etcd-sidecar.labels" .root | fromYaml) | toYaml | nindent 4 }}
{{- end -}}
