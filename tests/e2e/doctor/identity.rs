//! Faults in the pod's own files.

use super::doctor;
use crate::lab::{Ca, Lab, Leaf, sh};

#[test]
fn files_that_cannot_be_loaded() {
    let lab = Lab::new();
    lab.ca.issue("other", Leaf::client("other"));
    for (flags, cause) in [
        ("--key other.key", "the key does not match"),
        ("--cert missing.crt", "no such file"),
        ("--cacert other.key", "holds a private key and no certificate"),
    ] {
        let report = doctor(&format!("--endpoints $M0 {flags}"));
        report.raises(&["fail identity_unusable"]).says("fail identity files", cause).says("not_checked members", "");
    }
    let key = crate::lab::read("other.key");
    assert!(!sh("etcd-sidecar doctor --cert other.key").fails().contains(key.lines().nth(1).unwrap()));
}

#[test]
fn certificates_that_etcd_refuses_or_soon_will() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let doctor = || doctor("--endpoints $M0");

    lab.ca.issue("tls/tls", Leaf::client("app").valid_for_days(-1));
    doctor().raises(&["fail client_cert_expired"]).says("fail identity dates", "expired on").says("fail tls", "");

    lab.ca.issue("tls/tls", Leaf::client("app").valid_for_days(1));
    doctor().raises(&["warn expires_soon"]).says("warn identity dates", "valid until");

    lab.ca.issue("tls/tls", Leaf::client("app").only_server_auth());
    doctor().raises(&["fail client_cert_usage", "fail client_cert_rejected"]).says("fail tls", "lacks the clientAuth");

    // Even where etcd sends one alert for every fault, the chain names this one.
    Ca::new("stranger").issue("tls/tls", Leaf::client("app"));
    doctor().says("fail identity chain client_cert_untrusted", "CN=stranger").says("fail tls", "client_cert_");
}

#[test]
fn a_ca_of_their_own_for_clients_is_no_fault() {
    let lab = Lab::new();
    Ca::new("clients").issue("tls/tls", Leaf::client("app"));
    sh("cat ca.crt clients.crt >both.crt").ok();
    let plan = crate::lab::ClusterPlan { size: 1, flags: "--trusted-ca-file both.crt", ..Default::default() };
    let _cluster = lab.cluster_with(plan);
    doctor("--endpoints $M0").raises(&[]).says("ok identity chain", "the members accept it");
}

#[test]
fn a_ca_that_has_expired() {
    let lab = Lab::new();
    lab.ca.issue("old", Leaf::client("old CA").valid_for_days(-1));
    doctor("--cacert old.crt").raises(&["warn ca_expired", "fail no_endpoints"]).says("not_checked identity chain", "");
}

#[test]
fn a_revoked_certificate() {
    let lab = Lab::new();
    let settings = "database=index\ndefault_md=sha256\ndefault_crl_days=1\ncertificate=ca.crt\nprivate_key=ca.key";
    crate::lab::write("ca.cnf", format!("[ca]\ndefault_ca=lab\n[lab]\n{settings}"));
    sh("touch index; openssl ca -config ca.cnf -revoke tls/tls.crt; openssl ca -config ca.cnf -gencrl -out crl").ok();
    let _cluster =
        lab.cluster_with(crate::lab::ClusterPlan { size: 1, flags: "--client-crl-file crl", ..Default::default() });
    doctor("--endpoints $M0").raises(&["fail closed_after_handshake"]);
}
