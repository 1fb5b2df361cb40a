//! The webhook's flags.

use std::net::SocketAddr;
use std::path::PathBuf;

use super::namespaces::{Namespaces, NamespacesError};
use crate::config::{LogFormat, RunSettings};
use crate::kubernetes::inject::SidecarSettings;

#[derive(Clone, Debug, clap::Args)]
pub struct WebhookSettings {
    #[command(flatten)]
    pub sidecar: SidecarSettings,

    /// Settings for single namespaces, as in {"apps": {"defaults": {"ktls": "off"}, "locked": ["ktls"], "image": "a:1", "captureBy": "cni"}}
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = Namespaces::parse)]
    pub namespaces: Namespaces,

    /// Where /inject, /healthz and /metrics are served: ADDR:PORT, or a port on all addresses
    #[arg(long, value_name = "ADDR", default_value = "8443", value_parser = RunSettings::bind_address)]
    pub bind: SocketAddr,

    /// The webhook's own certificate, followed by any intermediates; reloaded when it changes
    #[arg(long, value_name = "FILE", default_value = "/etc/etcd-sidecar/serving/tls.crt")]
    pub serving_cert: PathBuf,

    /// Private key of that certificate
    #[arg(long, value_name = "FILE", default_value = "/etc/etcd-sidecar/serving/tls.key")]
    pub serving_key: PathBuf,

    /// Format of the log on standard error
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,
}

impl WebhookSettings {
    pub fn check(&self) -> Result<(), NamespacesError> {
        self.namespaces.over(&self.sidecar).map(drop)
    }
}
