//! The keys of our labels and annotations.

pub const PREFIX: &str = "etcd-sidecar/";
pub const INJECT_LABEL: &str = "etcd-sidecar/inject";
/// Lets a PodMonitor find the pods, however they opted in.
pub const INJECTED_LABEL: &str = "etcd-sidecar/injected";
