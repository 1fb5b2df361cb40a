//! What the access log holds, and what it does when its file misbehaves.

use std::fs::File;
use std::io::{BufRead, BufReader};

use serde_json::json;

use super::{LOG, client, logged};
use crate::lab::{Lab, path, read, sh};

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
    let dropped = sidecar.metrics().sum("access_log_lines_dropped_total") as usize;
    let mut lines = BufReader::new(pipe).lines().map(Result::unwrap);
    let text = Vec::from_iter(lines.by_ref().take(60 - dropped + 1)).join("\n");
    assert!(text.contains(&format!("{{\"lost\":{dropped}}}")));
    crate::lab::write("log", text);
    let warning = sh("etcd-sidecar grants log").stderr;
    assert!(warning.contains(&format!("{dropped} lines were dropped")), "{warning}");
}
