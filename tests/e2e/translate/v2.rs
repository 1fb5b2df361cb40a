//! The v2 view: against a real v2 store, with real clients, and where the two stores differ.

use serde_json::{Value, json};

use super::grpc_only;
use crate::lab::grpc::Client;
use crate::lab::http1::{Http1, base64};
use crate::lab::{Cluster, ClusterPlan, Lab, eventually, sh, spawn, write};

const V2_ETCDCTL: &str = "env ETCDCTL_API=2 etcdctl --endpoints $M0";

/// The index of revision 1.
pub const M: u64 = 1_000_000;

pub async fn client() -> Http1 {
    Http1::connect(&Cluster::address(0)).await
}

/// The keys of a node and all beneath it. A folder's ends in `/`.
fn keys(node: &Value) -> Vec<String> {
    let own = format!("{}{}", node["key"].as_str().unwrap_or_default(), if node["dir"] == true { "/" } else { "" });
    [own].into_iter().chain(node["nodes"].as_array().into_iter().flatten().flat_map(keys)).collect()
}

/// Keeps whether there is an index, since each store counts its own.
fn without_indexes(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(without_indexes),
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(name, value)| match name.to_lowercase().ends_with("index") {
                true => *value = value.is_u64().into(),
                false => without_indexes(value),
            })
        }
        _ => {}
    }
}

#[tokio::test]
#[ignore = "needs etcd's v2 store: `make test` runs it where there is one"]
async fn it_answers_as_a_v2_store_with_the_same_tree() {
    const TREE: [&str; 10] =
        ["/a/x", "/a/y/z", "/a/y/_z", "/a/_h/i", "/a-b", "/a.b/c", "/a0", "/é/sp ace", "/empty", "/a/x"];
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let own = lab.sidecar("");
    let mut v2 = client().await;
    v2.headers.insert("content-type", "application/x-www-form-urlencoded".parse().unwrap());
    let escaped = |key: &str| format!("/v2/keys{}", key.replace(' ', "%20").replace('é', "%C3%A9"));
    // Both stores' indexes of the last put and of the deletion.
    let mut indexes = [[0; 2]; 2];
    for (number, key) in TREE.into_iter().enumerate() {
        let value = if key == "/empty" { String::new() } else { format!("<{number}>\"ü") };
        let (_, set) = v2.send("PUT", &escaped(key), format!("value={value}")).await.unwrap().whole().await;
        cluster.admin(0, &format!("put '{key}' '{value}'")).ok();
        indexes =
            [set["node"]["modifiedIndex"].as_u64().unwrap(), (number as u64 + 2) * M].map(|index| [index, index + 1]);
    }
    v2.send("DELETE", "/v2/keys/a0", "").await.unwrap();
    cluster.admin(0, "del /a0").ok();

    let play = async |[put, deletion]: [u64; 2]| {
        let reads =
            ["", "/", "/a", "/a/", "/a/y", "/a/y/_z", "/a/_h", "/a-b", "/é/sp ace", "/empty", "/missing", "/a/y/no"];
        let options = ["?sorted=true", "?sorted=true&recursive=true", "?sorted=1&quorum=True&recursive=false"];
        let mut targets: Vec<_> = reads.iter().flat_map(|key| options.map(|options| escaped(key) + options)).collect();
        targets.extend([
            format!("/v2/keys/a/x?wait=true&waitIndex={put}"),
            format!("/v2/keys/a?wait=true&recursive=true&waitIndex={put}"),
            format!("/v2/keys/?wait=true&recursive=true&waitIndex={deletion}"),
        ]);
        let others = ["keys/a?recursive=yes", "keys/a?waitIndex=x", "members", "members/leader", "machines"];
        targets.extend(others.map(|target| format!("/v2/{target}")));
        let (mut client, mut replies) = (client().await, Vec::new());
        for target in targets {
            let reply = client.send("GET", &target, "").await.unwrap();
            let cluster = reply
                .headers
                .get("x-etcd-cluster-id")
                .cloned()
                .filter(|_| reply.status != 400 && !target.ends_with("machines"));
            let (status, mut body) = reply.whole().await;
            without_indexes(&mut body);
            replies.push((target, (status, cluster, body)));
        }
        replies
    };
    let real = play(indexes[0]).await;
    drop(own);
    let _sidecar = lab.sidecar("--translate=v2");
    for ((target, real), (_, view)) in real.into_iter().zip(play(indexes[1]).await) {
        assert_eq!(real, view, "{target}");
    }
}

#[test]
fn real_clients_read_and_wait_where_v2_is_off_and_cannot_write() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(grpc_only());
    cluster.enable_auth();
    for pair in ["/app/db/host a", "/app/db/port 1", "/app/name n", "/other secret"] {
        cluster.admin(0, &format!("put {pair}")).ok();
    }
    let sidecar = lab.sidecar("--translate=v2");
    assert_eq!(sh(&format!("{V2_ETCDCTL} ls -r -p /app")).ok(), "/app/db/\n/app/db/host\n/app/db/port\n/app/name");
    assert_eq!(sh(&format!("{V2_ETCDCTL} get --quorum /app/name")).ok(), "n");
    assert!(sh(&format!("{V2_ETCDCTL} member list")).ok().contains("clientURLs=http://10.79.0.10:2379 isLeader=true"));
    assert!(sh(&format!("{V2_ETCDCTL} get /app/none")).fails().contains("100: Key not found (/app/none) [5000000]"));
    assert!(sh(&format!("{V2_ETCDCTL} get /other")).fails().contains("110"));
    assert!(sh(&format!("{V2_ETCDCTL} watch /other")).fails().contains("110"));
    for write in ["set /app/name m", "rm /app/name", "mkdir /app/new"] {
        assert!(sh(&format!("{V2_ETCDCTL} {write}")).fails().contains("read-only"));
    }

    let script = "import etcd\nclient = etcd.Client('10.79.0.10', 2379, allow_reconnect=True)\n\
        tree = client.read('/app', recursive=True)\nprint({leaf.key: leaf.value for leaf in tree.leaves}, flush=True)\n\
        event = client.watch('/app', index=tree.etcd_index + 1, recursive=True)\nprint(event.action, event.key, event.value, client.leader['name'])";
    write("client.py", script);
    let (python, etcdctl) =
        (spawn("/usr/bin/python3 client.py"), spawn(&format!("{V2_ETCDCTL} watch -r --forever /app")));
    python.wait_for("{'/app/db/host': 'a', '/app/db/port': '1', '/app/name': 'n'}");
    sidecar.expect("streams_active method=GET", 2);
    cluster.admin(0, "put /app/db/port 2").ok();
    python.wait_for("set /app/db/port 2 etcd-0");
    cluster.admin(0, "del /app/name").ok();
    etcdctl.wait_for("[delete] /app/name");
    sidecar.expect("findings_total", 0);
}

#[test]
fn the_recipes_for_curl_and_v2_run_as_written() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(crate::lab::ClusterPlan { names: &["10.79.0.10", "etcd-0.example"], ..grpc_only() });
    cluster.enable_auth();
    lab.set_hosts("10.79.0.10 etcd-0.example");
    let _sidecar = lab.sidecar("--translate=auto,v2");
    let blocks =
        include_str!("../../../docs/translate.md").split("```sh\n").filter_map(|rest| rest.split("```").next());
    let run = |start: &str| sh(blocks.clone().find(|block| block.starts_with(start)).unwrap()).ok();
    assert!(run("curl").contains(r#""value":"hello""#));
    assert_eq!(run("ETCDCTL_API=2"), "/app/a");
}

#[tokio::test]
async fn what_v2_cannot_hold_is_shown_as_documented() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json,v2");
    let (mut client, deep) = (client().await, format!("/deep{}", "/a".repeat(300)));
    for key in ["/t/both", "/t/both-", "/t/both/in", "/t/bytes", "/t/slash/", "/t//double", "t/bare", &deep] {
        client.post("kv/put", json!({"key": base64(key), "value": base64(b"a\xffb")})).await;
    }
    let (_, tree) = client.get("/v2/keys/t?recursive=true").await;
    assert_eq!(keys(&tree["node"]), ["/t/", "/t/both/", "/t/both/in", "/t/both-", "/t/bytes", "/t/slash/"]);
    assert_eq!(
        keys(&client.get("/v2/keys/t").await.1["node"]),
        ["/t/", "/t/both/", "/t/both-", "/t/bytes", "/t/slash/"]
    );
    sidecar.expect("findings_total kind=v2_hides_data", 2);
    let both = client.get("/v2/keys/t/both").await.1["node"].take();
    assert_eq!((&both["dir"], &both["value"]), (&json!(true), &json!("a\u{fffd}b")));
    assert_eq!(client.get("/v2/keys/../t//x/../bytes").await.1["node"]["value"], "a\u{fffd}b");
    assert_eq!(keys(&client.get("/v2/keys/deep?recursive=true").await.1["node"]).last(), Some(&deep));
    sidecar.expect("findings_total", 3);
}

#[test]
fn lists_leave_learners_out() {
    let lab = Lab::new();
    let mut cluster = lab.cluster_with(grpc_only());
    cluster.grow("--learner");
    eventually(|| cluster.admin(0, "member list | grep 10.79.0.11:2379").result());
    let sidecar = lab.sidecar("--translate=v2");
    assert_eq!(sh("curl -fsS $M0/v2/machines").ok(), "http://10.79.0.10:2379");
    assert!(!sh("curl -fsS $M0/v2/members").ok().contains("etcd-1"));
    sidecar.expect("member_info", 2);
}

#[tokio::test]
async fn a_large_folder_is_read_at_one_revision_and_a_listing_leaves_subfolders_unread() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(ClusterPlan { flags: "--max-txn-ops 5000", ..grpc_only() });
    let sidecar = lab.sidecar("--translate=json,v2");
    let mut client = client().await;
    let name = |number: usize| if number % 700 == 1 { format!("/f/{number:04}/in") } else { format!("/f/{number:04}") };
    let put_all = |round: u8| {
        let put = |number| json!({"request_put": {"key": base64(name(number)), "value": base64(round.to_string())}});
        json!({"success": (0..2500).map(put).collect::<Value>()})
    };
    let mut writer = self::client().await;
    writer.post("kv/txn", put_all(0)).await;
    let writing = async {
        for round in 1..8 {
            writer.post("kv/txn", put_all(round)).await;
        }
    };
    let reading = async {
        for options in ["", "?recursive=true"].repeat(4) {
            let (_, tree) = client.get(&format!("/v2/keys/f{options}")).await;
            let nodes = tree["node"]["nodes"].as_array().unwrap();
            assert_eq!(nodes.iter().filter(|node| node["value"] == nodes[0]["value"]).count(), 2500 - 4);
            assert_eq!(keys(&tree["node"]).len(), if options.is_empty() { 2501 } else { 2505 });
        }
    };
    tokio::join!(writing, reading);
    // etcd counts all remaining keys for each range, so a folder must not be read in many.
    let ranges = || cluster.metric(0, r#"grpc_server_started_total.*"Range""#);
    let before = ranges();
    client.get("/v2/keys/f?recursive=true").await;
    assert_eq!(ranges() - before, 2.0, "the folder, and the key of its name");

    let grpc = Client::connect(&Cluster::address(0)).await.unwrap();
    for key in (0..8).map(|number| format!("/g/m/{number}")) {
        grpc.put(&key, &[b'x'; 1 << 20]).await.unwrap();
    }
    for key in ["/g/a", "/g/z"] {
        grpc.put(key, b"small").await.unwrap();
    }
    let (_, copied) = sidecar.trace(|| assert_eq!(sh("curl -fsS $M0/v2/keys/g").ok().matches("small").count(), 2));
    assert!(copied < 100_000, "{copied}");
}

#[test]
fn a_request_that_names_a_user_is_served_as_that_user_or_refused() {
    let lab = Lab::new();
    let flags = "--bcrypt-cost 4 --auth-token-ttl 1";
    let cluster = lab.cluster_with(crate::lab::ClusterPlan { size: 1, flags, ..Default::default() });
    lab.ca.issue("tls/tls", crate::lab::Leaf::client("root"));
    let _sidecar = lab.sidecar("--translate=v2");
    sh("etcdctl --endpoints $M0 put /secret v; etcdctl --endpoints $M0 put /app/a v").ok();
    // All on one connection.
    let statuses = |requests: &[(&str, &str)]| {
        let request = |(options, path): &(&str, &str)| {
            format!("-so /dev/null -w '%{{http_code}} ' {options} $M0/v2/keys'{path}'")
        };
        sh(&format!("curl {}", requests.iter().map(request).collect::<Vec<_>>().join(" --next "))).ok()
    };
    assert_eq!(statuses(&[("-u any:thing", "/secret")]), "200");

    cluster.enable_auth();
    let users =
        ["", "-u root:secret", "-u root:wrong", "-u nobody:secret", "-u app:secret", "-H Authorization:junk", ""];
    assert_eq!(statuses(&users.map(|user| (user, "/secret"))), "200 200 401 401 401 401 200");
    // The first user's watch has more to tell, and must not tell it to the second.
    sh("etcdctl --endpoints $M0 put /secret w").ok();
    assert_eq!(
        statuses(&[("", "/secret?wait=true&waitIndex=2"), ("-u app:secret", "/secret?wait=true&waitIndex=2000001")]),
        "200 401"
    );
    // The token expires between the two.
    for path in ["/app/a", "/app/a?wait=true&waitIndex=3"] {
        assert_eq!(statuses(&[("--rate 20/m -u app:secret", path), ("-u app:secret", path)]), "200 200");
    }
}
