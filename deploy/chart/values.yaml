# The image of the webhook and of every sidecar, built from deploy/Containerfile. Required.
image: ""

sidecar:
  # The Secret of pods whose annotations name none, in each pod's own namespace.
  secret: etcd-client-tls
  # No container of an app may run as this user.
  uid: 2379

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
  priorityClassName: ""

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
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard loader.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
