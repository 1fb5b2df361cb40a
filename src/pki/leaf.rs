//! What goes into a certificate that an app is shown: the member's names, and a key of the sidecar's.

use std::net::IpAddr;
use std::sync::Arc;

use rcgen::{DistinguishedName, DnType, KeyPair, SanType, SignatureAlgorithm};
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::SigningKey;
use x509_parser::extensions::GeneralName;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::Certificate;

/// All leaves of one algorithm share a key, and it is never stored.
pub struct LeafKey {
    pub(super) pair: KeyPair,
    pub(super) signer: Arc<dyn SigningKey>,
}

/// Whatever name an app checks in the member's own certificate is here too.
pub struct LeafNames {
    pub(super) subject: DistinguishedName,
    pub(super) alternatives: Vec<SanType>,
}

impl LeafKey {
    pub fn generate(algorithm: &'static SignatureAlgorithm) -> Result<Self, rustls::Error> {
        let pair = KeyPair::generate_for(algorithm).map_err(|error| rustls::Error::General(error.to_string()))?;
        let signer = any_supported_type(&PrivatePkcs8KeyDer::from(pair.serialize_der()).into())?;
        Ok(Self { pair, signer })
    }
}

impl LeafNames {
    /// The member's subject and alternative names, and the address that the app dialled.
    pub fn of(member: &Certificate, dialled: IpAddr) -> Self {
        let mut hosts: Vec<_> = member.dns_names.iter().map(String::as_str).collect();
        if dialled.is_loopback() {
            // Some clients check the CN, but only in a certificate that has no DNS name.
            hosts.extend(member.common_name.as_deref().filter(|_| member.dns_names.is_empty()));
            hosts.push("localhost");
        }
        let mut all: Vec<_> = hosts.into_iter().filter_map(|name| name.try_into().ok().map(SanType::DnsName)).collect();
        all.extend(member.ip_addresses.iter().chain([&dialled]).copied().map(SanType::IpAddress));

        let mut subject = DistinguishedName::new();
        if let Ok((_, x509)) = X509Certificate::from_der(&member.der) {
            for attribute in x509.subject().iter_attributes() {
                if let (Some(oid), Ok(text)) = (attribute.attr_type().iter(), attribute.as_str()) {
                    subject.push(DnType::from_oid(&Vec::from_iter(oid)), text);
                }
            }
            let own = x509.subject_alternative_name().ok().flatten();
            all.extend(own.iter().flat_map(|own| &own.value.general_names).filter_map(|name| match *name {
                GeneralName::URI(uri) => uri.try_into().ok().map(SanType::URI),
                GeneralName::RFC822Name(address) => address.try_into().ok().map(SanType::Rfc822Name),
                _ => None,
            }));
        }
        let is_first = |(position, name): &(usize, &SanType)| !all[..*position].contains(name);
        Self { subject, alternatives: all.iter().enumerate().filter(is_first).map(|(_, name)| name.clone()).collect() }
    }
}
