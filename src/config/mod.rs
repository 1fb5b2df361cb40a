//! Settings, as types that cannot be wrong.

mod address;
mod capture;
mod run;
mod shared;

use std::path::PathBuf;
use std::time::Duration;

use rustls::pki_types::ServerName;

pub use address::{HostPort, ProxyAddress};
pub use capture::{Backend, CaptureSettings, InitSettings};
pub use run::{Ktls, LogFormat, Mode, RunSettings};
pub use shared::{Published, SharedSettings};

/// The uid that the rules exempt unless told otherwise.
pub const DEFAULT_PROXY_UID: u32 = 2379;

/// How to reach etcd and whom to trust.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterSettings {
    #[command(flatten)]
    pub files: IdentityFiles,

    /// Members to ask first: needed by --listen, and a help in finding and verifying the others
    #[arg(long, value_name = "URL,…", value_delimiter = ',', value_parser = HostPort::endpoint)]
    pub endpoints: Vec<HostPort>,

    /// Accept only server certificates that are valid for one of these names; the first is the SNI
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = server_name)]
    pub server_name: Vec<ServerName<'static>>,

    /// Do not let DNS alone tie a certificate's name to the dialled address
    #[arg(long)]
    pub no_dns_names: bool,
}

/// Where the mounted identity is.
#[derive(Clone, Debug, clap::Args)]
pub struct IdentityFiles {
    /// CA bundle that signs the members' certificates
    #[arg(long, value_name = "FILE", default_value = "/etc/etcd-sidecar/tls/ca.crt")]
    pub cacert: PathBuf,

    /// Client certificate, followed by any intermediates
    #[arg(long, value_name = "FILE", default_value = "/etc/etcd-sidecar/tls/tls.crt")]
    pub cert: PathBuf,

    /// Private key of the client certificate
    #[arg(long, value_name = "FILE", default_value = "/etc/etcd-sidecar/tls/tls.key")]
    pub key: PathBuf,
}

pub fn server_name(text: &str) -> Result<ServerName<'static>, String> {
    ServerName::try_from(text.trim().to_owned())
        .map_err(|_| "expected a DNS name or an IP address, with no scheme, port or wildcard".to_owned())
}

pub fn port(text: &str) -> Result<u16, String> {
    match text.trim().parse() {
        Ok(port @ 1..) => Ok(port),
        _ => Err("expected a port from 1 to 65535".to_owned()),
    }
}

/// A day at most, so that adding it to a clock cannot overflow.
fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= Duration::from_secs(86_400) => Ok(duration),
        _ => Err("expected a duration of at most 24h, such as 500ms or 30s".to_owned()),
    }
}

fn timeout(text: &str) -> Result<Duration, String> {
    match duration(text)? {
        Duration::ZERO => Err("expected a duration above zero".to_owned()),
        duration => Ok(duration),
    }
}
