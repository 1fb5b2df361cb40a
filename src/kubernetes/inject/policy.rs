//! Brings a pod's policy to the sidecar as a file, which the kubelet keeps up to date.

use serde_json::{Value, json};

use crate::kubernetes::keys::POLICY;

pub const VOLUME: &str = "etcd-sidecar-policy";
pub const DIR: &str = "/etc/etcd-sidecar-policy";
/// Also its key in a ConfigMap.
pub const FILE: &str = "policy.yaml";

pub enum PolicySource {
    /// The annotation's text, which is known to parse.
    Text(String),
    ConfigMap(String),
}

impl PolicySource {
    pub fn volume(&self) -> Value {
        match self {
            Self::Text(_) => {
                let field = json!({"fieldPath": format!("metadata.annotations['{POLICY}']")});
                json!({"name": VOLUME, "downwardAPI": {"items": [{"path": FILE, "fieldRef": field}]}})
            }
            Self::ConfigMap(name) => {
                json!({"name": VOLUME, "configMap": {"name": name, "items": [{"key": FILE, "path": FILE}]}})
            }
        }
    }
}
