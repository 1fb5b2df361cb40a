//! A connection reaches the cluster that the app meant, or none.

use std::time::Duration;

use crate::lab::{Cluster, ClusterPlan, Lab, Leaf, http_get, sh, spawn, write};

const NAMES: &str = "10.79.0.10 etcd-0.lab\n10.79.0.11 etcd-1.lab\n10.79.0.12 etcd-2.lab";

fn named(lab: &Lab, size: usize) -> Cluster<'_> {
    lab.set_hosts(NAMES);
    lab.cluster_with(ClusterPlan {
        size,
        names: &["etcd-#.lab"],
        advertise: "https://etcd-#.lab:2379",
        ..Default::default()
    })
}

/// Gives member 2's address to another cluster, while DNS still has the member's name there.
fn recycle(lab: &Lab, cluster: &mut Cluster<'_>, names: &[&str]) {
    lab.set_hosts(&format!("10.79.0.12 stranger.lab\n{NAMES}"));
    cluster.replace_with_stranger(2, names);
}

#[track_caller]
fn assert_stranger_is_empty(lab: &Lab, cluster: &Cluster<'_>) {
    assert_eq!(cluster.admin(2, "get '' --prefix --keys-only").ok(), "");
    let v2 = lab.outside(|| sh("curl -sSk --cert root.crt --key root.key https://10.79.0.12:2379/v2/keys/").ok());
    assert!(!v2.contains("stray"), "{v2}");
}

#[test]
fn a_call_for_a_name_never_runs_on_a_stranger_that_has_inherited_its_address() {
    let lab = Lab::new();
    let mut cluster = named(&lab, 3);
    // That the stranger proves the address changes nothing, since the app gave a name.
    recycle(&lab, &mut cluster, &["stranger.lab", "10.79.0.12"]);
    for flags in ["", "--mode=l4", "--translate=json", "--http-proxy=10.79.0.200:3128"] {
        let sidecar = lab.sidecar(flags);
        let proxy = if flags.contains("proxy") { "-x 10.79.0.200:3128" } else { "" };
        for request in ["v2/keys/stray -XPUT -d value=v", r#"v3/kv/put -d '{"key":"YQ=="}'"#] {
            sh(&format!("curl -fsS {proxy} http://etcd-2.lab:2379/{request}")).fails();
        }
        sh("etcdctl --endpoints http://etcd-2.lab:2379 --command-timeout 500ms put stray v").fails();
        let line = sidecar.wait_for("app_name_mismatch");
        assert!(line.contains("it asked for etcd-2.lab") && line.contains("--server-name"), "{line}");
        // Its own name still leads to it.
        sh("etcdctl --endpoints http://stranger.lab:2379 --command-timeout 20s get a").ok();
    }
    assert_stranger_is_empty(&lab, &cluster);
}

#[test]
fn a_grpc_client_with_several_endpoints_loses_no_write_to_the_stranger_among_them() {
    let lab = Lab::new();
    let mut cluster = named(&lab, 3);
    recycle(&lab, &mut cluster, &["stranger.lab"]);
    crate::lab::eventually(|| cluster.admin(0, "put a b").result());
    let _sidecar = lab.sidecar("");
    let endpoints = "http://etcd-2.lab:2379,http://etcd-1.lab:2379,http://etcd-0.lab:2379";
    sh(&format!("for n in {{1..20}}; do etcdctl --endpoints {endpoints} put key-$n v; done")).ok();
    assert_stranger_is_empty(&lab, &cluster);
}

#[test]
fn a_cluster_that_one_app_has_reached_by_name_does_not_get_anothers_write_to_its_address() {
    let lab = Lab::new();
    let mut cluster = named(&lab, 3);
    recycle(&lab, &mut cluster, &["stranger.lab"]);
    let sidecar = lab.sidecar("");
    sh("curl -fsS http://stranger.lab:2379/version").ok();
    sidecar.expect_some("member_info");
    sh("etcdctl --endpoints $M2 --command-timeout 500ms put stray v").fails();
    sidecar.expect_some("tls_errors_total reason=server_name_mismatch");
    assert_stranger_is_empty(&lab, &cluster);
}

#[test]
fn an_address_stays_with_its_cluster_unless_the_certificate_proves_it() {
    let lab = Lab::new();
    let mut cluster = named(&lab, 3);
    // These endpoints tie the address to both clusters' certificates, so only its history tells them apart.
    lab.set_hosts(&format!("10.79.0.12 stranger.lab\n{NAMES}"));
    let sidecar = lab.sidecar("--endpoints=etcd-0.lab:2379,stranger.lab:2379");
    sh("curl -fsS http://etcd-0.lab:2379/version").ok();
    sidecar.expect("member_info member=etcd-2", 1);
    sh("etcdctl --endpoints $M2 get a").ok();
    recycle(&lab, &mut cluster, &["stranger.lab"]);
    sh("curl -fsS http://stranger.lab:2379/version").ok();
    sh("curl -fsS $M2/v2/keys/stray -XPUT -d value=v").fails();
    sh("etcdctl --endpoints $M2 --command-timeout 500ms put stray v").fails();
    assert!(sidecar.wait_for("other_cluster").contains("10.79.0.12:2379 has led to DNS:etcd-2.lab"));
    assert_stranger_is_empty(&lab, &cluster);

    lab.ca.issue("etcd-2", Leaf::server(&["stranger.lab", "10.79.0.12"]));
    sh("curl -fsS $M2/version").ok();
}

#[test]
fn a_listener_does_not_follow_its_only_endpoint_to_a_stranger() {
    let lab = Lab::new();
    let mut cluster = named(&lab, 3);
    let flags = "--listen=127.0.0.1:2379 --no-capture --endpoints=etcd-2.lab";
    let sidecar = lab.sidecar(flags);
    sh("etcdctl get a").ok();
    recycle(&lab, &mut cluster, &["stranger.lab"]);
    sh("for n in {1..8}; do curl -fsS 127.0.0.1:2379/v2/keys/stray -XPUT -d value=v || true; sleep 0.4; done").ok();
    crate::lab::eventually(|| sh("etcdctl put a b").result());
    drop(sidecar);

    let sidecar = lab.sidecar(flags);
    http_get("127.0.0.1:2379", "/version").unwrap_err();
    sidecar.expect_some("tls_errors_total reason=app_name_mismatch");
    assert_stranger_is_empty(&lab, &cluster);
}

#[test]
fn grpc_may_name_any_member_of_the_cluster_and_http_1_only_the_one_that_it_reaches() {
    let lab = Lab::new();
    let mut cluster = named(&lab, 3);
    // The name that such a client sends may be a dead member's.
    cluster.members[0].kill();
    // The certificates have no address, so only this lets through a client that gives no name.
    let sidecar = lab.sidecar("--endpoints=etcd-1.lab:2379");
    let call = |version: &str, host: &str| sh(&format!("curl -fsS {version} -H 'Host: {host}' $M1/version"));
    for host in ["etcd-0.lab:2379", "etcd", "10.79.0.10:2379"] {
        call("--http2-prior-knowledge", host).ok();
    }
    call("--http1.1", "etcd").ok();
    sidecar.expect("tls_errors_total", 0);
    call("--http1.1", "etcd-2.lab").fails();
    call("--http2-prior-knowledge", "elsewhere.lab").fails();
    sidecar.expect("tls_errors_total reason=app_name_mismatch", 2);
}

#[test]
fn a_member_with_a_renewed_certificate_is_served_while_its_old_sessions_are_still_resumed() {
    let lab = Lab::new();
    let cluster = named(&lab, 3);
    let call = |name: &str| format!("curl -fsS --http2-prior-knowledge -H 'Host: {name}:2379' $M1/version");
    for _ in 0..10 {
        let sidecar = lab.sidecar("");
        sh(&format!("{0}; {0}", call("etcd-1.lab"))).ok();
        lab.ca.issue("etcd-1", Leaf::server(&["etcd-1.lab"]));
        // The handshakes overlap, so the first ones take the tickets that there are, and the last is a full one.
        cluster.freeze(1);
        let calls = ["etcd-1.lab", "etcd-1.lab", "etcd-0.lab"].map(|name| {
            let call = spawn(&call(name));
            std::thread::sleep(Duration::from_millis(40));
            call
        });
        cluster.thaw(1);
        for mut call in calls {
            assert!(call.wait().success(), "{}", sidecar.output());
        }
    }
}

#[test]
fn a_name_that_is_only_the_common_name_counts_if_the_certificate_has_the_address_and_no_dns_name() {
    let lab = Lab::new();
    lab.set_hosts("10.79.0.10 etcd-0.lab other.lab");
    let issue = |names: &str| {
        write("names", format!("subjectAltName={names}\nextendedKeyUsage=serverAuth,clientAuth"));
        sh("openssl req -new -key etcd-0.key -subj /CN=etcd-0.lab \
            | openssl x509 -req -CA ca.crt -CAkey ca.key -extfile names -out new.crt && mv new.crt etcd-0.crt")
        .ok();
    };
    sh("openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out etcd-0.key").ok();
    issue("IP:10.79.0.10");
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, names: &[], ..Default::default() });
    // curl has a check of its own, which is stricter than OpenSSL's.
    let own_tls = |host: &str| {
        let client = "openssl s_client -connect 10.79.0.10:2379 -CAfile ca.crt -cert root.crt -key root.key";
        lab.outside(|| sh(&format!("{client} -verify_return_error -verify_hostname {host} </dev/null")))
    };
    {
        let sidecar = lab.sidecar("");
        own_tls("etcd-0.lab").ok();
        sh("curl -fsS http://etcd-0.lab:2379/version").ok();
        sh("etcdctl --endpoints http://etcd-0.lab:2379 --command-timeout 20s put a b").ok();
        own_tls("other.lab").fails();
        sh("curl -fsS http://other.lab:2379/version").fails();
        sidecar.wait_for("app_name_mismatch");
    }
    for (names, reason) in [("IP:10.79.0.10,DNS:b.lab", "app_name_mismatch"), ("IP:10.79.0.11", "server_name_mismatch")]
    {
        issue(names);
        let sidecar = lab.sidecar("");
        sh("curl -fsS http://etcd-0.lab:2379/version").fails();
        sidecar.wait_for(reason);
    }
}

#[test]
fn a_headless_service_with_wildcard_certificates_works_by_every_name_with_no_flag() {
    let lab = Lab::new();
    let plan = ClusterPlan {
        size: 1,
        names: &["*.etcd.db.svc"],
        advertise: "https://etcd-#.etcd.db.svc:2379",
        ..Default::default()
    };
    let _cluster = lab.cluster_with(plan);
    // The first name is the reverse one, and proves nothing.
    let hosts =
        "etcd-0.etcd.db.svc etcd-0.etcd etcd-0.etcd.db.svc.cluster.local etcd etcd.db etcd.db.svc.cluster.local";
    lab.set_hosts(&format!("10.79.0.10 node.lab {hosts} etcd.other etcd.other.svc.cluster.local"));
    write("resolv.conf", "search db.svc.cluster.local svc.cluster.local cluster.local\n");
    let sidecar = lab.sidecar("");
    for host in hosts.split(' ') {
        sh(&format!("etcdctl --endpoints http://{host}:2379 put a b; curl -fsS http://{host}:2379/version")).ok();
    }
    sidecar.expect("requests_total member=etcd-0 method=Put code=OK", 6);
    sidecar.expect("tls_errors_total", 0);
    sh("curl -fsS http://etcd.other:2379/version").fails();
}
