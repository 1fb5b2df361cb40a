//! How to reach etcd, and whom to trust.

use std::collections::HashSet;
use std::path::PathBuf;

use http::Uri;
use rustls::pki_types::ServerName;

use super::Conflict;
use super::shared::as_text;
use crate::net::{BadValue, HostPort};

/// Together with the default identity, this allows one for each of the 16 clusters that a sidecar can know.
pub(super) const MAX_EXTRA_IDENTITIES: usize = 15;

#[derive(Clone, Debug, PartialEq, clap::Args, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "Cluster")]
pub struct ClusterSettings {
    #[command(flatten)]
    #[serde(flatten)]
    pub files: IdentityFiles,

    /// Present no client certificate, for an etcd that takes passwords alone
    #[arg(long)]
    pub no_client_cert: bool,

    /// Folders with ca.crt, tls.crt and tls.key for other clusters; a server is shown the identity whose CA signed it
    #[arg(long, value_name = "DIR,…", value_delimiter = ',')]
    pub extra_identities: Vec<PathBuf>,

    /// Addresses of some members, from which the sidecar finds the rest; required by --listen
    #[arg(long, value_name = "URL,…", value_delimiter = ',', value_parser = HostPort::endpoint)]
    #[serde(with = "as_text")]
    pub endpoints: Vec<HostPort>,

    /// Accept only server certificates that have one of these DNS names, addresses or URIs; one of the DNS names is the SNI
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = RequiredName::parse)]
    #[serde(with = "as_text")]
    pub server_name: Vec<RequiredName>,

    /// Do not rely on DNS when checking a member's name
    #[arg(long)]
    pub no_dns_names: bool,
}

impl ClusterSettings {
    /// Every identity's files, starting with the default identity.
    pub fn identities(&self) -> Vec<IdentitySource> {
        let (IdentityFiles { cacert, cert, key }, pair_is_optional) = (self.files.clone(), self.no_client_cert);
        let extra = self.extra_identities.iter().map(|folder| IdentitySource {
            name: folder.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            cacert: folder.join("ca.crt"),
            cert: folder.join("tls.crt"),
            key: folder.join("tls.key"),
            pair_is_optional,
        });
        [IdentitySource { name: String::new(), cacert, cert, key, pair_is_optional }].into_iter().chain(extra).collect()
    }

    pub fn check(&self) -> Result<(), Conflict> {
        if self.extra_identities.len() > MAX_EXTRA_IDENTITIES {
            return Err(Conflict::TooManyIdentities);
        }
        let names: HashSet<_> = self.identities().into_iter().map(|source| source.name).collect();
        match names.len() > self.extra_identities.len() {
            true => Ok(()),
            false => Err(Conflict::Flags(
                "each of --extra-identities must end in a name of its own, which becomes its label",
            )),
        }
    }
}

/// The paths of one identity's files.
#[derive(Clone, Debug)]
pub struct IdentitySource {
    /// The name of its folder. Empty for the default identity.
    pub name: String,
    pub cacert: PathBuf,
    pub cert: PathBuf,
    pub key: PathBuf,
    /// Set by `--no-client-cert`. The default identity then has no client certificate, and an extra identity has one
    /// only if its folder does.
    pub pair_is_optional: bool,
}

/// The paths of the default identity's files.
#[derive(Clone, Debug, PartialEq, clap::Args, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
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

/// One value of `--server-name`.
#[derive(Clone, Debug, PartialEq)]
pub enum RequiredName {
    /// A DNS name or an address.
    Host(String),
    /// Such as a SPIFFE ID. It must equal one of the certificate's URIs.
    Uri(String),
}

impl RequiredName {
    pub fn parse(text: &str) -> Result<Self, BadValue> {
        let text = text.trim();
        // An endpoint's URL is a mistake here, and no certificate has it.
        let is_identity = |uri: Uri| uri.scheme_str().is_some_and(|scheme| !["http", "https"].contains(&scheme));
        match ServerName::try_from(text) {
            Ok(host) => Ok(Self::Host(host.to_str().into_owned())),
            Err(_) if text.parse().is_ok_and(is_identity) => Ok(Self::Uri(text.to_owned())),
            Err(_) => Err(BadValue::Expected(
                "a DNS name or an IP address, with no scheme, port or wildcard, or a URI such as spiffe://example.org/etcd",
            )),
        }
    }

    pub fn as_str(&self) -> &str {
        let (Self::Host(text) | Self::Uri(text)) = self;
        text
    }

    pub fn host(&self) -> Option<&str> {
        matches!(self, Self::Host(_)).then(|| self.as_str())
    }
}
