//! `etcdctl endpoint health`, the usual exec probe.

use super::{LOG, change_policy, logged, sidecar_under};
use crate::lab::{Lab, sh};

const PROBE: &str = "etcdctl --endpoints $M0 endpoint health";

#[test]
fn the_probe_passes_under_any_policy_while_etcd_is_healthy_and_gains_no_right() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(2);
    cluster.admin(0, "put health hidden").ok();
    let sidecar = sidecar_under(&lab, "mode: audit\nrules: [{allow: read, prefix: ''}]", "");
    sh(PROBE).ok();
    logged("health");
    assert!(sh(&format!("etcd-sidecar grants {LOG}")).ok().ends_with("rules: []"));

    for policy in ["mode: audit\nrules: []", "rules: []"] {
        change_policy(&sidecar, policy);
        sh(PROBE).ok();
    }
    sh(&format!("etcd-sidecar policy check policy.yaml --against {LOG}")).ok();
    let read = sh("etcdctl --endpoints $M0 get health").fails();
    assert!(read.contains("permission denied") && !read.contains("hidden"), "{read}");
    for alerting in ["findings_total", "etcd_errors_total", "app_failing"] {
        sidecar.expect(alerting, 0);
    }

    cluster.members[1].kill();
    sh(&format!("{PROBE} --command-timeout 2s")).fails();
}
