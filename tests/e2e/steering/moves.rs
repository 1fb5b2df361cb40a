//! Apps that have somewhere else to go are moved there.

use super::{expect_in_use, expect_successes, follower, pin_service, start, unpin_service};
use crate::lab::steady::{self, Library, MARKER, now};
use crate::lab::{Cluster, ClusterPlan, Lab, Leaf, SERVICE, eventually, sh, spawn};

const GRPC: [Library; 2] = [Library::Go, Library::Grpcio];

/// `fault` makes the member sick, and `repair` well again.
fn three_endpoints<T>(flags: &str, fault: fn(&Cluster, usize) -> T, repair: fn(&Cluster, usize, T)) {
    let lab = Lab::new();
    steady::install();
    let cluster = lab.cluster(3);
    let sidecar = lab.sidecar(flags);
    let mut apps = GRPC.map(|library| start(library, &[0, 1, 2].map(Cluster::address)));
    let sick = follower(&cluster);
    let faulty = fault(&cluster, sick);
    sidecar.expect(&format!("member_avoided member=etcd-{sick}"), 1);
    let since = now();
    for app in &mut apps {
        expect_successes(app, since, 12);
    }
    sidecar.expect_that(&format!("connections_steered_total member=etcd-{sick}"), |count| count >= 2.0);
    sidecar.expect(&format!("member_avoided member=etcd-{sick}"), 1);
    repair(&cluster, sick, faulty);
    sidecar.expect("member_avoided", 0);
    expect_in_use(&sidecar, sick);
    sidecar.wait_for("the member is avoided");
    sidecar.wait_for("the member is no longer avoided");
}

#[test]
fn from_a_hung_member_and_back() {
    three_endpoints("", |cluster, member| cluster.freeze(member), |cluster, member, ()| cluster.thaw(member));
}

#[test]
fn from_a_member_that_is_cut_off_which_an_operator_can_still_ask() {
    let repair = |cluster: &Cluster, member, ()| {
        assert!(sh("etcd-sidecar doctor").stdout.contains(&format!("WARN member_avoided (steering etcd-{member})")));
        sh(&format!("etcdctl --endpoints $M{member} endpoint status")).ok();
        sh(&format!("etcdctl --endpoints $M{member} get --consistency s a")).ok();
        sh(&format!("etcdctl --endpoints $M{member} snapshot save snapshot")).ok();
        cluster.restore_network();
    };
    three_endpoints("--access-log=/dev/null", |cluster, member| cluster.cut_off_from_peers(member), repair);
}

#[test]
fn from_a_member_that_defragments_and_the_defragmentation_succeeds() {
    let fault = |cluster: &Cluster, member: usize| {
        // A large store would take as long. The member holds its locks until the new file has the old one's name.
        let renames = "rename,renameat,renameat2";
        let pid = cluster.members[member].pid();
        let slow_disk = spawn(&format!("strace -f -p {pid} -e trace={renames} -e inject={renames}:delay_enter=60s"));
        slow_disk.wait_for("attached");
        (slow_disk, spawn(&format!("etcdctl --endpoints $M{member} --command-timeout 90s defrag")))
    };
    three_endpoints("", fault, |_, _, (mut slow_disk, defragmentation)| {
        slow_disk.kill();
        defragmentation.wait_for("Finished defragmenting");
    });
}

#[test]
fn behind_a_service_a_short_lease_lives_and_a_watch_misses_nothing() {
    let lab = Lab::new();
    steady::install();
    let cluster = lab.cluster(3);
    cluster.add_service();
    let sidecar = lab.sidecar("");
    let sick = follower(&cluster);
    let well = (sick + 1) % 3;
    pin_service(&lab, sick);
    let mut apps = [Library::Go, Library::Grpcio, Library::Json].map(|library| start(library, &[SERVICE.to_owned()]));
    let lease = cluster.admin(well, "lease grant 10").ok().split(' ').nth(1).unwrap().to_owned();
    cluster.admin(well, &format!("put leased v --lease {lease}")).ok();
    let holder = spawn(&format!("etcdctl --endpoints {SERVICE} lease keep-alive {lease}"));
    holder.wait_for("keepalived");
    unpin_service(&lab);

    cluster.freeze(sick);
    let since = now();
    for _ in 0..3 {
        cluster.admin(well, &format!("put {MARKER} v")).ok();
    }
    for app in &mut apps {
        expect_successes(app, since, 12);
    }
    // The watches move only after 15 s, by when the lease would have expired.
    for app in &mut apps[..2] {
        eventually(|| {
            let versions = Vec::from_iter(app.record().events.get("marker").into_iter().flatten().map(|e| e.version));
            if versions == [1, 2, 3] { Ok(()) } else { Err(format!("the watch has had {versions:?}")) }
        });
    }
    assert!(now() - since > 15.0);
    assert_eq!(cluster.admin(well, "get leased --print-value-only").ok(), "v");
    sidecar.expect(&format!("member_avoided member=etcd-{sick} reason=no_reply"), 1);
}

#[test]
fn behind_a_service_whose_members_share_one_certificate() {
    let lab = Lab::new();
    steady::install();
    lab.ca.issue("etcd-0", Leaf::server(&["10.79.0.10", "10.79.0.11", "10.79.0.12", "10.79.0.100"]));
    sh("for n in 1 2; do cp etcd-0.crt etcd-$n.crt; cp etcd-0.key etcd-$n.key; done").ok();
    let cluster = lab.cluster_with(ClusterPlan { names: &[], ..ClusterPlan::default() });
    cluster.add_service();
    let _sidecar = lab.sidecar("");
    let sick = follower(&cluster);
    pin_service(&lab, sick);
    let mut apps = GRPC.map(|library| start(library, &[SERVICE.to_owned()]));
    unpin_service(&lab);
    cluster.cut_off_from_peers(sick);
    let since = now();
    for app in &mut apps {
        expect_successes(app, since, 12);
    }
}

#[test]
fn by_a_name_with_several_addresses_or_a_listener() {
    let lab = Lab::new();
    steady::install();
    let cluster = lab.cluster_with(ClusterPlan { names: &["10.79.0.1#", "etcd.lab"], ..ClusterPlan::default() });
    if cluster.leader() == 0 {
        eventually(|| cluster.admin(0, &format!("move-leader {:x}", cluster.id(1))).result());
    }
    lab.set_hosts("10.79.0.10 etcd.lab\n10.79.0.11 etcd.lab\n10.79.0.12 etcd.lab");
    let sidecar = lab.sidecar("--listen=127.0.0.1:2379 --endpoints=10.79.0.10:2379");
    let mut apps = Vec::new();
    for library in [Library::Go, Library::Grpcio, Library::Json] {
        apps.push(start(library, &["etcd.lab:2379".to_owned()]));
    }
    // The listener takes the members in turn, so one of these has the first.
    for _ in 0..3 {
        apps.push(start(Library::Go, &["127.0.0.1:2379".to_owned()]));
    }
    let id = format!("{:x}", cluster.id(0));
    cluster.cut_off_from_peers(0);
    let since = now();
    for app in &mut apps {
        expect_successes(app, since, 12);
    }
    sidecar.expect_that("connections_steered_total member=etcd-0", |count| count >= 2.0);
    // A call about the member itself goes where the app's own TLS would take it.
    let status = sh("etcdctl --endpoints etcd.lab:2379 endpoint status").ok();
    assert!(status.contains(&id), "{status}");
}

#[test]
fn a_handshake_that_hangs_before_any_verdict_is_given_up_for_another_member() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    cluster.add_service();
    // Only a detour can end that handshake in time.
    let sidecar = lab.sidecar("--connect-timeout=120s");
    let sick = follower(&cluster);
    pin_service(&lab, sick);
    sh(&format!("etcdctl --endpoints {SERVICE} get a")).ok();
    sidecar.expect(&format!("member_has_leader member=etcd-{sick}"), 1);
    cluster.freeze(sick);
    let call = spawn(&format!(r#"curl -sS {SERVICE}/v3/kv/range -d '{{"key":"YQ=="}}'"#));
    sidecar.expect(&format!("member_avoided member=etcd-{sick}"), 1);
    unpin_service(&lab);
    call.wait_for("revision");
}
