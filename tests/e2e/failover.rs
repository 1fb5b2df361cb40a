//! One name with an address for each member. An app's own dialler goes on to the next address, and so does the sidecar.

use std::time::Duration;

use crate::lab::steady::{self, App, AppPlan, Library};
use crate::lab::{Cluster, ClusterPlan, Lab, eventually, sh};

fn behind_one_name(lab: &Lab) -> Cluster<'_> {
    lab.set_hosts("10.79.0.10 etcd-0.lab all.lab\n10.79.0.11 etcd-1.lab all.lab\n10.79.0.12 etcd-2.lab all.lab");
    crate::lab::write("host.conf", "multi on\n");
    sh("[[ ! -e /etc/host.conf ]] || mount --bind host.conf /etc/host.conf").ok();
    lab.cluster_with(ClusterPlan { names: &["etcd-#.lab", "all.lab", "10.79.0.1#"], ..Default::default() })
}

#[test]
fn every_client_goes_on_to_the_next_address_if_the_first_is_dead_or_silent() {
    let lab = Lab::new();
    let mut cluster = behind_one_name(&lab);
    let clients = [
        "etcdctl --endpoints http://all.lab:2379 --command-timeout 20s get a --consistency s",
        "curl -fsS --resolve all.lab:2379:10.79.0.10 http://all.lab:2379/version",
        "curl -fsS --resolve all.lab:2379:10.79.0.10 --http2-prior-knowledge http://all.lab:2379/version",
        "curl -fsS --resolve all.lab:2379:10.79.0.10 --cacert ca.crt --cert root.crt --key root.key https://all.lab:2379/version",
    ];
    // So long that only a dial beside the unanswered one can be in time.
    let sidecar = lab.sidecar("--connect-timeout=10m");
    // gRPC gives its name late, so the sidecar dials beside a silent address only for a name that it has heard before.
    sh(clients[0]).ok();
    cluster.black_hole(0);
    clients.iter().for_each(|client| _ = sh(client).ok());
    cluster.restore_network();
    cluster.members[0].kill();
    clients.iter().for_each(|client| _ = sh(client).ok());
    drop(sidecar);

    let sidecar = lab.sidecar_with_state("--endpoints=all.lab --app-tls=terminate");
    sh(clients[2]).ok();
    sh("curl -fsS --resolve all.lab:2379:10.79.0.10 --cacert state/app-ca.crt https://all.lab:2379/version").ok();
    sidecar.expect("connect_errors_total address=10.79.0.10:2379 reason=refused", 2);
}

#[test]
fn a_grpc_app_that_starts_while_the_first_address_is_dead_needs_no_flag() {
    let lab = Lab::new();
    let mut cluster = behind_one_name(&lab);
    cluster.members[0].kill();
    let sidecar = lab.sidecar("");
    sh("for _ in 1 2; do etcdctl --endpoints http://all.lab:2379 get a --consistency s; done").ok();
    drop(sidecar);

    // A client that lists the members is asked for its name once, and loses no write by that.
    eventually(|| cluster.admin(1, "put a b").result());
    let _sidecar = lab.sidecar("");
    sh("for _ in 1 2 3; do etcdctl --endpoints $ALL put a b; done").ok();
}

#[test]
fn an_address_that_the_name_has_only_just_got_is_failed_over_from() {
    let lab = Lab::new();
    let mut cluster = behind_one_name(&lab);
    cluster.members[0].kill();
    let _sidecar = lab.sidecar("");
    let call = "curl -fsS --resolve all.lab:2379:10.79.0.10 http://all.lab:2379/version";
    // This leaves the sidecar with an answer that lacks the dead address.
    lab.set_hosts("10.79.0.11 all.lab");
    sh(call).fails();
    lab.set_hosts("10.79.0.10 all.lab\n10.79.0.11 all.lab");
    sh(call).ok();
}

#[test]
fn a_new_app_fails_over_beside_one_that_has_its_library_and_dials_every_member() {
    let lab = Lab::new();
    steady::install();
    let mut cluster = behind_one_name(&lab);
    let sidecar = lab.sidecar("--endpoints=all.lab");
    let urls = (0..3).map(|number| format!("http://etcd-{number}.lab:2379")).collect();
    let _app = App::start(&AppPlan { library: Library::Go, urls, deadline: Duration::from_secs(5), slow_watches: 0 });
    for number in 0..3 {
        sidecar.expect_some(&format!("requests_total member=etcd-{number}"));
    }
    cluster.members[0].kill();
    eventually(|| cluster.admin(1, "put a b").result());
    sh("etcdctl --endpoints http://all.lab:2379 --command-timeout 20s get a").ok();
}

#[test]
fn a_call_for_one_member_never_moves() {
    let lab = Lab::new();
    let mut cluster = behind_one_name(&lab);
    cluster.members[0].kill();
    eventually(|| cluster.admin(1, "put a b").result());
    for host in ["etcd-0.lab", "10.79.0.10"] {
        let sidecar = lab.sidecar("--endpoints=all.lab");
        sh(&format!("curl -fsS http://{host}:2379/version")).fails();
        sh(&format!("curl -fsS --http2-prior-knowledge http://{host}:2379/version")).fails();
        sh(&format!("etcdctl --endpoints http://{host}:2379 --command-timeout 500ms put moved v")).fails();
        sidecar.expect_some("connections_refused_total reason=member_down");
        sidecar.expect("requests_total", 0);
    }
    assert_eq!(cluster.admin(1, "get moved").ok(), "");
}
