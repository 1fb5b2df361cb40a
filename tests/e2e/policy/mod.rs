//! The key policy, its limits, the access log, and the tools that go with them.

mod access_log;
mod apps;
mod bypasses;
mod grants;
mod health;
mod leases;
mod limits;
mod one_path;
mod property;
mod watches;
mod workflow;

use serde_json::Value;

use crate::lab::grpc::{Client, Error};
use crate::lab::{Cluster, Lab, Sidecar, eventually, read, sh, write};

const LOG: &str = "state/access.log";

/// With an access log too.
fn sidecar_under(lab: &Lab, policy: &str, flags: &str) -> Sidecar {
    write("policy.yaml", policy);
    lab.sidecar_with_state(&format!("--policy=policy.yaml --access-log={LOG} {flags}"))
}

/// Replaces the file as a kubelet does, and waits until the sidecar has read it.
pub fn change_policy(sidecar: &Sidecar, policy: &str) {
    let before = sidecar.metrics().sum("policy_reloads_total");
    write("policy.new", policy);
    sh("mv policy.new policy.yaml").ok();
    sidecar.expect_that("policy_reloads_total", |reloads| reloads > before);
}

/// The log's lines, once one of them holds `text`.
fn logged(text: &str) -> Vec<Value> {
    let log = eventually(|| Some(read(LOG)).filter(|log| log.contains(text) && log.ends_with('\n')).ok_or(read(LOG)));
    log.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

async fn client() -> Client {
    Client::connect(&Cluster::address(0)).await.unwrap()
}

/// Whether the policy has denied a gRPC call. Any other failure is the test's.
#[track_caller]
fn is_denied<T>(result: &Result<T, Error>) -> bool {
    let Err(error) = result else { return false };
    let status = error.to_string();
    assert!(status.contains(r#""grpc-status": "7""#) && status.contains("etcd-sidecar: the policy denies"), "{status}");
    true
}

/// A protobuf field that holds bytes or a message. Requests are written with these, so that they can be odd.
fn field(tag: u32, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::bytes::encode(tag, &bytes.as_ref().to_vec(), &mut encoded);
    encoded
}

/// A protobuf field that holds a number or a flag.
fn number(tag: u32, value: u64) -> Vec<u8> {
    let mut encoded = Vec::new();
    prost::encoding::uint64::encode(tag, &value, &mut encoded);
    encoded
}

/// The fields that Range, DeleteRange and a watch all start with.
fn range(key: impl AsRef<[u8]>, end: impl AsRef<[u8]>) -> Vec<u8> {
    if end.as_ref().is_empty() { field(1, key) } else { [field(1, key), field(2, end)].concat() }
}
