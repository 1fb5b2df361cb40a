//! Certificates, made anew for every test.

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
};
use time::{Duration, OffsetDateTime};

use super::write;

pub struct Ca(Issuer<'static, KeyPair>);

pub struct Leaf(CertificateParams);

impl Ca {
    /// Writes `NAME.crt` and `NAME.key`.
    pub fn new(name: &str) -> Self {
        let Leaf(mut params) = Leaf::new(name, &[], Vec::new()).valid_for_days(365);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate().unwrap();
        write(&format!("{name}.crt"), params.self_signed(&key).unwrap().pem());
        write(&format!("{name}.key"), key.serialize_pem());
        Self(Issuer::new(params, key))
    }

    /// Writes `NAME.crt` and `NAME.key`.
    pub fn issue(&self, name: &str, Leaf(params): Leaf) {
        let key = KeyPair::generate().unwrap();
        write(&format!("{name}.crt"), params.signed_by(&key, &self.0).unwrap().pem());
        write(&format!("{name}.key"), key.serialize_pem());
    }
}

impl Leaf {
    /// An empty `common_name` leaves the CN out.
    pub fn client(common_name: &str) -> Self {
        Self::new(common_name, &[], vec![ExtendedKeyUsagePurpose::ClientAuth])
    }

    /// With clientAuth too, since etcd's JSON gateway dials its own member.
    pub fn server(names: &[&str]) -> Self {
        Self::new("member", names, vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth])
    }

    pub fn with_uri(mut self, uri: &str) -> Self {
        self.0.subject_alt_names.push(rcgen::SanType::URI(uri.try_into().unwrap()));
        self
    }

    pub fn only_server_auth(mut self) -> Self {
        self.0.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        self
    }

    /// Negative for one that has expired.
    pub fn valid_for_days(self, days: i64) -> Self {
        self.valid_for_seconds(days * 86_400)
    }

    pub fn valid_for_seconds(mut self, seconds: i64) -> Self {
        self.0.not_after = OffsetDateTime::now_utc() + Duration::seconds(seconds);
        self
    }

    fn new(common_name: &str, names: &[&str], usages: Vec<ExtendedKeyUsagePurpose>) -> Self {
        let mut params = CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "lab");
        if !common_name.is_empty() {
            params.distinguished_name.push(DnType::CommonName, common_name);
        }
        params.extended_key_usages = usages;
        params.not_before = OffsetDateTime::now_utc() - Duration::days(10);
        Self(params).valid_for_days(30)
    }
}
