//! `doctor` raises nothing on a healthy set-up, and gives each broken one its own cause.

mod fixes;
mod identity;
mod members;
mod pod;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::lab::sh;

/// As `kubectl exec` into the sidecar's container would run it.
const AS_SIDECAR: &str = "setpriv --reuid 2379 --regid 2379 --clear-groups";

/// One run's JSON.
struct Report(Value);

fn doctor(flags: &str) -> Report {
    doctor_with("", flags)
}

/// Also checks what holds for every run: its time, its exit status, and a fix for every problem.
fn doctor_with(wrapper: &str, flags: &str) -> Report {
    let started = Instant::now();
    let output = sh(&format!("{wrapper} etcd-sidecar doctor --output json {flags}"));
    assert!(started.elapsed() < Duration::from_secs(10), "it took {:?}", started.elapsed());
    let report = Report(serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:#?}")));
    let failed = report.checks().any(|check| check["status"] == "fail");
    assert_eq!((output.status.code(), &report.0["ok"]), (Some(failed.into()), &(!failed).into()), "{output:#?}");
    for check in report.checks() {
        let is_problem = check["status"] == "fail" || check["status"] == "warn";
        assert!(["reason", "cause", "fix"].iter().all(|field| check[field].is_string() == is_problem), "{check}");
    }
    report
}

impl Report {
    /// Checks that these are all the problems, each written as `fail refused`. Most tests have no app, so
    /// `nothing_seen` is left out.
    #[track_caller]
    fn raises(&self, expected: &[&str]) -> &Self {
        let problems = self.checks().filter(|check| check["reason"].is_string() && check["reason"] != "nothing_seen");
        let raised: BTreeSet<_> = problems.map(|check| words(check, &["status", "reason"])).collect();
        assert_eq!(raised, expected.iter().map(ToString::to_string).collect(), "{}", self.lines());
        self
    }

    /// Checks that there is a line that starts as `ok tls etcd-0` does, and holds `text`.
    #[track_caller]
    fn says(&self, start: &str, text: &str) -> &Self {
        let lines = self.lines();
        assert!(
            lines.lines().any(|line| line.starts_with(start) && line.contains(text)),
            "no {start} … {text}:\n{lines}"
        );
        self
    }

    fn lines(&self) -> String {
        self.checks().map(|check| words(check, &["status", "check", "subject", "reason", "detail"]) + "\n").collect()
    }

    fn checks(&self) -> impl Iterator<Item = &Value> {
        self.0["checks"].as_array().unwrap().iter()
    }
}

fn words(check: &Value, fields: &[&str]) -> String {
    let words = fields.iter().filter_map(|field| check[field].as_str()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join(" ")
}
