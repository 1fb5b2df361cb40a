//! From an access log to an enforced policy, as docs/policy.md tells it.

use super::{LOG, change_policy, logged, sidecar_under};
use crate::lab::{Lab, sh, write};

const APP: &str = "export ETCDCTL_ENDPOINTS=$M0
    etcdctl get --prefix /config/; etcdctl put /jobs/a 1; etcdctl put /jobs/b 2; etcdctl del /jobs/a";

#[test]
fn a_log_becomes_a_policy_that_is_audited_and_then_enforced() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, "mode: audit\nrules: []", "");
    sh(APP).ok();
    logged("\"delete\"");
    let policy = sh(&format!("etcd-sidecar grants {LOG}")).ok();
    let rules = "  - allow: [read]\n    prefix: /config/
  # Wider than the log: the app used several keys in this folder.
  - allow: [write, delete]\n    prefix: /jobs/";
    assert_eq!(policy, format!("mode: audit\nrules:\n{rules}"));

    change_policy(&sidecar, &policy);
    let check = format!("etcd-sidecar policy check policy.yaml --against {LOG}");
    assert_eq!(sh(&check).ok(), "The policy allows all 4 calls.");
    sh(APP).ok();
    sidecar.expect("policy_decisions_total verdict=allowed", 4);
    sh("etcdctl --endpoints $M0 put /config/a audited").ok();
    assert_eq!(logged("/config/a").pop().unwrap()["verdict"], "would_deny");
    sidecar.expect("policy_decisions_total verdict=would_deny method=Put", 3);
    assert!(sh("etcd-sidecar doctor").stdout.contains("policy_would_deny"));
    assert!(sh(&check).fails().contains("Put             write of the key \"/config/a\""));

    change_policy(&sidecar, &policy.replace("audit", "enforce"));
    sh(APP).ok();
    let denial = sh("etcdctl --endpoints $M0 put /config/a enforced").fails();
    assert!(denial.contains(r#"PermissionDenied desc = etcd-sidecar: the policy denies write of the key "/config/a""#));
    assert_eq!(cluster.admin(0, "get /config/a --print-value-only").ok(), "audited");
    sidecar.expect("policy_decisions_total verdict=denied", 1);
    assert!(!sidecar.output().contains("/config/a"), "keys reach only the access log and tap");
}

#[test]
fn a_bad_policy_stops_the_start_and_does_not_replace_a_good_one() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let (good, bad) = ("rules:\n  - {allow: read, prefix: /a}", "rules:\n  - {allow: wirte, prefix: /a}");
    write("bad.yaml", bad);
    let run = "etcd-sidecar run --no-capture --listen 127.0.0.1:2379 --endpoints $M0";
    sh(&format!("{run} --policy bad.yaml")).fails_with_one_line(&["bad.yaml", "line 2", "wirte", "`write`"]);
    sh(&format!("{run} --policy missing.yaml")).fails_with_one_line(&["missing.yaml", "not found"]);
    sh(&format!("{run} --policy bad.yaml --mode l4")).fails_with_one_line(&["--mode l7"]);
    sh(&format!("{run} --access-log no/such/log")).fails_with_one_line(&["no/such/log"]);

    let sidecar = sidecar_under(&lab, good, "");
    for unusable in [bad, ""] {
        change_policy(&sidecar, unusable);
        sh("etcdctl --endpoints $M0 get /a; ! etcdctl --endpoints $M0 put /a b").ok();
    }
    assert!(sidecar.wait_for("policy_not_reloaded").contains("line 2"));
    sidecar.expect("policy_reloads_total result=error", 2);
}

#[test]
fn a_rule_with_a_prefix_gives_no_snapshot_and_fails_the_check() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, "rules:\n  - {allow: [read, Maintenance.Snapshot], prefix: /app/}", "");
    assert!(sidecar.wait_for("allows less than it seems to").contains("line 2: Maintenance.Snapshot has no keys"));
    sh("etcdctl --endpoints $M0 get /app/a").ok();
    assert!(sh("etcdctl --endpoints $M0 snapshot save backup.db").fails().contains("the policy denies"));
    sh("etcd-sidecar policy check policy.yaml").fails_with_one_line(&["line 2", "a rule of its own"]);
}

#[test]
fn a_rule_with_uids_goes_by_the_owner_of_the_socket() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let policy = "rules: [{allow: read, prefix: ''}, {allow: write, prefix: '', uids: [999]}]";
    let _sidecar = sidecar_under(&lab, policy, "--listen=127.0.0.1:2400 --endpoints=10.79.0.10:2379");
    for endpoint in ["$M0", "'http://[fd79::10]:2379'", "127.0.0.1:2400"] {
        let etcdctl = |uid, arguments| sh(&format!("setpriv --reuid {uid} etcdctl --endpoints {endpoint} {arguments}"));
        etcdctl(999, "put a b").ok();
        assert!(etcdctl(998, "put a c").fails().contains("the policy denies"));
        assert_eq!(etcdctl(998, "get a --print-value-only").ok(), "b");
    }
    logged("\"uid\":998");
    let granted = sh(&format!("etcd-sidecar grants {LOG}")).ok();
    assert!(granted.contains("[write]\n    key: 'a'\n    uids: [999]"), "{granted}");
}

#[test]
fn the_commands_for_etcds_own_role_allow_the_same_odd_keys() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let _sidecar = lab.sidecar_with_state(&format!("--access-log={LOG}"));
    let app = r#"for key in "it's \$(touch run)" -dash $'line\nbreak\n' $'\e[2J\xff'; do
        etcdctl --endpoints $M0 put -- "$key" value; done"#;
    sh(app).ok();
    logged("xff");
    let as_root =
        "ETCDCTL_ENDPOINTS=https://10.79.0.10:2379 ETCDCTL_CACERT=ca.crt ETCDCTL_CERT=root.crt ETCDCTL_KEY=root.key";
    cluster.enable_auth();
    sh(app).fails();
    lab.outside(|| {
        sh(&format!("etcd-sidecar grants --output etcdctl --role odd {LOG} | {as_root} sh -e; test ! -e run")).ok()
    });
    cluster.admin(0, "user grant-role app odd").ok();
    sh(app).ok();
    sh("etcdctl --endpoints $M0 put other value").fails();

    logged("other");
    sh(&format!("etcd-sidecar grants {LOG} >granted.yaml; etcd-sidecar policy check granted.yaml --against {LOG}"))
        .ok();
}

#[test]
fn a_copy_of_a_pod_starts_with_its_first_policy_and_follows_the_file_once_that_is_filled() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    write("policy.yaml", "");
    let first = "env 'ETCD_SIDECAR_FIRST_POLICY=rules: [{allow: read, prefix: /a}]'";
    let flags = "--policy policy.yaml --no-capture --listen 127.0.0.1:2400 --endpoints $M0";
    let sidecar = crate::lab::Sidecar::run_as(2379, first, flags);
    sh("etcdctl --endpoints 127.0.0.1:2400 get /a").ok();
    assert!(sh("etcdctl --endpoints 127.0.0.1:2400 put /a b").fails().contains("the policy denies"));
    change_policy(&sidecar, "rules: [{allow: write, prefix: /a}]");
    sh("etcdctl --endpoints 127.0.0.1:2400 put /a b").ok();
}

#[test]
fn a_metric_and_doctor_name_the_policy_that_is_in_force() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, "mode: audit\nrules: []", "");
    let digest = || sh("sha256sum policy.yaml | cut -c -16").ok();
    let assert_shows = |mode: &str, digest: &str| {
        sidecar.expect(&format!("policy_info mode={mode} digest={digest}"), 1);
        sidecar.expect("policy_info", 1);
        let report = sh("etcd-sidecar doctor").stdout;
        assert!(report.contains(&format!("policy: mode {mode}, digest {digest}")), "{report}");
    };
    assert_shows("audit", &digest());
    change_policy(&sidecar, "rules: []");
    let last_good = digest();
    assert_shows("enforce", &last_good);
    change_policy(&sidecar, "mode: audit\nrulez: []");
    assert_shows("enforce", &last_good);
}
