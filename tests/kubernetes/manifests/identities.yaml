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
---
# The helper stands in for spiffe-helper. It writes only once the sidecar runs.
apiVersion: v1
kind: Pod
metadata:
  name: written
  labels: {etcd-sidecar/inject: "true"}
  annotations: {etcd-sidecar/identity-from: helper, etcd-sidecar/identity-volume: svid}
spec:
  terminationGracePeriodSeconds: 1
  initContainers:
    - name: helper
      restartPolicy: Always
      image: localhost/etcd:test
      command: [sh, -ec, "until netstat -ltn | grep -q :15379; do sleep 1; done; sleep 3; cp -L /issuer/* /svid; exec sleep 3600"]
      volumeMounts: [{name: issuer, mountPath: /issuer}, {name: svid, mountPath: /svid}]
  containers:
    - {name: app, image: "localhost/etcd:test", command: [sleep, "3600"]}
  volumes: [{name: issuer, secret: {secretName: etcd-client-tls}}, {name: svid, emptyDir: {}}]
