//! The app: etcdctl and curl, whose own dialling, failover and certificate checks are the yardstick.

use std::fmt;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::store::{Api, KEY, Store, decode};
use super::topology::Target;
use crate::lab::http1::base64;
use crate::lab::{patience, sh};

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    OwnTls,
    Captured,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    /// gRPC.
    Etcdctl,
    /// HTTP/1, to the JSON gateway.
    CurlJson,
    /// HTTP/1, to the v2 API. etcd carries out such a write even if its client has left, so a late one shows.
    CurlV2,
}

/// One put or one linearizable read. It is tried once.
#[derive(Clone, Copy)]
pub struct Call {
    pub number: usize,
    pub client: Client,
    pub target: Target,
    pub writes: bool,
    /// The app's own TLS should get an answer.
    pub answerable: bool,
    /// The client waits for an answer or a refusal. Otherwise it gives up early.
    pub waits: bool,
    /// While the call lasts, a server that may take it is within reach.
    pub deliverable: bool,
}

pub struct Outcome {
    pub call: Call,
    pub start: Instant,
    pub end: Instant,
    /// The value that a read found, or the client's complaint.
    pub result: Result<Option<String>, String>,
}

const GIVES_UP_AFTER: Duration = Duration::from_millis(400);

/// How long a client with its own TLS waits for an answer: 5 s.
fn deadline() -> Duration {
    patience() / 6
}

/// How much longer a captured client waits: 5 s, which is the default `--connect-timeout`.
pub fn slack() -> Duration {
    patience() / 6
}

/// On a busy machine a cluster can hold an election at any time, in one run and not in the other. These errors
/// are etcd's own answers to such luck, so the sidecar did deliver the call.
pub fn is_etcds_own(complaint: &str) -> bool {
    let errors = [
        "etcdserver: leader changed",
        "etcdserver: no leader",
        "etcdserver: request timed out",
        "raft proposal dropped",
        // A member that is shutting down answers a new gRPC call with an empty page.
        "HTTP status code 200; transport: missing content-type",
        // A deadline inside etcd. A client's own has the code DeadlineExceeded.
        "code = Unknown desc = context deadline exceeded",
        "UNKNOWN: context deadline exceeded",
        "ValueError('context deadline exceeded')",
    ];
    errors.iter().any(|error| complaint.contains(error))
}

impl Transport {
    pub fn urls(self, target: Target) -> Vec<String> {
        let scheme = if self == Self::OwnTls { "https" } else { "http" };
        target.hosts().iter().map(|host| format!("{scheme}://{host}:2379")).collect()
    }
}

impl Call {
    pub fn make(self, transport: Transport) -> Outcome {
        let start = Instant::now();
        let output = sh(&self.command(transport));
        let end = Instant::now();
        let result = match output.status.success() {
            true => self.parse(output.stdout.trim()),
            false => Err(format!("{} {}", output.stdout.trim(), output.stderr.trim()).replace('\n', " ")),
        };
        Outcome { call: self, start, end, result }
    }

    /// No two calls write the same value, so a value in a store tells which call put it there.
    pub fn value(self) -> String {
        format!("call-{}", self.number)
    }

    pub fn store(self) -> Store {
        Store { cluster: self.target.cluster(), api: if self.client == Client::CurlV2 { Api::V2 } else { Api::V3 } }
    }

    fn command(self, transport: Transport) -> String {
        let (tls, slack) = match transport {
            Transport::OwnTls => ("--cacert tls/ca.crt --cert tls/tls.crt --key tls/tls.key", Duration::ZERO),
            Transport::Captured => ("", slack()),
        };
        let url = transport.urls(self.target).join(",");
        let value = self.value();
        let seconds = if self.waits { deadline() + slack } else { GIVES_UP_AFTER }.as_secs_f64();
        let etcdctl = format!("etcdctl {tls} --endpoints {url} --dial-timeout {seconds}s --command-timeout {seconds}s");
        let curl = format!("curl -sS --http1.1 {tls} --max-time {seconds} {url}");
        match (self.client, self.writes) {
            (Client::Etcdctl, true) => format!("{etcdctl} put {KEY} {value}"),
            (Client::Etcdctl, false) => format!("{etcdctl} get {KEY} --print-value-only"),
            (Client::CurlJson, true) => {
                format!("{curl}/v3/kv/put -d '{}'", json!({"key": base64(KEY), "value": base64(value)}))
            }
            (Client::CurlJson, false) => format!("{curl}/v3/kv/range -d '{}'", json!({"key": base64(KEY)})),
            (Client::CurlV2, true) => format!("{curl}/v2/keys/{KEY} -X PUT -d value={value}"),
            (Client::CurlV2, false) => format!("{curl}/v2/keys/{KEY}?quorum=true"),
        }
    }

    fn parse(self, reply: &str) -> Result<Option<String>, String> {
        const V2_KEY_NOT_FOUND: u64 = 100;
        let json: Value = serde_json::from_str(reply).unwrap_or_default();
        let value = match self.client {
            Client::Etcdctl => Some(reply.to_owned()).filter(|value| !value.is_empty()),
            Client::CurlJson if json["header"].is_object() => decode(&json["kvs"][0]["value"]),
            Client::CurlV2 if json["node"].is_object() => json["node"]["value"].as_str().map(str::to_owned),
            Client::CurlV2 if json["errorCode"] == V2_KEY_NOT_FOUND => None,
            _ => return Err(reply.to_owned()),
        };
        Ok(value.filter(|_| !self.writes))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verb = if self.writes { "put" } else { "get" };
        write!(f, "{} ({:?} {verb} at {})", self.value(), self.client, self.target.hosts().join(","))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let took = self.end - self.start;
        match &self.result {
            Ok(None) => write!(f, "ok in {took:.1?}"),
            Ok(Some(value)) => write!(f, "read {value} in {took:.1?}"),
            Err(complaint) => write!(f, "failed in {took:.1?}: {}", complaint.trim()),
        }
    }
}
