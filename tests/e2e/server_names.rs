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
fn a_dns_name_counts_if_it_resolves_to_the_dialled_address() {
    let lab = Lab::new();
    let _cluster = member_named(&lab, &["localhost", "etcd-0.lab"]);
    lab.set_hosts("10.79.0.11 etcd-0.lab");
    let line = assert_refused(&lab.sidecar(""));
    assert!(line.contains("tried 10.79.0.10") && line.contains("presented DNS:localhost, DNS:etcd-0.lab"), "{line}");

    lab.set_hosts("10.79.0.10 other.lab etcd-0.lab");
    assert_accepted(&lab.sidecar(""));
    assert_refused(&lab.sidecar("--no-dns-names"));
    assert_accepted(&lab.sidecar("--no-dns-names --endpoints=https://etcd-0.lab:2379"));
}

#[test]
fn a_wildcard_matches_the_reverse_name_with_or_without_the_clusters_suffix() {
    for names in [&["*.etcd.ns.svc"], &["*.etcd.ns.svc.cluster.local"]] {
        let lab = Lab::new();
        let _cluster = member_named(&lab, names);
        lab.set_hosts("10.79.0.10 etcd-0.etcd.ns.svc.cluster.local");
        assert_accepted(&lab.sidecar(""));
        assert_refused(&lab.sidecar("--no-dns-names"));
        lab.set_hosts("10.79.0.10 etcd-0.etcd.other.svc.cluster.local");
        assert!(assert_refused(&lab.sidecar("")).contains("etcd-0.etcd.other.svc"));
    }
}

#[test]
fn a_reverse_name_counts_only_if_it_resolves_back() {
    let lab = Lab::new();
    let _cluster = member_named(&lab, &["*.etcd.ns.svc"]);
    let serve = |forward: &str| {
        let records = format!(
            "--ptr-record=10.0.79.10.in-addr.arpa,a.etcd.ns.svc --address=/a.etcd.ns.svc/{forward} --local=/svc/"
        );
        let dns = crate::lab::spawn(&format!("dnsmasq -d -C /dev/null -R -h -a 127.0.0.1 -z {records}"));
        dns.wait_for("started");
        dns
    };
    crate::lab::write("nsswitch.conf", "hosts: dns\n");
    crate::lab::write("resolv.conf", "nameserver 127.0.0.1\n");
    let dns = serve("10.79.0.11");
    assert!(assert_refused(&lab.sidecar("")).contains("tried 10.79.0.10, a.etcd.ns.svc"));
    drop(dns);
    let dns = serve("10.79.0.10");
    let sidecar = lab.sidecar("");
    assert_accepted(&sidecar);

    // An outage, for longer than the answers are fresh, takes neither of them away.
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
