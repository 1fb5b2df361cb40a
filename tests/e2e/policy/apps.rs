//! Real programs, under the policy that `grants` made from their own log. Patroni and kube-apiserver do the same in
//! their own tests.

use super::{LOG, change_policy, logged, sidecar_under};
use crate::lab::{Lab, Sidecar, sh};

/// Runs the app, enforces what it needed, and runs it again. Returns the policy.
fn run_under_its_own_grants(sidecar: &Sidecar, app: &str, last_call: &str) -> String {
    sh(app).ok();
    logged(last_call);
    let policy = sh(&format!("etcd-sidecar grants {LOG}")).ok().replace("audit", "enforce");
    change_policy(sidecar, &policy);
    sh(app).ok();
    sidecar.expect("policy_decisions_total verdict=denied", 0);
    policy
}

#[test]
fn two_holders_take_turns_at_a_lock_that_was_free_in_the_log() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, "mode: audit\nrules: []", "");
    let policy = run_under_its_own_grants(&sidecar, "etcdctl --endpoints $M0 lock /locks/job true", "\"delete\"");
    assert!(policy.contains("[read, watch, write, delete]\n    prefix: /locks/job/"), "{policy}");
    // The first holder leaves only once the second is watching its key.
    sh(r#"etcdctl --endpoints $M0 lock /locks/job -- sh -c 'touch held; until test -e free; do sleep 0.05; done' &
        until test -e held; do sleep 0.05; done
        etcdctl --endpoints $M0 lock /locks/job -- test -e free & second=$!
        until grep -q '"op":"watch"' state/access.log; do sleep 0.05; done
        touch free; wait $second; wait"#)
    .ok();
    sidecar.expect("policy_decisions_total verdict=denied", 0);
    assert!(sh("etcdctl --endpoints $M0 lock /locks/other true").fails().contains("the policy denies"));
}

#[test]
fn a_backup_job_may_take_a_snapshot_and_nothing_else() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, "mode: audit\nrules: []", "");
    let policy = run_under_its_own_grants(&sidecar, "etcdctl --endpoints $M0 snapshot save backup.db", "\"Snapshot\"");
    assert_eq!(policy, "mode: enforce\nrules:\n  - allow: [Maintenance.Snapshot]");
    for command in ["get a", "put a b", "del --prefix ''", "defrag", "compaction 1", "lease grant 5"] {
        assert!(sh(&format!("etcdctl --endpoints $M0 {command}")).fails().contains("the policy denies"), "{command}");
    }
}
