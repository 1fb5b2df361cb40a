//! How to reach etcd, and whom to trust.

use std::path::PathBuf;

use rustls::pki_types::ServerName;

use crate::net::HostPort;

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
