//! JSON, v2 and gRPC on HTTP/2 connections that the gateway serves.

use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::grpc_only;
use crate::lab::grpc::{Client, WatchReply};
use crate::lab::http1::base64;
use crate::lab::{Cluster, ClusterPlan, Lab, SERVICE, eventually, sh};

const MIB: usize = 1 << 20;

/// With `waits`, the app exchanges SETTINGS and a ping with the member before its first request.
async fn connect(address: &str, waits: bool) -> SendRequest<Bytes> {
    let socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let mut builder = h2::client::Builder::new();
    builder.initial_connection_window_size(1 << 30).data_frame_budget(1 << 30);
    let (sender, mut connection) = builder.handshake(socket).await.unwrap();
    let mut pings = connection.ping_pong().unwrap();
    tokio::spawn(connection);
    if waits {
        pings.ping(h2::Ping::opaque()).await.unwrap();
    }
    sender
}

async fn start(
    sender: &SendRequest<Bytes>,
    path: &str,
    body: String,
) -> Result<http::Response<h2::RecvStream>, h2::Error> {
    let verb = if body.is_empty() { "GET" } else { "POST" };
    let request = http::Request::builder().method(verb).uri(format!("http://{}{path}", Cluster::address(0)));
    let (response, mut stream) = sender.clone().ready().await?.send_request(request.body(()).unwrap(), false)?;
    stream.send_data(body.into(), true)?;
    response.await
}

async fn fetch(sender: &SendRequest<Bytes>, path: &str, body: impl ToString) -> (u16, String) {
    let (head, mut body) = start(sender, path, body.to_string()).await.unwrap().into_parts();
    let mut text = Vec::new();
    while let Some(data) = body.data().await.transpose().unwrap() {
        body.flow_control().release_capacity(data.len()).unwrap();
        text.extend(data);
    }
    (head.status.as_u16(), String::from_utf8(text).unwrap())
}

/// A gRPC client on a connection that has taken the gateway.
async fn grpc_through_gateway() -> (SendRequest<Bytes>, Client) {
    let sender = connect(&Cluster::address(0), true).await;
    assert_eq!(fetch(&sender, "/v3/maintenance/status", "{}").await.0, 200);
    (sender.clone(), Client::over(sender))
}

#[tokio::test]
async fn json_and_v2_are_translated_whether_or_not_the_app_waits_for_settings() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json,v2");
    for waits in [false, true] {
        let (app, value) = (connect(&Cluster::address(0), waits).await, "v".repeat(MIB));
        assert_eq!(fetch(&app, "/v3/kv/put", json!({"key": base64("/a"), "value": base64(&value)})).await.0, 200);
        assert!(fetch(&app, "/v2/keys/a", "").await.1.contains(&value));
        assert!(fetch(&app, "/v3/cluster/member/list", "{}").await.1.contains(r#"["http://10.79.0.10:2379"]"#));
        assert_eq!(fetch(&app, "/v2/machines", "").await.1, "http://10.79.0.10:2379");
        assert!(fetch(&app, "/version", "").await.1.contains("etcdserver"));
        assert_eq!(fetch(&app, "/v3/kv/put", r#"{"key":"!"}"#).await.0, 400);
    }
    assert!(sh("curl -fsS --http2-prior-knowledge $M0/v2/keys/a").ok().contains("vvv"));
    sidecar.expect("requests_total member=etcd-0 api=json method=Put code=200", 2);
    sidecar.expect("requests_total member=etcd-0 api=v2 code=200", 5);
    sidecar.expect("connections_total protocol=http2", 3);
    sidecar.expect("connections_lost_total", 0);
    sidecar.expect("findings_total", 0);
}

#[tokio::test]
async fn grpc_keeps_its_replies_errors_and_member_lists_and_is_counted() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json");
    let (_app, client) = grpc_through_gateway().await;
    let mut watch = client.watch("k", 0).await.unwrap();
    client.put("k", &[7; MIB]).await.unwrap();
    assert_eq!(client.get("k").await.unwrap(), [7; MIB]);
    assert_eq!(watch.next::<WatchReply>().await.unwrap().events[0].pair.value.len(), MIB);
    assert!(client.put("", b"").await.unwrap_err().to_string().contains("key is not provided"));
    assert!(client.call::<()>("KV/Unknown", &()).await.unwrap_err().to_string().contains("unknown method"));
    assert_eq!(client.member_list().await.unwrap().members[0].client_urls, ["http://10.79.0.10:2379"]);
    sidecar.expect("watches_active member=etcd-0", 1);
    drop(watch);
    sleep(Duration::from_millis(100)).await;
    sidecar.expect("requests_total member=etcd-0 api=grpc method=Watch code=Canceled", 1);
    sidecar.expect("requests_total member=etcd-0 api=grpc code=OK", 3);
    sidecar.expect("requests_total api=grpc method=Put code=InvalidArgument", 1);
    sidecar.expect("watch_events_total", 1);
    sidecar.expect("watches_active", 0);
}

#[tokio::test]
async fn a_stalled_stream_is_slowed_alone_and_a_cancelled_one_is_cancelled_at_the_member() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json");
    let (app, client) = grpc_through_gateway().await;
    let (mut watch, before) = (client.watch("k", 0).await.unwrap(), sidecar.resident_bytes());
    for _ in 0..60 {
        client.put("k", &[7; MIB / 2]).await.unwrap();
    }
    assert!(sidecar.resident_bytes() < before + 12 * MIB, "{before} to {}", sidecar.resident_bytes());
    let mut events = 0;
    while events < 60 {
        events += watch.next::<WatchReply>().await.unwrap().events.len();
    }

    let lock = |lease| json!({"name": base64("m"), "lease": lease}).to_string();
    for lease in 1..=2 {
        fetch(&app, "/v3/lease/grant", json!({"ID": lease, "TTL": 600})).await;
    }
    fetch(&app, "/v3/lock/lock", lock(1)).await;
    tokio::time::timeout(Duration::from_millis(500), start(&app, "/v3/lock/lock", lock(2))).await.unwrap_err();
    client.get("k").await.unwrap();
    eventually(|| {
        let keys = cluster.admin(0, "get m/ --prefix --keys-only").ok();
        if keys == "m/1" { Ok(()) } else { Err(keys) }
    });
    sidecar.expect("requests_total method=Lock code=Canceled", 1);
}

#[tokio::test]
async fn a_member_that_shuts_down_is_a_goaway() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(grpc_only());
    let _sidecar = lab.sidecar("--translate=json");

    let (app, client) = grpc_through_gateway().await;
    let _watch = client.watch("k", 0).await.unwrap();
    cluster.members[0].signal(Signal::SIGTERM);
    for _ in 0..200 {
        if let Err(error) = app.clone().ready().await {
            return assert!(error.is_go_away() && error.is_remote(), "{error}");
        }
        sleep(Duration::from_millis(50)).await;
    }
    panic!("no GOAWAY");
}

#[test]
fn an_app_whose_tls_is_ended_here_is_translated_over_http2_too() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    sh("install -d -o 2379 state").ok();
    let sidecar = lab.sidecar("--translate=v2 --app-tls=terminate --state-dir=state");
    let script = "import socket, ssl; c = ssl.create_default_context(cafile='state/app-ca.crt'); \
                  c.set_alpn_protocols(['h2']); \
                  s = c.wrap_socket(socket.create_connection(('10.79.0.10', 2379)), server_hostname='10.79.0.10'); \
                  s.sendall(b'PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n' + bytes.fromhex('000000040000000000')); s.recv(999); \
                  s.sendall(bytes.fromhex('00000f0105000000018287040b') + b'/v2/members'); \
                  print(any(b'clientURLs' in data for data in iter(lambda: s.recv(999), b'')))";
    assert_eq!(sh(&format!("/usr/bin/python3 -c \"{script}\"")).ok(), "True");
    sidecar.expect("requests_total api=v2 code=200", 1);
}

#[test]
fn requests_to_a_proxy_may_change_their_target_on_one_connection() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(crate::lab::ClusterPlan { size: 2, ..grpc_only() });
    cluster.admin(0, "put /a b").ok();
    let sidecar = lab.sidecar("--translate=v2 --http-proxy=10.79.0.200:3128");
    let urls =
        [0, 0, 1, 0].map(|member| format!("http://{}/v2/keys/a?quorum=true", Cluster::address(member))).join(" ");
    let output = sh(&format!("curl -fsS -x 10.79.0.200:3128 -w 'new=%{{num_connects}}' {urls}")).ok();
    assert_eq!((output.matches(r#""value":"b""#).count(), output.matches("new=1").count()), (4, 1), "{output}");
    sidecar.expect("requests_total member=etcd-0 api=v2 code=200", 3);
    sidecar.expect("requests_total member=etcd-1 api=v2 code=200", 1);
}

#[tokio::test]
async fn a_second_dial_that_reaches_another_member_does_not_make_it_a_twin() {
    let lab = Lab::new();
    let cluster =
        lab.cluster_with(ClusterPlan { names: &["etcd-#.lab", "10.79.0.1#", "10.79.0.100"], ..Default::default() });
    cluster.add_service();
    let sidecar = lab.sidecar("--translate=json");
    // The sidecar must have seen each member's own certificate, to find another one wrong for it.
    for number in 0..3 {
        // A connection that ends before its member's name is known starts no watch on the leader.
        let _watch = crate::lab::spawn(&format!("etcdctl --endpoints $M{number} watch k"));
        sidecar.expect(&format!("member_has_leader member=etcd-{number}"), 1);
    }
    for _ in 0..12 {
        let app = connect(SERVICE, true).await;
        assert_eq!(fetch(&app, "/v3/kv/put", json!({"key": base64("k")})).await.0, 200);
    }
    sidecar.expect("requests_total method=Put code=200", 12);
    let counted =
        (0..3).map(|number| sidecar.metrics().sum(&format!("requests_total method=Put member=etcd-{number}")));
    assert_eq!(counted.sum::<f64>(), 12.0, "{}", sidecar.get("/members"));
}

#[tokio::test]
async fn a_translated_watch_on_a_member_without_a_leader_is_fenced() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    let sidecar = lab.sidecar("--translate=json --fence-leaderless");
    let app = connect(&Cluster::address(0), true).await;
    let request = json!({"create_request": {"key": base64("k")}}).to_string();
    let mut watch = start(&app, "/v3/watch", request).await.unwrap().into_body();
    watch.data().await.unwrap().unwrap();
    sidecar.expect("member_has_leader member=etcd-0", 1);

    cluster.cut_off_from_peers(0);
    let end = tokio::time::timeout(crate::lab::patience(), watch.data()).await.unwrap();
    assert!(end.unwrap().unwrap_err().is_io());
    sidecar.expect("connections_lost_total member=etcd-0 reason=fenced", 1);
}
