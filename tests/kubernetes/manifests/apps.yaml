apiVersion: v1
kind: Pod
metadata:
  name: labelled
  labels: {etcd-sidecar/inject: "true"}
spec:
  # So that the init container has one try.
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  # The added containers must not inherit this.
  securityContext: {runAsNonRoot: true, runAsUser: 1000}
  initContainers:
    - name: migrate
      image: localhost/etcd:test
      command:
        - sh
        - -ec
        - |
          etcdctl --command-timeout 60s --endpoints http://etcd:2379 put /init/cluster-ip written
          etcdctl --command-timeout 60s --endpoints http://members:2379 put /init/headless written
  containers: [{name: app, image: "localhost/etcd:test", command: [sleep, "3600"]}]
---
apiVersion: v1
kind: Pod
metadata: {name: unlabelled}
spec:
  terminationGracePeriodSeconds: 1
  containers: [{name: app, image: "localhost/etcd:test", command: [sleep, "3600"]}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: job}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {etcd-sidecar/inject: "true"}
      annotations:
        etcd-sidecar/secret: kubeadm-style
        etcd-sidecar/secret-cacert: etcd-ca.crt
        etcd-sidecar/secret-cert: apiserver-etcd-client.crt
        etcd-sidecar/secret-key: apiserver-etcd-client.key
    spec:
      restartPolicy: Never
      containers:
        - name: app
          image: localhost/etcd:test
          command: [etcdctl, --command-timeout=60s, "--endpoints=http://etcd:2379", put, /job, finished]
          # Nothing listens there: the call works only if the sidecar takes it.
          env: [{name: HTTPS_PROXY, value: "http://127.0.0.1:3128"}]
