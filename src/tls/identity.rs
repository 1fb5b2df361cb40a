//! The mounted certificate, key and CA bundle.

use std::sync::Arc;

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;

use super::{Certificate, IdentityError, IdentityFile};
use crate::config::IdentityFiles;

const MIN_RSA_BITS: usize = 2048;

/// Who the pod is, and whom it trusts.
#[derive(Debug)]
pub struct Identity {
    pub pair: KeyPair,
    pub roots: RootCertStore,
    pub bundle: Vec<(CertificateDer<'static>, Certificate)>,
}

/// A certificate chain and the key that belongs to it.
#[derive(Debug)]
pub struct KeyPair {
    pub certified: Arc<CertifiedKey>,
    pub leaf: Certificate,
}

impl Identity {
    pub fn read(files: &IdentityFiles) -> Result<[IdentityFile; 3], IdentityError> {
        Ok([
            IdentityFile::read("--cacert", &files.cacert)?,
            IdentityFile::read("--cert", &files.cert)?,
            IdentityFile::read("--key", &files.key)?,
        ])
    }

    pub fn parse([cacert, cert, key]: &[IdentityFile; 3]) -> Result<Self, IdentityError> {
        let bundle = cacert.certificates()?;
        let mut roots = RootCertStore::empty();
        // rustls lets every root sign. Any other certificate here vouches for itself alone.
        roots.add_parsable_certificates(bundle.iter().filter(|(_, root)| root.may_sign).map(|(der, _)| der.clone()));
        Ok(Self { pair: KeyPair::parse(cert, key)?, roots, bundle })
    }

    /// When the bundle's last certificate expires: during a CA's rotation, the old one may lapse.
    pub fn ca_expiry(&self) -> i64 {
        self.bundle.iter().map(|(_, certificate)| certificate.not_after).max().unwrap_or(0)
    }

    /// What etcd will hold against the client certificate, though it can be loaded.
    pub fn warnings(&self) -> Vec<(String, &'static str)> {
        let leaf = &self.pair.leaf;
        let dates = leaf.date_problem().map(|problem| (format!("the client certificate {problem}"), "renew it"));
        let usage = (!leaf.client_auth).then(|| {
            ("the client certificate lacks the clientAuth key usage".to_owned(), "issue it again with clientAuth")
        });
        dates.into_iter().chain(usage).collect()
    }
}

impl KeyPair {
    pub fn parse(cert: &IdentityFile, key: &IdentityFile) -> Result<Self, IdentityError> {
        let mut chain = cert.certificates()?;
        let signer = rustls::crypto::aws_lc_rs::sign::any_supported_type(&key.private_key()?).map_err(|_| {
            let cause = match chain[0].1.rsa_bits {
                Some(bits @ ..MIN_RSA_BITS) => format!("RSA-{bits} is too weak"),
                _ => "the key is damaged, or of a kind that TLS cannot use".to_owned(),
            };
            key.error(cause, "use RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519")
        })?;
        // Matched here because rustls's own check refuses X.509 v1, which Go accepts.
        let public_key = signer.public_key();
        let Some(position) = chain.iter().position(|(_, link)| Some(&*link.public_key) == public_key.as_deref()) else {
            let cause = format!("the key does not match the certificate in {:?}", cert.path());
            return Err(key.error(
                cause,
                "use the key that the certificate was issued for, and check whether any arguments are swapped",
            ));
        };
        chain[..=position].rotate_right(1);
        let leaf = chain[0].1.clone();
        let certified = CertifiedKey::new(chain.into_iter().map(|(der, _)| der).collect(), signer);
        Ok(Self { certified: Arc::new(certified), leaf })
    }
}

#[cfg(test)]
impl Identity {
    pub fn self_signed() -> Self {
        let made = rcgen::generate_simple_self_signed([]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
        Self::parse(&[(); 3].map(|()| IdentityFile::read("", file.path()).unwrap())).unwrap()
    }
}
