//! Records a real sidecar's metrics, and plays them to the alerts in `promtool`.
//!
//! Each scrape counts as 30 s, so an hour takes seconds, and a slow machine records the same as a fast one.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::ALERTS;
use crate::lab::grpc::{Client, Error, Replies};
use crate::lab::{Cluster, Sidecar, sh, write};

const LABELS: &str = "alertname, severity, namespace, member, reason";

/// An app with a connection and a watch on each of its members, which dials again whatever it has lost.
pub struct Recording<'a> {
    sidecar: &'a Sidecar,
    connections: Vec<Option<(Client, Replies)>>,
    started: f64,
    scrapes: Vec<BTreeMap<String, f64>>,
    expectations: Vec<Value>,
}

impl<'a> Recording<'a> {
    pub fn start(sidecar: &'a Sidecar, members: usize) -> Self {
        Self {
            sidecar,
            connections: (0..members).map(|_| None).collect(),
            started: SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64(),
            scrapes: Vec::new(),
            expectations: Vec::new(),
        }
    }

    pub async fn run_minutes(&mut self, minutes: usize) {
        for _ in 0..2 * minutes {
            for member in 0..self.connections.len() {
                let is_lost = self.call(member).await.is_err_and(|error| !error.to_string().contains("denied"));
                if is_lost {
                    self.connections[member] = None;
                }
            }
            self.scrape();
        }
    }

    pub fn drop_connections(&mut self) {
        self.connections.fill_with(|| None);
    }

    /// Exactly these alerts fire now. Each is given by its labels.
    pub fn expect_firing(&mut self, alerts: &[&str]) {
        self.expect("ALERTS{alertstate='firing'}", alerts);
    }

    /// Exactly these alerts have fired at any time.
    pub fn expect_ever(&mut self, alerts: &[&str]) {
        self.expect("count_over_time(ALERTS{alertstate='firing'}[1d])", alerts);
    }

    /// Checks what was expected, as if one pod in each of `namespaces` had seen all this.
    pub fn play(&self, namespaces: &[&str]) {
        let mut names: Vec<_> = self.scrapes.iter().flat_map(BTreeMap::keys).collect();
        names.sort();
        names.dedup();
        let mut input = Vec::new();
        for (pod, namespace) in namespaces.iter().enumerate() {
            for name in &names {
                let (family, labels) = name.split_once('{').unwrap_or((name, "}"));
                let series = format!("{family}{{job='pods',instance='{pod}',namespace='{namespace}',{labels}");
                input.push(json!({"series": series, "values": self.values(name)}));
            }
        }
        let test = json!({"interval": "30s", "input_series": input, "promql_expr_test": self.expectations});
        let file = json!({"rule_files": ["alerts.yaml"], "evaluation_interval": "30s", "tests": [test]});
        write("alerts.yaml", ALERTS);
        write("recorded.json", file.to_string());
        sh("promtool test rules recorded.json").ok();
    }

    async fn call(&mut self, member: usize) -> Result<(), Error> {
        let limit = Duration::from_secs(3);
        if self.connections[member].is_none() {
            let client = Client::connect(&Cluster::address(member)).await?.with_timeout(limit);
            let watch = tokio::time::timeout(limit, client.watch("/app/watched", 0)).await??;
            self.connections[member] = Some((client, watch));
        }
        let (client, _) = self.connections[member].as_ref().unwrap();
        client.get("/app/a").await?;
        if member == 0 {
            client.put("/app/a", b"b").await?;
        }
        Ok(())
    }

    fn scrape(&mut self) {
        let mut scrape = BTreeMap::new();
        for line in self.sidecar.metrics().0.lines().filter(|line| !line.starts_with('#')) {
            let (name, value) = line.rsplit_once(' ').unwrap();
            let mut value: f64 = value.parse().unwrap();
            // promtool's clock starts at 0.
            if name.contains("_timestamp_seconds") || name == "process_start_time_seconds" {
                value -= self.started;
            }
            if ALERTS.contains(name.split('{').next().unwrap()) {
                scrape.insert(name.to_owned(), value);
            }
        }
        self.scrapes.push(scrape);
    }

    fn values(&self, name: &str) -> String {
        let values = self.scrapes.iter().map(|scrape| scrape.get(name).map_or("stale".to_owned(), f64::to_string));
        values.collect::<Vec<_>>().join(" ")
    }

    fn expect(&mut self, series: &str, alerts: &[&str]) {
        let samples: Vec<_> =
            alerts.iter().map(|labels| json!({"labels": format!("{{{labels}}}"), "value": 1})).collect();
        self.expectations.push(json!({
            "expr": format!("count by ({LABELS}) ({series})"),
            "eval_time": format!("{}s", 30 * (self.scrapes.len() - 1)),
            "exp_samples": samples,
        }));
    }
}
