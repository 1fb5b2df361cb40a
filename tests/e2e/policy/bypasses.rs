//! Every known way round a key policy, those that etcd's own roles have had among them.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use super::{change_policy, client, field, is_denied, number, range, sidecar_under};
use crate::lab::http1::{Http1, base64};
use crate::lab::{Cluster, ClusterPlan, Lab, exchange, keep_alive_call, sh, spawn, with_v2};

const POLICY: &str = "rules:
  - {allow: [read, watch, write, delete, lock], prefix: /app/}
  - {allow: [write, deleteRange], prefix: /drop/}";

fn cluster_with_a_secret(lab: &Lab) -> Cluster<'_> {
    let cluster = lab.cluster(1);
    cluster.admin(0, "put /secret hidden").ok();
    cluster
}

#[track_caller]
fn assert_secret_is_unchanged(cluster: &Cluster) {
    assert_eq!(cluster.admin(0, "get /secret --print-value-only").ok(), "hidden");
}

#[tokio::test]
async fn no_request_reaches_past_its_keys() {
    let lab = Lab::new();
    let cluster = cluster_with_a_secret(&lab);
    let _sidecar = sidecar_under(&lab, POLICY, "");
    let client = client().await;
    let (put, own_put) = (range("/secret", "changed"), range("/app/a", "b"));
    let (success, failure, nested) = (|op| field(2, op), |op| field(3, op), |txn| field(4, txn));
    let leader = field(1, [field(1, "/app/e"), field(2, "/secret")].concat());
    for (way, method, request) in [
        ("a range to the end", "KV/Range", range("/app/", "\0")),
        ("an empty range_end that is written out", "KV/Range", [field(1, "/app/"), field(2, "")].concat()),
        ("the same in a compare", "KV/Txn", field(1, [field(3, "/app/a"), field(64, "")].concat())),
        ("a range just past the prefix", "KV/Range", range("/app/", "/app0\0")),
        ("a range delete with the right for single keys", "KV/DeleteRange", range("/app/", "/app0")),
        ("prev_kv of a put", "KV/Put", [range("/drop/a", "b"), number(4, 1)].concat()),
        ("prev_kv of a delete", "KV/DeleteRange", [range("/drop/", "/drop0"), number(3, 1)].concat()),
        ("a put with a lease", "KV/Put", [own_put.clone(), number(3, 7)].concat()),
        ("a compare", "KV/Txn", field(1, field(3, "/secret"))),
        ("a compare's range", "KV/Txn", field(1, [field(3, "/app/a"), field(64, "\0")].concat())),
        ("the failure branch", "KV/Txn", failure(field(2, put.clone()))),
        ("a nested transaction", "KV/Txn", success(nested(failure(nested(success(field(2, put.clone()))))))),
        ("prev_kv in a transaction", "KV/Txn", success(field(2, [range("/drop/a", "b"), number(4, 1)].concat()))),
        ("a lease in a transaction", "KV/Txn", success(field(2, [own_put.clone(), number(3, 7)].concat()))),
        ("a key that comes twice", "KV/Put", [own_put.clone(), put.clone()].concat()),
        ("messages that merge", "KV/Txn", success([field(1, range("/app/", "")), field(1, field(2, "\0"))].concat())),
        ("an unknown field", "KV/Put", [own_put.clone(), number(99, 1)].concat()),
        ("a damaged message", "KV/Put", [own_put.clone(), vec![0xff]].concat()),
        ("an unknown method", "KV/Other", own_put.clone()),
        ("a lease's keys", "Lease/LeaseTimeToLive", [number(1, 7), number(2, 1)].concat()),
        ("every lease", "Lease/LeaseLeases", Vec::new()),
        ("revoking a lease", "Lease/LeaseRevoke", number(1, 7)),
        ("compaction", "KV/Compact", number(1, 2)),
        ("raising an alarm", "Maintenance/Alarm", number(1, 1)),
        ("a snapshot", "Maintenance/Snapshot", Vec::new()),
        ("defragmenting", "Maintenance/Defragment", Vec::new()),
        ("moving the leader", "Maintenance/MoveLeader", number(1, 1)),
        ("a downgrade", "Maintenance/Downgrade", Vec::new()),
        ("removing a member", "Cluster/MemberRemove", number(1, 1)),
        ("a new user", "Auth/UserAdd", range("eve", "password")),
        ("another lock", "/v3lockpb.Lock/Lock", field(1, "/ap")),
        ("unlocking any key", "/v3lockpb.Lock/Unlock", field(1, "/secret")),
        ("proclaiming on any key", "/v3electionpb.Election/Proclaim", [leader.clone(), field(2, "changed")].concat()),
        ("resigning any key", "/v3electionpb.Election/Resign", leader),
        ("another election's leader", "/v3electionpb.Election/Leader", field(1, "/")),
    ] {
        let path = if method.starts_with('/') { method.to_owned() } else { format!("/etcdserverpb.{method}") };
        assert!(is_denied(&client.call_bytes(&path, &[], &request).await), "{way}");
    }
    // The member sees each call begin, and gets the whole request of none. The one put is the test's own.
    assert_eq!(
        cluster.metric(0, "grpc_server_msg_received_total.*\"(Put|Txn|Range|DeleteRange|Compact|Unlock)\""),
        1.0
    );

    client.call_bytes("/etcdserverpb.KV/Put", &[], &own_put).await.unwrap();
    assert_eq!(client.get("/app/a").await.unwrap(), b"b");
    client.member_list().await.unwrap();
    assert_secret_is_unchanged(&cluster);
}

#[tokio::test]
async fn a_lease_does_not_list_keys_that_may_not_be_read() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let _sidecar = sidecar_under(&lab, "rules: [{allow: [read, lease], prefix: /app/}]", "");
    let id = cluster.admin(0, "lease grant 600").ok().split(' ').nth(1).unwrap().to_owned();
    for key in ["/app/a", "/secret"] {
        cluster.admin(0, &format!("put --lease {id} {key} value")).ok();
    }
    let listed = sh(&format!("etcdctl --endpoints $M0 lease timetolive --keys {id}")).ok();
    assert!(listed.ends_with("attached keys([/app/a])"), "{listed}");
    let request = json!({"ID": i64::from_str_radix(&id, 16).unwrap().to_string(), "keys": true});
    let (_, reply) = Http1::connect(&Cluster::address(0)).await.post("lease/timetolive", request).await;
    assert_eq!(reply["keys"], json!([base64("/app/a")]));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn no_other_encoding_or_path_is_let_through_unjudged() {
    let lab = Lab::new();
    let cluster = cluster_with_a_secret(&lab);
    let _sidecar = sidecar_under(&lab, POLICY, &with_v2(""));
    let (client, address) = (client().await, Cluster::address(0));
    let (path, put) = ("/etcdserverpb.KV/Put", range("/secret", "changed"));
    let gzip = |message: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(message).and_then(|()| encoder.finish()).unwrap()
    };
    let gzipped = [("grpc-encoding", "gzip")];
    match client.call_bytes(path, &gzipped, &gzip(&range("/app/a", "b"))).await {
        Ok(_) => assert!(is_denied(&client.call_bytes(path, &gzipped, &gzip(&put)).await)),
        // etcd 3.4 itself takes no gzip.
        Err(error) => assert!(error.to_string().contains("Decompressor is not installed"), "{error}"),
    }
    for header in [("grpc-encoding", "snappy"), ("content-type", "application/grpc+json")] {
        assert!(is_denied(&client.call_bytes(path, &[header], &range("/app/a", "b")).await), "{header:?}");
    }
    for path in
        ["//etcdserverpb.KV/Put", "/etcdserverpb.KV/Put?a", "/etcdserverpb.KV%2FPut", "/a/../etcdserverpb.KV/Put"]
    {
        assert!(is_denied(&client.call_bytes(path, &[], &put).await), "{path}");
    }

    let json = json!({"key": base64("/secret"), "value": base64("changed")});
    let mut http = Http1::connect(&address).await;
    for path in
        ["/v3/kv/put", "/v3beta/kv/put", "//v3/kv/put", "/v3/kv%2Fput", "/v3/a/../kv/put", "/health/../v3/kv/put"]
    {
        let (status, reply) = http.send("POST", path, &json).await.unwrap().whole().await;
        assert!(status == 403 && reply["message"].as_str().unwrap().starts_with("etcd-sidecar:"), "{path}: {reply}");
    }
    let status = |arguments: &str| sh(&format!("curl -s -o /dev/null -w '%{{http_code}}' {arguments}")).stdout;
    assert_eq!(status(&format!("--http2-prior-knowledge $M0/v3/kv/put -d '{json}'")), "403");
    for request in
        ["-X PUT $M0/v2/keys/app/a -d value=b", "$M0/v2/keys/", "$M0/metrics", "$M0/debug/vars", "-X PUT $M0/health"]
    {
        assert_eq!(status(request), "403", "{request}");
    }
    assert_eq!([status("$M0/health"), status("$M0/version"), status("$M0/v2/members")], ["200"; 3]);

    assert_ne!(status("$M0/readyz/linearizable_read"), "403");
    assert_eq!(status("--path-as-is $M0/readyz/../metrics"), "403");

    // A WebSocket's messages are judged as any other request, and no other upgrade is made.
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
        Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n";
    let message = json.to_string();
    let frame = [&[0x81, 0x80 | message.len() as u8, 0, 0, 0, 0], message.as_bytes()].concat();
    let request = format!("GET /v3/kv/put HTTP/1.1\r\nHost: etcd\r\n{upgrade}");
    let mut socket = crate::lab::connect(&address);
    socket.write_all(&[request.as_bytes(), &frame].concat()).unwrap();
    let mut reply = Vec::new();
    while !reply.windows(17).any(|text| text == b"the policy denies") {
        let mut piece = [0; 512];
        let length = std::io::Read::read(&mut socket, &mut piece).unwrap();
        assert!(length > 0, "{}", reply.escape_ascii());
        reply.extend_from_slice(&piece[..length]);
    }
    let tunnel = format!("CONNECT {address} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n");
    assert!(exchange(&address, tunnel.as_bytes()).unwrap().starts_with("HTTP/1.1 403"));
    assert_secret_is_unchanged(&cluster);
}

#[test]
fn no_other_route_to_a_member_is_let_through_unjudged() {
    let lab = Lab::new();
    // Its URL does not resolve, so apps are given an alias.
    let cluster =
        lab.cluster_with(ClusterPlan { size: 1, advertise: "https://nowhere.test:2379", ..Default::default() });
    let flags = "--http-proxy=10.79.0.200:3128 --listen=127.0.0.1:2400 --endpoints=10.79.0.10:2379 --translate=v2";
    let sidecar = sidecar_under(&lab, "mode: audit\nrules: []", flags);
    let own_tls = "--cacert ca.crt --cert root.crt --key root.key";
    let mut watcher = spawn(&format!(
        r#"curl -sSN {own_tls} https://10.79.0.10:2379/v3/watch -d '{{"create_request":{{"key":"YQ=="}}}}'"#
    ));
    sidecar.expect("policy_decisions_total verdict=would_deny", 1);
    change_policy(&sidecar, POLICY);
    assert!(!watcher.wait().success(), "an app's own TLS ends when the policy is enforced");

    let alias = sh("etcdctl --endpoints 127.0.0.1:2400 member list | cut -d, -f5").ok();
    assert!(alias.starts_with("http://127."), "{alias}");
    for command in [
        "etcdctl --endpoints 127.0.0.1:2400 get /secret".to_owned(),
        format!("etcdctl --endpoints {alias} get /secret"),
        "HTTPS_PROXY=http://10.79.0.200:3128 etcdctl --endpoints $M0 get /secret".to_owned(),
        "curl -sS --fail-with-body $M0/v2/keys/secret".to_owned(),
        "curl -sS --fail-with-body $M0/v2/keys/app/../secret --path-as-is".to_owned(),
        "curl -sS --fail-with-body $M0/v2/keys/?recursive=true".to_owned(),
        "curl -sS --fail-with-body $M0/v2/keys/secret?wait=true".to_owned(),
        "curl -sS --fail-with-body --proxy 10.79.0.200:3128 $M0/v2/keys/secret".to_owned(),
        "curl -sS --fail-with-body --proxytunnel --proxy 10.79.0.200:3128 $M0/v2/keys/secret".to_owned(),
    ] {
        let output = sh(&command).fails();
        assert!(output.contains("etcd-sidecar: the policy denies"), "{command}: {output}");
    }
    cluster.admin(0, "put /app/a b").ok();
    assert!(sh("curl -fsS $M0/v2/keys/app?recursive=true").ok().contains("/app/a"));

    for route in ["", "--proxy 10.79.0.200:3128"] {
        sh(&format!("curl -sS {own_tls} {route} https://10.79.0.10:2379/version")).fails();
    }
    exchange(&Cluster::address(0), b"\0\0 no protocol that is known\r\n\r\n").unwrap_err();
    sidecar.expect("connections_refused_total reason=cannot_be_judged", 4);
    keep_alive_call(&crate::lab::connect(&Cluster::address(0))).unwrap();

    // A right to a folder's own key shows nothing beneath it, and an audit says so.
    let (only_the_key, read) = ("rules: [{allow: read, key: /app}]", "curl -sS $M0/v2/keys/app?recursive=true");
    change_policy(&sidecar, only_the_key);
    assert!(sh(read).ok().contains("Key not found"));
    change_policy(&sidecar, &format!("mode: audit\n{only_the_key}"));
    assert!(sh(read).ok().contains("/app/a"));
    sidecar.expect("policy_decisions_total method=GET verdict=would_deny", 1);
}

#[test]
fn an_app_whose_tls_is_ended_is_judged_too() {
    let lab = Lab::new();
    let _cluster = cluster_with_a_secret(&lab);
    let _sidecar = sidecar_under(&lab, POLICY, "--app-tls=terminate");
    let etcdctl = "etcdctl --endpoints https://10.79.0.10:2379 --cacert state/app-ca.crt";
    sh(&format!("{etcdctl} put /app/a b")).ok();
    assert!(sh(&format!("{etcdctl} get /secret")).fails().contains("the policy denies"));
}
