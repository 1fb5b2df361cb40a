//! Reads what each cluster really holds, from outside the pod and past every fault.

use std::collections::BTreeMap;

use base64::Engine;
use serde_json::{Value, json};

use super::topology::{B, ClusterName, Server, ip};
use crate::lab::http1::base64;
use crate::lab::steady::{MARKER, PREFIX};
use crate::lab::{Lab, eventually, sh};

/// Every call of the script uses this one key, so that all calls to a store bear on each other.
pub const KEY: &str = "key";

/// etcd keeps the keys of its two APIs apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    V2,
    V3,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Store {
    pub cluster: ClusterName,
    pub api: Api,
}

impl Store {
    pub const ALL: [Self; 4] = [
        Self { cluster: ClusterName::A, api: Api::V2 },
        Self { cluster: ClusterName::A, api: Api::V3 },
        Self { cluster: ClusterName::B, api: Api::V2 },
        Self { cluster: ClusterName::B, api: Api::V3 },
    ];

    /// Every value that the key has had, by rising revision.
    pub fn log(self, lab: &Lab) -> Vec<String> {
        let server = if self.cluster == ClusterName::B { B } else { 0 };
        eventually(|| match self.api {
            Api::V2 if !crate::lab::has_v2_store() => Ok(Vec::new()),
            Api::V2 => v2_log(lab, server),
            Api::V3 => v3_log(lab, server),
        })
    }
}

/// The header of a linearizable read, which only a member with a quorum can give.
pub fn header(lab: &Lab, server: Server) -> Result<Value, String> {
    let request = format!("/v3/kv/range -f --max-time 1 -d '{}'", json!({"key": base64(KEY)}));
    Ok(ask(lab, server, &request)?[0]["header"].take())
}

/// Returns the revision of the write.
pub fn put_marker(lab: &Lab, server: Server) -> Result<u64, String> {
    let request = format!("/v3/kv/put -f --max-time 2 -d '{}'", json!({"key": base64(MARKER)}));
    Ok(number(&ask(lab, server, &request)?[0]["header"]["revision"]))
}

/// The long-lived apps name only cluster A, so B should have none.
pub fn steady_keys_in_b(lab: &Lab) -> u64 {
    let range = json!({"key": base64(PREFIX), "range_end": base64("\0"), "count_only": true});
    number(&eventually(|| ask(lab, B, &format!("/v3/kv/range -f -d '{range}'")))[0]["count"])
}

pub fn decode(value: &Value) -> Option<String> {
    String::from_utf8(base64::engine::general_purpose::STANDARD.decode(value.as_str()?).ok()?).ok()
}

/// etcd's JSON has 64-bit numbers as strings, and leaves out a zero.
fn number(value: &Value) -> u64 {
    value.as_str().map_or(0, |digits| digits.parse().unwrap())
}

/// Walks back from the newest value, which revision 0 stands for. A new store is at revision 1, and is empty.
fn v3_log(lab: &Lab, server: Server) -> Result<Vec<String>, String> {
    let mut log = Vec::new();
    let mut revision = 0;
    loop {
        let range = json!({"key": base64(KEY), "revision": revision});
        let reply = ask(lab, server, &format!("/v3/kv/range -f -d '{range}'"))?;
        let found = &reply[0]["kvs"][0];
        let Some(value) = decode(&found["value"]) else {
            return Ok(log);
        };
        log.insert(0, value);
        revision = number(&found["mod_revision"]) - 1;
    }
}

/// v2 has no reads of the past, but a watch from a past index returns the first change at or after it.
fn v2_log(lab: &Lab, server: Server) -> Result<Vec<String>, String> {
    let now = ask(lab, server, &format!("/v2/keys/{KEY}?quorum=true"))?.remove(0);
    let Some(newest) = now["node"]["modifiedIndex"].as_u64() else {
        return if now["message"] == "Key not found" { Ok(Vec::new()) } else { Err(now.to_string()) };
    };
    let changes = ask(lab, server, &format!("'/v2/keys/{KEY}?wait=true&waitIndex=[1-{newest}]' -f"))?;
    let by_index: BTreeMap<_, _> = changes
        .iter()
        .map(|change| (change["node"]["modifiedIndex"].as_u64(), change["node"]["value"].as_str().unwrap().to_owned()))
        .collect();
    Ok(by_index.into_values().collect())
}

/// `request` is a path and curl's options. The server's certificate may be a bad one on purpose, so it is not checked.
fn ask(lab: &Lab, server: Server, request: &str) -> Result<Vec<Value>, String> {
    // Without `--cacert`, curl would spend most of its time loading the system's roots.
    const TLS: &str = "--cacert ca.crt --cert root.crt --key root.key";
    let command = format!("curl -sSk --http1.1 {TLS} https://{}:2379{request}", ip(server));
    let replies = lab.outside(|| sh(&command)).result()?;
    serde_json::Deserializer::from_str(&replies).into_iter().collect::<Result<_, _>>().map_err(|_| replies.clone())
}
