//! The labels, annotations and paths that injection, the CNI plugin and `check` agree on.

pub const PREFIX: &str = "etcd-sidecar/";
pub const INJECT_LABEL: &str = "etcd-sidecar/inject";
/// Lets a PodMonitor find the pods, however they opted in.
pub const INJECTED_LABEL: &str = "etcd-sidecar/injected";
pub const STATE_DIR: &str = "/var/lib/etcd-sidecar";
/// Where Kubernetes mounts the service account's token.
pub const TOKEN_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// Written by injection, for the CNI plugin: a JSON object of `init`'s flags. The plugin ignores pods without it.
pub const CNI_POLICY: &str = "etcd-sidecar/cni-policy";
/// Set by the CNI installer, on a node that has the plugin.
pub const CNI_NODE_LABEL: &str = "etcd-sidecar/cni";
pub const POLICY: &str = "etcd-sidecar/policy";
