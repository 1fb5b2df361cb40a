{{- if (.Values.cni).enabled }}
{{- $cni := .Values.cni }}
{{- $folders := get (.Files.Get "files/platforms.yaml" | fromYaml) ($cni.platform | default "default") }}
{{- $binDir := $cni.binDir | default $folders.binDir }}
{{- $confDir := $cni.confDir | default $folders.confDir }}
{{- $repair := dig "repair" true $cni }}
{{- $labelNodes := dig "labelNodes" true $cni }}
{{- $name := print (include "etcd-sidecar.name" .) "-cni" }}
{{- /* `check` finds the installer by this name. */}}
{{- $selector := dict "app.kubernetes.io/name" "etcd-sidecar-cni" "app.kubernetes.io/instance" .Release.Name }}
{{- $metadata := include "etcd-sidecar.metadata" (dict "root" . "suffix" "-cni" "namespace" $cni.namespace "labels" $selector) }}
apiVersion: apps/v1
kind: DaemonSet
{{ $metadata }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {{ toJson $selector }}
    spec:
      # So that it starts before the node has a pod network, and whatever state the plugin is in.
      hostNetwork: true
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $cni.imagePullSecrets }}
      nodeSelector: {{ toJson $cni.nodeSelector }}
      tolerations: {{ toJson $cni.tolerations }}
      priorityClassName: {{ $cni.priorityClassName | quote }}
      containers:
        - name: installer
          image: {{ .Values.image | quote }}
          args: [cni-install, --daemon-set={{ $name }}, --log-format={{ .Values.webhook.logFormat }}]
          env:
            - {name: ETCD_SIDECAR_BIN_DIR, value: {{ $binDir | quote }}}
            - {name: ETCD_SIDECAR_CONF_DIR, value: {{ $confDir | quote }}}
            - {name: ETCD_SIDECAR_KEEP_FOR_PODS_IN, value: /var/lib/cni/results}
            {{- if $labelNodes }}
            - {name: ETCD_SIDECAR_LABEL_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- end }}
            {{- if $repair }}
            - {name: ETCD_SIDECAR_REPAIR_FROM, value: /var/lib/cni/results}
            - {name: XTABLES_LOCKFILE, value: /dev/shm/xtables.lock}
            {{- end }}
          readinessProbe:
            exec: {command: [etcd-sidecar, cni-install, --check]}
            timeoutSeconds: 3
          resources: {{ toJson $cni.resources }}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # A folder of plugins that was unpacked from an archive often belongs to another user than root.
            # A repair enters the pod's network namespace, and installs rules there.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE{{ if $repair }}, SYS_ADMIN, NET_ADMIN, NET_RAW{{ end }}]}
            seccompProfile: {type: RuntimeDefault}
            # SELinux lets no other type write to the node's folders.
            seLinuxOptions: {type: spc_t}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bin, mountPath: {{ $binDir | quote }}}
            - {name: conf, mountPath: {{ $confDir | quote }}}
            - {name: records, mountPath: /var/lib/cni, readOnly: true}
            {{- if $repair }}
            - {name: namespaces, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            {{- end }}
      volumes:
        - {name: records, hostPath: {type: DirectoryOrCreate, path: /var/lib/cni}}
        {{- if $repair }}
        - {name: namespaces, hostPath: {type: DirectoryOrCreate, path: /var/run/netns}}
        {{- end }}
        - {name: bin, hostPath: {type: Directory, path: {{ $binDir | quote }}}}
        - {name: conf, hostPath: {type: Directory, path: {{ $confDir | quote }}}}
---
apiVersion: v1
kind: ServiceAccount
{{ $metadata }}
  annotations:
    # A stopping installer needs its token to learn that it is being uninstalled.
    helm.sh/resource-policy: keep
---
# Only its own DaemonSet tells the installer an uninstall from an upgrade.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ $metadata }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $cni.namespace | quote }}}]
{{- if $labelNodes }}
{{- /* These outlive an uninstall too, so that a stopping installer can take its label off. */}}
{{- $kept := dict "name" $name "labels" $selector "annotations" (dict "helm.sh/resource-policy" "keep") | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{ $kept }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{ $kept }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $cni.namespace | quote }}}]
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
---
# A role cannot be limited to one node or one label, so this does that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{ $kept }}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}]
  matchConditions:
    - name: installer
      expression: request.userInfo.username == "system:serviceaccount:{{ $cni.namespace }}:{{ $name }}"
  variables:
    - {name: before, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: after, expression: "object.metadata.?labels.orValue({})"}
  validations:
    - message: an installer may change only its own node
      expression: object.metadata.name in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - message: an installer may change only the label etcd-sidecar/cni
      expression: >-
        object.spec == oldObject.spec
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && variables.before.all(key, key == "etcd-sidecar/cni" || key in variables.after)
        && variables.after.all(key, key == "etcd-sidecar/cni" || variables.before[?key] == variables.after[?key])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ $kept }}
spec: {policyName: {{ $name }}, validationActions: [Deny]}
{{- end }}
{{- end }}
{{- end }}
