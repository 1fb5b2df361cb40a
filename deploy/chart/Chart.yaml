apiVersion: v2
name: etcd-sidecar
description: Injects a sidecar that gives a pod's etcd traffic mTLS and per-member metrics
type: application
version: 0.4.0
appVersion: 0.4.0
# Native sidecars are on by default from here.
kubeVersion: ">=1.29.0-0"
keywords: [etcd, mtls, sidecar]
