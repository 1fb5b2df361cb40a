//! Reads what each cluster really holds, from outside the pod and past every fault.

use std::collections::BTreeMap;

use base64::Engine;
use serde_json::{Value, json};

use super::topology::{B, ClusterName, Server, ip};
use crate::lab::http1::base64;
use crate::lab::{Lab, eventually, sh};

/// Every call uses this one key, so that all calls to a store bear on each other.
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

pub fn decode(value: &Value) -> Option<String> {
    String::from_utf8(base64::engine::general_purpose::STANDARD.decode(value.as_str()?).ok()?).ok()
}

/// A new store is at revision 1, and each put adds one.
fn v3_log(lab: &Lab, server: Server) -> Result<Vec<String>, String> {
    let newest: u64 = header(lab, server)?["revision"].as_str().unwrap().parse().unwrap();
    let reads: Vec<_> =
        (2..=newest).map(|revision| json!({"request_range": {"key": base64(KEY), "revision": revision}})).collect();
    let reply = ask(lab, server, &format!("/v3/kv/txn -f -d '{}'", json!({"success": reads})))?;
    let value = |index| decode(&reply[0]["responses"][index]["response_range"]["kvs"][0]["value"]).unwrap();
    Ok((0..reads.len()).map(value).collect())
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
