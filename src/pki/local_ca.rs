//! The pod's own CA, which signs the certificates that apps are shown.
//!
//! It is kept in `app-ca.json`, as `{"version": 1, "certificate": PEM, "key": PEM}` with a P-256 key. A file that is
//! damaged or has an unknown version is renamed to `app-ca.json.damaged-N`.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{LeafKey, LeafNames};
use crate::state::{self, Loaded, StateError};

const FILE: &str = "app-ca.json";
const VERSION: u64 = 1;
const OWNER_ONLY: u32 = 0o600;
/// Long, because apps read their CA file once and would never see a renewed CA.
const CA_LIFETIME: Duration = Duration::days(30 * 365);
const LEAF_LIFETIME: Duration = Duration::days(30);
/// Keeps certificates valid if the clock is set back.
const BACKDATING: Duration = Duration::days(7);

pub struct LocalCa {
    pub certificate_pem: String,
    issuer: Issuer<'static, KeyPair>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u64,
    certificate: String,
    key: String,
}

#[derive(Debug, thiserror::Error)]
enum Damage {
    #[error(transparent)]
    Format(#[from] state::FormatError),
    #[error("its key cannot be read")]
    Key,
    #[error("it holds no certificate")]
    NoCertificate,
    #[error("its certificate was not signed with its key")]
    Mismatch,
    #[error(transparent)]
    Issuer(#[from] rcgen::Error),
}

impl LocalCa {
    /// Loads the CA from `directory`, or creates one if the file is missing or damaged.
    pub fn open(directory: &Path) -> Result<Self, StateError> {
        Self::open_file(&directory.join(FILE)).map_err(|source| StateError { directory: directory.to_owned(), source })
    }

    pub fn issue(&self, names: LeafNames, key: &LeafKey) -> Result<CertifiedKey, rcgen::Error> {
        let mut params = params(names.subject, LEAF_LIFETIME);
        params.subject_alt_names = names.alternatives;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(CertifiedKey::new(vec![params.signed_by(&key.pair, &self.issuer)?.into()], key.signer.clone()))
    }

    fn open_file(path: &Path) -> io::Result<Self> {
        match state::load(path, Self::parse)? {
            Loaded::Whole(ca) => {
                // A pod's fsGroup makes the files in its volumes readable by the group.
                fs::set_permissions(path, Permissions::from_mode(OWNER_ONLY))?;
                return Ok(ca);
            }
            Loaded::Damaged { problem, moved_to } => tracing::error!(
                problem,
                ?moved_to,
                "the CA for apps is damaged, so a new one is made; apps that use https:// must be restarted, to read it"
            ),
            Loaded::Missing => {}
        }
        let bytes = serde_json::to_vec_pretty(&generate().map_err(io::Error::other)?)?;
        state::replace(path, &bytes, OWNER_ONLY)?;
        Self::parse(&bytes).map_err(io::Error::other)
    }

    fn parse(bytes: &[u8]) -> Result<Self, Damage> {
        let Contents { certificate, key, .. } = state::parse_versioned(bytes, VERSION)?;
        let key = KeyPair::from_pem(&key).map_err(|_| Damage::Key)?;
        let der = CertificateDer::from_pem_slice(certificate.as_bytes()).map_err(|_| Damage::NoCertificate)?;
        let is_whole = X509Certificate::from_der(&der).is_ok_and(|(_, own)| {
            own.public_key().raw == key.subject_public_key_info() && own.verify_signature(None).is_ok()
        });
        if !is_whole {
            return Err(Damage::Mismatch);
        }
        Ok(Self { issuer: Issuer::from_ca_cert_der(&der, key)?, certificate_pem: certificate })
    }
}

fn generate() -> Result<Contents, rcgen::Error> {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, format!("etcd-sidecar local CA {:08x}", fastrand::u32(..)));
    let mut params = params(subject, CA_LIFETIME);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let key = KeyPair::generate()?;
    Ok(Contents { version: VERSION, certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
}

fn params(subject: DistinguishedName, lifetime: Duration) -> CertificateParams {
    let (mut params, now) = (CertificateParams::default(), OffsetDateTime::now_utc());
    params.distinguished_name = subject;
    params.serial_number = Some(fastrand::u64(1..).into());
    (params.not_before, params.not_after) = (now - BACKDATING, now + lifetime);
    params
}
