//! Which name a server must prove when there is only an address to go by.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time;

use crate::config::{ClusterSettings, RequiredName};
use crate::net::{Age, Dns, with_short_form};
use crate::pki::Certificate;
use crate::telemetry::{Failure, TlsReason, phrase};

/// So that one certificate cannot set off an unbounded number of look-ups.
const MAX_SAN_LOOKUPS: usize = 64;

/// "Whoever is at `host` may prove any of `names`", from a member list or a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub host: String,
    pub names: Vec<String>,
    /// Set for a claim from a member list. The claim then holds only for servers that this identity trusts.
    pub identity: Option<Arc<str>>,
}

impl Claim {
    /// A host may prove its own name.
    pub fn own(host: &str) -> Self {
        Self { host: host.to_owned(), names: vec![host.to_owned()], identity: None }
    }
}

pub struct NameCheck<'a> {
    pub settings: &'a ClusterSettings,
    pub dns: &'a Dns,
    pub ip: IpAddr,
    /// The name of the identity that trusts the certificate.
    pub identity: &'a str,
    pub certificate: &'a Certificate,
    /// Whether any name in the certificate will do if DNS ties it to the address. That is no proof that an app meant
    /// this server, since a stranger with the same CA passes too once it has inherited the address.
    pub asks_dns: bool,
}

impl NameCheck<'_> {
    /// Returns the name that the certificate was accepted under.
    pub async fn run(&self, claims: &[Claim], timeout: Duration) -> Result<String, Failure> {
        let required = &self.settings.server_name;
        if !required.is_empty() {
            let is_proved = |name: &&RequiredName| match name {
                RequiredName::Host(host) => self.certificate.is_valid_for(host),
                RequiredName::Uri(uri) => self.certificate.uris.contains(uri),
            };
            let text = |name: &RequiredName| name.as_str().to_owned();
            let mismatch = || self.mismatch(&required.iter().map(text).collect::<Vec<_>>(), "");
            return required.iter().find(is_proved).map(text).ok_or_else(mismatch);
        }
        let mut tried = vec![self.ip.to_string()];
        if let Some(address) = self.first_valid(&tried) {
            return Ok(address);
        }
        let mut claims = claims.to_vec();
        claims.extend(self.settings.endpoints.iter().map(|endpoint| Claim::own(&endpoint.host)));
        if self.asks_dns {
            let exact = self.certificate.dns_names.iter().filter(|name| !name.starts_with('*'));
            claims.extend(exact.take(MAX_SAN_LOOKUPS).map(|name| Claim::own(name)));
        }
        claims.retain(|claim| claim.identity.as_deref().is_none_or(|identity| identity == self.identity));
        let proof = async {
            let check = async |claim: &Claim| {
                let name = self.first_valid(&claim.names)?;
                self.leads_here(&claim.host).await.then_some(name)
            };
            let checks = FuturesUnordered::new();
            for claim in &claims {
                checks.push(check(claim).boxed());
            }
            if self.asks_dns {
                checks.push(self.fitting_reverse_name(&mut tried).boxed());
            }
            checks.filter_map(std::future::ready).next().await
        };
        let note = match time::timeout(timeout, proof).await {
            Ok(Some(name)) => return Ok(name),
            Ok(None) if !self.asks_dns => "",
            Ok(None) => "; none of them resolves to the address",
            Err(_) => "; DNS did not answer in time",
        };
        Err(self.mismatch(&tried, note))
    }

    async fn leads_here(&self, host: &str) -> bool {
        if self.dns.resolve(host, Age::Recent).await.contains(&self.ip) {
            return true;
        }
        // Yielding lets a cached answer for another name win before a new look-up starts.
        tokio::task::yield_now().await;
        self.dns.resolve(host, Age::Fresh).await.contains(&self.ip)
    }

    async fn fitting_reverse_name(&self, tried: &mut Vec<String>) -> Option<String> {
        for age in [Age::Recent, Age::Fresh] {
            let Some(name) = self.dns.name_of(self.ip, age).await else { continue };
            tried.truncate(1);
            tried.extend(with_short_form(&name).map(str::to_owned));
            if let Some(form) = self.first_valid(tried) {
                return self.leads_here(&name).await.then_some(form);
            }
        }
        None
    }

    fn first_valid(&self, names: &[String]) -> Option<String> {
        names.iter().find(|name| self.certificate.is_valid_for(name)).cloned()
    }

    fn mismatch(&self, tried: &[String], note: &str) -> Failure {
        let certificate = self.certificate;
        let has_names = !(certificate.dns_names.is_empty() && certificate.ip_addresses.is_empty());
        let note = if has_names { note } else { "" };
        let detail = format!(
            "tried {}; presented {}{note}; it is {}",
            tried.join(", "),
            certificate.names(),
            certificate.title()
        );
        let failure = Failure::tls(TlsReason::ServerNameMismatch, detail);
        if certificate.hosts().next().is_none() && !certificate.uris.is_empty() {
            failure.with_fix(phrase!(["give the URI that etcd's members must have in ", ServerName]))
        // An address in a DNS entry matches nothing, not even in --server-name.
        } else if certificate.ip_addresses.is_empty()
            && certificate.dns_names.iter().all(|name| name.parse::<IpAddr>().is_ok())
        {
            failure.with_fix("issue it again with the member's name as a DNS entry, or its address as an IP entry")
        } else if !self.settings.server_name.is_empty() {
            failure.with_fix("add one of the required names to the certificate, or make them the certificate's own")
        } else {
            failure
        }
    }
}
