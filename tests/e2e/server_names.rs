//! Which name a member must prove, when the app dialled only an address.

use crate::lab::{Cluster, ClusterPlan, Lab, Leaf, Sidecar, http_get, sh};

fn member_named<'a>(lab: &'a Lab, names: &'static [&'static str]) -> Cluster<'a> {
    lab.cluster_with(ClusterPlan { size: 1, names, ..ClusterPlan::default() })
}

#[track_caller]
fn assert_accepted(_: &Sidecar) {
    // The second connection resumes the first one's session.
    for _ in 0..2 {
        assert!(http_get("10.79.0.10:2379", "/version").unwrap().contains("etcdserver"));
    }
}

#[track_caller]
fn assert_refused(sidecar: &Sidecar) -> String {
    for _ in 0..2 {
        http_get("10.79.0.10:2379", "/v2/keys/leaked").unwrap_err();
    }
    sidecar.expect("tls_errors_total reason=server_name_mismatch", 2);
    sidecar.expect("bytes_total", 0);
    sidecar.wait_for("server_name_mismatch")
}

#[test]
fn a_dns_name_counts_only_if_the_operator_has_tied_it_to_the_address() {
    let lab = Lab::new();
    let _cluster = member_named(&lab, &["localhost", "etcd-0.lab"]);
    lab.set_hosts("10.79.0.11 etcd-0.lab");
    let line = assert_refused(&lab.sidecar(""));
    assert!(line.contains("tried 10.79.0.10") && line.contains("presented DNS:localhost, DNS:etcd-0.lab"), "{line}");

    lab.set_hosts("10.79.0.10 other.lab etcd-0.lab");
    let line = assert_refused(&lab.sidecar(""));
    assert!(line.contains("--endpoints") && line.contains("--server-name"), "{line}");
    assert_accepted(&lab.sidecar("--no-dns-names --endpoints=https://etcd-0.lab:2379"));
}

#[test]
fn a_reverse_name_proves_nothing() {
    let lab = Lab::new();
    let _cluster = member_named(&lab, &["*.etcd.ns.svc"]);
    lab.set_hosts("10.79.0.10 etcd-0.etcd.ns.svc");
    assert_refused(&lab.sidecar(""));
}

#[test]
fn a_strangers_member_list_vouches_for_nothing() {
    let lab = Lab::new();
    lab.set_hosts("10.79.0.10 stranger.lab");
    let mut cluster = lab.cluster(1);
    cluster.replace_with_stranger(0, &["stranger.lab"]);
    let sidecar = lab.sidecar("--endpoints=10.79.0.10 --listen=127.0.0.1:2379");
    // The listener's search for its cluster makes the sidecar read the stranger's list.
    sh("curl -fsS 127.0.0.1:2379/version").fails();
    sidecar.expect("member_info member=stranger", 1);
    sh("etcdctl --endpoints $M0 --command-timeout 1s put a b").fails();
    sidecar.expect_some("tls_errors_total reason=server_name_mismatch");
    assert_eq!(cluster.admin(0, "get a").ok(), "");
}

#[test]
fn an_endpoints_address_outlasts_an_outage_of_dns() {
    let lab = Lab::new();
    let _cluster = member_named(&lab, &["*.etcd.ns.svc"]);
    let dns = crate::lab::spawn(
        "dnsmasq -d -C /dev/null -R -h -a 127.0.0.1 -z --address=/a.etcd.ns.svc/10.79.0.10 --local=/svc/",
    );
    dns.wait_for("started");
    crate::lab::write("nsswitch.conf", "hosts: dns\n");
    crate::lab::write("resolv.conf", "nameserver 127.0.0.1\n");
    let sidecar = lab.sidecar("--endpoints=a.etcd.ns.svc");
    assert_accepted(&sidecar);

    // For longer than the answer is fresh.
    drop(dns);
    for _ in 0..7 {
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_accepted(&sidecar);
    }
}

#[test]
fn with_a_server_name_nothing_else_counts() {
    let lab = Lab::new();
    let _cluster = member_named(&lab, &["10.79.0.10", "etcd.internal"]);
    assert_accepted(&lab.sidecar("--server-name=other.internal,etcd.internal"));
    assert!(assert_refused(&lab.sidecar("--server-name=other.internal")).contains("tried other.internal;"));
}

#[test]
fn the_first_server_name_is_the_sni() {
    let lab = Lab::new();
    let server = lab.tls_server(crate::lab::TLS13, |stream| {
        let name = stream.conn.server_name().unwrap_or("none").to_owned();
        _ = std::io::Write::write_all(stream, name.as_bytes());
    });
    let _sidecar = lab.sidecar("--server-name=first.lab,scripted.lab");
    assert_eq!(crate::lab::exchange(&server, b"hello").unwrap(), "first.lab");
}

#[test]
fn a_verified_member_list_vouches_for_the_other_members() {
    let lab = Lab::new();
    lab.set_hosts("10.79.0.10 etcd-0.lab");
    let plan = ClusterPlan { names: &["etcd-#.lab"], advertise: "https://etcd-#.lab:2379", ..ClusterPlan::default() };
    let _cluster = lab.cluster_with(plan);
    let sidecar = lab.sidecar("--no-dns-names --endpoints=etcd-0.lab");

    http_get("10.79.0.12:2379", "/version").unwrap_err();
    sh("curl -fsS $M0/version").ok();
    sidecar.expect("member_info member=etcd-2", 1);
    sh("curl -fsS $M2/version").ok();
}

#[test]
fn a_spiffe_id_must_match_exactly_and_outlasts_a_renewal() {
    const ID: &str = "spiffe://example.org/etcd";
    let lab = Lab::new();
    let issue = || lab.ca.issue("etcd-0", Leaf::server(&[]).with_uri(ID));
    issue();
    let mut cluster = lab.cluster_with(ClusterPlan { size: 1, names: &[], ..ClusterPlan::default() });
    for wrong in ["", "spiffe://example.org", "spiffe://example.org/etcd/0", "spiffe://example.org/ETCD", "example.org"]
    {
        let sidecar = lab.sidecar(&if wrong.is_empty() { String::new() } else { format!("--server-name={wrong}") });
        sh("curl -fsS $M0/version").fails();
        let line = sidecar.wait_for("server_name_mismatch");
        assert!(line.contains(&format!("URI:{ID}")) && line.contains("give the URI"), "{line}");
    }
    let sidecar = lab.sidecar(&format!("--server-name=spiffe://example.org/other,{ID} --endpoints=10.79.0.10"));
    sh("etcdctl --endpoints $M0 put a b; etcd-sidecar doctor").ok();
    issue();
    cluster.restart(0);
    sh("etcdctl --endpoints $M0 put a b").ok();
    sidecar.expect("requests_total member=etcd-0 method=Put code=OK", 2);
    sh("etcd-sidecar run --server-name https://etcd:2379").fails_with_one_line(&["no scheme"]);
}
