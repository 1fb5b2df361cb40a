//! From the lines of a log to the text that `grants` prints.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::calls::{Call, Outcomes};
use super::log::Totals;
use super::needs::Needs;
use super::output;
use crate::etcd::access::{Need, Right};
use crate::policy::Policy;

/// Each need is a right, and perhaps a key, which is a prefix if it ends with `*`.
fn needs(text: &str) -> Vec<Need> {
    let need = |text: &str| {
        let (word, key) = text.split_once(' ').unwrap_or((text, ""));
        let right = Right::named(word).unwrap();
        match key.strip_suffix('*') {
            Some(prefix) => Need::prefix(right, prefix.as_bytes()),
            None => Need::new(right, key.as_bytes(), &[]),
        }
    };
    text.split(", ").filter(|text| !text.is_empty()).map(need).collect()
}

fn line(method: &str, operations: &str) -> Value {
    json!({"api": "grpc", "method": method, "code": "OK", "error": null, "operations": needs(operations)})
}

fn with(mut line: Value, fields: &[(&str, Value)]) -> Value {
    for (name, value) in fields {
        line[name] = value.clone();
    }
    line
}

fn gathered(lines: &[Value]) -> Needs {
    let mut needs = Needs::new(None);
    let mut outcomes = Outcomes::default();
    let mut add = |call: &Call, _| needs.add(call);
    for line in lines {
        Totals::default().add(line.to_string().as_bytes(), &mut |line, needs| outcomes.add(line, needs, &mut add));
    }
    outcomes.flush(&mut add);
    needs.finish();
    needs
}

fn policy(lines: &[Value]) -> String {
    output::policy(&BTreeMap::from([(None, gathered(lines))]))
}

#[track_caller]
fn assert_grants(lines: &[Value], allowed: &str, denied: &str) {
    let text = policy(lines);
    let policy = Policy::parse(text.as_bytes()).unwrap();
    assert!(policy.warnings.is_empty(), "{text}");
    for need in needs(allowed) {
        assert!(policy.allows(None, None, &need), "{need} is denied by\n{text}");
    }
    for need in needs(denied) {
        assert!(!policy.allows(None, None, &need), "{need} is allowed by\n{text}");
    }
}

#[test]
fn what_etcd_refused_is_no_need_even_if_that_shows_only_in_a_later_line() {
    let refused = ("error", json!("permission_denied"));
    let closed = ("state", json!("closed"));
    let lines = [
        with(line("Range", "read /secret"), std::slice::from_ref(&refused)),
        with(line("GET", "read /v2"), &[("code", json!("403"))]),
        line("Watch", "watch /theirs/*"),
        line("Watch", "watch /mine/*"),
        with(line("Watch", "watch /theirs/*"), &[refused.clone(), closed.clone()]),
        with(line("Snapshot", "Maintenance.Snapshot"), &[("state", json!("open"))]),
        with(line("Snapshot", "Maintenance.Snapshot"), &[refused, closed]),
        with(line("Put", "write /slow"), &[("code", json!("DeadlineExceeded")), ("error", json!("timeout"))]),
    ];
    assert_grants(
        &lines,
        "watch /mine/*, write /slow",
        "read /secret, read /v2, watch /theirs/a, Maintenance.Snapshot",
    );
}

#[test]
fn a_health_probe_gains_no_right() {
    let probe = line("Range", "read health");
    let alarms = |length: u64| with(line("Alarm", "Maintenance.Alarm"), &[("request_bytes", json!(length))]);
    assert_grants(&[probe.clone(), alarms(5)], "", "read health, Maintenance.Alarm");
    assert_grants(&[probe, line("Put", "write health"), alarms(9)], "read health, Maintenance.Alarm", "");
}

#[test]
fn a_quiet_day_carries_each_usual_pattern_through_a_bad_one() {
    let leader = [line("Put", "write /svc/leader, lease"), line("Put", "write /other/plain")];
    assert_grants(&leader, "delete /svc/leader", "delete /other/plain, write /svc/x, watch /svc/leader");

    let free_lock = [line("Txn", "read /l/job/*, read /l/job/694d9c1a2b3f4e05, write /l/job/694d9c1a2b3f4e05, lease")];
    assert_grants(&free_lock, "watch /l/job/1f, write /l/job/2e, delete /l/job/2e", "read /l/other/1f");

    assert_grants(&[line("Watch", "watch /config/*")], "read /config/*", "write /config/a");
    assert_grants(&[line("LeaseGrant", "lease")], "lease", "");
    assert_grants(&[line("LeaseLeases", "lease")], "Lease.LeaseLeases", "lease");

    let api_server = [line("Txn", "read /k8s/masterleases/10.0.0.1, write /k8s/masterleases/10.0.0.1, lease")];
    assert_grants(&api_server, "write /k8s/pods/a/b, write compact_rev_key, KV.Compact", "read /registry/a");
}

#[test]
fn a_replica_of_patronis_may_lead_and_another_app_with_members_may_not() {
    let calls = [line("Watch", "watch /service/pg/*"), line("Put", "write /service/pg/members/b, lease")];
    let in_json = calls.clone().map(|line| with(line, &[("api", json!("json"))]));
    assert_grants(&in_json, "write /service/pg/leader, delete /service/pg/sync", "read /service/pg2/leader");
    assert_grants(&calls, "", "write /service/pg/leader");
    assert_grants(&in_json[1..], "", "write /service/pg/leader");
}

#[test]
fn only_a_rule_that_is_wider_has_a_comment() {
    let lines = [line("Range", "read /config/*"), line("Put", "write /up/web-x2k9p, lease")];
    let expected = "mode: audit
rules:
  - allow: [read]
    prefix: /config/
  # Wider than the log: delete, since the holder of a leased key may give it up before the lease ends.
  # Wider than the log: a key ends in a name, an address or an id that will differ next time.
  - allow: [write, delete]
    prefix: /up/web-
  - allow: [lease]
";
    assert_eq!(policy(&lines), expected);
}

#[test]
fn the_role_may_list_its_leases_keys_and_names_the_calls_that_may_need_more() {
    let lines = [line("Put", "write /svc/me, lease"), line("LeaseLeases", "lease"), line("Status", "")];
    let commands = output::etcdctl(&gathered(&lines), "app");
    for part in ["-- 'app' readwrite '/svc/me'", "LeaseLeases", "Status"] {
        assert!(commands.contains(part), "{commands}");
    }
}
