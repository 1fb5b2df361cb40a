//! The fields of an X.509 certificate that the sidecar uses.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use x509_parser::asn1_rs::{Any, Class, Tag};
use x509_parser::extensions::GeneralName;
use x509_parser::prelude::{FromDer, X509Certificate, X509Version};

use super::algorithms::{unsupported_key, unsupported_signature};

/// The extensions under 2.5.29 that Go lets be critical.
const UNDERSTOOD: [&str; 12] = ["14", "15", "17", "19", "30", "31", "32", "33", "35", "36", "37", "54"];

#[derive(Clone, Debug)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    pub subject: String,
    pub issuer: String,
    pub common_name: Option<String>,
    pub not_before: i64,
    pub not_after: i64,
    /// Also true if it has no extended key usage extension.
    pub client_auth: bool,
    pub server_auth: bool,
    /// Its file marks it as not trusted for servers, as `openssl x509 -addreject serverAuth` does.
    pub is_distrusted: bool,
    pub dns_names: Vec<String>,
    pub ip_addresses: Vec<IpAddr>,
    pub uris: Vec<String>,
    /// Its remaining subject alternative names, each with its type.
    pub(super) other_names: Vec<String>,
    /// Tells certificates apart within this process.
    pub fingerprint: u64,
    pub(super) is_ca: bool,
    /// X.509 v1, which has no CA flag. As in Go, it may still be a root.
    pub(super) is_v1: bool,
    /// Also true if it has no key usage extension.
    pub(super) key_cert_sign: bool,
    pub(super) max_path_length: Option<u32>,
    pub(super) unknown_critical_extension: Option<String>,
    /// The name of its signature algorithm, if that is weak or unknown.
    pub(super) unsupported_signature: Option<&'static str>,
    /// A description of its key, if that is weak or unknown.
    pub(super) unsupported_key: Option<String>,
    pub public_key: SubjectPublicKeyInfoDer<'static>,
}

impl Certificate {
    /// OpenSSL's `TRUSTED CERTIFICATE` has trust settings after the certificate. They are left out of `der`.
    pub fn parse(der: &[u8]) -> Option<Self> {
        let (rest, x509) = X509Certificate::from_der(der).ok()?;
        let der = &der[..der.len() - rest.len()];
        let usage = x509.extended_key_usage().ok()?.map(|extension| extension.value);
        let mut dns_names = Vec::new();
        let mut ip_addresses = Vec::new();
        let mut uris = Vec::new();
        let mut other_names = Vec::new();
        for name in x509.subject_alternative_name().ok()?.iter().flat_map(|names| &names.value.general_names) {
            match *name {
                GeneralName::DNSName(name) => dns_names.push(name.to_ascii_lowercase()),
                GeneralName::IPAddress(bytes) => ip_addresses.extend(
                    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)),
                ),
                GeneralName::URI(uri) => uris.push(uri.to_owned()),
                GeneralName::RFC822Name(address) => other_names.push(format!("email:{address}")),
                _ => other_names.push("a name of another type".to_owned()),
            }
        }
        // Of several, Go takes the last.
        let common_name = x509.subject().iter_common_name().last().and_then(|name| name.as_str().ok());
        let critical = x509.extensions().iter().filter(|extension| extension.critical);
        let is_understood = |oid: &String| oid.strip_prefix("2.5.29.").is_some_and(|last| UNDERSTOOD.contains(&last));
        Some(Self {
            der: der.to_vec().into(),
            subject: x509.subject().to_string(),
            issuer: x509.issuer().to_string(),
            common_name: common_name.filter(|name| !name.is_empty()).map(str::to_owned),
            not_before: x509.validity().not_before.timestamp(),
            not_after: x509.validity().not_after.timestamp(),
            client_auth: usage.is_none_or(|usage| usage.any || usage.client_auth),
            server_auth: usage.is_none_or(|usage| usage.any || usage.server_auth),
            is_distrusted: !rest.is_empty() && trusts_servers(rest) != Some(true),
            dns_names,
            ip_addresses,
            uris,
            other_names,
            fingerprint: BuildHasherDefault::<DefaultHasher>::default().hash_one(der),
            is_ca: x509.is_ca(),
            is_v1: x509.version() == X509Version::V1,
            key_cert_sign: x509.key_usage().ok().flatten().is_none_or(|usage| usage.value.key_cert_sign()),
            max_path_length: x509
                .basic_constraints()
                .ok()
                .flatten()
                .and_then(|limits| limits.value.path_len_constraint),
            unknown_critical_extension: critical
                .map(|extension| extension.oid.to_id_string())
                .find(|oid| !is_understood(oid)),
            unsupported_signature: unsupported_signature(&x509.signature_algorithm),
            unsupported_key: unsupported_key(x509.public_key()),
            public_key: x509.public_key().raw.to_vec().into(),
        })
    }

    /// A message, if it has expired or is not valid yet.
    pub fn date_problem(&self) -> Option<String> {
        let now = unix_now();
        if now > self.not_after {
            return Some(format!("expired on {}", format_time(self.not_after)));
        }
        (now < self.not_before).then(|| format!("is not valid before {}", format_time(self.not_before)))
    }

    /// Its subject alternative names, each with its type.
    pub fn names(&self) -> String {
        let dns = self.dns_names.iter().map(|name| format!("DNS:{name}"));
        let ips = self.ip_addresses.iter().map(|ip| format!("IP:{ip}"));
        let uris = self.uris.iter().map(|uri| format!("URI:{uri}"));
        let names: Vec<_> = dns.chain(ips).chain(uris).chain(self.other_names.clone()).collect();
        if names.is_empty() { "no subject alternative name".to_owned() } else { names.join(", ") }
    }

    /// Its subject and its issuer.
    pub fn title(&self) -> String {
        format!("{:?}, issued by {:?}", self.subject, self.issuer)
    }

    /// As in Go: an address matches only an IP entry, and `*` is one whole label, before any number of others.
    pub fn is_valid_for(&self, host: &str) -> bool {
        if let Ok(ip) = host.parse::<IpAddr>() {
            return self.has_address(ip);
        }
        let host = normalized(host);
        self.dns_names.iter().any(|name| name_matches(name, &host))
    }

    /// As in OpenSSL, which falls back on the CN if there is no DNS name. Go never does.
    pub fn common_name_stands_for(&self, host: &str) -> bool {
        let Some(common_name) = &self.common_name else { return false };
        self.dns_names.is_empty() && name_matches(&common_name.to_ascii_lowercase(), &normalized(host))
    }

    pub fn has_address(&self, ip: IpAddr) -> bool {
        self.ip_addresses.iter().any(|own| own.to_canonical() == ip.to_canonical())
    }
}

impl Certificate {
    /// Whether both are for the same server: one has all the DNS names of the other, as after a renewal. Without a
    /// DNS name, URIs are compared. IP addresses get reused, so they come last.
    pub fn is_like(&self, other: &Self) -> bool {
        let within = |one: &Self, other: &Self| one.hosts().all(|name| other.dns_names.contains(name));
        match self.hosts().next().and(other.hosts().next()) {
            _ if self.fingerprint == other.fingerprint => true,
            Some(_) => within(self, other) || within(other, self),
            None if !self.uris.is_empty() && !other.uris.is_empty() => self.uris == other.uris,
            None => self.ip_addresses.iter().any(|ip| !ip.is_loopback() && other.ip_addresses.contains(ip)),
        }
    }

    /// Its DNS names, except `localhost`, which any server may have.
    pub fn hosts(&self) -> impl Iterator<Item = &String> {
        self.dns_names.iter().filter(|name| *name != "localhost")
    }
}

#[cfg(test)]
impl Certificate {
    pub fn for_names(names: &[&str]) -> Self {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        Self::parse(rcgen::generate_simple_self_signed(names).unwrap().cert.der()).unwrap()
    }
}

fn normalized(host: &str) -> String {
    host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase()
}

/// Both are in lower case.
fn name_matches(name: &str, host: &str) -> bool {
    let Some(wildcard) = name.strip_prefix("*.") else { return !host.is_empty() && name == host };
    host.split_once('.').is_some_and(|(first, parent)| !first.is_empty() && !parent.is_empty() && parent == wildcard)
}

/// Reads OpenSSL's `X509_CERT_AUX`: a sequence of an optional list of trusted purposes, an optional list of
/// rejected ones with the tag 0, and other fields.
fn trusts_servers(settings: &[u8]) -> Option<bool> {
    /// serverAuth and anyExtendedKeyUsage.
    const PURPOSES: [&[u8]; 2] = [&[0x2b, 6, 1, 5, 5, 7, 3, 1], &[0x55, 0x1d, 0x25, 0]];
    fn items(mut der: &[u8]) -> Option<Vec<Any<'_>>> {
        let mut items = Vec::new();
        while !der.is_empty() {
            let (rest, item) = Any::from_der(der).ok()?;
            items.push(item);
            der = rest;
        }
        Some(items)
    }
    let has_servers = |list: &Any<'_>| Some(items(list.data)?.iter().any(|purpose| PURPOSES.contains(&purpose.data)));
    for field in items(Any::from_der(settings).ok()?.1.data)? {
        match (field.class(), field.tag()) {
            (Class::Universal, Tag::Sequence) if !has_servers(&field)? => return Some(false),
            (Class::ContextSpecific, Tag(0)) if has_servers(&field)? => return Some(false),
            _ => {}
        }
    }
    Some(true)
}

pub fn unix_now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64)
}

pub fn format_time(unix: i64) -> String {
    const END_OF_9999: i64 = 253_402_300_799;
    let time = UNIX_EPOCH + Duration::from_secs(unix.clamp(0, END_OF_9999) as u64);
    humantime::format_rfc3339_seconds(time).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renewed_certificate_is_like_the_old_one_and_another_servers_is_not() {
        let are_alike = |one: &str, other: &str| {
            let [one, other] = [one, other].map(|names| Certificate::for_names(&Vec::from_iter(names.split(' '))));
            one.is_like(&other)
        };
        assert!(are_alike("a 10.0.0.1", "a 10.0.0.2") && are_alike("a", "a b") && are_alike("10.0.0.1", "a 10.0.0.1"));
        assert!(!are_alike("etcd etcd.one", "etcd etcd.two") && !are_alike("a 10.0.0.1", "b 10.0.0.1"));
        assert!(!are_alike("localhost 127.0.0.1 10.0.0.1", "localhost 127.0.0.1 10.0.0.2"));
    }

    #[test]
    fn a_wildcard_is_one_whole_label_and_an_address_needs_an_ip_entry() {
        let mut certificate = Certificate::for_names(&["*.etcd", "e*.lab", "*", "A.b", "10.0.0.1"]);
        certificate.dns_names.push("10.0.0.2".into());
        for host in ["a.etcd", "A.ETCD.", "a.b", "10.0.0.1", "::ffff:10.0.0.1"] {
            assert!(certificate.is_valid_for(host), "{host}");
        }
        for host in ["etcd", ".etcd", "a.b.etcd", "etcd.lab", "a", "", "10.0.0.2"] {
            assert!(!certificate.is_valid_for(host), "{host}");
        }
    }
}
