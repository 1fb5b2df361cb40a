//! The TLS configuration that presents one identity.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::{self, kx_group};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::SingleCertAndKey;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, OtherError, SignatureScheme};
use webpki::RawPublicKeyEntity;

use super::Fault;
use super::cipher_suites::CIPHER_SUITES;
use crate::pki::{Certificate, Identity, Trust};
use crate::telemetry::{Failure, TlsReason};

/// The smallest cache size at which rustls keeps one server's tickets.
const SESSIONS: usize = 32;

/// Why the verifier stopped a handshake.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Rejection {
    #[error(transparent)]
    Failed(Failure),
    /// rustls picks the client's certificate before it shows the server's. None has been sent yet.
    #[error("the server belongs to another identity")]
    OtherIdentity(Arc<Identity>),
}

impl Rejection {
    pub fn behind(fault: &Fault) -> Option<&Self> {
        match fault {
            Fault::Tls(Error::InvalidCertificate(CertificateError::Other(OtherError(inner)))) => inner.downcast_ref(),
            _ => None,
        }
    }
}

/// For one server. It has a session cache of its own, so no session reaches another server or identity.
pub fn client_config(trust: Arc<Trust>, identity: Arc<Identity>, extract_secrets: bool) -> Arc<ClientConfig> {
    // By default, a member with no ML-KEM would get P-384, which costs it about half a millisecond a handshake.
    let kx_groups = vec![kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    let provider =
        Arc::new(CryptoProvider { kx_groups, cipher_suites: CIPHER_SUITES.clone(), ..aws_lc_rs::default_provider() });
    let certified = identity.pair.as_ref().map(|pair| SingleCertAndKey::from(pair.certified.clone()));
    let verifier = Verifier { trust, identity, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("the provider has TLS 1.2 and 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match certified {
        Some(certified) => builder.with_client_cert_resolver(Arc::new(certified)),
        None => builder.with_no_client_auth(),
    };
    config.resumption = Resumption::in_memory_sessions(SESSIONS);
    config.enable_secret_extraction = extract_secrets;
    Arc::new(config)
}

#[derive(Debug)]
struct Verifier {
    trust: Arc<Trust>,
    identity: Arc<Identity>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let trusted = self.trust.check(&[std::slice::from_ref(end_entity), intermediates].concat());
        match trusted.map_err(|failure| reject(Rejection::Failed(failure)))? {
            trusted if Arc::ptr_eq(&trusted.identity, &self.identity) => Ok(ServerCertVerified::assertion()),
            trusted => Err(reject(Rejection::OtherIdentity(trusted.identity.clone()))),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        // In TLS 1.2, a scheme does not name the curve.
        let mapping = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signature.scheme);
        let mut algorithms = mapping.flat_map(|(_, algorithms)| *algorithms);
        with_key(cert, |leaf| {
            let key = RawPublicKeyEntity::try_from(&leaf.public_key).ok()?;
            let holds =
                algorithms.any(|algorithm| key.verify_signature(*algorithm, message, signature.signature()).is_ok());
            holds.then(HandshakeSignatureValid::assertion)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        with_key(cert, |leaf| {
            verify_tls13_signature_with_raw_key(message, &leaf.public_key, signature, &self.algorithms).ok()
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Uses only the certificate's key, since webpki cannot parse every certificate that is trusted.
fn with_key(
    der: &CertificateDer<'_>,
    verify: impl FnOnce(&Certificate) -> Option<HandshakeSignatureValid>,
) -> Result<HandshakeSignatureValid, Error> {
    let leaf = Certificate::parse(der).ok_or(CertificateError::BadEncoding)?;
    verify(&leaf).ok_or_else(|| {
        let detail = format!("the server did not prove that it has the key of {}", leaf.title());
        reject(Rejection::Failed(Failure::tls(TlsReason::ServerCertInvalid, detail)))
    })
}

fn reject(rejection: Rejection) -> Error {
    CertificateError::Other(OtherError(Arc::new(rejection))).into()
}
