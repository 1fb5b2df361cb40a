//! Plays the same calls to etcd's own gateway and to the translator, each on a new store, and compares the replies.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::lab::http1::{Http1, base64};
use crate::lab::{Cluster, ClusterPlan, Lab, Leaf, sh};

/// These differ from one run of etcd to the next.
const VOLATILE: [&str; 9] = [
    "token",
    "dbSize",
    "dbSizeInUse",
    "raftIndex",
    "raftAppliedIndex",
    "raft_term",
    "raftTerm",
    "blob",
    "remaining_bytes",
];

/// A line is a path and a body. `@text` stands for base64. A number in front is how many messages to read of a stream
/// that goes on. After `auth/authenticate`, its token is sent; `header` sets one, or takes it out.
const SCRIPT: &str = r#"
    kv/put {"key":"@a","value":"@1"}
    kv/put {"key":"@a","value":"@2","prevKv":true,"unknown":{"x":[1]},"lease":null} and what follows
    kv/put {"key":"@b","ignore_value":true}
    kv/put {"key":"@b","lease":77}
    kv/put {"key":"/+8=","value":""}
    kv/put {"key":"/+8=","value":"YWJj\r\nYWJj\n","prev_kv":true}
    kv/put
    kv/range {"key":"AA==","rangeEnd":"AA==","limit":1,"sort_order":2,"sort_target":"MOD"}
    kv/range {"key":"@a","revision":"99"}
    kv/txn {"compare":[{"key":"@n","target":"CREATE","create_revision":0}],"success":[{"request_txn":{}}]}
    kv/txn {"success":[{"request_put":{"key":"@d"}},{"request_put":{"key":"@d"}}]}
    kv/txn {}
    2 watch {"create_request":{"key":"@a","start_revision":1,"prev_kv":true,"watch_id":"7"}}
    1 watch {"create_request":{"key":"@z","range_end":"@a"}}
    3 watch {"create_request":{"key":"@q","filters":["NOPUT",1]}} {"create_request":{"key":"@r"}}{"cancel_request":{"watch_id":1}}
    kv/deleterange {"key":"@a","prev_kv":true}
    kv/compaction {"revision":3,"physical":true}
    kv/compaction {"revision":3}
    kv/range {"key":"@a","revision":2}
    2 watch {"create_request":{"key":"@a","start_revision":1}}
    lease/grant {"ID":"9223372036854775807","TTL":600}
    lease/grant {"ID":9223372036854775807,"TTL":600}
    lease/grant {"ID":-5,"TTL":"9999999999999"}
    lease/leases
    kv/lease/leases {}
    lease/grant {"ID":1,"TTL":600}
    lease/grant {"ID":2,"TTL":600}
    kv/put {"key":"@leased","lease":"1"}
    lease/timetolive {"ID":1,"keys":true}
    kv/lease/timetolive {"ID":404}
    lease/keepalive {"ID":1}{"ID":404}
    lease/keepalive
    lock/lock {"name":"@lock","lease":1}
    header grpc-timeout 200m
    lock/lock {"name":"@lock","lease":2}
    header grpc-timeout
    lock/lock {"name":"@lock","lease":404}
    lock/unlock {"key":"@lock/1"}
    lock/unlock {}
    election/leader {"name":"@vote"}
    election/campaign {"name":"@vote","lease":1,"value":"@me"}
    election/leader {"name":"@vote"}
    1 election/observe {"name":"@vote"}
    election/proclaim {"leader":{"name":"@vote","key":"@vote/1","rev":1,"lease":1},"value":"@you"}
    election/proclaim {}
    election/resign {"leader":{"name":"@vote","key":"@vote/1","rev":1,"lease":1}}
    lease/revoke {"ID":1}
    kv/lease/revoke {"ID":1}
    cluster/member/list {"linearizable":true}
    cluster/member/update {"ID":"404","peerURLs":["http://10.79.0.13:2380"]}
    cluster/member/add {"peerURLs":["no url"]}
    cluster/member/add {"peerURLs":["http://10.79.0.13:2380"],"isLearner":true}
    cluster/member/update {"ID":"$member","peerURLs":["http://10.79.0.13:2381"]}
    cluster/member/promote {"ID":"404"}
    cluster/member/remove {"ID":"$member"}
    cluster/member/remove {"ID":"18446744073709551615"}
    maintenance/status
    maintenance/hashkv {"revision":4}
    maintenance/hash {"revision":4}
    maintenance/defragment {}
    1 maintenance/snapshot {}
    maintenance/transfer-leadership {"targetID":404}
    maintenance/downgrade {"action":"VALIDATE","version":"1.0"}
    maintenance/alarm {"action":"ACTIVATE","memberID":1,"alarm":"NOSPACE"}
    maintenance/alarm {}
    kv/put {"key":"@full"}
    maintenance/alarm {"action":2,"memberID":1,"alarm":1}
    auth/enable
    auth/user/add {"name":"root","password":"sécret \"\u2028"}
    auth/user/add {"name":"root"}
    auth/user/add {"name":"<app>","password":"one"}
    auth/user/add {"name":"none","options":{"no_password":true}}
    auth/user/changepw {"name":"<app>","password":"two"}
    auth/role/add {"name":"root"}
    auth/role/add {"name":"app"}
    auth/role/grant {"name":"app","perm":{"permType":"READWRITE","key":"@a","range_end":"@b"}}
    auth/role/grant {"name":"app","perm":{"key":"@c"}}
    auth/role/revoke {"role":"app","key":"@d"}
    auth/role/get {"role":"app"}
    auth/role/revoke {"role":"app","key":"@c"}
    auth/role/list
    auth/user/grant {"user":"root","role":"root"}
    auth/user/grant {"user":"<app>","role":"app"}
    auth/user/get {"name":"<app>"}
    auth/user/get {"name":"nobody"}
    auth/user/list
    auth/authenticate {"name":"<app>","password":"two"}
    auth/enable
    kv/range {"key":"@a"}
    auth/authenticate {"name":"<app>","password":"one"}
    auth/authenticate {"name":"<app>","password":"two"}
    kv/put {"key":"@a"}
    kv/put {"key":"@c"}
    1 watch {"create_request":{"key":"@c"}}
    maintenance/snapshot {}
    header authorization nonsense
    kv/range {"key":"@a"}
    header authorization
    auth/authenticate {"name":"root","password":"sécret \"\u2028"}
    auth/status
    auth/user/revoke {"name":"<app>","role":"app"}
    auth/user/delete {"name":"<app>"}
    auth/user/delete {"name":"root"}
    auth/role/delete {"role":"app"}
    auth/disable
    header authorization
    header grpc-metadata-hasleader true
    kv/range {"key":"@a"}
    kv/rangestream {"key":"@a"}
    no/such/path {}
"#;

/// Both say 400, in their own words.
const MALFORMED: &str = r#"
    kv/put {"key":"not base64"}
    kv/put {"key":1}
    kv/put {"key":"YQ==","lease":"one"}
    kv/put {"key":"YQ==","lease":1.5}
    kv/put {"key":"YQ==","lease":"9223372036854775808"}
    kv/put {"key":"YQ==","prev_kv":"yes"}
    kv/put {"key":"YQ=="
    kv/put key=a
    kv/put []
    kv/txn {"success":{}}
    cluster/member/remove {"ID":-1}
"#;

#[tokio::test]
async fn every_method_and_its_errors_are_answered_as_by_the_gateway() {
    let [mut gateway, mut translated] = both_ways(&format!("{SCRIPT}\n{MALFORMED}")).await;
    let is_old = sh("etcd --version").ok().contains("Version: 3.4");
    for transcript in [&mut gateway, &mut translated] {
        let newer = ["maintenance/downgrade", "maintenance/hashkv", "auth/status"];
        transcript.retain(|(line, ..)| !(is_old && newer.iter().any(|path| line.starts_with(path))));
        for (line, status, body) in transcript {
            if MALFORMED.lines().any(|own| own.trim() == line) {
                *body = body["code"].take();
            } else if body["message"] == "context deadline exceeded" {
                // The code depends on whether the member or its client notices the deadline first.
                *status = 504;
                body["code"] = 4.into();
            } else if line.starts_with("maintenance/hash ") {
                // Of the whole file, which is not the same twice.
                *body = body["hash"].is_u64().into();
            }
        }
    }
    assert_same(gateway, translated);
}

#[tokio::test]
async fn seeded_random_requests_are_answered_as_by_the_gateway() {
    let mut rng = Rng::with_seed(2379);
    let mut script = String::from("lease/grant {\"ID\":1,\"TTL\":600}\n");
    for _ in 0..600 {
        let kind = [0, 0, 0, 1, 1, 2, 3, 3][rng.usize(..8)];
        script += &format!("kv/{} {}\n", ["range", "put", "deleterange", "txn"][kind], request(&mut rng, kind, 2));
    }
    let [gateway, translated] = both_ways(&script).await;
    let statuses: BTreeSet<_> = gateway.iter().map(|(_, status, _)| *status).collect();
    assert_eq!(statuses, [200, 400, 404].into());
    assert!(gateway.iter().filter(|(.., body)| body.to_string().contains("kvs")).count() > 50);
    assert_same(gateway, translated);
}

type Transcript = Vec<(String, u16, Value)>;

#[track_caller]
fn assert_same(mut gateway: Transcript, translated: Transcript) {
    for ((_, status, body), _) in gateway.iter_mut().zip(&translated).filter(|(one, other)| *one != *other) {
        as_in_3_5(status, body);
    }
    let differing = gateway.into_iter().zip(translated).filter(|(gateway, translated)| gateway != translated);
    let shown = differing.map(|(one, other)| {
        format!("{}\n  gateway:    {} {}\n  translated: {} {}\n", one.0, one.1, one.2, other.1, other.2)
    });
    let differences: String = shown.take(20).collect();
    assert!(differences.is_empty(), "{differences}");
}

/// Changes nothing that etcd's own 3.5 says. 3.4 has another status, and Debian builds with 3.6's gateway library.
fn as_in_3_5(status: &mut u16, body: &mut Value) {
    if *status == 412 {
        *status = 400;
    }
    if body["code"].is_u64() && body["error"].is_null() {
        body["error"] = body["message"].clone();
    } else if let Some(code) = body["error"]["code"].as_u64() {
        let (message, http_status) =
            (&body["error"]["message"], http::StatusCode::from_u16(*status).unwrap().canonical_reason());
        *body =
            json!({"error": {"grpc_code": code, "http_code": status, "message": message, "http_status": http_status}});
    }
}

async fn both_ways(script: &str) -> [Transcript; 2] {
    let lab = Lab::new();
    // The gateway refuses a CN.
    lab.ca.issue("tls/tls", Leaf::client(""));
    let mut cluster = lab.cluster_with(ClusterPlan { size: 1, flags: "--bcrypt-cost 4", ..ClusterPlan::default() });
    let sidecar = lab.sidecar("");
    let gateway = play(script).await;
    sidecar.expect("findings_total", 0);
    drop(sidecar);

    cluster.wipe();
    let sidecar = lab.sidecar("--translate=json");
    let translated = play(script).await;
    // A path that the sidecar does not know would reach etcd's gateway, and so get the same reply.
    sidecar.expect("requests_total api=json method=other", script.matches("no/such/path").count() as u64);
    [gateway, translated]
}

async fn play(script: &str) -> Transcript {
    let (mut client, mut transcript, mut added) =
        (Http1::connect(&Cluster::address(0)).await, Vec::new(), String::new());
    for line in script.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
        let (status, mut body) = if first == "header" {
            match rest.split_once(' ') {
                Some((name, value)) => {
                    client.headers.insert(name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap())
                }
                None => client.headers.remove(rest),
            };
            continue;
        } else if let Ok(count) = first.parse::<usize>() {
            let (path, body) = rest.split_once(' ').unwrap();
            let mut own = Http1::connect(&Cluster::address(0)).await;
            own.headers = client.headers.clone();
            let mut lines = own.send("POST", &format!("/v3beta/{path}"), expand(body)).await.unwrap();
            let mut messages = Vec::new();
            while messages.len() < count {
                messages.push(lines.next().await.unwrap());
            }
            (lines.status, json!(messages))
        } else {
            client.post(first, expand(rest).replace("$member", &added)).await
        };
        if let Some(token) = body["token"].as_str() {
            client.headers.insert("authorization", token.parse().unwrap());
        }
        if let Some(id) = body["member"]["ID"].as_str() {
            added = id.to_owned();
        }
        mask(&mut body, &added);
        transcript.push((line.to_owned(), status, body));
    }
    transcript
}

fn expand(body: &str) -> String {
    body.split('"').map(|text| text.strip_prefix('@').map_or(text.to_owned(), base64)).collect::<Vec<_>>().join("\"")
}

/// Keeps the names and types of what is volatile. A new member's id comes from the time, and decides its place in a list.
fn mask(value: &mut Value, added: &str) {
    match value {
        Value::String(text) if text == added => text.clear(),
        Value::Array(items) => items.iter_mut().for_each(|item| mask(item, added)),
        Value::Object(fields) => {
            let has_time_left = fields.contains_key("grantedTTL");
            for (name, value) in fields {
                mask(value, added);
                match value {
                    Value::String(text) if VOLATILE.contains(&name.as_str()) || has_time_left && name == "TTL" => {
                        text.clear()
                    }
                    Value::Array(members) if name == "members" => members.sort_by_key(Value::to_string),
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

/// A Range, Put, DeleteRange or Txn, with some of its fields, each spelt in one of the ways that the gateway takes.
fn request(rng: &mut Rng, kind: usize, depth: usize) -> Value {
    const FIELDS: [&[&str]; 5] = [
        &[
            "range_end",
            "limit",
            "revision",
            "sort_order",
            "sort_target",
            "keys_only",
            "count_only",
            "min_mod_revision",
            "max_mod_revision",
            "min_create_revision",
            "max_create_revision",
            "serializable",
            "surprise",
        ],
        &["value", "value", "lease", "prev_kv", "ignore_value", "ignore_lease"],
        &["range_end", "prev_kv"],
        &["compare", "success", "success", "failure"],
        &["result", "target", "range_end"],
    ];
    let mut names: Vec<_> =
        FIELDS[kind].iter().copied().filter(|_| rng.u8(..) < if kind == 3 { 200 } else { 70 }).collect();
    names.extend((kind != 3).then_some("key"));
    names.extend(rng.choice(["version", "create_revision", "mod_revision", "value", "lease"]).filter(|_| kind == 4));
    names.dedup();
    let field = |name: &str| {
        let mut one_of = |values: &[&str]| match rng.usize(..values.len()) {
            number if rng.bool() => json!(number),
            number => json!(values[number]),
        };
        let value = match name {
            "sort_order" => one_of(&["NONE", "ASCEND", "DESCEND"]),
            "sort_target" => one_of(&["KEY", "VERSION", "CREATE", "MOD", "VALUE"]),
            "result" => one_of(&["EQUAL", "GREATER", "LESS", "NOT_EQUAL"]),
            "target" => one_of(&["VERSION", "CREATE", "MOD", "VALUE", "LEASE"]),
            "lease" => one_of(&["0", "1", "2"]),
            "keys_only" | "count_only" | "serializable" | "prev_kv" | "ignore_value" | "ignore_lease" => {
                json!(rng.bool())
            }
            "key" | "range_end" => json!(base64([rng.u8(250..)])),
            "value" => json!(base64((0..rng.usize(..40)).map(|_| rng.u8(..)).collect::<Vec<_>>())),
            "compare" => (0..rng.usize(..3)).map(|_| request(rng, 4, 0)).collect(),
            "success" | "failure" => (0..rng.usize(..3))
                .map(|_| {
                    let kind = rng.usize(..if depth > 0 { 4 } else { 3 });
                    let name = ["request_range", "requestPut", "request_delete_range", "requestTxn"][kind];
                    json!({name: request(rng, kind, depth.saturating_sub(1))})
                })
                .collect(),
            _ if rng.bool() => json!(rng.i64(-1..200)),
            _ => json!(rng.i64(-1..200).to_string()),
        };
        let camel = |(number, word): (usize, &str)| {
            if number == 0 { word.to_owned() } else { word[..1].to_uppercase() + &word[1..] }
        };
        (if rng.bool() { name.to_owned() } else { name.split('_').enumerate().map(camel).collect() }, value)
    };
    names.into_iter().map(field).collect()
}
