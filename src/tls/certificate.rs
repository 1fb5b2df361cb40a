//! What a certificate says about itself.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use x509_parser::extensions::GeneralName;
use x509_parser::prelude::{FromDer, X509Certificate, X509Version};
use x509_parser::public_key::PublicKey;

#[derive(Clone, Debug)]
pub struct Certificate {
    pub subject: String,
    pub issuer: String,
    pub common_name: Option<String>,
    pub not_before: i64,
    pub not_after: i64,
    /// True also where no extended key usage limits it.
    pub client_auth: bool,
    pub server_auth: bool,
    pub dns_names: Vec<String>,
    pub ip_addresses: Vec<IpAddr>,
    /// Tells certificates apart within this process.
    pub fingerprint: u64,
    /// As in Go: it has CA:TRUE, or is too old a version to say.
    pub(super) may_sign: bool,
    pub(super) rsa_bits: Option<usize>,
    pub(super) public_key: Vec<u8>,
    /// How much of the input was the certificate: OpenSSL's `TRUSTED CERTIFICATE` appends more.
    pub(super) length: usize,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Option<Self> {
        let (rest, x509) = X509Certificate::from_der(der).ok()?;
        let usage = x509.extended_key_usage().ok()?.map(|extension| extension.value);
        let (mut dns_names, mut ip_addresses) = (Vec::new(), Vec::new());
        for name in x509.subject_alternative_name().ok()?.iter().flat_map(|names| &names.value.general_names) {
            match *name {
                GeneralName::DNSName(name) => dns_names.push(name.to_ascii_lowercase()),
                GeneralName::IPAddress(bytes) => ip_addresses.extend(
                    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)),
                ),
                _ => {}
            }
        }
        // Of several, Go takes the last.
        let common_name = x509.subject().iter_common_name().last().and_then(|name| name.as_str().ok());
        Some(Self {
            subject: x509.subject().to_string(),
            issuer: x509.issuer().to_string(),
            common_name: common_name.filter(|name| !name.is_empty()).map(str::to_owned),
            not_before: x509.validity().not_before.timestamp(),
            not_after: x509.validity().not_after.timestamp(),
            client_auth: usage.is_none_or(|usage| usage.any || usage.client_auth),
            server_auth: usage.is_none_or(|usage| usage.any || usage.server_auth),
            dns_names,
            ip_addresses,
            fingerprint: BuildHasherDefault::<DefaultHasher>::default().hash_one(der),
            may_sign: x509.is_ca() || x509.version() == X509Version::V1,
            rsa_bits: match x509.public_key().parsed() {
                Ok(PublicKey::RSA(key)) => Some(key.modulus.iter().skip_while(|byte| **byte == 0).count() * 8),
                _ => None,
            },
            public_key: x509.public_key().raw.to_vec(),
            length: der.len() - rest.len(),
        })
    }

    /// Says so, if now is outside its dates.
    pub fn date_problem(&self) -> Option<String> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64);
        if now > self.not_after {
            return Some(format!("expired on {}", format_time(self.not_after)));
        }
        (now < self.not_before).then(|| format!("is not valid before {}", format_time(self.not_before)))
    }

    /// Its subject alternative names.
    pub fn names(&self) -> Vec<String> {
        self.dns_names.iter().cloned().chain(self.ip_addresses.iter().map(IpAddr::to_string)).collect()
    }
}

pub fn format_time(unix: i64) -> String {
    const END_OF_9999: i64 = 253_402_300_799;
    let time = UNIX_EPOCH + Duration::from_secs(unix.clamp(0, END_OF_9999) as u64);
    humantime::format_rfc3339_seconds(time).to_string()
}
