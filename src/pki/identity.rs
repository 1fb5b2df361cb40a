//! The mounted certificate, key and CA bundle.

use std::fmt;
use std::sync::Arc;

use rustls::sign::CertifiedKey;

use super::chain::{Chain, FlawKind, Purpose};
use super::{Certificate, IdentityError, IdentityFile, mounts};
use crate::config::IdentitySource;
use crate::telemetry::{Expiry, Finding, Setting, phrase, printable};

/// The default identity comes first.
pub type Identities = Vec<Arc<Identity>>;

/// The client certificate that the sidecar presents to one cluster, and the CAs that it trusts there.
#[derive(Debug)]
pub struct Identity {
    /// Empty for the default identity.
    pub name: Arc<str>,
    /// `None` with `--no-client-cert`.
    pub pair: Option<KeyPair>,
    pub bundle: Vec<Certificate>,
    /// Problems with its files that do not keep it from loading.
    pub findings: Vec<(Finding, String)>,
}

/// A certificate chain and the key that belongs to it.
#[derive(Debug)]
pub struct KeyPair {
    pub certified: Arc<CertifiedKey>,
    pub chain: Chain,
    leaf_came_first: bool,
}

/// An identity's files, as they were read.
#[derive(Clone, PartialEq, Eq)]
pub struct Contents {
    name: Arc<str>,
    cacert: IdentityFile,
    pair: Option<[IdentityFile; 2]>,
}

impl Contents {
    pub fn read(source: &IdentitySource) -> Result<Self, IdentityError> {
        let flag = |own: Setting| if source.name.is_empty() { own.name() } else { Setting::ExtraIdentities.name() };
        let cacert = IdentityFile::read(flag(Setting::Cacert), &source.cacert)?;
        let has_none = || !(source.cert.exists() || source.key.exists());
        if source.pair_is_optional && (source.name.is_empty() || has_none()) {
            return Ok(Self { name: source.name.as_str().into(), cacert, pair: None });
        }
        let cert = IdentityFile::read(flag(Setting::Cert), &source.cert).map_err(|error| match has_none() {
            true if error.is_missing() && source.name.is_empty() => IdentityError {
                fix: phrase!([(super::file::MOUNT_IT), "; if etcd takes passwords alone, give ", NoClientCert]),
                ..error
            },
            _ => error,
        })?;
        let pair = Some([cert, IdentityFile::read(flag(Setting::Key), &source.key)?]);
        Ok(Self { name: source.name.as_str().into(), cacert, pair })
    }

    pub fn parse(&self) -> Result<Identity, IdentityError> {
        let bundle = self.cacert.certificates()?;
        let pair = self.pair.as_ref().map(|[cert, key]| KeyPair::parse(cert, key, &bundle)).transpose()?;

        let mut findings = Vec::new();
        if let (Some([cert, _]), Some(KeyPair { leaf_came_first: false, chain, .. })) = (&self.pair, &pair) {
            findings.push((
                Finding::EtcdctlWouldRefuse,
                format!("{} is not the first in {:?}", chain.name(0), cert.path()),
            ));
        }
        let paths = self.pair.iter().flatten().chain([&self.cacert]).map(IdentityFile::path);
        findings.extend(mounts::first_sub_path(paths).map(|path| (Finding::SubpathMount, format!("{path:?}"))));
        Ok(Identity { name: self.name.clone(), pair, bundle, findings })
    }
}

impl Identity {
    /// The expiry of the CA that lasts longest, since during a CA rotation the old one may be left to expire.
    pub fn ca_expiry(&self) -> Option<Expiry> {
        let last = self.bundle.iter().max_by_key(|ca| ca.not_after)?;
        Some(Expiry { not_after: last.not_after, link: "root", subject: printable(&last.subject) })
    }

    /// How a message names one of its files: by `flag` for the default identity, and otherwise as `folder/name`.
    pub fn file(&self, flag: &str, name: &str) -> String {
        if self.name.is_empty() { flag.to_owned() } else { format!("{}/{name}", self.name) }
    }

    pub fn leaf(&self) -> Option<&Certificate> {
        Some(self.pair.as_ref()?.chain.leaf())
    }

    /// The CN of its certificate.
    pub fn user(&self) -> Option<&str> {
        self.leaf()?.common_name.as_deref()
    }

    /// Faults in the client's chain for which etcd may reject it, each with its fix.
    pub fn warnings(&self) -> impl Iterator<Item = (String, &'static str)> {
        self.pair.iter().flat_map(|pair| pair.chain.flaws(Purpose::Client)).map(|flaw| {
            let fix = if flaw.kind == FlawKind::Dates { "renew it" } else { "issue it again without that fault" };
            (format!("in the client's chain, {}", flaw.text), fix)
        })
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.name {
            "" => write!(f, "the default identity"),
            name => write!(f, "the identity {name}"),
        }
    }
}

impl KeyPair {
    /// `bundle` may hold the root of its chain.
    pub fn parse(cert: &IdentityFile, key: &IdentityFile, bundle: &[Certificate]) -> Result<Self, IdentityError> {
        let mut links = cert.certificates()?;
        let signer = rustls::crypto::aws_lc_rs::sign::any_supported_type(&key.private_key()?).map_err(|_| {
            let cause = match &links[0].unsupported_key {
                Some(key) => format!("the certificate {:?} has {key}", links[0].subject),
                None => "the key is damaged, or of a kind that TLS cannot use".to_owned(),
            };
            key.error(cause, "use RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519")
        })?;
        // Matched here because rustls's own check refuses X.509 v1, which Go accepts.
        let public_key = signer.public_key();
        let Some(position) = links.iter().position(|link| Some(&*link.public_key) == public_key.as_deref()) else {
            let cause = format!("the key does not match the certificate in {:?}, {:?}", cert.path(), links[0].subject);
            return Err(key.error(
                cause,
                "use the key that the certificate was issued for, and check whether any arguments are swapped",
            ));
        };
        links[..=position].rotate_right(1);
        let chain = Chain::assemble(links[0].clone(), &links[1..], bundle);
        let certified = CertifiedKey::new(links.into_iter().map(|link| link.der).collect(), signer);
        Ok(Self { certified: Arc::new(certified), chain, leaf_came_first: position == 0 })
    }
}
