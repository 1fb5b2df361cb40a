//! Apps that stay on `https://`, with no client certificate.

use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use crate::aliases::distinct_members;
use crate::lab::{Ca, ClusterPlan, Lab, Leaf, Sidecar, TLS13, connect, eventually, read, sh, spawn, with_v2, write};

const NAMES: &str = "10.79.0.10 etcd-0.lab wrong.lab\n10.79.0.11 etcd-1.lab\n10.79.0.12 etcd-2.lab";
const ETCDCTL: &str = "etcdctl --cacert state/app-ca.crt";
const CURL: &str = "curl -fsS --cacert state/app-ca.crt";

pub fn terminating(lab: &Lab, flags: &str) -> Sidecar {
    sh("install -d -o 2379 state").ok();
    lab.sidecar(&format!("--app-tls=terminate --state-dir=state {flags}"))
}

/// With certificates that have no address.
fn named(size: usize) -> ClusterPlan {
    ClusterPlan { size, names: &["etcd-#.lab"], advertise: "https://etcd-#.lab:2379", ..Default::default() }
}

#[test]
fn the_members_handshake_ends_although_the_app_sends_no_request() {
    let lab = Lab::new();
    let server = lab.tls_server(TLS13, |stream| _ = stream.write_all(b"the member speaks first\n"));
    let _sidecar = terminating(&lab, "");
    spawn(&format!("openssl s_client -quiet -connect {server}")).wait_for("the member speaks first");
}

#[test]
fn every_client_works_by_name_and_by_address_beside_plaintext_apps() {
    let lab = Lab::new();
    lab.set_hosts(NAMES);
    let _cluster = lab.cluster_with(named(1));
    let sidecar = terminating(&lab, &with_v2("--endpoints=etcd-0.lab:2379"));
    for host in ["etcd-0.lab", "10.79.0.10"] {
        let url = format!("https://{host}:2379");
        sh(&format!("{ETCDCTL} --endpoints {url} put a b")).ok();
        sh(&format!("ETCDCTL_API=2 etcdctl --ca-file state/app-ca.crt --endpoints {url} ls")).ok();
        for (options, version) in [("--http1.1", "1.1"), ("--no-alpn", "1.1"), ("--http2", "2")] {
            for tls in ["--tls-max 1.2", "--tlsv1.3"] {
                let reply = sh(&format!("{CURL} {options} {tls} -w ' %{{http_version}}' {url}/version")).ok();
                assert!(reply.contains("etcdserver") && reply.ends_with(version), "{reply}");
            }
        }
        sh(&format!("python3 -c 'import etcd3; etcd3.client(\"{host}\", ca_cert=\"state/app-ca.crt\", timeout=9).put(\"a\", \"c\")'")).ok();
    }
    sh("etcdctl --endpoints $M0 put a d").ok();
    sidecar.expect("requests_total member=etcd-0 api=grpc method=Put code=OK", 5);
    sidecar.expect("request_duration_seconds_count member=etcd-0 method=/version", 12);
    sidecar.expect_some("requests_total member=etcd-0 api=v2 method=GET code=200");
    sidecar.expect("findings_total", 0);
    sidecar.expect("tls_errors_total", 0);
    assert!(sh("etcd-sidecar doctor --verbose").ok().contains("apps must trust /run/lab/state/app-ca.crt"));
    assert!(sh("etcd-sidecar doctor --verbose --endpoints $M0").ok().contains("the sidecar ended doctor's TLS"));
}

#[test]
fn large_values_and_member_lists_cross_both_ciphers_whole() {
    large_values_and_lists_arrive_whole(&Lab::new(), "--ktls=off");
}

pub fn large_values_and_lists_arrive_whole(lab: &Lab, flags: &str) -> Sidecar {
    let _cluster = lab.cluster(1);
    let sidecar = terminating(lab, flags);
    write("value", crate::lab::noise(1_400_000));
    let etcdctl = format!("{ETCDCTL} --command-timeout 60s --endpoints https://10.79.0.10:2379");
    sh(&format!("{etcdctl} put big <value; {etcdctl} get big --print-value-only | head -c -1 | cmp - value")).ok();
    assert!(sh(&format!("{etcdctl} member list")).ok().contains("https://10.79.0.10:2379"));
    assert!(sh("etcdctl --endpoints $M0 member list").ok().contains("http://10.79.0.10:2379"));
    sh(&format!("{CURL} --tls-max 1.2 https://10.79.0.10:2379/version")).ok();
    sidecar
}

#[test]
fn listeners_aliases_and_connect_lead_to_each_member() {
    let lab = Lab::new();
    lab.set_hosts(NAMES);
    let _cluster = lab.cluster_with(named(3));
    let sidecar = terminating(&lab, &with_v2("--http-proxy=10.79.0.200:3128"));
    assert_eq!(distinct_members(&format!("{ETCDCTL} --endpoints https://etcd-0.lab:2379")), 3);
    sh(&format!("https_proxy=http://10.79.0.200:3128 {CURL} https://etcd-1.lab:2379/health")).ok();
    sidecar.expect("requests_total member=etcd-1 method=/health", 1);
    sidecar.expect_some("findings_total kind=etcd_via_http_proxy");
    drop(sidecar);

    sh("etcd-sidecar init --remove").ok();
    let _sidecar = terminating(&lab, &with_v2("--no-capture --listen=127.0.0.1:2379 --endpoints=etcd-0.lab"));
    for host in ["localhost", "127.0.0.1"] {
        assert_eq!(distinct_members(&format!("{ETCDCTL} --endpoints https://{host}:2379")), 3);
    }
    assert_eq!(
        sh(&format!("{CURL} https://localhost:2379/v2/machines")).ok().matches("https://127.0.0.1:15").count(),
        3
    );
}

#[test]
fn an_app_fails_on_a_name_that_the_member_lacks_or_a_ca_that_it_does_not_trust() {
    let lab = Lab::new();
    lab.set_hosts(NAMES);
    let _cluster = lab.cluster_with(named(1));
    let sidecar = terminating(&lab, "--endpoints=etcd-0.lab");
    let shown =
        sh("openssl s_client -connect 10.79.0.10:2379 </dev/null | openssl x509 -noout -ext subjectAltName").ok();
    assert!(shown.ends_with(" DNS:etcd-0.lab, IP Address:10.79.0.10"), "{shown}");

    sh(&format!("{CURL} https://wrong.lab:2379/version")).fails();
    sh(&format!("{ETCDCTL} --command-timeout 500ms --endpoints https://wrong.lab:2379 get a")).fails();
    assert!(sidecar.wait_for("app_name_mismatch").contains("it asked for wrong.lab; the member has DNS:etcd-0.lab"));
    sidecar.expect("requests_total", 0);

    let count = || sidecar.metrics().sum("tls_errors_total reason=app_distrusts_ca");
    for client in [
        "curl -fsS --cacert ca.crt https://etcd-0.lab:2379/version",
        "curl -fsS --cacert ca.crt --tls-max 1.2 https://10.79.0.10:2379/version",
        "etcdctl --cacert ca.crt --command-timeout 500ms --endpoints https://etcd-0.lab:2379 get a",
    ] {
        let before = count();
        sh(client).fails();
        sidecar.expect_that("tls_errors_total reason=app_distrusts_ca", |now| now > before);
    }
    assert!(sidecar.wait_for("app_distrusts_ca").contains("it must trust state/app-ca.crt"));
}

#[test]
fn a_member_that_is_not_verified_or_does_not_answer_gets_the_app_no_handshake() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    let sidecar = terminating(&lab, "");
    cluster.black_hole(0);
    let endpoints = "https://10.79.0.10:2379,https://10.79.0.11:2379,https://10.79.0.12:2379";
    sh(&format!("for n in {{1..20}}; do {ETCDCTL} --endpoints {endpoints} put a $n; done")).ok();
    sidecar.expect("requests_total method=Put code=OK", 20);

    cluster.restore_network();
    Ca::new("stranger").issue("etcd-0", Leaf::server(&["10.79.0.10"]));
    let attempt = sh("openssl s_client -connect 10.79.0.10:2379 </dev/null").fails();
    assert!(attempt.contains("handshake has read 0 bytes"), "{attempt}");
    sidecar.expect_some("tls_errors_total reason=server_untrusted");
}

#[test]
fn another_users_certificate_is_refused_unless_it_is_to_be_replaced() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    let sidecar = terminating(&lab, "");
    let etcdctl = |own| format!("{ETCDCTL} --endpoints https://10.79.0.10:2379 --cert {own}.crt --key {own}.key");
    sh(&format!("{} put /app/a b", etcdctl("tls/tls"))).ok();
    sidecar.expect("findings_total", 0);
    lab.ca.issue("reader", Leaf::client("reader"));
    sh(&format!("{} --command-timeout 1s put /app/a by-the-reader", etcdctl("reader"))).fails();
    let line = sidecar.wait_for("other_user");
    assert!(line.contains("reader") && line.contains("--app-identity replace"), "{line}");
    assert_eq!(cluster.admin(0, "get /app/a --print-value-only").ok(), "b");
    drop(sidecar);

    let sidecar = terminating(&lab, "--app-identity=replace");
    assert!(sh(&format!("{} put /other b", etcdctl("root"))).fails().contains("permission denied"));
    sidecar.expect("findings_total kind=app_identity_replaced", 1);
    assert!(sidecar.wait_for("app_identity_replaced").contains("root"));
}

#[test]
fn a_bad_hello_is_refused_quickly_and_no_member_is_dialled() {
    let lab = Lab::new();
    let member = lab.listen(2379);
    let sidecar = terminating(&lab, "");
    let hellos: [&[u8]; 5] = [
        b"\x16",
        b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
        b"\x16\x03\x01\x40\x00\x01\xff\xff\xff",
        b"\x16\x03\x01\x00\x08\x01\x00\x00\x04junk",
        b"\x16plain text",
    ];
    let started = Instant::now();
    let apps = hellos.map(|hello| {
        let mut app = connect("10.79.0.200:2379");
        app.write_all(hello).unwrap();
        app
    });
    for mut app in apps {
        assert_eq!(app.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
    assert!(started.elapsed() < Duration::from_secs(20), "far below --first-byte-timeout");
    sidecar.expect("connections_refused_total reason=bad_client_hello", 5);
    member.set_nonblocking(true).unwrap();
    assert_eq!(member.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn the_ca_is_private_outlives_restarts_and_is_replaced_aloud_if_damaged() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    sh("etcd-sidecar run --app-tls terminate").fails_with_one_line(&["--state-dir"]);
    sh("etcd-sidecar run --app-tls terminate --state-dir . --app-ca-file tls/ca.crt")
        .fails_with_one_line(&["overwrite"]);
    drop(terminating(&lab, ""));
    assert_eq!(sh("stat -c %a state/app-ca.json state/app-ca.crt").ok(), "600\n644");
    let first = read("state/app-ca.crt");
    assert!(first.ends_with(&read("ca.crt")) && first.matches("BEGIN").count() == 2, "{first}");

    write("kept.crt", &first);
    let call = "curl -fsS --cacert kept.crt https://10.79.0.10:2379/version";
    let sidecar = terminating(&lab, "");
    sh(call).ok();
    // In place, as a container that has it mounted needs.
    Ca::new("next");
    sh("ln state/app-ca.crt mounted.crt; cat next.crt >>tls/ca.crt").ok();
    eventually(|| {
        read("mounted.crt").ends_with(&read("next.crt")).then_some(()).ok_or("--cacert is not followed".into())
    });
    drop(sidecar);

    let whole = read("state/app-ca.json");
    let other_key = read("next.key").replace('\n', "\\n");
    let mismatched = format!("{}\"key\": \"{other_key}\"}}", whole.split("\"key\"").next().unwrap());
    for (number, damaged) in (1..).zip([&whole[..200], &whole.replace("\"version\": 1", "\"version\": 2"), &mismatched])
    {
        write("state/app-ca.json", damaged);
        let sidecar = terminating(&lab, "");
        assert!(sidecar.wait_for("the CA for apps is damaged").contains("must be restarted"));
        assert_eq!(read(&format!("state/app-ca.json.damaged-{number}")), damaged);
        sh(call).fails();
        sh(&call.replace("kept.crt", "state/app-ca.crt")).ok();
    }
}

#[test]
fn in_pass_mode_a_refused_app_is_told_from_a_healthy_one() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let (curl, etcdctl) = (
        "curl -fsS --cacert ca.crt https://10.79.0.10:2379/version",
        "etcdctl --cacert ca.crt --endpoints https://10.79.0.10:2379",
    );
    for options in ["--tls-max 1.2", "--tlsv1.3", "-H Connection:close --http1.1"] {
        sh(&format!("{curl} --cert root.crt --key root.key {options}")).ok();
    }
    sh(&format!("{etcdctl} --cert root.crt --key root.key get a")).ok();
    sidecar.expect("findings_total kind=app_uses_own_tls", 4);
    sidecar.expect("findings_total kind=app_tls_refused", 0);
    sh("etcd-sidecar doctor").ok();

    for options in ["--tls-max 1.2", "--tlsv1.3"] {
        sh(&format!("{curl} {options}")).fails();
    }
    sidecar.expect("findings_total kind=app_tls_refused", 2);
    sidecar.expect("connections_lost_total", 0);
    sh(&format!("{etcdctl} --command-timeout 500ms get a")).fails();
    sidecar.expect_that("findings_total kind=app_tls_refused", |count| count > 2.0);
    let report = sh("etcd-sidecar doctor --verbose").fails();
    for words in ["FAIL app_tls_refused", "bad certificate", "certificate required", "--app-tls terminate", "http://"] {
        assert!(report.contains(words), "{words} is not in {report}");
    }
}
