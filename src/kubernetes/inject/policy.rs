//! Brings a pod's policy to the sidecar as a file, which the kubelet keeps up to date.

use serde_json::{Value, json};

use super::containers::setting;
use super::pod::sidecar_of;
use crate::config::FIRST_POLICY;
use crate::kubernetes::json::items;
use crate::kubernetes::keys::POLICY;

pub const VOLUME: &str = "etcd-sidecar-policy";
pub const DIR: &str = "/etc/etcd-sidecar-policy";
/// Also its key in a ConfigMap.
pub const FILE: &str = "policy.yaml";

/// Linux starts no program that has a variable of 128 KiB.
const MAX_VARIABLE: usize = 120 * 1024;

pub enum PolicySource {
    /// The annotation's text, which is known to parse.
    Text(String),
    ConfigMap(String),
}

impl PolicySource {
    /// `kubectl debug --copy-to` copies a pod's spec without its annotations, so the spec holds the text too.
    pub fn variable(&self) -> Option<Value> {
        match self {
            Self::Text(text) if text.len() <= MAX_VARIABLE => {
                Some(json!({"name": FIRST_POLICY, "value": text.replace('$', "$$")}))
            }
            _ => None,
        }
    }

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

pub fn has_policy(pod: &Value) -> bool {
    sidecar_of(pod).is_some_and(|sidecar| setting(sidecar, "policy").is_some())
}

/// The ConfigMap from which an injected pod has its policy.
pub fn policy_configmap(pod: &Value) -> Option<&str> {
    items(&pod["spec"]["volumes"]).iter().find(|volume| volume["name"] == VOLUME)?["configMap"]["name"].as_str()
}
