//! What a translated watcher holds once its app has stopped reading.

use std::io::{BufRead, BufReader, Write};
use std::time::Duration;

use super::grpc_only;
use crate::lab::grpc::Client;
use crate::lab::{Cluster, Lab, connect, eventually};

const WATCHERS: usize = 100;
const EVENTS: usize = 24;
/// Too small to need a share of `--gateway-memory`.
const EVENT: usize = 33_000;

#[tokio::test]
async fn a_stalled_watcher_holds_no_json_and_goes_on_later() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json");
    let writer = Client::connect(&Cluster::address(0)).await.unwrap();
    writer.put("k", &[7; EVENT]).await.unwrap();
    let body = r#"{"create_request":{"key":"aw=="}}"#;
    let mut watchers = Vec::new();
    for _ in 0..WATCHERS {
        let mut socket = connect(&Cluster::address(0));
        write!(socket, "POST /v3/watch HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        socket.peek(&mut [0]).unwrap();
        watchers.push(socket);
    }
    sidecar.expect("watches_active", WATCHERS as u64);
    let before = sidecar.resident_bytes();

    for _ in 0..EVENTS {
        writer.put("k", &[7; EVENT]).await.unwrap();
    }
    let received = || sidecar.metrics().sum("bytes_total direction=received") as usize;
    let stalled_at = eventually(|| {
        let earlier = received();
        std::thread::sleep(Duration::from_secs(1));
        if received() == earlier { Ok(earlier) } else { Err("events still flow".to_owned()) }
    });
    assert!(stalled_at < WATCHERS * EVENTS * EVENT, "the watchers have not stalled");
    let kib = sidecar.resident_bytes().saturating_sub(before) / WATCHERS / 1024;
    // The JSON of one event would be 44 KiB more.
    assert!(kib < 48, "{kib} KiB");

    let lines = BufReader::new(&watchers[0]).lines().map(Result::unwrap);
    for line in lines.filter(|line| line.contains("events")).take(EVENTS) {
        serde_json::from_str::<serde_json::Value>(&line).unwrap();
        if line.contains(&format!(r#""version":"{}""#, EVENTS + 1)) {
            return;
        }
    }
    panic!("the last event has not come");
}
