//! Which member a listener's connections get with `--prefer`.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::lab::{Cluster, ClusterPlan, Lab, POD_IP, Process, SERVICE, eventually, sh, spawn, write};
use crate::listen::{member_reached, members_reached, settles_on};

const LISTEN: &str = "--listen=127.0.0.1:2379 --no-capture --connect-timeout=2s";

/// A second link from the hosts to the pod, on which packets take 60 ms.
struct SlowLink<'a> {
    lab: &'a Lab,
    _carrier: Process,
}

impl<'a> SlowLink<'a> {
    fn new(lab: &'a Lab) -> Self {
        write("delay.py", include_str!("lab/delay.py"));
        let carrier = lab.outside(|| spawn("python3 delay.py slow slow-end 60"));
        carrier.wait_for("ready");
        let pod = fs::canonicalize("/proc/thread-self").unwrap().join("ns/net");
        lab.outside(|| sh(&format!("ip link set slow-end netns {}", pod.display())).ok());
        // The kernel takes packets from a link that it does not answer on only if that has an address and a loose filter.
        sh("ip address add 10.78.0.2/32 dev slow-end; echo 2 >/proc/sys/net/ipv4/conf/slow-end/rp_filter").ok();
        sh("ip link set slow-end up").ok();
        lab.outside(|| {
            sh("echo 2 >/proc/sys/net/ipv4/conf/hosts/rp_filter; ip link set slow up").ok();
            sh(&format!("ip route add {POD_IP} dev slow table 60")).ok()
        });
        Self { lab, _carrier: carrier }
    }

    /// Only these members use it, for their open connections too.
    fn carry(&self, members: &[usize]) {
        self.lab.outside(|| {
            sh("ip rule flush table 60").ok();
            for number in members {
                sh(&format!("ip rule add from 10.79.0.1{number} table 60")).ok();
            }
        });
    }
}

#[test]
fn nearest_follows_the_round_trips_and_yields_to_health() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(3);
    let link = SlowLink::new(&lab);
    link.carry(&[0, 2]);
    let flags = format!("{LISTEN} --prefer=nearest --endpoints=10.79.0.10");

    // A gRPC app keeps its first connection, so that one must be right. A stalled machine may spoil a series.
    let is_right_at_once = || {
        let _sidecar = lab.sidecar(&flags);
        member_reached() == "etcd-1"
    };
    assert!((0..3).any(|_| (0..5).all(|_| is_right_at_once())));

    let _sidecar = lab.sidecar(&flags);
    settles_on(&["etcd-1"]);
    link.carry(&[0, 1]);
    settles_on(&["etcd-2"]);
    cluster.members[2].kill();
    settles_on(&["etcd-0", "etcd-1"]);
    cluster.restart(2);
    settles_on(&["etcd-2"]);
}

#[test]
fn nearest_works_with_auth_on() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(ClusterPlan { size: 3, flags: "--bcrypt-cost 4", ..Default::default() });
    cluster.enable_auth();
    let link = SlowLink::new(&lab);
    link.carry(&[0, 1]);
    let _sidecar = lab.sidecar(&format!("{LISTEN} --prefer=nearest --endpoints=10.79.0.10"));
    settles_on(&["etcd-2"]);
}

#[test]
fn leader_follows_a_change_of_leader_and_is_not_misled_by_a_service() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    cluster.add_service();
    let _sidecar = lab.sidecar(&format!("{LISTEN} --prefer=leader --endpoints={SERVICE}"));
    for next in 0..3 {
        eventually(|| cluster.admin(cluster.leader(), &format!("move-leader {:x}", cluster.id(next))).result());
        settles_on_leader(&cluster);
    }

    // It still leads, but the pod cannot reach it.
    let leader = cluster.leader();
    cluster.black_hole(leader);
    eventually(|| {
        let reached = members_reached();
        if reached.contains(&format!("etcd-{leader}")) { Err(format!("{reached:?}")) } else { Ok(()) }
    });
    cluster.restore_network();
    settles_on_leader(&cluster);
}

#[test]
fn members_are_asked_only_for_a_new_connection_and_not_for_each() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    let asked = || (0..3).map(|number| cluster.metric(number, "grpc_server_started_total.*\"Status\"")).sum::<f64>();
    let at_start = asked();
    let _sidecar = lab.sidecar(&format!("{LISTEN} --prefer=leader --endpoints=10.79.0.10"));
    let start = Instant::now();
    for _ in 0..60 {
        member_reached();
    }
    let surveys = 2.0 + start.elapsed().as_secs_f64() / 2.0;
    sleep(Duration::from_secs(2));
    let afterwards = asked();
    assert!((1.0..=3.0 * surveys).contains(&(afterwards - at_start)), "{at_start} grew to {afterwards}");
    sleep(Duration::from_secs(5));
    assert_eq!(asked(), afterwards);
}

/// A busy machine may hold elections of its own.
fn settles_on_leader(cluster: &Cluster<'_>) {
    eventually(|| {
        let reached = members_reached();
        if reached == [format!("etcd-{}", cluster.leader())] { Ok(()) } else { Err(format!("{reached:?}")) }
    });
}
