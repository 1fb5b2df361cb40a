//! What happens to a real cluster, and which alerts it raises: one for each cause, and none for routine work.

use nix::sys::signal::Signal;

use super::recording::Recording;
use crate::lab::{ClusterPlan, Lab, Leaf, eventually, sh, write};

const FLAGS: &str = "--latency-buckets=0.15,1";
const TWO_NAMESPACES: &[&str] = &["apps", "other"];
const TWO_PODS: &[&str] = &["apps", "apps"];
const ETCD_2_IS_DOWN: &str = "alertname='EtcdSidecarMemberUnreachable', severity='warning', member='etcd-2'";

// In each test, a worker goes on driving the connections while the test blocks.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_roll_of_etcd_and_a_quiet_hour_raise_nothing() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(3);
    let sidecar = lab.sidecar(FLAGS);
    let mut recording = Recording::start(&sidecar, 3);
    recording.run_minutes(2).await;
    for member in [2, 1, 0] {
        cluster.members[member].signal(Signal::SIGTERM);
        recording.run_minutes(1).await;
        cluster.members[member].kill();
        recording.run_minutes(2).await;
        cluster.restart(member);
        recording.run_minutes(1).await;
    }
    sidecar.expect_some("connect_errors_total member=etcd-0");
    recording.run_minutes(60).await;
    recording.expect_ever(&[]);
    recording.play(TWO_NAMESPACES);
    let report = sh("etcd-sidecar doctor").ok();
    assert!(report.starts_with("Working"), "{report}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_dead_member_is_one_alert_until_it_is_back() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(3);
    let sidecar = lab.sidecar(FLAGS);
    let mut recording = Recording::start(&sidecar, 3);
    recording.run_minutes(1).await;
    cluster.members[2].kill();
    recording.run_minutes(7).await;
    recording.expect_firing(&[ETCD_2_IS_DOWN]);
    recording.run_minutes(10).await;
    cluster.restart(2);
    recording.run_minutes(2).await;
    recording.expect_firing(&[]);
    recording.expect_ever(&[ETCD_2_IS_DOWN]);
    recording.play(TWO_NAMESPACES);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_member_that_is_scaled_away_is_reported_until_it_is_removed() {
    let lab = Lab::new();
    let hosts = "10.79.0.10 etcd-0.lab\n10.79.0.11 etcd-1.lab";
    lab.set_hosts(&format!("{hosts}\n10.79.0.12 etcd-2.lab"));
    let plan = ClusterPlan { advertise: "https://etcd-#.lab:2379", peer_host: "etcd-#.lab", ..Default::default() };
    let mut cluster = lab.cluster_with(plan);
    let id = cluster.id(2);
    cluster.members[2].kill();
    lab.set_hosts(hosts);
    let sidecar = lab.sidecar(FLAGS);
    // The app's own look-up fails, so it never dials that member.
    let mut recording = Recording::start(&sidecar, 2);
    recording.run_minutes(1).await;
    sidecar.expect("problem_info reason=member_gone state=active", 1);
    recording.run_minutes(6).await;
    recording.expect_firing(&[ETCD_2_IS_DOWN]);
    let report = sh("etcd-sidecar doctor").ok();
    assert!(report.starts_with("At risk: a member is still in") && report.matches("etcd-2").count() == 1, "{report}");

    eventually(|| cluster.admin(0, &format!("member remove {id:x}")).result());
    // The sidecar learns of it from an app's list, or else within a minute.
    sh("etcdctl --endpoints $M0 member list").ok();
    sidecar.expect("problem_info reason=member_gone state=over", 1);
    recording.run_minutes(1).await;
    recording.expect_firing(&[]);
    recording.play(TWO_NAMESPACES);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_denied_user_is_one_alert_until_it_is_let_in() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    let sidecar = lab.sidecar(FLAGS);
    let mut recording = Recording::start(&sidecar, 1);
    recording.run_minutes(1).await;
    sh("etcdctl --endpoints $M0 put /stray b").fails();
    recording.run_minutes(6).await;
    recording.expect_ever(&[]);

    let denied = "alertname='EtcdSidecarAppFailing', severity='critical', namespace='apps', reason='permission_denied'";
    cluster.admin(0, "user revoke-role app app").ok();
    recording.run_minutes(4).await;
    recording.expect_firing(&[denied]);
    recording.run_minutes(10).await;
    cluster.admin(0, "user grant-role app app").ok();
    recording.run_minutes(3).await;
    recording.expect_firing(&[]);
    recording.expect_ever(&[denied]);
    recording.play(TWO_PODS);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_expired_certificate_is_one_alert_at_a_time() {
    let lab = Lab::new();
    let _cluster = lab.cluster(3);
    let sidecar = lab.sidecar(FLAGS);
    let mut recording = Recording::start(&sidecar, 3);
    recording.run_minutes(1).await;

    lab.ca.issue("tls/tls", Leaf::client("app").valid_for_days(-1));
    sidecar.expect("identity_reloads_total result=ok", 1);
    recording.run_minutes(1).await;
    recording.expect_firing(&["alertname='EtcdSidecarCertificateExpiring', severity='warning', namespace='apps'"]);
    recording.drop_connections();
    sidecar.expect("connections_active", 0);
    recording.run_minutes(12).await;
    recording.expect_firing(&[
        "alertname='EtcdSidecarAppFailing', severity='critical', namespace='apps', reason='client_cert_expired'",
    ]);

    lab.ca.issue("tls/tls", Leaf::client("app"));
    sidecar.expect("identity_reloads_total result=ok", 2);
    recording.run_minutes(2).await;
    recording.expect_firing(&[]);

    // etcd reads its certificate for every handshake, and a changed identity ends all sessions.
    lab.ca.issue("etcd-2", Leaf::server(&["10.79.0.12"]).valid_for_days(-1));
    lab.ca.issue("tls/tls", Leaf::client("app"));
    sidecar.expect("identity_reloads_total result=ok", 3);
    recording.drop_connections();
    recording.run_minutes(7).await;
    recording.expect_firing(&[ETCD_2_IS_DOWN]);
    recording.play(TWO_PODS);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_bad_policy_is_one_alert_until_it_is_repaired() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let good = "rules: [{allow: [read, write, watch], prefix: /app/}]";
    write("policy.yaml", good);
    let sidecar = lab.sidecar(&format!("{FLAGS} --policy=policy.yaml"));
    let mut recording = Recording::start(&sidecar, 1);
    write("policy.yaml", "rules: nonsense");
    sidecar.expect("policy_reloads_total result=error", 1);
    recording.run_minutes(40).await;
    recording.expect_firing(&["alertname='EtcdSidecarPolicyNotReloaded', severity='warning', namespace='apps'"]);

    write("policy.yaml", "rules: [{allow: [watch], prefix: /app/}]");
    sidecar.expect("policy_reloads_total result=ok", 1);
    recording.run_minutes(6).await;
    recording.expect_firing(&["alertname='EtcdSidecarPolicyDenials', severity='warning', namespace='apps'"]);

    write("policy.yaml", good);
    sidecar.expect("policy_reloads_total result=ok", 2);
    recording.run_minutes(6).await;
    recording.expect_firing(&[]);
    recording.play(TWO_PODS);
}
