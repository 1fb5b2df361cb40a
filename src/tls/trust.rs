//! The TLS configuration that an identity makes, with a verifier that checks the chain alone.
//! Names need DNS, and a resumed session skips the verifier, so `names` checks them afterwards.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::aws_lc_rs::{self, kx_group};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::SingleCertAndKey;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use super::{Certificate, Identity};

/// Each has a session cache of its own, so no session outlives the identity that made it.
pub fn client_config(identity: Arc<Identity>, extract_secrets: bool) -> Arc<ClientConfig> {
    // By default, a member with no ML-KEM would get P-384, which costs it about half a millisecond a handshake.
    let kx_groups = vec![kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    let provider = Arc::new(CryptoProvider { kx_groups, ..aws_lc_rs::default_provider() });
    let certified = SingleCertAndKey::from(identity.pair.certified.clone());
    let verifier = ChainVerifier { identity, algorithms: provider.signature_verification_algorithms };
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("the provider has TLS 1.2 and 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_client_cert_resolver(Arc::new(certified));
    config.enable_secret_extraction = extract_secrets;
    Arc::new(config)
}

#[derive(Debug)]
struct ChainVerifier {
    identity: Arc<Identity>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for ChainVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // As in Go, a certificate that is itself in the bundle needs no chain, even with CA:TRUE.
        match self.identity.bundle.iter().find(|(der, _)| der == end_entity) {
            Some((_, pinned)) if pinned.server_auth => {}
            Some(_) => return Err(CertificateError::InvalidPurpose.into()),
            None => {
                let parsed = ParsedCertificate::try_from(end_entity)?;
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    &self.identity.roots,
                    intermediates,
                    now,
                    self.algorithms.all,
                )
                .map_err(|error| self.plainest(error, end_entity))?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, cert, signature, &self.algorithms).map_err(unusable_key)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, cert, signature, &self.algorithms).map_err(unusable_key)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl ChainVerifier {
    /// webpki faults a self-signed stranger for its CA flag, when the trouble is that it is unknown.
    fn plainest(&self, error: Error, end_entity: &CertificateDer<'_>) -> Error {
        let self_signed = Certificate::parse(end_entity).is_some_and(|leaf| leaf.subject == leaf.issuer);
        match error {
            Error::InvalidCertificate(CertificateError::Other(_)) if self_signed => {
                CertificateError::UnknownIssuer.into()
            }
            error => error,
        }
    }
}

/// In a chain, a bad signature means another CA; in the handshake, a key such as RSA-1024.
fn unusable_key(error: Error) -> Error {
    match error {
        Error::InvalidCertificate(CertificateError::BadSignature) => {
            CertificateError::ApplicationVerificationFailure.into()
        }
        error => error,
    }
}
