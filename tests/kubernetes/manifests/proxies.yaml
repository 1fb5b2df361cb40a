# Nothing listens at any of these proxies: a call works only if the sidecar takes it.
apiVersion: v1
kind: ConfigMap
metadata: {name: egress}
data: {HTTPS_PROXY: "http://127.0.0.1:3128", ALL_PROXY: "socks5://user:hunter2@127.0.0.1:1080", UNRELATED: value}
---
apiVersion: v1
kind: Secret
metadata: {name: egress}
stringData: {proxy: "http://user:hunter2@127.0.0.1:3129", PORT: "3130"}
---
apiVersion: v1
kind: Pod
metadata:
  name: proxied
  labels: {etcd-sidecar/inject: "true"}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: env-from
      image: localhost/etcd:test
      command: [sleep, "3600"]
      envFrom: [{configMapRef: {name: egress}}, {configMapRef: {name: absent, optional: true}}]
    - name: prefixed
      image: localhost/etcd:test
      command: [sleep, "3600"]
      envFrom: [{secretRef: {name: egress}, prefix: https_}]
    - name: composed
      image: localhost/etcd:test
      command: [sleep, "3600"]
      envFrom: [{secretRef: {name: egress}}]
      env:
        - {name: NODE, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
        - {name: HTTPS_PROXY, value: "http://$(NODE):$(PORT)"}
