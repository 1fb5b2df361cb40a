{{- if (.Values.cni).enabled }}
{{- $cni := .Values.cni }}
{{- $folders := get (.Files.Get "files/platforms.yaml" | fromYaml) ($cni.platform | default "default") }}
{{- $binDir := $cni.binDir | default $folders.binDir }}
{{- $confDir := $cni.confDir | default $folders.confDir }}
{{- $repair := dig "repair" true $cni }}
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
            {{- if $repair }}
            - {name: records, mountPath: /var/lib/cni, readOnly: true}
            - {name: namespaces, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            {{- end }}
      volumes:
        {{- if $repair }}
        - {name: records, hostPath: {type: DirectoryOrCreate, path: /var/lib/cni}}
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
{{- end }}
