//! doctor fails while an app is being hurt, and stops once the fix that it gave has been followed.

use super::{AS_SIDECAR, doctor_with};
use crate::lab::{Ca, Lab, Leaf, eventually, sh, write};

/// The app's `call` fails, doctor fails with `reason` and a fix that has `words`, and after `fix` both succeed.
#[track_caller]
fn cures<T>(call: &str, reason: &str, words: &str, fix: impl FnOnce() -> T) -> T {
    let doctor = || sh(&format!("{AS_SIDECAR} etcd-sidecar doctor"));
    let report = eventually(|| {
        let (call, report) = (sh(call), doctor());
        let is_told = !call.status.success()
            && report.status.code() == Some(1)
            && report.stdout.contains(&format!("FAIL {reason} ("));
        is_told.then(|| report.stdout.clone()).ok_or(format!("{call:?}\n{}", report.stdout))
    });
    assert!(report.starts_with("Broken now: ") && report.matches(&format!("FAIL {reason} (")).count() == 1, "{report}");
    assert!(report.lines().any(|line| line.starts_with("  fix: ") && line.contains(words)), "{report}");
    fix()
}

#[track_caller]
fn assert_cured(call: &str) {
    eventually(|| sh(call).result());
    // Far sooner than the problem would end by time alone.
    let report = sh(&format!("{AS_SIDECAR} etcd-sidecar doctor")).ok();
    assert!(report.starts_with("Working"), "{report}");
}

const PUT: &str = "etcdctl --endpoints $M0 --command-timeout 1s put /a b";

#[test]
fn faults_of_certificates() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar = lab.sidecar("--endpoints=$M0");
    // A resumed session would hide a changed server certificate, and a changed identity ends all sessions.
    let member = |leaf| {
        lab.ca.issue("etcd-0", leaf);
        lab.ca.issue("tls/tls", Leaf::client("app"));
    };
    let stranger = Ca::new("stranger");
    stranger.issue("tls/tls", Leaf::client("app"));
    cures(PUT, "client_cert_untrusted", "--trusted-ca-file signed", || lab.ca.issue("tls/tls", Leaf::client("app")));
    assert_cured(PUT);
    lab.ca.issue("tls/tls", Leaf::client("app").valid_for_days(-1));
    cures(PUT, "client_cert_expired", "renew the certificate", || lab.ca.issue("tls/tls", Leaf::client("app")));
    assert_cured(PUT);
    member(Leaf::server(&["10.79.0.10"]).valid_for_days(-1));
    cures(PUT, "server_expired", "renew the member's", || member(Leaf::server(&["10.79.0.10"])));
    assert_cured(PUT);
    stranger.issue("etcd-0", Leaf::server(&["10.79.0.10"]));
    lab.ca.issue("tls/tls", Leaf::client("app"));
    cures(PUT, "server_untrusted", "in --cacert", || sh("cat stranger.crt >>tls/ca.crt").ok());
    assert_cured(PUT);
}

#[test]
fn an_app_that_distrusts_the_pods_ca() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar_with_state("--app-tls=terminate");
    let call = |ca: &str| format!("curl -fsS --cacert {ca} https://10.79.0.10:2379/version");
    cures(&call("ca.crt"), "app_distrusts_ca", "trust --app-ca-file", || {
        sidecar.expect("app_failing reason=app_distrusts_ca", 1)
    });
    assert_cured(&call("state/app-ca.crt"));
    sidecar.expect("app_failing", 0);
    doctor_with(AS_SIDECAR, "").raises(&[]).says("ok counted", "app_distrusts_ca is over");
}

#[test]
fn a_role_that_lacks_a_key() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    let _sidecar = lab.sidecar("");
    let grant = "role add more; user grant-role app more; role grant-permission more write /a";
    cures(PUT, "permission_denied", "grant-permission", || {
        sh("etcdctl --endpoints $M0 get /app/a").ok();
        doctor_with(AS_SIDECAR, "").says("fail counted etcd-0 permission_denied", "in Put");
        grant.split("; ").for_each(|step| _ = cluster.admin(0, step).ok())
    });
    assert_cured(PUT);
}

#[test]
fn a_policy_that_lacks_a_key() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    write("policy.yaml", "rules: [{allow: [read], key: /a}]");
    let _sidecar = lab.sidecar("--policy=policy.yaml");
    cures(PUT, "policy_denied", "add a rule", || write("policy.yaml", "rules: [{allow: [write], key: /a}]"));
    assert_cured(PUT);
}

#[test]
fn a_policy_that_cannot_be_loaded_and_one_that_denies_v2() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    write("policy.yaml", "rules: []");
    let sidecar = lab.sidecar("--policy=policy.yaml --endpoints=$M0");
    write("policy.yaml", "rules: nonsense");
    sidecar.expect("policy_reloads_total result=error", 1);
    doctor_with(AS_SIDECAR, "").raises(&["warn policy_not_reloaded"]).says("not_checked v2", "the policy denies");
    write("policy.yaml", "rules: [{allow: [write], key: /a}]");
    sidecar.expect("policy_reloads_total result=ok", 1);
    doctor_with(AS_SIDECAR, "").raises(&[]);
}

#[test]
fn nothing_is_called_working_until_a_call_has_been_answered() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar = lab.sidecar("--endpoints=$M0");
    sh("curl -s http://etcd:2379/version").fails();
    for report in [sh("etcd-sidecar doctor").ok(), sh("etcd-sidecar doctor --require-calls").fails()] {
        assert!(report.starts_with("Nothing seen yet: ") && report.contains("must resolve"), "{report}");
    }
    // An error that is the app's own business is an answer too, and no problem.
    assert!(sh("etcdctl --endpoints $M0 user get nobody").fails().contains("not found"));
    eventually(|| sh("etcd-sidecar doctor --verbose | grep 'the app.s to handle'").result());
    assert!(sh("etcd-sidecar doctor --require-calls").ok().starts_with("Working. No problem"));
}

#[test]
fn a_dead_member_is_only_a_risk_until_the_app_dials_it() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(3);
    let _sidecar = lab.sidecar("--endpoints=$M0");
    cluster.members[2].kill();
    eventually(|| cluster.admin(0, "put a b").result());
    sh(PUT).ok();
    doctor_with(AS_SIDECAR, "").says("warn tcp etcd-2", "refused");
    assert!(sh("etcd-sidecar doctor").ok().starts_with("At risk: nothing listens"));
    sh("curl -s $M2/version").fails();
    doctor_with(AS_SIDECAR, "").says("fail tcp etcd-2", "refused");
}
