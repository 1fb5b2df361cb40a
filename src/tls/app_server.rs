//! The server's side of an app's TLS: a certificate with the names that the member proved, and no others.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rcgen::SanType;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, UnbufferedServerConnection};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme};

use super::key_usage::CIPHER_SUITES;
use crate::pki::{Certificate, LocalCa};

const MAX_LEAVES: usize = 64;
/// How long a leaf certificate is reused. It is valid for much longer.
const LEAF_TTL: Duration = Duration::from_secs(3600);

pub struct AppServer {
    ca: LocalCa,
    extract_secrets: bool,
    /// Oldest first.
    leaves: Mutex<VecDeque<Leaf>>,
}

struct Leaf {
    names: Vec<SanType>,
    certified: Arc<CertifiedKey>,
    made: Instant,
}

impl AppServer {
    pub fn new(ca: LocalCa, extract_secrets: bool) -> Self {
        Self { ca, extract_secrets, leaves: Mutex::default() }
    }

    /// The configuration for an app whose connection leads to `member`. `alpn` is the protocol that the member chose.
    pub fn connection(
        &self,
        member: &Certificate,
        dialled: IpAddr,
        alpn: Option<Vec<u8>>,
    ) -> Result<(UnbufferedServerConnection, Arc<CertifiedKey>), Error> {
        let certified = self.leaf(names(member, dialled)).map_err(|error| Error::General(error.to_string()))?;
        let provider = CryptoProvider { cipher_suites: CIPHER_SUITES.clone(), ..aws_lc_rs::default_provider() };
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(Arc::new(AnyClient))
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified.clone())));
        config.alpn_protocols.extend(alpn);
        config.enable_secret_extraction = self.extract_secrets;
        // A resumed session would skip the app's check of the names.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok((UnbufferedServerConnection::new(config.into())?, certified))
    }

    fn leaf(&self, names: Vec<SanType>) -> Result<Arc<CertifiedKey>, rcgen::Error> {
        let mut leaves = self.leaves.lock();
        leaves.retain(|leaf| leaf.made.elapsed() < LEAF_TTL);
        if let Some(leaf) = leaves.iter().find(|leaf| leaf.names == names) {
            return Ok(leaf.certified.clone());
        }
        let certified = Arc::new(self.ca.issue(names.clone())?);
        if leaves.len() == MAX_LEAVES {
            leaves.pop_front();
        }
        leaves.push_back(Leaf { names, certified: certified.clone(), made: Instant::now() });
        Ok(certified)
    }
}

fn names(member: &Certificate, dialled: IpAddr) -> Vec<SanType> {
    let hosts = member.dns_names.iter().map(String::as_str).chain(dialled.is_loopback().then_some("localhost"));
    let hosts = hosts.filter_map(|name| name.try_into().ok().map(SanType::DnsName));
    let mut names = Vec::new();
    for name in hosts.chain(member.ip_addresses.iter().chain([&dialled]).copied().map(SanType::IpAddress)) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// An app's certificate is asked for only to learn whether it names another user. It grants nothing,
/// so it is not checked, and one that has expired or is X.509 v1 does not stop the app.
#[derive(Debug)]
struct AnyClient;

impl ClientCertVerifier for AnyClient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leaf_has_the_members_names_and_the_dialled_address_and_leaves_are_bounded() {
        let directory = tempfile::tempdir().unwrap();
        let server = AppServer::new(LocalCa::open(directory.path()).unwrap(), false);
        let member = Certificate::for_names(&["*.etcd.svc"]);
        let leaf = |dialled: [u8; 4]| server.connection(&member, dialled.into(), None).unwrap().1;
        let names = |dialled| Certificate::parse(&leaf(dialled).cert[0]).unwrap().names();
        assert_eq!(names([10, 0, 0, 1]), "DNS:*.etcd.svc, IP:10.0.0.1");
        assert_eq!(names([127, 0, 0, 1]), "DNS:*.etcd.svc, DNS:localhost, IP:127.0.0.1");

        assert!(Arc::ptr_eq(&leaf([10, 0, 0, 1]), &leaf([10, 0, 0, 1])));
        (0..100).for_each(|host| drop(leaf([10, 0, 1, host])));
        assert_eq!(server.leaves.lock().len(), MAX_LEAVES);
    }
}
