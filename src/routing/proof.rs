//! Whether a certificate alone proves a name that an app gave.

use crate::net::with_short_form;
use crate::pki::Certificate;

/// It is valid for the name, or for a host directly beneath it, as a headless Service's members are.
pub fn proves(certificate: &Certificate, name: &str) -> bool {
    with_short_form(name).any(|name| {
        certificate.is_valid_for(name)
            || certificate.hosts().any(|own| own.split_once('.').is_some_and(|(_, parent)| parent == name))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_headless_services_name_is_proved_by_its_members_and_no_other_name_is() {
        for own in ["*.etcd.db.svc", "etcd-0.etcd.db.svc"] {
            let certificate = Certificate::for_names(&[own]);
            for name in ["etcd.db.svc", "etcd.db.svc.cluster.local", "etcd-0.etcd.db.svc.cluster.local"] {
                assert!(proves(&certificate, name), "{own} {name}");
            }
            for name in ["db.svc", "etcd.other.svc", "other.db.svc", "a.etcd-0.etcd.db.svc", "etcd"] {
                assert!(!proves(&certificate, name), "{own} {name}");
            }
        }
    }
}
