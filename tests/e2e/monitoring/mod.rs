//! The shipped alerts and dashboard, in a real Prometheus that scrapes a real sidecar.

mod incidents;
mod recording;

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::time::Duration;

use serde_json::Value;

use crate::lab::grpc::Client;
use crate::lab::steady::{self, App, AppPlan, Library};
use crate::lab::{Cluster, Lab, Leaf, POD_IP, Process, eventually, http_get, sh, spawn, write};

const ALERTS: &str = include_str!("../../../deploy/chart/files/alerts.yaml");
const DASHBOARD: &str = include_str!("../../../deploy/chart/files/dashboard.json");

#[test]
fn the_alerts_pass_their_rule_tests() {
    let _lab = Lab::new();
    write("alerts.yaml", ALERTS);
    write("alerts.test.yaml", include_str!("alerts.test.yaml"));
    sh("promtool check rules --lint-fatal alerts.yaml; promtool test rules alerts.test.yaml").ok();
}

#[test]
fn every_alert_says_what_to_run() {
    for alert in ALERTS.split("- alert: ").skip(1) {
        let words: Vec<_> = alert.split_once("description:").unwrap().1.split_whitespace().collect();
        assert!(
            words.windows(2).any(|pair| pair[0].eq_ignore_ascii_case("run") && pair[1].starts_with('`')),
            "{alert}"
        );
    }
}

// A worker goes on driving the connections while the test blocks.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn every_query_has_data_and_one_error_of_each_kind_is_noticed() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(3);
    lab.ca.issue("tls/tls", Leaf::client("app").valid_for_days(2));
    lab.ca.issue("etcd-0", Leaf::server(&["10.79.0.10"]).valid_for_days(2));
    let sidecar = lab.sidecar("--http-proxy=10.79.0.200:3128");
    let _prometheus = start_prometheus(&lab);

    // Twice, with a scrape between, so that there are rates.
    let mut watches = Vec::new();
    for round in 1..=2 {
        for member in 0..3 {
            let client = Client::connect(&Cluster::address(member)).await.unwrap();
            watches.push(client.watch("a", 0).await.unwrap());
            if member == 1 {
                cluster.freeze(1);
                let thaw = async {
                    tokio::time::sleep(Duration::from_millis(1100)).await;
                    cluster.thaw(1);
                };
                tokio::join!(client.get("a"), thaw).0.unwrap();
            } else {
                client.get("a").await.unwrap();
            }
        }
        cluster.admin(0, "put a b").ok();
        sh("etcdctl --endpoints $M0 lease keep-alive --once 404");
        eventually(|| query(&lab, &format!("sum(etcd_sidecar_requests_total{{method='Range'}}) == {}", 3 * round)));
        eventually(|| query(&lab, &format!("sum(etcd_sidecar_lease_renewals_total) == {round}")));
    }

    let client = Client::connect(&Cluster::address(2)).await.unwrap();
    client.get("a").await.unwrap();
    cluster.freeze(2);
    client.with_timeout(Duration::from_millis(200)).get("a").await.unwrap_err();
    sidecar.expect("requests_total code=DeadlineExceeded", 1);
    cluster.members[2].kill();
    http_get(&Cluster::address(2), "/health").unwrap_err();
    let impostor = lab.outside(|| TcpListener::bind(Cluster::address(2)).unwrap());
    std::thread::spawn(move || impostor.incoming().take(100).for_each(drop));
    http_get(&Cluster::address(2), "/health").unwrap_err();
    sh("curl -sS --proxy 10.79.0.200:3128 http://elsewhere.test/").fails();
    sidecar.expect("connect_errors_total member=http-proxy", 1);
    sh("curl -sS --cacert ca.crt https://10.79.0.10:2379/health").fails();
    sh("curl -sS http://127.0.0.1:15379/").fails();
    write("tls/tls.key", "broken");

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    assert_panels_have_data(&lab, rows(panels, panels[0]["title"].as_str().unwrap(), Some("Policy")));
    let variables = dashboard["templating"]["list"].as_array().unwrap()[1..].iter().map(|variable| {
        let arguments = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
        let (selector, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
        values(&query(&lab, selector).unwrap(), &[label])
    });
    assert_eq!(variables.collect::<Vec<_>>(), ["apps", "web", "etcd-0, etcd-1, etcd-2"]);

    // The first row's answers.
    let first_row = |panel: usize| query(&lab, panels[panel]["targets"][0]["expr"].as_str().unwrap()).unwrap();
    let slowest = first_row(1).into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert!(slowest.0["member"] == "etcd-1" && slowest.1 > 1.0, "{slowest:?}");
    let failures = first_row(3);
    assert_eq!((values(&failures, &["member", "reason"]).as_str(), failures[0].1), ("etcd-2 server_not_tls", 1.0));

    // Over many short steps, the bars add up to the one failure.
    let bars = panels.iter().find(|panel| panel["title"] == "TLS failures, by pod").unwrap();
    let bars = bars["targets"][0]["expr"].as_str().unwrap().replace("$__interval", "2s");
    eventually(|| query(&lab, "etcd_sidecar_tls_errors_total offset 6s"));
    assert_eq!(query(&lab, &format!("sum_over_time(({bars})[10m:2s])")).unwrap()[0].1, 1.0);

    // Only what cannot pass by itself fires at once.
    let alerts = |selector: &str, expected: &str| {
        eventually(|| {
            let alerts = values(&query(&lab, selector)?, &["alertname", "member"]);
            (alerts == expected).then_some(()).ok_or(alerts)
        })
    };
    alerts(
        "ALERTS{alertstate='firing'}",
        "EtcdSidecarCertificateExpiring -, EtcdSidecarMemberCertificateExpiring etcd-0",
    );
    // etcd-1 may have been avoided while it was frozen.
    alerts(
        "last_over_time(ALERTS{alertstate='pending', alertname=~'.*(Leases|Unreach|Reload).*', member!='etcd-1'}[10m])",
        "EtcdSidecarLeasesAtRisk -, EtcdSidecarMemberUnreachable etcd-2, EtcdSidecarReloadFailed -",
    );
}

#[test]
fn denials_and_delays_show_on_the_dashboard_and_a_denial_raises_its_alert() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    write("policy.yaml", "rules: [{allow: read, key: a}]\nlimits: {perSecond: 1}");
    let _sidecar = lab.sidecar("--policy=policy.yaml");
    let _prometheus = start_prometheus(&lab);
    sh("etcdctl --endpoints $M0 put a b").fails();
    eventually(|| {
        sh("etcdctl --endpoints $M0 get a; etcdctl --endpoints $M0 get a").ok();
        query(&lab, "rate(etcd_sidecar_call_delay_seconds_count[5m]) > 0")
    });
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    assert_panels_have_data(&lab, rows(dashboard["panels"].as_array().unwrap(), "Policy", Some("Steering")));
    eventually(|| query(&lab, "ALERTS{alertname='EtcdSidecarPolicyDenials', alertstate='firing'}"));
}

#[test]
fn a_hung_member_that_apps_are_steered_off_shows_on_the_dashboard_and_starts_its_alert() {
    let lab = Lab::new();
    steady::install();
    let cluster = lab.cluster(3);
    let sidecar = lab.sidecar("");
    let _prometheus = start_prometheus(&lab);
    let urls = (0..3).map(|member| format!("http://{}", Cluster::address(member))).collect();
    let _app = App::start(&AppPlan { library: Library::Go, urls, deadline: Duration::from_secs(2), slow_watches: 0 });
    for member in 0..3 {
        sidecar.expect_some(&format!("requests_total member=etcd-{member} code=OK"));
    }
    let hung = (cluster.leader() + 1) % 3;
    cluster.freeze(hung);
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    assert_panels_have_data(&lab, rows(dashboard["panels"].as_array().unwrap(), "Steering", None));
    eventually(|| query(&lab, &format!("ALERTS{{alertname='EtcdSidecarMemberUnreachable', member='etcd-{hung}'}}")));
}

fn start_prometheus(lab: &Lab) -> Process {
    let target = format!("{{targets: ['{POD_IP}:15380'], labels: {{namespace: apps, pod: web}}}}");
    write("alerts.yaml", ALERTS);
    write(
        "prometheus.yml",
        format!(
            "global: {{scrape_interval: 1s, evaluation_interval: 1s}}\nrule_files: [alerts.yaml]\n\
             scrape_configs: [{{job_name: sidecars, static_configs: [{target}]}}]"
        ),
    );
    lab.outside(|| spawn("prometheus --config.file prometheus.yml --storage.tsdb.path tsdb"))
}

/// The panels from the row `first` up to the row `end`, or to the last.
fn rows<'a>(panels: &'a [Value], first: &str, end: Option<&str>) -> &'a [Value] {
    let position = |title: &str| panels.iter().position(|panel| panel["title"] == title).unwrap();
    &panels[position(first)..end.map_or(panels.len(), position)]
}

fn assert_panels_have_data(lab: &Lab, panels: &[Value]) {
    for panel in panels.iter().filter(|panel| panel["type"] != "row") {
        for target in panel["targets"].as_array().unwrap() {
            let series = eventually(|| query(lab, target["expr"].as_str().unwrap()));
            assert!(series.iter().all(|(labels, _)| labels["member"] != "http-proxy"), "{}", panel["title"]);
            for label in target["legendFormat"].as_str().unwrap_or_default().split("{{").skip(1) {
                let label = label.split("}}").next().unwrap();
                assert!(series[0].0[label].is_string(), "{} has no {label}", panel["title"]);
            }
        }
    }
}

/// Each series' labels and value, with Grafana's variables filled in. No series with a number is an error.
fn query(lab: &Lab, expression: &str) -> Result<Vec<(Value, f64)>, String> {
    let variables = [
        ("$namespace", "apps"),
        ("$pod", ".*"),
        ("$member", ".*"),
        ("$__rate_interval", "5m"),
        ("$__interval", "5m"),
        ("$__range", "1h"),
    ];
    write("query", variables.iter().fold(expression.to_owned(), |text, (name, value)| text.replace(name, value)));
    let reply =
        lab.outside(|| sh("curl -sS --fail-with-body --data-urlencode query@query http://127.0.0.1:9090/api/v1/query"));
    let reply: Value = serde_json::from_str(&reply.result()?).unwrap();
    let series = reply["data"]["result"].as_array().unwrap().iter();
    let series = series.map(|series| (series["metric"].clone(), series["value"][1].as_str().unwrap().parse().unwrap()));
    let series: Vec<_> = series.filter(|(_, value): &(_, f64)| value.is_finite()).collect();
    if series.is_empty() { Err(format!("no data for {expression}")) } else { Ok(series) }
}

/// The distinct values that the series have for these labels.
fn values(series: &[(Value, f64)], labels: &[&str]) -> String {
    let of = |all: &Value| labels.iter().map(|label| all[label].as_str().unwrap_or("-")).collect::<Vec<_>>().join(" ");
    Vec::from_iter(series.iter().map(|(all, _)| of(all)).collect::<BTreeSet<_>>()).join(", ")
}
