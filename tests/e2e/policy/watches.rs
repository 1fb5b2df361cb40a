//! A Watch stream carries many watches, and each is judged by itself.

use serde_json::json;

use super::{change_policy, client, field, logged, range, sidecar_under};
use crate::lab::grpc::{Replies, WatchReply};
use crate::lab::http1::{Http1, base64};
use crate::lab::{Cluster, Lab, sh, spawn};

const WATCH: &str = "/etcdserverpb.Watch/Watch";

fn create(key: &str, end: &str) -> Vec<u8> {
    field(1, range(key, end))
}

async fn next(stream: &mut Replies) -> String {
    let WatchReply { id, created, canceled, cancel_reason, events } = stream.next().await.unwrap();
    let value = events.first().map(|event| event.pair.value.escape_ascii().to_string()).unwrap_or_default();
    let reason = cancel_reason.replace("etcd-sidecar: the policy denies", ":");
    format!("{id} {}{}{value}{reason}", if created { "+" } else { "" }, if canceled { "-" } else { "" })
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_denied_watch_is_answered_in_its_turn_and_a_new_policy_ends_only_what_it_denies() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let policy = "rules: [{allow: watch, key: a}, {allow: watch, key: b}]\nlimits: {watches: 2}";
    let sidecar = sidecar_under(&lab, policy, "");
    let mut stream = client().await.open(WATCH, &[], &create("a", ""), false).await.unwrap();
    for request in [create("a", "\0"), create("b", ""), create("b", "")] {
        stream.send(&request);
    }
    for expected in [
        "0 +",
        "-1 +-: watch of all keys from \"a\" on",
        "1 +",
        "-1 +-: watch of the key \"b\", since the pod has reached its limit on watches",
    ] {
        assert_eq!(next(&mut stream).await, expected);
    }
    let verdicts =
        Vec::from_iter(logged("\"key\":\"b\"}],\"verdict\":\"denied").iter().map(|line| line["verdict"].clone()));
    assert_eq!(verdicts, ["allowed", "denied", "allowed", "denied"]);

    change_policy(&sidecar, &policy.replace("key: a", "key: c"));
    assert_eq!(next(&mut stream).await, "0 -: watch of the key \"a\"");
    cluster.admin(0, "put a hidden").ok();
    cluster.admin(0, "put b shown").ok();
    assert_eq!(next(&mut stream).await, "1 shown");
    stream.send(&create("c", ""));
    assert_eq!(next(&mut stream).await, "2 +");
    assert_eq!(cluster.metric(0, "etcd_debugging_mvcc_watcher_total"), 2.0);

    // At the limit, a watch can be replaced without waiting for the cancel's reply.
    stream.send(&field(2, super::number(1, 2)));
    stream.send(&create("c", ""));
    assert_eq!([next(&mut stream).await, next(&mut stream).await], ["2 -", "3 +"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_new_policy_ends_the_watches_and_waits_of_every_kind_of_client() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, "rules: [{allow: [watch, read, lock], prefix: /}]", "--translate=v2");
    let connect = async || Http1::connect(&Cluster::address(0)).await;
    let mut etcdctl = spawn("etcdctl --endpoints $M0 watch /a");
    let request = json!({"create_request": {"key": base64("/a")}});
    let mut json = connect().await.send("POST", "/v3/watch", request).await.unwrap();
    assert_eq!(json.next().await.unwrap().unwrap()["result"]["created"], true);
    let mut v2 = connect().await.send("GET", "/v2/keys/a?wait=true", "").await.unwrap();
    let client = client().await;
    let observer =
        tokio::spawn(async move { client.call_bytes("/v3electionpb.Election/Observe", &[], &field(1, "/e")).await });
    // A Watch stream is judged as well as its watch.
    sidecar.expect("policy_decisions_total verdict=allowed", 6);
    change_policy(&sidecar, "mode: audit\nrules: []");
    let newer = [create("/a", ""), super::number(99, 1)].concat();
    let mut unread = super::client().await.open(WATCH, &[], &newer, false).await.unwrap();
    assert_eq!(next(&mut unread).await, "0 +");

    change_policy(&sidecar, "rules: []");
    assert!(super::is_denied(&unread.next_bytes().await));
    // Go's client shows the reason only for a watch that was never created.
    assert!(!etcdctl.wait().success());
    assert!(sh("etcdctl --endpoints $M0 watch /a").fails().contains("etcd-sidecar: the policy denies watch"));
    assert_eq!(json.next().await.unwrap().unwrap()["result"]["canceled"], true);
    let ending = v2.next().await;
    assert!(!matches!(&ending, Ok(Some(event)) if event["action"].is_string()), "{ending:?}");
    assert!(super::is_denied(&observer.await.unwrap()));
}
