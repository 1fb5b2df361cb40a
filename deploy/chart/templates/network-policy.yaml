{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "etcd-sidecar.metadata" (dict "root" .) }}
spec:
  podSelector:
    matchLabels: {{- include "etcd-sidecar.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: https}]
      from: {{ toJson .Values.networkPolicy.from }}
{{- end }}
