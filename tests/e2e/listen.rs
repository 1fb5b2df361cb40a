//! Apps that know only `127.0.0.1:2379`, with and without capture.

use std::collections::BTreeSet;

use crate::aliases::distinct_members;
use crate::lab::{Lab, eventually, http_get, sh, with_v2};

const LISTEN: &str = "--listen=127.0.0.1:2379 --endpoints=https://10.79.0.10:2379";

/// The members that a dozen new connections reach. None may fail.
pub fn members_reached() -> Vec<String> {
    (0..12).map(|_| member_reached()).collect::<BTreeSet<_>>().into_iter().collect()
}

pub fn member_reached() -> String {
    // The member's own command line. This page needs neither a user nor a leader.
    let reply = http_get("127.0.0.1:2379", "/debug/vars").unwrap();
    reply.split("\"--name\",\"").nth(1).unwrap_or(&reply).chars().take(6).collect()
}

#[track_caller]
pub fn settles_on(expected: &[&str]) {
    eventually(|| {
        Some(members_reached())
            .filter(|reached| reached != expected)
            .map_or(Ok(()), |reached| Err(format!("{reached:?}")))
    });
}

#[test]
fn localhost_leads_to_etcd_and_cluster_commands_reach_each_member() {
    let lab = Lab::new();
    let _cluster = lab.cluster(3);
    sh("etcdctl --command-timeout 400ms put a b").fails();

    for capture in ["--no-capture", "", "--capture-local"] {
        let sidecar = lab.sidecar(&with_v2(&format!("{LISTEN} {capture}")));
        assert_eq!(sh("etcdctl put a b").ok(), "OK");
        assert_eq!(distinct_members("etcdctl"), 3, "{capture}");
        sh("ETCDCTL_API=2 etcdctl --endpoints http://127.0.0.1:2379 cluster-health").ok();
        for member in 0..3 {
            sidecar.expect(&format!("requests_total member=etcd-{member} method=Status"), 1);
        }
        sidecar.expect("connections_refused_total", 0);
        sidecar.expect("findings_total", 0);
    }
}

#[test]
fn new_connections_avoid_members_that_are_dead_or_cut_off() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(3);
    let sidecar = lab.sidecar(&format!("{LISTEN} --no-capture --connect-timeout=1s"));
    settles_on(&["etcd-0", "etcd-1", "etcd-2"]);

    cluster.members[0].kill();
    assert_eq!(members_reached(), ["etcd-1", "etcd-2"]);
    sidecar.expect_some("connect_errors_total member=etcd-0 reason=refused");
    cluster.restart(0);
    cluster.black_hole(1);
    settles_on(&["etcd-0", "etcd-2"]);

    // Member 2 answers the pod, but has lost its peers and so its leader.
    cluster.restore_network();
    settles_on(&["etcd-0", "etcd-1", "etcd-2"]);
    cluster.cut_off_from_peers(2);
    settles_on(&["etcd-0", "etcd-1"]);
}

#[test]
fn members_that_join_are_used_once_they_vote_and_those_that_leave_are_not() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(2);
    let sidecar = lab.sidecar(&format!("{LISTEN} --no-capture"));
    settles_on(&["etcd-0", "etcd-1"]);

    cluster.grow("--learner");
    eventually(|| {
        assert_eq!(members_reached(), ["etcd-0", "etcd-1"]);
        (sidecar.metrics().sum("member_info member=etcd-2") == 1.0).then_some(()).ok_or("not known yet".into())
    });
    assert_eq!(distinct_members("etcdctl"), 3, "a learner has an alias too");
    eventually(|| cluster.admin(0, &format!("member promote {:x}", cluster.id(2))).result());
    settles_on(&["etcd-0", "etcd-1", "etcd-2"]);

    // The one that leaves is the only one in --endpoints.
    let first = cluster.id(0);
    eventually(|| cluster.admin(1, &format!("member remove {first:x}")).result());
    cluster.members[0].kill();
    eventually(|| {
        assert_eq!(members_reached(), ["etcd-1", "etcd-2"]);
        (sidecar.metrics().sum("member_info member=etcd-0") == 0.0).then_some(()).ok_or("still known".into())
    });
}

#[test]
fn a_learner_is_known_as_one_with_auth_on() {
    let lab = Lab::new();
    let mut cluster =
        lab.cluster_with(crate::lab::ClusterPlan { size: 1, flags: "--bcrypt-cost 4", ..Default::default() });
    cluster.grow("--learner");
    cluster.enable_auth();
    let _sidecar = lab.sidecar("--listen=127.0.0.1:2379 --endpoints=10.79.0.11,10.79.0.10");
    sh("for n in {1..6}; do etcdctl put /app/a b; done").ok();
    let report = sh("etcd-sidecar doctor --verbose").ok();
    assert!(report.lines().any(|line| line.contains("etcd-1") && line.contains("a learner")), "{report}");
}

#[test]
fn with_no_member_to_reach_the_app_is_reset_and_the_cause_is_counted() {
    let lab = Lab::new();
    for (endpoint, reason) in [("10.79.0.10", "refused"), ("nowhere.lab", "dns"), ("10.80.0.1", "unreachable")] {
        let sidecar = lab.sidecar(&format!("--listen=127.0.0.1:2379 --no-capture --endpoints={endpoint}"));
        assert_eq!(http_get("127.0.0.1:2379", "/health").unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
        sidecar.expect(&format!("connect_errors_total address={endpoint}:2379 reason={reason}"), 1);
    }
}

/// `make test-arm64` runs this under emulation.
#[test]
fn without_capture_grpc_json_a_policy_and_metrics_work() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    crate::lab::write("policy.yaml", "rules: [{allow: [read, write], prefix: /}]");
    for flags in ["", "--policy=policy.yaml"] {
        let sidecar = lab.sidecar(&format!("--no-capture --listen=127.0.0.1:2379 --endpoints=10.79.0.10 {flags}"));
        sh("seq 100000 >value; etcdctl --command-timeout 20s put /a <value").ok();
        sh("etcdctl get /a --print-value-only | head -c -1 | cmp - value").ok();
        assert!(
            sh(r#"curl -fsS 127.0.0.1:2379/v3/kv/range -d '{"key":"L2E=","count_only":true}'"#)
                .ok()
                .contains(r#""count":"1""#)
        );
        sidecar.expect("request_duration_seconds_count", 3);
    }
}
