# The image of the webhook and of every sidecar, built from deploy/Containerfile. Required.
image: ""

sidecar:
  # The Secret of pods whose annotations name none, in each pod's own namespace.
  secret: etcd-client-tls
  # No container of an app may run as this user.
  uid: 2379
  # Any annotation, without its prefix, for the pods that lack it. Such as {translate: json, memory-limit: 64Mi}.
  defaults: {}
  # Annotations whose default no pod may change. `policy` also closes each way round the policy.
  locked: []
  # What installs the rules: init or cni. Empty: cni if that is enabled.
  captureBy: ""
  # By namespace: `defaults` and `locked`, which add to those above, and `image` and `captureBy`.
  namespaces: {}

# Keeps the locks for pods that opt out, and for changes to a running pod. It needs Kubernetes 1.30.
admissionPolicy:
  # It is installed only once something is locked.
  enabled: true

# A chained CNI plugin installs the rules, so that pods need no privilege.
cni:
  enabled: false
  # Where its installer runs. That needs hostPath and hostNetwork, which Pod Security allows only as `privileged`.
  namespace: kube-system
  # Picks the folders that the node's runtime reads: default, gke, k3s or openshift.
  platform: default
  # These replace the platform's folders, which by default are /opt/cni/bin and /etc/cni/net.d.
  binDir: ""
  confDir: ""
  # Pods that need the plugin, and the webhook, run only on nodes that its installer has labelled etcd-sidecar/cni=true.
  labelNodes: true
  # Gives their rules to pods that started before the plugin, as after a reboot. The installer needs SYS_ADMIN for it.
  repair: true
  resources:
    requests: {cpu: 5m, memory: 32Mi}
  imagePullSecrets: []
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  priorityClassName: system-node-critical

webhook:
  replicas: 2
  # With Ignore, a pod that is created while the webhook is down starts with no sidecar.
  failurePolicy: Fail
  timeoutSeconds: 10
  # Never injected, like the release's own namespace.
  excludedNamespaces: [kube-system]
  port: 8443
  logFormat: text
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  imagePullSecrets: []
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  priorityClassName: ""

# Lets the webhook's pods be reached on their port alone, and dial nothing.
networkPolicy:
  enabled: false
  # Peers that may reach it: the API server, and Prometheus. Empty: anyone.
  from: []

# Off: Helm makes the webhook's certificate, valid for ten years, and keeps it across upgrades.
certManager:
  enabled: false
  # An issuer that fills ca.crt, such as {kind: ClusterIssuer, name: internal}. Empty: the chart makes a CA.
  issuerRef: {}

# These two need the Prometheus Operator. `labels` are for its selectors.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
  relabelings: []
  # These do not apply to the webhook's metrics.
  metricRelabelings: []
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard loader.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
