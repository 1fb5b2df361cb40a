//! What it costs etcd that every pod watches for a lost leader.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::lab::{ClusterPlan, Lab, Process, SERVICE, eventually, sh, spawn, within};

fn watch(url: &str) -> Process {
    spawn(&format!(r#"curl -sN {url}/v3/watch -d '{{"create_request":{{"key":"YQ=="}}}}'"#))
}

/// Starts to count the pod's TCP connections to etcd.
fn count_dials(lab: &Lab) -> impl Fn() -> usize {
    lab.outside(|| sh("iptables -A INPUT -i hosts -p tcp --syn --dport 2379").ok());
    || lab.outside(|| sh("iptables -nvxL INPUT 1").ok()).split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn it_does_not_hold_up_a_member_that_shuts_down() {
    let lab = Lab::new();
    // The member would wait for open streams for five seconds and two election timeouts, which is longer than the test.
    let flags = "--heartbeat-interval 200 --election-timeout 20000";
    let mut cluster = lab.cluster_with(ClusterPlan { size: 1, flags, ..ClusterPlan::default() });
    let sidecar = lab.sidecar("");
    sh("etcdctl --endpoints $M0 put a b").ok();
    sidecar.expect("member_has_leader", 1);
    cluster.members[0].signal(Signal::SIGTERM);
    cluster.members[0].wait();
}

#[test]
fn a_member_is_watched_although_the_only_connection_ended_before_its_name_was_known() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    // The second connection is the sidecar's own, for the member list. It now takes a second.
    let second = "-m statistic --mode nth --every 1000 --packet 1";
    lab.outside(|| sh(&format!("iptables -A INPUT -i hosts -p tcp --syn --dport 2379 {second} -j DROP")).ok());
    sh("curl -fsS $M0/version").ok();
    sidecar.expect("member_has_leader member=etcd-0", 1);
}

#[test]
fn a_replaced_member_is_no_longer_looked_for_and_its_successor_keeps_the_gauge() {
    let lab = Lab::new();
    let mut cluster =
        lab.cluster_with(ClusterPlan { flags: "--strict-reconfig-check=false", ..ClusterPlan::default() });
    let sidecar = lab.sidecar("");
    let _first = watch("$M2");
    sidecar.expect("member_has_leader member=etcd-2", 1);
    cluster.replace(2);
    let _second = watch("$M2");
    sidecar.expect("watches_active member=etcd-2", 1);
    sidecar.expect("member_has_leader member=etcd-2", 1);
    let dials = count_dials(&lab);
    for _ in 0..8 {
        sleep(Duration::from_secs(1));
        assert_eq!(sidecar.metrics().sum("member_has_leader member=etcd-2"), 1.0);
    }
    assert!(dials() <= 3, "{}", dials());
}

#[test]
fn a_member_that_is_back_is_watched_as_soon_as_an_app_reaches_it() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let _first = watch("$M0");
    sidecar.expect("member_has_leader", 1);
    let dials = count_dials(&lab);
    cluster.members[0].kill();
    // The tries come after 2, 4 and 8 seconds, so the next would be 16 seconds away.
    sleep(Duration::from_secs(15));
    assert!(dials() > 0);
    cluster.restart(0);
    let _second = watch("$M0");
    let has_leader = || (sidecar.metrics().sum("member_has_leader") == 1.0).then_some(()).ok_or("not watched".into());
    within(Duration::from_secs(10), has_leader);
}

#[test]
fn a_lost_quorum_costs_the_members_no_stream_of_handshakes() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    cluster.add_service();
    let sidecar = lab.sidecar("--fence-leaderless");
    let mut watchers = Vec::new();
    eventually(|| {
        watchers.push(watch(SERVICE));
        sidecar.expect("watches_active", watchers.len() as u64);
        (sidecar.metrics().sum("member_has_leader") == 3.0).then_some(()).ok_or("not all are in use".into())
    });
    lab.outside(|| sh("iptables -A OUTPUT -p tcp --dport 2380 -j DROP").ok());
    (0..3).for_each(|number| _ = sidecar.wait_for(&format!("error=\"no_leader\" member=\"etcd-{number}\"")));
    sleep(Duration::from_secs(2));
    let dials = count_dials(&lab);
    sleep(Duration::from_secs(4));
    assert!(dials() <= 3, "{}", dials());
}
