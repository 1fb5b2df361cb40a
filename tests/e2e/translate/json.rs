//! What `--translate json` does that the gateway cannot, and how it fails.

use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::{self, client::IntoClientRequest};

use super::grpc_only;
use crate::lab::grpc::Client;
use crate::lab::http1::{Http1, base64};
use crate::lab::{
    Ca, Cluster, ClusterPlan, Lab, Leaf, connect, eventually, exchange, keep_alive_call, noise, sh, spawn, write,
};

const MIB: usize = 1 << 20;

async fn client() -> Http1 {
    Http1::connect(&Cluster::address(0)).await
}

#[tokio::test]
async fn the_cn_is_the_user_and_a_token_wins_with_the_gateway_off() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(grpc_only());
    cluster.enable_auth();
    let sidecar = lab.sidecar("--translate=json");
    let (mut client, put) = (client().await, |key| json!({"key": base64(key), "value": base64("secret")}));
    assert_eq!(client.post("kv/put", put("/app/a")).await.0, 200);
    assert_eq!(client.post("kv/put", put("/other")).await.1["message"], "etcdserver: permission denied");
    let (_, login) = client.post("auth/authenticate", json!({"name": "root", "password": "secret"})).await;
    client.headers.insert("authorization", login["token"].as_str().unwrap().parse().unwrap());
    assert_eq!(client.post("kv/put", put("/other")).await.0, 200);
    assert_eq!(
        client.post("cluster/member/list", "").await.1["members"][0]["clientURLs"],
        json!(["http://10.79.0.10:2379"])
    );

    let etcd3gw = "from etcd3gw.client import Etcd3Client; c = Etcd3Client('10.79.0.10', api_path='/v3/'); \
                   print(c.put('/app/b', 'x', c.lease(60)), c.get('/app/a'))";
    assert_eq!(sh(&format!("/usr/bin/python3 -c \"{etcd3gw}\"")).ok(), "True [b'secret']");
    sidecar.expect("requests_total member=etcd-0 api=json method=Put code=200", 3);
    sidecar.expect("requests_total member=etcd-0 api=json method=Put code=403", 1);
    sidecar.expect("requests_total api=grpc", 0);
    sidecar.expect("findings_total", 0);
    assert!(!sidecar.output().contains("secret"));
    let report = sh("etcd-sidecar doctor --verbose").stdout;
    assert!(
        report
            .lines()
            .filter(|line| line.starts_with("FAIL"))
            .all(|line| line.contains(" counted ") || line.contains("(counted ")),
        "{report}"
    );
    assert!(report.contains("translated by the sidecar"), "{report}");
}

#[test]
fn it_works_from_https_through_a_proxy_and_a_listener_with_a_broken_gateway() {
    let lab = Lab::new();
    lab.ca.issue("etcd-0", Leaf::server(&["10.79.0.10"]).only_server_auth());
    let cluster =
        lab.cluster_with(ClusterPlan { size: 1, names: &[], flags: "--enable-v2=false", ..ClusterPlan::default() });
    cluster.admin(0, "put /a b").ok();
    sh("install -d -o 2379 state").ok();
    let sidecar = lab.sidecar(
        "--translate=json,v2 --app-tls=terminate --state-dir=state --http-proxy=10.79.0.200:3128 \
         --listen=127.0.0.1:2379 --endpoints=10.79.0.10",
    );
    for (options, url) in [
        ("", "https://10.79.0.10:2379"),
        ("--http2", "http://10.79.0.10:2379"),
        ("--no-alpn", "https://localhost:2379"),
        ("-x 10.79.0.200:3128", "https://10.79.0.10:2379"),
        ("-x 10.79.0.200:3128", "http://10.79.0.10:2379"),
        ("--http1.0", "http://127.0.0.1:2379"),
    ] {
        let curl = format!("curl -fsS --cacert state/app-ca.crt {options} {url}");
        assert!(sh(&format!(r#"{curl}/v3/kv/range -d '{{"key":"L2E="}}'"#)).ok().contains(r#""value":"Yg==""#));
        assert!(sh(&format!("{curl}/v2/keys/a")).ok().contains(r#""value":"b""#));
        assert!(sh(&format!("{curl}/version")).ok().contains("etcdserver"));
        assert!(sh(&format!("{curl}/v2/machines")).ok().starts_with(&url[..5]));
    }
    sh("etcdctl --endpoints https://10.79.0.10:2379 --cacert state/app-ca.crt get /a").ok();
    sidecar.expect("requests_total member=etcd-0 api=json method=Range code=200", 6);
    sidecar.expect("tls_errors_total", 0);
}

#[test]
fn other_paths_and_a_websocket_reach_the_member_on_the_same_connection() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = lab.sidecar("--translate=v2");
    let mut socket = connect(&Cluster::address(0));
    for _ in 0..2 {
        assert!(keep_alive_call(&socket).unwrap().contains("etcdserver"));
        socket
            .write_all(b"POST /v3/kv/put HTTP/1.1\r\nHost: etcd\r\nContent-Length: 14\r\n\r\n{\"key\":\"YQ==\"}")
            .unwrap();
        let mut reply = Vec::new();
        let mut reader = BufReader::new(&socket);
        while !reply.ends_with(b"}}") {
            assert!(reader.read_until(b'}', &mut reply).unwrap() > 0);
        }
    }
    let upgrade = "GET /v3/watch HTTP/1.1\r\nHost: etcd\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
                   Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
    socket.write_all(upgrade.as_bytes()).unwrap();
    let mut socket = BufReader::new(socket);
    let head: Vec<_> = (&mut socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(head[0].contains("101"), "{head:?}");
    let create = br#"{"create_request":{"key":"YQ=="}}"#;
    socket.get_mut().write_all(&[&[0x81, 0x80 | create.len() as u8, 0, 0, 0, 0][..], create].concat()).unwrap();
    let mut pieces = socket.split(b'}').map(|piece| String::from_utf8_lossy(&piece.unwrap()).into_owned());
    assert!(pieces.any(|piece| piece.contains("\"created\"")));
    cluster.admin(0, "put a later").ok();
    assert!(pieces.any(|piece| piece.contains(&base64("later"))));
    sidecar.expect("connections_total protocol=http1", 1);
    sidecar.expect("requests_total api=json method=Put code=200", 2);

    drop(sidecar);
    let _sidecar = lab.sidecar("--translate=json");
    let from_member = if crate::lab::has_v2_store() { "own" } else { "404 page not found" };
    assert!(sh("curl -sS -X PUT $M0/v2/keys/a -d value=own").ok().contains(from_member));
    assert!(sh("curl -sS $M0/v3/kv/range").ok().contains("Method Not Allowed"));
}

#[test]
fn a_websocket_acts_as_the_cn_or_as_its_token() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(grpc_only());
    cluster.enable_auth();
    let sidecar = lab.sidecar("--translate=json");
    let open = |path: &str, header: Option<(&'static str, String)>, request: Value| {
        let mut upgrade = format!("ws://10.79.0.10:2379/v3/{path}").into_client_request().unwrap();
        upgrade
            .headers_mut()
            .extend(header.map(|(name, value)| (name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap())));
        let (mut socket, _) = tungstenite::client(upgrade, connect(&Cluster::address(0))).unwrap();
        socket.send(request.to_string().into()).unwrap();
        socket
    };
    let next = |socket: &mut tungstenite::WebSocket<_>| {
        serde_json::from_str::<Value>(socket.read().unwrap().to_text().unwrap()).unwrap()
    };
    let create = |key| json!({"create_request": {"key": base64(key)}});

    let mut watch = open("watch", None, create("/app/a"));
    assert_eq!(next(&mut watch)["result"]["created"], true);
    watch.send(create("/other").to_string().into()).unwrap();
    assert_eq!(next(&mut watch)["result"]["canceled"], true);
    sh("head -c 900000 /dev/zero | etcdctl --endpoints $M0 put /app/a").ok();
    let value = json!(base64(vec![0; 900_000]));
    assert!(next(&mut watch)["result"]["events"][0]["kv"]["value"] == value);
    assert!(next(&mut open("kv/range", None, json!({"key": base64("/app/a")})))["kvs"][0]["value"] == value);
    drop(watch);
    sidecar.expect("watches_active", 0);

    let login = next(&mut open("auth/authenticate", None, json!({"name": "root", "password": "secret"})));
    let token = login["token"].as_str().unwrap();
    for header in [
        ("sec-websocket-protocol", format!("Bearer, {token}")),
        ("cookie", format!("a=b; token={token}")),
        ("authorization", token.into()),
    ] {
        assert_eq!(next(&mut open("watch", Some(header), create("/other")))["result"]["canceled"], Value::Null);
    }
}

#[tokio::test]
async fn an_app_that_leaves_gives_up_its_place_in_a_locks_queue() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json");
    let mut client = client().await;
    for lease in 1..=2 {
        client.post("lease/grant", json!({"ID": lease, "TTL": 600})).await;
    }
    assert_eq!(client.post("lock/lock", json!({"name": base64("m"), "lease": 1})).await.0, 200);
    let queue_is = |expected: &str| {
        eventually(|| {
            let keys = cluster.admin(0, "get m/ --prefix --keys-only").ok().replace("\n\n", " ");
            if keys == expected { Ok(()) } else { Err(keys) }
        })
    };
    let wait_and_leave = |times| {
        let waiter = spawn(r#"curl -sS $M0/v3/lock/lock -d '{"name":"bQ==","lease":2}'"#);
        queue_is("m/1 m/2");
        drop(waiter);
        queue_is("m/1");
        sidecar.expect("requests_total method=Lock code=Canceled", times);
    };
    // The first time also opens the sockets that the sidecar keeps for itself.
    wait_and_leave(1);
    let before = sidecar.descriptors();
    wait_and_leave(2);
    sidecar.expect("connections_lost_total", 0);
    eventually(|| (sidecar.descriptors() <= before + 1).then_some(()).ok_or("sockets are left open".into()));
}

#[test]
fn an_app_that_half_closes_gets_its_replies_and_ends_its_watch() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let _sidecar = lab.sidecar("--translate=json,v2");
    let post =
        |path: &str, body: &str| format!("POST /v3/{path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let half_closed = |requests: &str| {
        let mut socket = connect(&Cluster::address(0));
        socket.write_all(requests.as_bytes()).unwrap();
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        std::io::read_to_string(socket).unwrap().matches("HTTP/1.1 200").count()
    };
    let others = "GET /version HTTP/1.1\r\nHost: etcd\r\n\r\nGET /v2/keys/a HTTP/1.1\r\n\r\n";
    assert_eq!(
        half_closed(&(post("kv/put", r#"{"key":"L2E="}"#) + others + &post("lease/keepalive", r#"{"ID":1}"#))),
        4
    );
    assert!(half_closed(&post("watch", r#"{"create_request":{"key":"YQ=="}}"#)) <= 1);
    assert_eq!(half_closed(&post("kv/put", r#"{"key":"L2E="}    "#).replace("}  ", "}")), 0);
}

#[tokio::test]
async fn watches_and_renewals_work_through_etcds_grpc_proxy() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(grpc_only());
    lab.ca.issue("front", Leaf::server(&["10.79.0.200"]));
    lab.ca.issue("back", Leaf::client(""));
    let _proxy = lab.outside(|| {
        spawn("etcd grpc-proxy start --endpoints https://10.79.0.10:2379 --listen-addr 10.79.0.200:2379 --advertise-client-url 10.79.0.200:2379 --data-dir proxy \
               --cacert ca.crt --cert back.crt --key back.key --trusted-ca-file ca.crt --cert-file front.crt --key-file front.key")
    });
    let _sidecar = lab.sidecar("--translate=json");
    eventually(|| sh("etcdctl --endpoints http://10.79.0.200:2379 put k v").result());
    let mut client = Http1::connect("10.79.0.200:2379").await;
    // The proxy may leave a lease's second renewal unanswered for a third of its TTL, so each is renewed once.
    for first in [1, 3, 5, 7, 9] {
        let leases = [first, first + 1];
        for id in leases {
            client.post("lease/grant", json!({"ID": id, "TTL": 600})).await;
        }
        let renewals = leases.map(|id| json!({"ID": id}).to_string()).concat();
        let (status, replies) = client.post("lease/keepalive", renewals).await;
        let ttls: Vec<_> = replies.as_array().unwrap().iter().map(|reply| &reply["result"]["TTL"]).collect();
        assert!(status == 200 && ttls == ["600", "600"], "{replies}");
    }
    // The proxy may confirm a watch before it has made its own, so only a start revision is sure to catch the put.
    let create = json!({"create_request": {"key": base64("w"), "start_revision": 1}});
    let mut watch = client.send("POST", "/v3/watch", create).await.unwrap();
    assert_eq!(watch.next().await.unwrap().unwrap()["result"]["created"], true);
    cluster.admin(0, "put w later").ok();
    assert_eq!(watch.next().await.unwrap().unwrap()["result"]["events"][0]["kv"]["value"], base64("later"));
}

#[tokio::test]
async fn a_deadline_holds_also_when_the_member_hangs() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(grpc_only());
    let _sidecar = lab.sidecar("--translate=json");
    let mut client = client().await;
    client.post("maintenance/status", "").await;
    cluster.freeze(0);
    client.headers.insert("grpc-timeout", "100m".parse().unwrap());
    assert_eq!(client.post("maintenance/status", "").await.0, 504);
}

#[test]
fn a_streams_requests_are_answered_while_its_body_is_still_open() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let _sidecar = lab.sidecar("--translate=json");
    let socket = connect(&Cluster::address(0));
    let mut lines = BufReader::new(&socket).lines().map(Result::unwrap).filter(|line| line.starts_with('{'));
    let send = |chunk: &str| (&socket).write_all(format!("{:x}\r\n{chunk}\r\n", chunk.len()).as_bytes()).unwrap();
    (&socket).write_all(b"POST /v3/lease/keepalive HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n").unwrap();
    for id in 1..=3 {
        [r#"{"I"#, &format!(r#"D":{id}}}"#)].into_iter().for_each(send);
        assert!(lines.next().unwrap().contains(&format!(r#""ID":"{id}""#)));
    }
    send(r#"{"ID":"four"}"#);
    assert!(lines.next().unwrap().contains(r#""http_code":400,"message":"etcd-sidecar: field ID"#));
}

#[tokio::test]
async fn a_slow_reader_slows_its_watch_and_misses_nothing() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json");
    let (mut reader, writer) = (client().await, Client::connect(&Cluster::address(0)).await.unwrap());
    let mut watch = reader.send("POST", "/v3/watch", json!({"create_request": {"key": base64("k")}})).await.unwrap();
    let before = sidecar.resident_bytes();
    // The large ones fill every buffer on the way, and the small ones then the window.
    let sizes = [vec![MIB / 2; 20], vec![1; 3000], vec![MIB / 2; 80]].concat();
    for size in &sizes {
        writer.put("k", &vec![7; *size]).await.unwrap();
    }
    assert!(sidecar.resident_bytes() < before + 12 * MIB, "{before} to {}", sidecar.resident_bytes());
    let mut versions = Vec::new();
    while versions.len() < sizes.len() {
        let reply = watch.next().await.unwrap().unwrap();
        let events = reply["result"]["events"].as_array().into_iter().flatten();
        versions.extend(events.map(|event| event["kv"]["version"].as_str().unwrap().parse::<usize>().unwrap()));
    }
    assert!(versions.into_iter().eq(1..=sizes.len()));
}

#[tokio::test]
async fn a_member_that_is_gone_or_refuses_the_identity_is_a_reset() {
    let lab = Lab::new();
    let mut cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json,v2");
    let watch = json!({"create_request": {"key": "YQ=="}});
    let call = || exchange(&Cluster::address(0), b"POST /v3/kv/range HTTP/1.0\r\n\r\n").map_err(|error| error.kind());

    let mut killed = client().await.send("POST", "/v3/watch", &watch).await.unwrap();
    killed.next().await.unwrap();
    cluster.members[0].kill();
    killed.next().await.unwrap_err();
    assert_eq!(call(), Err(std::io::ErrorKind::ConnectionReset));
    sidecar.expect("requests_total method=Watch code=Unavailable", 1);

    cluster.restart(0);
    let (mut stopped, mut waiting) = (client().await.send("POST", "/v3/watch", &watch).await.unwrap(), client().await);
    stopped.next().await.unwrap();
    let mut wait = waiting.send("GET", "/v2/keys/a?wait=true", "").await.unwrap();
    cluster.members[0].signal(nix::sys::signal::Signal::SIGTERM);
    assert_eq!(wait.next().await.ok().flatten(), None);
    assert!(stopped.next().await.ok().is_none_or(|last| last.unwrap()["error"]["grpc_code"] != 13));

    cluster.restart(0);
    Ca::new("other").issue("tls/tls", Leaf::client("app"));
    sidecar.expect("identity_reloads_total result=ok", 1);
    assert_eq!(call(), Err(std::io::ErrorKind::ConnectionReset));
    sidecar.expect("tls_errors_total member=etcd-0", 1);
}

#[tokio::test]
async fn a_bad_request_names_its_field_and_the_connection_goes_on() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let _sidecar = lab.sidecar("--translate=json");
    let mut client = client().await;
    for (path, body, words) in [
        ("kv/put", r#"{"key":"YQ==","value":"hello world"}"#, "field value: invalid base64"),
        ("kv/txn", r#"{"success":[{},{"request_put":{"lease":"x"}}]}"#, "field success[1].request_put.lease"),
        ("kv/range", r#"{"sort_order":true}"#, "field sort_order"),
        ("kv/range", r#"{"key":YQ}"#, "field key: expected value at line 1 column 8"),
        ("watch", r#"{"create_request":{"key":"!"}}"#, "field create_request.key"),
    ] {
        let (status, error) = client.post(path, body).await;
        assert!(status == 400 && error["code"] == 3 && error["message"].as_str().unwrap().contains(words), "{error}");
    }
    client.headers.insert("grpc-metadata-connection", "close".parse().unwrap());
    assert_eq!(client.post("maintenance/status", "").await.0, 200);
    client.headers.insert("grpc-timeout", "soon".parse().unwrap());
    assert!(client.post("maintenance/status", "").await.1.to_string().contains("Grpc-Timeout"));
}

#[tokio::test]
async fn a_body_that_the_gateway_of_any_release_takes_is_taken() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(grpc_only());
    cluster.admin(0, "put a b").ok();
    let _sidecar = lab.sidecar("--translate=json");
    let mut client = client().await;
    client.headers.insert("grpc-timeout", "5000000000000n".parse().unwrap());
    for body in [
        r#"{"key":[97]}"#,
        r#"{"key":"YQ==\r","limit":" 1e1","revision":"null","sort_order":"ascend"}"#,
        r#"{"key":"YA==","rangeEnd":"Yg==","range_end":"YQ=="}"#,
    ] {
        assert_eq!(client.post("kv/range", body).await.1["count"], "1", "{body}");
    }
    for (target, succeeds) in [(json!("VALUE"), json!(true)), (json!(3), json!(true)), (json!("VERSION"), Value::Null)]
    {
        let compare = json!({"key": "YQ==", "target": target, "version": 0, "value": "Yg==", "modRevision": 0});
        let (status, reply) = client.post("kv/txn", json!({"compare": [compare]})).await;
        assert_eq!((status, &reply["succeeded"]), (200, &succeeds));
    }
    assert!(client.post("lease/keepalive", "{\"ID\":1},\0").await.1["result"].is_object());
    write("body", b"{\"key\":\"YQ==\",\"note\":\"\xff\"}");
    assert!(sh("curl -fsS $M0/v3/kv/range --data-binary @body").ok().contains("kvs"));
}

#[test]
fn the_limits_are_above_etcds_and_memory_stays_in_proportion() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(ClusterPlan { flags: "--max-request-bytes 20000000", ..grpc_only() });
    let sidecar = lab.sidecar("--translate=json --threads=2");
    let post = |path: &str, body: String| {
        write("body", body);
        let reply = sh(&format!("curl -sS -w '\n%{{http_code}}' -H Expect: $M0/v3/{path} --data-binary @body")).ok();
        reply.rsplit_once('\n').map(|(body, status)| (status.parse::<u16>().unwrap(), body.to_owned())).unwrap()
    };
    let nested = |depth| r#"{"success":[{"request_txn":"#.repeat(depth) + "{}" + &"}]}".repeat(depth);
    let (status, reply) = post("kv/txn", nested(127));
    assert_eq!((status, reply.matches("response_txn").count()), (200, 127));
    assert!(post("kv/txn", nested(133)).1.contains("too many operations"));
    assert_eq!(post("kv/txn", nested(100_000)).0, 413);

    let (before, value) = (sidecar.peak_bytes(), base64(noise(15 * MIB)));
    assert_eq!(post("kv/put", json!({"key": "YQ==", "value": value}).to_string()).0, 200);
    let reply: Value = serde_json::from_str(&post("kv/range", json!({"key": "YQ=="}).to_string()).1).unwrap();
    assert!(reply["kvs"][0]["value"] == value);
    assert!(sidecar.peak_bytes() < before + 5 * value.len(), "{before} to {}", sidecar.peak_bytes());

    let head = "POST /v3/kv/put HTTP/1.1\r\nContent-Length: 40000000\r\n\r\n";
    let refusal = exchange(&Cluster::address(0), head.as_bytes()).unwrap();
    assert!(refusal.starts_with("HTTP/1.1 413") && refusal.contains("32 MiB"), "{refusal}");
}
