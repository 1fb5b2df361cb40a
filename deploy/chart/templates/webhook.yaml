{{- $name := include "etcd-sidecar.name" . }}
{{- $caBundle := "" }}
{{- if not .Values.certManager.enabled }}
{{- /* In this file, because the Secret and the caBundle must come from one rendering. */}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (print $name "-generated")).data }}
{{- if not $data }}
{{- $ca := genCA "etcd-sidecar webhook CA" 3650 }}
{{- $leaf := genSignedCert "etcd-sidecar webhook" nil (list (include "etcd-sidecar.host" .)) 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
{{- $caBundle = get $data "ca.crt" }}
apiVersion: v1
kind: Secret
{{ include "etcd-sidecar.metadata" (dict "root" . "suffix" "-generated") }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
---
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "etcd-sidecar.labels" . | nindent 4 }}
  {{- if .Values.certManager.enabled }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}
  {{- end }}
# A webhook's two selectors must both match, so each way to opt in has a webhook of its own.
webhooks:
  {{- range $optIn := list "pod" "namespace" }}
  - name: {{ $optIn }}.inject.etcd-sidecar.internal
    admissionReviewVersions: [v1]
    sideEffects: None
    # To see a mesh's proxy that a later webhook adds.
    reinvocationPolicy: IfNeeded
    failurePolicy: {{ $.Values.webhook.failurePolicy }}
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}, path: /inject}
      {{- with $caBundle }}
      caBundle: {{ . }}
      {{- end }}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ append $.Values.webhook.excludedNamespaces $.Release.Namespace | uniq | toJson }}
        {{- if eq $optIn "namespace" }}
        - {key: etcd-sidecar/inject, operator: In, values: ["true"]}
        {{- end }}
    objectSelector:
      matchExpressions:
        {{- if eq $optIn "namespace" }}
        - {key: etcd-sidecar/inject, operator: DoesNotExist}
        {{- else }}
        # Any value but "false", so that "yes" is refused and not ignored.
        - {key: etcd-sidecar/inject, operator: Exists}
        - {key: etcd-sidecar/inject, operator: NotIn, values: ["false"]}
        {{- end }}
  {{- end }}
