{{/*
What is locked where, as JSON. `any` and `policy` list the namespaces that have any lock, and a locked policy. `secrets`
and `configMaps` name what holds the identity and the policy in each. `*` is every namespace, or every other one.
It fails on values with which the webhook would not start, or a lock would not hold.
*/}}
{{- define "etcd-sidecar.locks" -}}
{{- $sidecar := .Values.sidecar }}
{{- $locks := dict "any" (list) "policy" (list) "secrets" (dict) "configMaps" (dict) }}
{{- range $namespace, $own := merge (dict "*" (dict)) ($sidecar.namespaces | default dict) }}
{{- $defaults := dict }}
{{- range $layer := list $sidecar.defaults $own.defaults }}
{{- range $key, $value := $layer }}
{{- $name := trimPrefix "etcd-sidecar/" $key }}
{{- if eq $name "policy" }}{{ $_ := unset $defaults "policy-configmap" }}{{ end }}
{{- $_ := set $defaults $name (toString $value) }}
{{- end }}
{{- end }}
{{- $locked := concat ($sidecar.locked | default list) ($own.locked | default list) }}
{{- if $locked }}
{{- $_ := set $locks "any" (append $locks.any $namespace) }}
{{- end }}
{{- if or (has "policy" $locked) (has "policy-configmap" $locked) }}
{{- if not (or (get $defaults "policy") (get $defaults "policy-configmap")) }}
{{- fail (printf "the policy is locked for namespace %s, and there is none: give a default for policy or policy-configmap" $namespace) }}
{{- end }}
{{- $_ := set $locks "policy" (append $locks.policy $namespace) }}
{{- end }}
{{- $secrets := printf "%s,%s,%s" $sidecar.secret (get $defaults "secret") (get $defaults "extra-secrets") }}
{{- $_ := set $locks.secrets $namespace ($secrets | nospace | splitList "," | compact | uniq | join ",") }}
{{- $_ := set $locks.configMaps $namespace (get $defaults "policy-configmap" | trim) }}
{{- if and (eq (toString (($own.captureBy) | default $sidecar.captureBy)) "cni") (not ($.Values.cni).enabled) }}
{{- fail "captureBy is cni, so set cni.enabled" }}
{{- end }}
{{- end }}
{{- if and $locks.any (ne .Values.webhook.failurePolicy "Fail") }}
{{- fail "sidecar.locked needs webhook.failurePolicy Fail, or no lock holds while the webhook is down" }}
{{- end }}
{{- toJson $locks }}
{{- end -}}

{{/* A binding, and its policy up to `resourceRules`. Takes the context as `root`, a `suffix` and the `namespaces`. */}}
{{- define "etcd-sidecar.admissionPolicy" }}
{{- $name := print (include "etcd-sidecar.name" .root) .suffix }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "etcd-sidecar.labels" .root | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "etcd-sidecar.labels" .root | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ append .root.Values.webhook.excludedNamespaces .root.Release.Namespace | uniq | toJson }}
        {{- if not (has "*" .namespaces) }}
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson .namespaces }}}
        {{- end }}
{{- end -}}
