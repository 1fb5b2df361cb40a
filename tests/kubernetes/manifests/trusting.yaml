# Each container has another CA at the same path, from another kind of source. The scenario fills in NAMESPACE.
apiVersion: v1
kind: Pod
metadata:
  name: trusting
  annotations:
    etcd-sidecar/app-tls: terminate
    etcd-sidecar/app-ca-path: /etc/ssl/certs/ca-certificates.crt
    etcd-sidecar/capture: "false"
    etcd-sidecar/endpoints: etcd.NAMESPACE.svc:2379
spec:
  terminationGracePeriodSeconds: 1
  securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
  initContainers:
    - name: writer
      image: localhost/etcd:test
      command: [cp, /source/ca-certificates.crt, /etc/ssl/certs/]
      securityContext: &restricted
        {runAsUser: 1000, readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: [{name: source, mountPath: /source}, {name: written, mountPath: /etc/ssl/certs}]
  containers:
    - {name: image, image: "localhost/etcd:test", command: [sleep, "3600"], securityContext: *restricted}
    - name: open
      image: localhost/etcd:test
      command: [sleep, "3600"]
      securityContext: *restricted
      volumeMounts: [{name: open, mountPath: /etc/ssl/certs}]
    - name: private
      image: localhost/etcd:test
      command: [sleep, "3600"]
      securityContext: *restricted
      volumeMounts: [{name: private, mountPath: /etc/ssl/certs}]
    - name: single
      image: localhost/etcd:test
      command: [sleep, "3600"]
      securityContext: *restricted
      volumeMounts: [{name: single, mountPath: /etc/ssl/certs/ca-certificates.crt, subPath: ca-certificates.crt}]
    - name: written
      image: localhost/etcd:test
      command: [sleep, "3600"]
      securityContext: *restricted
      volumeMounts: [{name: written, mountPath: /etc/ssl/certs}]
  volumes:
    - {name: open, configMap: {name: open}}
    - {name: private, secret: {secretName: private, defaultMode: 0400}}
    - {name: single, configMap: {name: single}}
    - {name: source, configMap: {name: written}}
    - {name: written, emptyDir: {}}
