//! Each way for TLS to fail gets its own reason, and the app gets a reset.

use std::io::{ErrorKind, Write};

use crate::lab::{Ca, ClusterPlan, Lab, Leaf, Sidecar, TLS12, TLS13, exchange, http_get, sh, write};

const MEMBER: &str = "10.79.0.10:2379";

/// Returns the log line.
#[track_caller]
fn assert_fails_as(sidecar: &Sidecar, address: &str, reason: &str) -> String {
    for _ in 0..2 {
        assert_eq!(http_get(address, "/health").unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
    sidecar.expect(&format!("tls_errors_total address={address} reason={reason}"), 2);
    sidecar.expect(&format!("tls_errors_total address={address}"), 2);
    let lines: Vec<_> = sidecar.output().lines().filter(|line| line.contains(reason)).map(str::to_owned).collect();
    assert!(lines.len() == 1 && lines[0].contains("fix="), "{lines:?}");
    lines[0].clone()
}

#[test]
fn faults_of_the_servers_certificate() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    // etcd reads its certificate again for every handshake.
    Ca::new("stranger").issue("etcd-0", Leaf::server(&["10.79.0.10"]));
    assert_fails_as(&lab.sidecar(""), MEMBER, "server_untrusted");
    lab.ca.issue("etcd-0", Leaf::server(&["10.79.0.10"]).valid_for_days(-1));
    assert_fails_as(&lab.sidecar(""), MEMBER, "server_expired");
    lab.ca.issue("etcd-0", Leaf::client("not a server"));
    assert_fails_as(&lab.sidecar(""), MEMBER, "server_cert_invalid");
}

#[test]
fn faults_of_the_clients_certificate() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    lab.ca.issue("tls/tls", Leaf::client("app").valid_for_days(-1));
    let sidecar = lab.sidecar("");
    sidecar.wait_for("CN=app\" expired on");
    assert_fails_as(&sidecar, MEMBER, "client_cert_expired");
    drop(sidecar);

    lab.ca.issue("tls/tls", Leaf::client("app").only_server_auth());
    let sidecar = lab.sidecar("");
    sidecar.wait_for("CN=app\" lacks the clientAuth key usage");
    assert!(assert_fails_as(&sidecar, MEMBER, "client_cert_rejected").contains("lacks the clientAuth"));
    drop(sidecar);

    // Builds of etcd on an old Go send one alert for every fault.
    let old_go = sh("etcd --version").ok().contains("go1.19");
    Ca::new("stranger").issue("tls/tls", Leaf::client("app"));
    assert_fails_as(&lab.sidecar(""), MEMBER, if old_go { "client_cert_rejected" } else { "client_cert_untrusted" });
}

#[test]
fn an_alert_is_counted_whether_it_comes_in_the_handshake_or_after() {
    alerts_are_counted("--ktls=off");
}

pub fn alerts_are_counted(flags: &str) {
    let lab = Lab::new();
    let servers = [TLS12, TLS13].map(|suite| lab.tls_server(suite, |_| {}));
    Ca::new("stranger").issue("tls/tls", Leaf::client("app"));
    let sidecar = lab.sidecar(flags);
    for server in servers {
        assert_eq!(exchange(&server, b"hello").unwrap_err().kind(), ErrorKind::ConnectionReset);
        sidecar.expect(&format!("tls_errors_total address={server} reason=client_cert_untrusted"), 1);
    }
}

#[test]
fn a_revoked_certificate_is_closed_after_the_handshake() {
    let lab = Lab::new();
    write(
        "ca.cnf",
        "[ca]\ndefault_ca=lab\n[lab]\ndatabase=index\ndefault_md=sha256\ndefault_crl_days=1\ncertificate=ca.crt\nprivate_key=ca.key",
    );
    sh("touch index; openssl ca -config ca.cnf -revoke tls/tls.crt; openssl ca -config ca.cnf -gencrl -out revoked.crl").ok();
    let _cluster =
        lab.cluster_with(ClusterPlan { size: 1, flags: "--client-crl-file revoked.crl", ..ClusterPlan::default() });
    assert_fails_as(&lab.sidecar(""), MEMBER, "closed_after_handshake");
}

#[test]
fn a_plaintext_server_is_never_sent_plaintext() {
    let lab = Lab::new();
    let url = "http://10.79.0.200:2379";
    let etcd = lab.outside(|| {
        crate::lab::spawn(&format!("etcd --logger zap --listen-client-urls {url} --advertise-client-urls {url}"))
    });
    etcd.wait_for("serving client traffic");
    assert_fails_as(&lab.sidecar(""), "10.79.0.200:2379", "server_not_tls");
}

#[test]
fn a_server_that_never_finishes_the_handshake_times_out() {
    let lab = Lab::new();
    let _silent = lab.listen(2379);
    assert_fails_as(&lab.sidecar("--connect-timeout=200ms"), "10.79.0.200:2379", "handshake_timeout");
}

#[test]
fn a_server_with_no_cipher_in_common_is_incompatible() {
    let lab = Lab::new();
    let server = crate::lab::spawn;
    lab.ca.issue("old", Leaf::server(&["10.79.0.200"]));
    let old = lab.outside(|| server("openssl s_server -www -accept 10.79.0.200:2379 -cert old.crt -key old.key -tls1_2 -cipher ECDHE-ECDSA-AES128-SHA"));
    old.wait_for("ACCEPT");
    assert_fails_as(&lab.sidecar(""), "10.79.0.200:2379", "incompatible");
}

#[test]
fn a_record_that_was_tampered_with_is_a_protocol_error() {
    tampering_is_noticed("--ktls=off");
}

pub fn tampering_is_noticed(flags: &str) {
    let lab = Lab::new();
    let server = lab.tls_server(TLS13, |stream| {
        _ = stream.write_all(b"genuine");
        _ = stream.sock.write_all(&[&[23, 3, 3, 0, 40][..], &[7; 40]].concat());
    });
    let sidecar = lab.sidecar(flags);
    assert_eq!(exchange(&server, b"hello").unwrap_err().kind(), ErrorKind::ConnectionReset);
    sidecar.expect("tls_errors_total reason=protocol_error", 1);
}

#[test]
fn a_member_that_dies_in_the_handshake_is_not_said_to_lack_tls() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    cluster.freeze(0);
    let _app = crate::lab::spawn("curl -s $M0/health");
    crate::lab::eventually(|| lab.outside(|| sh("ss -Htn state established sport = :2379 | grep '^[1-9]'").result()));
    cluster.members[0].kill();
    sidecar.expect_some("connect_errors_total reason=refused");
    sidecar.expect("tls_errors_total", 0);
}
