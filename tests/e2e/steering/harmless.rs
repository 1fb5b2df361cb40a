//! What steering must leave alone.

use std::thread::sleep;
use std::time::Duration;

use super::{expect_successes, follower, pin_service, start, unpin_service};
use crate::lab::steady::{self, App, Library, now};
use crate::lab::{Cluster, Lab, SERVICE, eventually, sh};

/// Waits until this many of the app's small calls have failed, which takes longer than any verdict.
fn expect_failures(app: &mut App, count: usize) {
    eventually(|| {
        let failed = app.record().calls.values().filter(|call| call.name == "small" && call.error.is_some()).count();
        if failed >= count { Ok(()) } else { Err(format!("{failed} calls have failed")) }
    });
}

#[test]
fn an_app_with_nowhere_else_to_go_keeps_its_connection() {
    let lab = Lab::new();
    steady::install();
    let cluster = lab.cluster(3);
    let sidecar = lab.sidecar("");
    let sick = follower(&cluster);
    pin_service(&lab, sick);
    let mut apps = [Cluster::address(sick), SERVICE.to_owned()].map(|address| start(Library::Go, &[address]));
    cluster.freeze(sick);
    sidecar.expect(&format!("member_avoided member=etcd-{sick}"), 1);
    for app in &mut apps {
        expect_failures(app, 8);
    }
    cluster.thaw(sick);
    let since = now();
    for app in &mut apps {
        expect_successes(app, since, 3);
        assert_eq!(app.record().ends.len(), 0);
    }
    sidecar.expect("connections_steered_total", 0);
}

#[test]
fn a_client_that_was_wrongly_thought_to_have_other_members_gets_its_own_back() {
    let lab = Lab::new();
    steady::install();
    let cluster = lab.cluster(3);
    let sidecar = lab.sidecar("");
    let sick = follower(&cluster);
    let _idle = crate::lab::spawn(&format!("etcdctl --endpoints $M{} watch idle", (sick + 1) % 3));
    sidecar.expect("watches_active", 1);
    let mut app = start(Library::Go, &[Cluster::address(sick)]);
    cluster.cut_off_from_peers(sick);
    sidecar.expect("connections_steered_total", 1);
    let dialled = format!("connections_total member=etcd-{sick}");
    sidecar.expect(&dialled, 2);
    expect_failures(&mut app, 20);
    sh(&format!("etcdctl --endpoints $M{sick} get --consistency s a")).ok();
    sidecar.expect("connections_steered_total", 1);
}

/// Two clients with one member each. The first keeps reading, and the second writes until that fails.
const TWO_CLIENTS: &str = r#"
import sys, threading, time, etcd3
busy, pinned = (etcd3.client(host, timeout=2) for host in sys.argv[1:])
def works(call, *arguments, **options):
    time.sleep(0.1)
    try:
        call(*arguments, **options)
        return True
    except Exception:
        return False
def keep_busy():
    while True:
        works(busy.get, "a")
threading.Thread(target=keep_busy, daemon=True).start()
pinned.put("a", "b")
print("started", flush=True)
while works(pinned.put, "a", "b"):
    pass
while not works(pinned.get, "a", serializable=True):
    pass
works(pinned.put, "a", "b")
print("still served:", works(pinned.get, "a", serializable=True), flush=True)
"#;

#[test]
fn a_client_with_one_member_gets_it_back_although_another_client_is_busy() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    let _sidecar = lab.sidecar("");
    let sick = follower(&cluster);
    crate::lab::write("clients.py", TWO_CLIENTS);
    let clients =
        crate::lab::spawn(&format!("/usr/bin/python3 clients.py 10.79.0.1{} 10.79.0.1{sick}", (sick + 1) % 3));
    clients.wait_for("started");
    cluster.cut_off_from_peers(sick);
    assert_eq!(clients.wait_for("still served"), "still served: True");
}

#[test]
fn a_watch_outlives_two_short_hangs_that_are_15_s_apart() {
    let lab = Lab::new();
    steady::install();
    let cluster = lab.cluster(3);
    cluster.add_service();
    let sidecar = lab.sidecar("");
    let sick = follower(&cluster);
    pin_service(&lab, sick);
    let _app = start(Library::Grpcio, &[SERVICE.to_owned()]);
    unpin_service(&lab);
    let watches = format!("watches_active member=etcd-{sick}");
    sidecar.expect_some(&watches);
    let before = sidecar.metrics().sum(&watches);

    cluster.freeze(sick);
    sidecar.expect("connections_steered_total", 1);
    let steered = now();
    let sleep_until = |second: f64| sleep(Duration::from_secs_f64((steered + second - now()).max(0.0)));
    cluster.thaw(sick);
    sidecar.expect("member_avoided", 0);
    sleep_until(11.0);
    cluster.freeze(sick);
    sh(&format!("curl --max-time 2 $M{sick}/v3/kv/range -d {{}}")).fails();
    sidecar.expect("member_avoided", 1);
    sleep_until(17.0);
    assert_eq!(sidecar.metrics().sum(&watches), before);
}

#[test]
fn nobody_is_avoided_without_a_quorum_and_nobody_is_steered_with_steer_off() {
    let lab = Lab::new();
    steady::install();
    let cluster = lab.cluster(3);
    let all = [0, 1, 2].map(Cluster::address);
    let mut sidecar = lab.sidecar("");
    let mut app = start(Library::Go, &all);
    (0..3).for_each(|member| cluster.freeze(member));
    expect_failures(&mut app, 10);
    assert!(!sidecar.output().contains("is avoided"));
    sidecar.expect("connections_steered_total", 0);
    (0..3).for_each(|member| cluster.thaw(member));
    drop(app);
    sidecar.kill();

    let sidecar = lab.sidecar("--steer=off");
    let mut app = start(Library::Go, &all);
    cluster.cut_off_from_peers(follower(&cluster));
    sidecar.expect("member_avoided reason=no_leader", 1);
    expect_failures(&mut app, 8);
    sidecar.expect("connections_steered_total", 0);
}
