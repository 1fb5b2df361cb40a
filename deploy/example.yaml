# An app that reaches an mTLS etcd with plain http://. It needs the client's identity beside it:
#   kubectl create secret generic etcd-client-tls --from-file=ca.crt --from-file=tls.crt --from-file=tls.key
# With the chart installed:
#   kubectl apply -f deploy/example.yaml
# Without it:
#   etcd-sidecar inject --image registry.example/etcd-sidecar:0.4.0 deploy/example.yaml | kubectl apply -f -
apiVersion: apps/v1
kind: Deployment
metadata:
  name: example
spec:
  selector:
    matchLabels:
      app: example
  template:
    metadata:
      labels:
        app: example
        etcd-sidecar/inject: "true"
      annotations:
        etcd-sidecar/secret: etcd-client-tls
    spec:
      # The two security contexts are what Pod Security `restricted` asks for.
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: registry.k8s.io/etcd:3.5.16-0
          command: [etcdctl, watch, --prefix, /example/]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          env:
            - name: ETCDCTL_ENDPOINTS
              value: http://etcd:2379
