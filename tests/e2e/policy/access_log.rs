//! What the access log holds, and what it does when its file misbehaves.

use std::fs::File;
use std::io::{BufRead, BufReader};

use serde_json::json;

use super::{LOG, client, logged, number};
use crate::lab::{ClusterPlan, Lab, path, read, sh, spawn, write};

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_line_has_the_keys_as_safe_text_and_no_secret() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    let _sidecar = lab.sidecar_with_state(&format!("--access-log={LOG}"));
    sh("etcdctl --endpoints $M0 --user root:secret user add other:secret").ok();
    client().await.put("/app/\"}\n{\x1b[2J\u{202e}", b"secret").await.unwrap();
    let lines = logged("\"Put\"");
    let methods = Vec::from_iter(lines.iter().map(|line| line["method"].as_str().unwrap()));
    assert_eq!(methods[methods.len() - 3..], ["Authenticate", "UserAdd", "Put"]);
    let put = lines.last().unwrap();
    assert_eq!(put["operations"], json!([{"op": "write", "key": r#"/app/"}\x0a{\x1b[2J\xe2\x80\xae"#}]));
    assert_eq!(json!([put["uid"], put["member"], put["code"], put["verdict"]]), json!([0, "etcd-0", "OK", "allowed"]));
    assert!(!read(LOG).contains("secret") && read(LOG).is_ascii() && !read(LOG).contains("u001b"), "{}", read(LOG));

    sh(&format!("mv {LOG} state/rotated")).ok();
    client().await.get("/app/next").await.unwrap();
    assert_eq!(logged("/app/next").len(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_stalled_log_stalls_no_call_and_grants_tells_of_the_gap() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    sh("mkfifo -m 666 pipe").ok();
    let pipe = File::options().read(true).write(true).open(path("pipe")).unwrap();
    let sidecar = lab.sidecar("--access-log=pipe");
    let (client, key) = (client().await, "k".repeat(100_000));
    for _ in 0..60 {
        client.get(&key).await.unwrap();
    }
    sidecar.expect_some("access_log_lines_dropped_total");
    sidecar.expect("requests_total method=Range", 60);
    let dropped = sidecar.metrics().sum("access_log_lines_dropped_total") as u64;
    let mut lines = BufReader::new(pipe).lines().map(Result::unwrap);
    let mut text = String::new();
    let mut logged = 0;
    let mut lost = 0;
    // There may be more than one gap.
    while logged + lost < 60 {
        let line = lines.next().unwrap();
        match serde_json::from_str::<serde_json::Value>(&line).unwrap()["lost"].as_u64() {
            Some(count) => lost += count,
            None => logged += 1,
        }
        text += &(line + "\n");
    }
    assert_eq!((logged, lost), (60 - dropped, dropped));
    write("log", text);
    let warning = sh("etcd-sidecar grants log").stderr;
    assert!(warning.contains(&format!("{dropped} lines were dropped")), "{warning}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_call_that_stays_open_is_logged_at_once_and_at_the_exit_and_counts_once() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let mut sidecar = lab.sidecar_with_state(&format!("--access-log={LOG} --drain-timeout=100ms --translate=v2"));
    let client = client().await;
    let _renewals = client.open("/etcdserverpb.Lease/LeaseKeepAlive", &[], &number(1, 7), false).await.unwrap();
    logged("LeaseKeepAlive");
    let _wait = spawn("curl -sS $M0/v2/keys/a?wait=true");
    logged("\"v2\"");
    cluster.freeze(0);
    tokio::spawn(async move { client.put("stuck", b"").await });
    logged("stuck");

    sidecar.signal(nix::sys::signal::Signal::SIGTERM);
    sidecar.wait();
    let mut lines =
        Vec::from_iter(logged("").iter().map(|line| format!("{} {}", line["state"], line["method"]).replace('"', "")));
    lines[3..].sort();
    assert_eq!(
        lines,
        ["open LeaseKeepAlive", "open GET", "open Put", "closed GET", "closed LeaseKeepAlive", "closed Put"]
    );
    write("nothing.yaml", "rules: []");
    assert!(
        sh(&format!("etcd-sidecar policy check nothing.yaml --against {LOG}")).fails().contains("deny 3 of 3 calls")
    );
}

#[test]
fn calls_whose_member_has_no_name_yet_are_logged_at_the_exit() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let mut sidecar = lab.sidecar_with_state(&format!("--access-log={LOG} --translate=none"));
    // Only the app's connection gets through, so the sidecar's own cannot fetch the member list.
    let first_connection = "-i hosts -p tcp --syn -m statistic --mode nth --every 1000 --packet 0";
    lab.outside(|| {
        sh(&format!("iptables -A INPUT {first_connection} -j ACCEPT; iptables -A INPUT -i hosts -p tcp --syn -j DROP"))
            .ok()
    });
    sh(r#"curl -fsS $M0/v3/kv/put -d '{"key":"YQ=="}'"#).ok();
    sidecar.signal(nix::sys::signal::Signal::SIGTERM);
    sidecar.wait();
    assert_eq!(logged("Put")[0]["operations"], json!([{"op": "write", "key": "a"}]));
}

#[test]
fn a_json_app_gets_etcds_own_replies_with_a_log_and_works_in_an_audit_on_the_http_port() {
    let lab = Lab::new();
    // etcd 3.4 has one port for everything.
    let has_http_port = sh("etcd --help 2>&1").stdout.contains("listen-client-http-urls");
    let flags = if has_http_port { "--listen-client-http-urls https://10.79.0.10:2381" } else { "" };
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, flags, ..ClusterPlan::default() });
    let url = format!("http://10.79.0.10:{}/v3", if has_http_port { 2381 } else { 2379 });
    let put = format!(r#"curl -fsSi {url}/kv/put -d '{{"key":"YQ=="}}'"#);
    let sidecar = lab.sidecar_with_state(&format!("--access-log={LOG} --etcd-ports=2379,2381"));
    // Only etcd's own gateway sends this header.
    assert!(sh(&put).ok().contains("Access-Control-Allow"));
    let _watch = spawn(&format!(r#"curl -sSN {url}/watch -d '{{"create_request":{{"key":"Yg=="}}}}'"#));
    let operations = Vec::from_iter(logged("\"watch\"").iter().map(|line| line["operations"].clone()));
    assert_eq!(operations, [json!([{"op": "write", "key": "a"}]), json!([{"op": "watch", "key": "b"}])]);
    drop(sidecar);

    let _sidecar = super::sidecar_under(&lab, "mode: audit\nrules: []", "--etcd-ports=2379,2381");
    sh(&put).ok();
}
