# An app that dials https:// with a CA from its own Secret, and has no client certificate.
apiVersion: v1
kind: Pod
metadata:
  name: https
  labels: {etcd-sidecar/inject: "true"}
  annotations: { etcd-sidecar/app-ca-path: /etc/ssl/etcd/ca.pem}
spec:
  terminationGracePeriodSeconds: 1
  securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
  containers:
    - name: app
      image: localhost/etcd:test
      env: [{name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}]
      command: [etcdctl, "--endpoints=https://etcd.$(NAMESPACE).svc:2379", --cacert=/etc/ssl/etcd/ca.pem, watch, /https]
      volumeMounts: [{name: own, mountPath: /etc/ssl/etcd, readOnly: true}]
    # One that has no volume there.
    - {name: other, image: "localhost/etcd:test", command: [sleep, "3600"]}
  volumes: [{name: own, secret: {secretName: apps-own}}]
