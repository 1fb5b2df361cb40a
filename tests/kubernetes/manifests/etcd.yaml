# Three members that demand client certificates. Their own certificate has DNS names only.
apiVersion: v1
kind: Service
metadata: {name: members}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: etcd}
  ports: [{name: client, port: 2379}, {name: peer, port: 2380}]
---
apiVersion: v1
kind: Service
metadata: {name: etcd}
spec:
  selector: {app: etcd}
  ports: [{name: client, port: 2379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: etcd}
spec:
  serviceName: members
  replicas: 3
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: etcd}}
  template:
    metadata: {labels: {app: etcd}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: etcd
          image: localhost/etcd:test
          env:
            - {name: NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: DOMAIN, value: members.$(NAMESPACE).svc}
          command:
            - etcd
            - --name=$(NAME)
            - --data-dir=/data/etcd
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://$(NAME).$(DOMAIN):2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --initial-advertise-peer-urls=http://$(NAME).$(DOMAIN):2380
            - --initial-cluster=etcd-0=http://etcd-0.$(DOMAIN):2380,etcd-1=http://etcd-1.$(DOMAIN):2380,etcd-2=http://etcd-2.$(DOMAIN):2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --election-timeout=3000
            - --client-cert-auth
            - --trusted-ca-file=/tls/ca.crt
            - --cert-file=/tls/tls.crt
            - --key-file=/tls/tls.key
          readinessProbe: {httpGet: {path: /health, port: 2381}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 10}
          volumeMounts: [{name: tls, mountPath: /tls}, {name: data, mountPath: /data}]
      volumes:
        - {name: tls, secret: {secretName: etcd-server-tls}}
        - {name: data, emptyDir: {medium: Memory}}
