//! A v2 watcher that goes on from the next index hears of every change.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use super::grpc_only;
use super::v2::{M, client};
use crate::lab::grpc::Client;
use crate::lab::http1::{Http1, Lines, base64};
use crate::lab::{Cluster, ClusterPlan, Lab, SERVICE, eventually, sh, spawn};

fn head_index(reply: &Lines) -> u64 {
    reply.headers["x-etcd-index"].to_str().unwrap().parse().unwrap()
}

async fn put_all(client: &mut Http1, keys: &[&str]) {
    let puts: Value = keys.iter().map(|key| json!({"request_put": {"key": base64(key)}})).collect();
    client.post("kv/txn", json!({"success": puts})).await;
}

fn values(node: &Value) -> BTreeMap<String, Value> {
    let own = node.get("value").map(|value| (node["key"].as_str().unwrap().to_owned(), value.clone()));
    own.into_iter().chain(node["nodes"].as_array().into_iter().flatten().flat_map(values)).collect()
}

#[tokio::test]
async fn a_follower_of_random_transactions_and_prefix_deletes_ends_with_the_stores_contents() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let _sidecar = lab.sidecar("--translate=json,v2");
    for seed in 1..=4 {
        let (mut rng, folder) = (Rng::with_seed(seed), format!("/s{seed}"));
        let (mut writer, mut follower, mut pace) = (client().await, client().await, rng.fork());
        let mut index = head_index(&follower.send("GET", &format!("/v2/keys{folder}"), "").await.unwrap());
        let writing = async {
            for round in 0..60 {
                let operation = |name: &str| {
                    let prefix = format!("{folder}{name}/");
                    if rng.usize(..4) == 0 {
                        let range = json!({"key": base64(&prefix), "range_end": base64(format!("{folder}{name}0"))});
                        return vec![json!({"request_delete_range": range})];
                    }
                    let put = |key| json!({"request_put": {"key": base64(format!("{prefix}{key}")), "value": base64(round.to_string())}});
                    (0..5).filter(|_| rng.usize(..4) == 0).map(put).collect()
                };
                let success: Value =
                    ["/a", "/a-b", "/c/d", "-outside", "/_hidden"].into_iter().flat_map(operation).collect();
                assert_eq!(writer.post("kv/txn", json!({"success": success})).await.0, 200);
            }
            put_all(&mut writer, &[&format!("{folder}/end")]).await;
        };
        let mut copy = BTreeMap::new();
        let following = async {
            while !copy.contains_key(&format!("{folder}/end")) {
                if pace.usize(..25) == 0 {
                    follower = client().await;
                }
                let target = format!("/v2/keys{folder}?wait=true&recursive=true&waitIndex={}", index + 1);
                let reply = follower.send("GET", &target, "").await.unwrap();
                let (in_head, (_, event)) = (head_index(&reply), reply.whole().await);
                let next = event["node"]["modifiedIndex"].as_u64().unwrap();
                assert!(index < next && in_head <= next, "seed {seed}: {index}, then {in_head} and {event}");
                let key = event["node"]["key"].as_str().unwrap().to_owned();
                let before = match event["action"] == "delete" {
                    true => copy.remove(&key),
                    false => copy.insert(key, event["node"]["value"].clone()),
                };
                assert_eq!(before.as_ref(), event["prevNode"].get("value"), "seed {seed}: a change was missed");
                index = next;
            }
        };
        tokio::join!(writing, following);
        assert_eq!(
            copy,
            values(&writer.get(&format!("/v2/keys{folder}?recursive=true")).await.1["node"]),
            "seed {seed}"
        );
    }
}

#[tokio::test]
async fn every_index_that_is_handed_out_can_be_waited_from() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let _sidecar = lab.sidecar("--translate=json,v2");
    let mut client = client().await;
    // Revisions 2 to 5.
    for keys in [&["/d/a"][..], &["/d-sibling", "/d/_hidden"], &["/d/a", "/elsewhere", "/d/b"], &["/d/c"]] {
        put_all(&mut client, keys).await;
    }
    let mut wait = async |index: u64| {
        let target = format!("/v2/keys/d?wait=true&recursive=true&waitIndex={index}");
        let (status, mut body) = client.get(&target).await;
        match status {
            200 => (body["node"]["modifiedIndex"].as_u64().unwrap(), body["node"]["key"].take()),
            _ => (body["index"].as_u64().unwrap(), body["errorCode"].take()),
        }
    };
    for (from, index, key) in [(1, 2 * M, "/d/a"), (2 * M + 1, 3 * M + 1, "/d/a"), (3 * M + 2, 4 * M, "/d/b")] {
        assert_eq!([wait(from).await, wait(index).await], [(index, json!(key)), (index, json!(key))]);
    }
    sh("etcdctl --endpoints $M0 compact --physical 5").ok();
    assert_eq!(wait(5 * M).await, (5 * M, json!("/d/c")));
    assert_eq!(wait(4 * M + 1).await, (5 * M, json!(401)));
    sh("etcdctl --endpoints $M0 del /d/c").ok();
    assert_eq!(wait(5 * M + 1).await, (6 * M, json!("/d/c")));
    assert_eq!(wait(5 * M + 900_001).await, (6 * M, json!(401)));
}

#[tokio::test]
async fn a_wait_sends_its_head_at_once_and_leaves_no_watch_behind() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(grpc_only());
    let _sidecar = lab.sidecar("--translate=json,v2");
    let (mut writer, mut idle) = (client().await, Vec::new());
    put_all(&mut writer, &["/other"]).await;
    for (query, index) in [("", 2 * M), ("&waitIndex=3000001", 3 * M), ("&waitIndex=3000001", 3 * M)] {
        let (mut client, key) = (client().await, format!("/d{}", idle.len()));
        let reply = client.send("GET", &format!("/v2/keys{key}?wait=true&recursive=true{query}"), "").await.unwrap();
        assert_eq!((reply.status, head_index(&reply)), (200, index));
        put_all(&mut writer, &[&format!("{key}/a"), &format!("{key}/b")]).await;
        assert_eq!(reply.whole().await.1["node"]["key"], format!("{key}/a"));
        idle.push(client);
    }
    eventually(|| {
        (cluster.metric(0, "etcd_debugging_mvcc_watcher_total") == 0.0).then_some(()).ok_or("one is left".into())
    });

    let mut stream =
        idle[0].send("GET", "/v2/keys/d0?wait=true&recursive=true&stream=true&waitIndex=1", "").await.unwrap();
    put_all(&mut writer, &["/d0/c"]).await;
    for key in ["/d0/a", "/d0/b", "/d0/c"] {
        assert_eq!(stream.next().await.unwrap().unwrap()["node"]["key"], key);
    }
}

#[tokio::test]
async fn a_client_that_is_behind_catches_up_in_little_memory_and_a_refused_write_keeps_the_connection() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json,v2");
    let (mut client, grpc) = (client().await, Client::connect(&Cluster::address(0)).await.unwrap());
    // Revisions 2 to 41, and then one whose 20 events come in fragments.
    for number in 0..40 {
        grpc.put(&format!("/d/{}", number % 20), &vec![b'x'; 1 << 20]).await.unwrap();
    }
    client.post("kv/deleterange", json!({"key": base64("/d/"), "range_end": base64("/d0")})).await;
    let (before, mut index) = (sidecar.peak_bytes(), 0);
    for expected in
        (2..=41).map(|revision| revision * M).chain((1..20).map(|position| 41 * M + position)).chain([42 * M])
    {
        let (_, reply) = client.get(&format!("/v2/keys/d?wait=true&recursive=true&waitIndex={}", index + 1)).await;
        index = reply["node"]["modifiedIndex"].as_u64().unwrap();
        assert_eq!(index, expected);
        assert_eq!(client.send("PUT", "/v2/keys/a", "value=x".repeat(20_000)).await.unwrap().whole().await.0, 403);
    }
    assert!(sidecar.peak_bytes() < before + (30 << 20), "{before} to {}", sidecar.peak_bytes());
    assert!(cluster.metric(0, r#"grpc_server_started_total.*"Watch".*etcdserverpb"#) < 10.0);
}

#[test]
fn etcds_own_watcher_hears_of_every_key_and_is_fenced_behind_a_service() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(ClusterPlan { size: 3, ..grpc_only() });
    lab.outside(|| sh("iptables -t nat -A PREROUTING -d 10.79.0.100 -j DNAT --to-destination 10.79.0.12").ok());
    let sidecar = lab.sidecar("--translate=v2 --fence-leaderless");
    let watcher =
        spawn(&format!("env ETCDCTL_API=2 etcdctl --no-sync --endpoints http://{SERVICE} watch -r --forever /d"));
    sidecar.expect("member_has_leader member=etcd-2", 1);
    cluster.admin(0, r"txn <<< $'\nput /d/a 1\nput /d/b 2\n\n\n'").ok();
    cluster.admin(0, "del --prefix /d/").ok();
    watcher.wait_for("[delete] /d/b");
    let heard: Vec<_> = watcher.output().lines().filter(|line| line.starts_with('[')).map(str::to_owned).collect();
    assert_eq!(heard, ["[set] /d/a", "[set] /d/b", "[delete] /d/a", "[delete] /d/b"]);
    cluster.cut_off_from_peers(2);
    sidecar.expect_some("connections_lost_total member=etcd-2 reason=fenced");
}
