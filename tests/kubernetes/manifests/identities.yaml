apiVersion: v1
kind: Pod
metadata:
  name: ca-configmap
  labels: {etcd-sidecar/inject: "true"}
  annotations:
    etcd-sidecar/secret: pair
    etcd-sidecar/ca-configmap: trust
    etcd-sidecar/secret-cacert: bundle.pem
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - {name: app, image: "localhost/etcd:test", command: [sleep, "3600"]}
---
apiVersion: v1
kind: Pod
metadata:
  name: own-volume
  labels: {etcd-sidecar/inject: "true"}
  annotations:
    etcd-sidecar/identity-volume: issued
    etcd-sidecar/ca-secret: trust
    etcd-sidecar/extra-secrets: etcd-client-tls
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - {name: app, image: "localhost/etcd:test", command: [sleep, "3600"]}
  volumes:
    - {name: issued, projected: {sources: [{secret: {name: pair}}]}}
---
apiVersion: v1
kind: Pod
metadata:
  name: ca-alone
  labels: {etcd-sidecar/inject: "true"}
  annotations:
    etcd-sidecar/secret: trust
    etcd-sidecar/no-client-cert: "true"
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - {name: app, image: "localhost/etcd:test", command: [sleep, "3600"]}
---
apiVersion: v1
kind: Pod
metadata:
  name: meshed
  labels: {etcd-sidecar/inject: "true"}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - {name: app, image: "localhost/etcd:test", command: [sleep, "3600"]}
    - {name: istio-proxy, image: "localhost/etcd:test", command: [sleep, "3600"], securityContext: {runAsUser: 1337}}
