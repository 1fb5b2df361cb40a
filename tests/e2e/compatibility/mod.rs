//! What was written against a release still works. Each folder here holds what that release offered.

use std::collections::BTreeSet;

use crate::lab::{ClusterPlan, Lab, Sidecar, http_get, read, sh, spawn, write};

#[test]
fn released_flags_keep_their_variables_and_defaults() {
    let _lab = Lab::new();
    for line in include_str!("0.1.0/flags.tsv").lines() {
        let [command, flag, notes @ ..] = &line.split('\t').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let help = sh(&format!("etcd-sidecar {command} --help")).ok();
        let mut entries = help.split("\n      --").map(|entry| entry.split_whitespace().collect::<Vec<_>>());
        let entry = entries.find(|words| words[0] == &flag[2..]).unwrap_or_else(|| panic!("{line} is gone")).join(" ");
        assert!(notes.iter().all(|note| entry.contains(note)), "{line} has become {entry}");
    }
}

#[test]
fn under_released_rules_the_released_series_and_routes_are_served() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    write("rules.v4", include_str!("0.1.0/rules.v4"));
    write("rules.v6", include_str!("0.1.0/rules.v6"));
    sh("iptables-restore --noflush rules.v4; ip6tables-restore --noflush rules.v6").ok();
    let sidecar = Sidecar::run_as(2379, "", "");
    for route in ["/readyz", "/healthz", "/metrics", "/members", "/settings", "/checkup"] {
        assert!(sidecar.get(route).contains(" 200 "), "{route}");
    }
    assert!(sh("etcdctl --endpoints $M0 member list").ok().contains("http://10.79.0.10:2379"), "the rules match");

    let _watch = spawn("etcdctl --endpoints $M0 watch a");
    let plain = lab.listen(2379);
    std::thread::spawn(move || plain.incoming().take(10).for_each(drop));
    ["10.79.0.200:2379", "10.79.0.11:2379"].iter().for_each(|address| _ = http_get(address, "/").unwrap_err());
    sidecar.expect("streams_active method=Watch", 1);
    let metrics = sidecar.metrics();
    for line in include_str!("0.1.0/series.txt").lines() {
        let (name, labels) = line.split_once(' ').unwrap_or((line, ""));
        let series = *metrics.series(name).first().unwrap_or_else(|| panic!("{name} is gone"));
        let found: BTreeSet<_> = series.split(['{', ',']).filter_map(|pair| Some(pair.split_once("=\"")?.0)).collect();
        assert_eq!(found, labels.split_whitespace().collect(), "{series}");
    }
    let members: serde_json::Value = serde_json::from_str(&sh("curl -fsS localhost:15380/members").ok()).unwrap();
    let fields: Vec<_> = members["members"][0].as_object().unwrap().keys().collect();
    assert_eq!(fields, ["name", "id", "cluster_id", "learner", "client_urls", "peer_urls", "addresses", "alias"]);
}

#[test]
fn a_released_state_file_opens_and_stays_readable_by_that_release() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(ClusterPlan { size: 1, advertise: "https://localhost:2379", ..Default::default() });
    let released = include_str!("0.1.0/aliases.json").replace("10276657743932975437", &cluster.id(0).to_string());
    sh("install -d -o 2379 state").ok();
    write("state/aliases.json", &released);
    let _sidecar = lab.sidecar("--state-dir=state");
    sh("etcdctl --endpoints http://127.0.0.1:15777 put a b").ok();

    let [before, after] =
        [released, read("state/aliases.json")].map(|text| serde_json::from_str::<serde_json::Value>(&text).unwrap());
    for field in ["/version", "/aliases/0/port", "/aliases/0/member"] {
        assert_eq!(after.pointer(field), before.pointer(field));
    }
}

#[test]
fn a_released_access_log_and_released_policies_load() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let log = include_str!("0.3.0/access.jsonl");
    write("access.log", log);
    write("granted.yaml", include_str!("0.3.0/granted.yaml"));
    write("documented.yaml", include_str!("0.3.0/documented.yaml"));
    sh("etcd-sidecar grants access.log >new.yaml").ok();
    for policy in ["granted.yaml", "new.yaml"] {
        let report = sh(&format!("etcd-sidecar policy check {policy} --against access.log")).ok();
        assert_eq!(report, format!("The policy allows all {} calls.", log.lines().count()));
    }
    let _sidecar = lab.sidecar("--policy=documented.yaml");
    sh("etcdctl --endpoints $M0 get /config/a").ok();
    assert!(sh("etcdctl --endpoints $M0 put /config/a b").fails().contains("the policy denies write"));
}
