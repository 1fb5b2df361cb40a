{{- /* Keeps the locks where the webhook cannot: it sees only pods that opt in, and only as they are created. */}}
{{- $locks := include "etcd-sidecar.locks" . | fromJson }}
{{- $owner := "; the platform locks policy, with the etcd-sidecar chart's sidecar.locked" }}
{{- /* Whoever may change these policies could lift the locks anyway. */}}
{{- $byPlatform := "authorizer.group('admissionregistration.k8s.io').resource('validatingadmissionpolicies').check('update').allowed()" }}

{{- if and $locks.any (ne (toJson (.Values.admissionPolicy).enabled) "false") }}
{{- include "etcd-sidecar.admissionPolicy" (dict "root" . "suffix" "-sidecar" "namespaces" $locks.any) }}
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  matchConditions:
    - name: has-a-sidecar
      expression: object.spec.?initContainers.orValue([]).exists(c, c.name == 'etcd-sidecar')
  variables:
    - name: label
      expression: object.metadata.?labels[?'etcd-sidecar/inject']
  validations:
    - expression: >-
        request.operation != 'CREATE' || (variables.label.hasValue() ? variables.label.value() != 'false' :
        namespaceObject.metadata.?labels[?'etcd-sidecar/inject'].orValue('') == 'true')
      message: >-
        the pod brings a sidecar of its own, past the webhook: label it etcd-sidecar/inject=true; the platform locks
        settings, with the etcd-sidecar chart's sidecar.locked
      reason: Forbidden
    - expression: >-
        request.operation != 'UPDATE' || object.spec.initContainers.all(c, !(c.name in ['etcd-sidecar', 'etcd-sidecar-init']) ||
        oldObject.spec.initContainers.exists(old, old.name == c.name && old.image == c.image)) || {{ $byPlatform }}
      message: the sidecar's image is not the pod's to change; the platform locks settings, with the etcd-sidecar chart's sidecar.locked
      reason: Forbidden

{{- if $locks.policy }}
{{- include "etcd-sidecar.admissionPolicy" (dict "root" . "suffix" "-identity" "namespaces" $locks.policy) }}
    resourceRules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers]}
  variables:
    - name: secretsByNamespace
      expression: {{ toJson $locks.secrets | quote }}
    - name: secrets
      expression: variables.secretsByNamespace[?request.namespace].orValue(variables.secretsByNamespace['*']).split(',')
    {{- /* The policy above has made sure that it is the webhook's. */}}
    - name: sidecars
      expression: dyn(object).spec.?initContainers.orValue([]).filter(c, c.name == 'etcd-sidecar')
    - name: added
      expression: >-
        request.operation == 'CREATE' ?
        dyn(object).spec.containers + dyn(object).spec.?initContainers.orValue([]).filter(c,
        variables.sidecars == [] || !(c.name in ['etcd-sidecar', 'etcd-sidecar-init'])) :
        dyn(object).spec.?ephemeralContainers.orValue([]).filter(c,
        !dyn(oldObject).spec.?ephemeralContainers.orValue([]).exists(old, old.name == c.name))
    - name: secretVolumes
      expression: >-
        dyn(object).spec.?volumes.orValue([]).filter(v, v.?secret.?secretName.orValue('') in variables.secrets ||
        v.?csi.?nodePublishSecretRef.?name.orValue('') in variables.secrets ||
        v.?projected.?sources.orValue([]).exists(s, s.?secret.?name.orValue('') in variables.secrets)).map(v, v.name)
    {{- /* On creation, the container of `identity-from` may mount `identity-volume`, which the webhook checks. */}}
    - name: sidecarsVolumes
      expression: >-
        variables.sidecars == [] || request.operation == 'CREATE' ? [] :
        variables.sidecars[0].?volumeMounts.orValue([]).filter(m,
        m.name == 'etcd-sidecar-state' || m.mountPath.matches('^/etc/etcd-sidecar/(tls|extra)')).map(m, m.name)
  validations:
    - expression: request.operation != 'CREATE' || variables.sidecars != [] || variables.secretVolumes == []
      messageExpression: >-
        'volume "' + variables.secretVolumes[0] + '" holds the Secret ' + variables.secrets.join(' or ') +
        ', which is for the sidecar alone: take it out' + {{ quote $owner }}
      message: a volume holds the sidecar's Secret{{ $owner }}
      reason: Forbidden
    - expression: >-
        variables.added.all(c, c.?volumeMounts.orValue([]).all(m,
        !(m.name in variables.secretVolumes) && !(m.name in variables.sidecarsVolumes)))
      message: a container mounts the identity, which is for the sidecar alone{{ $owner }}
      reason: Forbidden
    - expression: >-
        variables.added.all(c, c.?envFrom.orValue([]).all(e, !(e.?secretRef.?name.orValue('') in variables.secrets)) &&
        c.?env.orValue([]).all(e, !(e.?valueFrom.?secretKeyRef.?name.orValue('') in variables.secrets)))
      messageExpression: >-
        'a container takes variables from the Secret ' + variables.secrets.join(' or ') +
        ', which is for the sidecar alone: take them out' + {{ quote $owner }}
      message: a container takes variables from the sidecar's Secret{{ $owner }}
      reason: Forbidden
    - expression: >-
        variables.sidecars == [] || variables.added.all(c, !c.?securityContext.?privileged.orValue(false) &&
        c.?securityContext.?capabilities.?add.orValue([]).all(a, !a.matches('(?i)^(CAP_)?(NET_ADMIN|SYS_ADMIN|ALL)$')))
      message: a container is privileged, or adds NET_ADMIN or SYS_ADMIN, so it could undo capture{{ $owner }}
      reason: Forbidden
    - expression: >-
        variables.sidecars == [] || request.operation == 'CREATE' || variables.added.all(c,
        !(c.?targetContainerName.orValue('') in ['etcd-sidecar', 'etcd-sidecar-init']) &&
        c.?securityContext.?runAsUser.orValue(dyn(object).spec.?securityContext.?runAsUser.orValue(-1)) !=
        variables.sidecars[0].?securityContext.?runAsUser.orValue(-2))
      message: an ephemeral container may not target the sidecar, or have its uid{{ $owner }}
      reason: Forbidden

{{- include "etcd-sidecar.admissionPolicy" (dict "root" . "suffix" "-annotations" "namespaces" $locks.policy) }}
    {{- /* A status update and a binding can write a pod's annotations too. */}}
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status]}
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [bindings, pods/binding]}
  validations:
    {{- range $key := list "etcd-sidecar/policy" "etcd-sidecar/cni-policy" }}
    - expression: >-
        (oldObject == null ? !object.metadata.?annotations[?'{{ $key }}'].hasValue() :
        object.metadata.?annotations[?'{{ $key }}'] == oldObject.metadata.?annotations[?'{{ $key }}']) || {{ $byPlatform }}
      message: annotation {{ $key }} is not the pod's to change{{ $owner }}
      reason: Forbidden
    {{- end }}

{{- include "etcd-sidecar.admissionPolicy" (dict "root" . "suffix" "-configmap" "namespaces" $locks.policy) }}
    resourceRules:
      - {operations: [CREATE, UPDATE, DELETE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}
  variables:
    - name: byNamespace
      expression: {{ toJson $locks.configMaps | quote }}
  validations:
    - expression: >-
        (object != null ? object : oldObject).metadata.name != variables.byNamespace[?request.namespace].orValue(variables.byNamespace['*']) ||
        request.operation == 'DELETE' && has(namespaceObject.metadata.deletionTimestamp) || {{ $byPlatform }}
      message: this ConfigMap holds the pods' etcd policy{{ $owner }}
      reason: Forbidden

{{- include "etcd-sidecar.admissionPolicy" (dict "root" . "suffix" "-exec" "namespaces" $locks.policy) }}
    {{- /* The image has no shell, but its binary could serve the identity a second time, with no policy. */}}
    resourceRules:
      - {operations: [CONNECT], apiGroups: [""], apiVersions: [v1], resources: [pods/exec]}
  validations:
    - expression: >-
        !(dyn(object).?container.orValue('') in ['etcd-sidecar', 'etcd-sidecar-init']) || size(dyn(object).command) > 1 &&
        dyn(object).command[0] == 'etcd-sidecar' && dyn(object).command[1] in ['doctor', 'tap', 'top'] || {{ $byPlatform }}
      message: only etcd-sidecar doctor, tap and top may be run in the sidecar{{ $owner }}
      reason: Forbidden
{{- end }}
{{- end }}
