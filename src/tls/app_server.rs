//! The server's side of an app's TLS: a certificate with the names that the member proved, and no others.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rcgen::{PKCS_ECDSA_P256_SHA256, PKCS_RSA_SHA256};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, ProducesTickets, UnbufferedServerConnection};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme, SupportedCipherSuite};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::cipher_suites::CIPHER_SUITES;
use super::client_hello::{ClientHello, KeyKind};
use super::odd_sni;
use crate::pki::{Certificate, LeafKey, LeafNames, LocalCa};

const MAX_LEAVES: usize = 64;
/// How long a leaf certificate is reused. It is valid for much longer.
const LEAF_TTL: Duration = Duration::from_secs(3600);

static SUITES_FOR_ODD_NAMES: LazyLock<Vec<SupportedCipherSuite>> = LazyLock::new(|| odd_sni::restoring(&CIPHER_SUITES));

pub struct AppServer {
    ca: LocalCa,
    extract_secrets: bool,
    /// Each key is made when an app first needs it.
    ecdsa: OnceCell<LeafKey>,
    rsa: OnceCell<LeafKey>,
    /// Oldest first.
    leaves: Mutex<VecDeque<Leaf>>,
}

#[derive(Clone)]
struct Leaf {
    /// The fingerprint of the member's certificate, the dialled address, and the kind of key.
    made_for: (u64, IpAddr, KeyKind),
    certified: Arc<CertifiedKey>,
    /// An app checks no names when it resumes, so a session is resumed only with the leaf that it began with.
    ticketer: Arc<dyn ProducesTickets>,
    made: Instant,
}

impl AppServer {
    pub fn new(ca: LocalCa, extract_secrets: bool) -> Self {
        Self { ca, extract_secrets, ecdsa: OnceCell::new(), rsa: OnceCell::new(), leaves: Mutex::default() }
    }

    /// The server for an app whose connection leads to `member`. `alpn` is the protocol that the app is to get.
    pub async fn connection(
        &self,
        hello: &ClientHello,
        member: &Certificate,
        dialled: IpAddr,
        alpn: Option<Vec<u8>>,
    ) -> Result<(UnbufferedServerConnection, Arc<CertifiedKey>), Error> {
        let Leaf { certified, ticketer, .. } = self.leaf(member, dialled, hello.key_kind).await?;
        let suites = if hello.has_odd_name { &SUITES_FOR_ODD_NAMES } else { &CIPHER_SUITES };
        let provider = CryptoProvider { cipher_suites: suites.to_vec(), ..aws_lc_rs::default_provider() };
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(Arc::new(AnyClient))
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified.clone())));
        config.alpn_protocols.extend(alpn);
        config.enable_secret_extraction = self.extract_secrets;
        // As etcd does: one ticket, and no sessions kept on the server.
        (config.ticketer, config.send_tls13_tickets) = (ticketer, 1);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        Ok((UnbufferedServerConnection::new(config.into())?, certified))
    }

    async fn leaf(&self, member: &Certificate, dialled: IpAddr, kind: KeyKind) -> Result<Leaf, Error> {
        let (key, made_for) = (self.key(kind).await?, (member.fingerprint, dialled, kind));
        let mut leaves = self.leaves.lock();
        leaves.retain(|leaf| leaf.made.elapsed() < LEAF_TTL);
        if let Some(leaf) = leaves.iter().find(|leaf| leaf.made_for == made_for) {
            return Ok(leaf.clone());
        }
        let certified = self.ca.issue(LeafNames::of(member, dialled), key).map_err(general)?.into();
        let leaf = Leaf { made_for, certified, ticketer: aws_lc_rs::Ticketer::new()?, made: Instant::now() };
        if leaves.len() == MAX_LEAVES {
            leaves.pop_front();
        }
        leaves.push_back(leaf.clone());
        Ok(leaf)
    }

    /// An RSA key takes about 100 ms to make, so keys are made on another thread.
    async fn key(&self, kind: KeyKind) -> Result<&LeafKey, Error> {
        let (key, algorithm) = match kind {
            KeyKind::Ecdsa => (&self.ecdsa, &PKCS_ECDSA_P256_SHA256),
            KeyKind::Rsa => (&self.rsa, &PKCS_RSA_SHA256),
        };
        key.get_or_try_init(|| async { spawn_blocking(|| LeafKey::generate(algorithm)).await.map_err(general)? }).await
    }
}

fn general(error: impl ToString) -> Error {
    Error::General(error.to_string())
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

    #[tokio::test]
    async fn a_leaf_has_the_members_names_and_the_dialled_address_and_leaves_are_bounded() {
        let directory = tempfile::tempdir().unwrap();
        let server = AppServer::new(LocalCa::open(directory.path()).unwrap(), false);
        let member = Certificate::for_names(&["*.etcd.svc"]);
        let leaf =
            async |dialled: [u8; 4]| server.leaf(&member, dialled.into(), KeyKind::Ecdsa).await.unwrap().certified;
        let names = async |dialled| Certificate::parse(&leaf(dialled).await.cert[0]).unwrap().names();
        assert_eq!(names([10, 0, 0, 1]).await, "DNS:*.etcd.svc, IP:10.0.0.1");
        assert_eq!(names([127, 0, 0, 1]).await, "DNS:*.etcd.svc, DNS:localhost, IP:127.0.0.1");

        assert!(Arc::ptr_eq(&leaf([10, 0, 0, 1]).await, &leaf([10, 0, 0, 1]).await));
        for host in 0..100 {
            leaf([10, 0, 1, host]).await;
        }
        assert_eq!(server.leaves.lock().len(), MAX_LEAVES);
    }
}
