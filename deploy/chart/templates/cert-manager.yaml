{{- if .Values.certManager.enabled }}
{{- $name := include "etcd-sidecar.name" . }}
{{- if not .Values.certManager.issuerRef }}
# A CA between the self-signed issuer and the certificate, so that a renewal leaves the caBundle as it is.
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "etcd-sidecar.metadata" (dict "root" . "suffix" "-root") }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "etcd-sidecar.metadata" (dict "root" . "suffix" "-ca") }}
spec:
  isCA: true
  commonName: etcd-sidecar webhook CA
  duration: 87600h
  secretName: {{ $name }}-ca
  privateKey: {rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: {{ $name }}-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "etcd-sidecar.metadata" (dict "root" . "suffix" "-ca") }}
spec:
  ca: {secretName: {{ $name }}-ca}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "etcd-sidecar.metadata" (dict "root" .) }}
spec:
  dnsNames: [{{ include "etcd-sidecar.host" . }}]
  usages: [digital signature, key encipherment, server auth]
  secretName: {{ $name }}-issued
  issuerRef: {{ .Values.certManager.issuerRef | default (dict "kind" "Issuer" "name" (print $name "-ca")) | toJson }}
{{- end }}
