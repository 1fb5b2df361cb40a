//! The flags of `inject`, most of which the webhook shares. A pod's annotations cannot change the image or the uid.

use std::path::PathBuf;

use super::annotations::{EXCLUSIVE_PAIRS, default_of, locked_name, secret_name};
use crate::config::DEFAULT_PROXY_UID;
use crate::net::BadValue;

#[derive(Clone, Debug, clap::Args)]
pub struct SidecarSettings {
    /// The sidecar's image, built from deploy/Containerfile
    #[arg(long, value_name = "IMAGE", value_parser = image)]
    pub image: String,

    /// Secret that holds the identity, for pods whose annotations name none
    #[arg(long, value_name = "NAME", default_value = "etcd-client-tls", value_parser = secret_name)]
    pub secret: String,

    /// The uid that the sidecar runs as; no container of the app may have it
    #[arg(long, value_name = "UID", default_value_t = DEFAULT_PROXY_UID, value_parser = clap::value_parser!(u32).range(1..=i32::MAX.into()))]
    pub proxy_uid: u32,

    /// What installs the rules: an init container, or the CNI plugin, which needs no privilege in the pod
    #[arg(long, value_enum, default_value_t = CaptureBy::Init)]
    pub capture_by: CaptureBy,

    /// Send pods that rely on the CNI plugin only to nodes with the label etcd-sidecar/cni=true
    #[arg(long)]
    pub select_cni_nodes: bool,

    /// An annotation's value for the pods that lack it, such as translate=json; may be repeated
    #[arg(long = "default", value_name = "NAME=VALUE", value_parser = default_of)]
    pub defaults: Vec<(String, String)>,

    /// An annotation whose default no pod may change; policy also closes each way round it; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = locked_name)]
    pub locked: Vec<String>,
}

impl SidecarSettings {
    /// Each replaces an earlier default for the same annotation, or for one that excludes it.
    pub fn add_defaults(&mut self, defaults: &[(String, String)]) {
        for pair in EXCLUSIVE_PAIRS {
            if defaults.iter().any(|(name, value)| pair.contains(&name.as_str()) && !value.trim().is_empty()) {
                self.defaults.retain(|(name, _)| !pair.contains(&name.as_str()));
            }
        }
        self.defaults.extend_from_slice(defaults);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CaptureBy {
    Init,
    Cni,
}

#[derive(Clone, Debug, clap::Args)]
pub struct InjectSettings {
    /// Manifests in YAML or JSON; `-` is standard input
    #[arg(value_name = "FILE", default_value = "-")]
    pub files: Vec<PathBuf>,

    #[command(flatten)]
    pub sidecar: SidecarSettings,
}

pub fn image(text: &str) -> Result<String, BadValue> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c);
    if text.is_empty() || !text.chars().all(allowed) {
        return Err(BadValue::Expected("an image such as registry.example/etcd-sidecar:0.4.0"));
    }
    Ok(text.to_owned())
}
