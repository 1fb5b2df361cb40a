//! The gateway's memory and descriptors, with many apps that are slow to read.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::json;

use super::grpc_only;
use crate::lab::grpc::Client;
use crate::lab::http1::base64;
use crate::lab::{Cluster, ClusterPlan, Lab, Sidecar, connect, keep_alive_call, sh, write};

const MIB: usize = 1 << 20;

fn post(path: &str, body: serde_json::Value) -> BufReader<TcpStream> {
    let (mut socket, body) = (connect(&Cluster::address(0)), body.to_string());
    write!(socket, "POST /v3/{path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    BufReader::new(socket)
}

/// Skips the head of a chunked reply, and yields its chunks.
fn chunks(mut reply: BufReader<TcpStream>) -> impl Iterator<Item = Vec<u8>> {
    let head: Vec<_> = (&mut reply).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(head[0].contains("200"), "{head:?}");
    std::iter::from_fn(move || {
        let size = usize::from_str_radix(&(&mut reply).lines().next()?.unwrap(), 16).unwrap();
        let mut chunk = vec![0; size + 2];
        reply.read_exact(&mut chunk).unwrap();
        chunk.truncate(size);
        (size > 0).then_some(chunk)
    })
}

fn watch() -> BufReader<TcpStream> {
    post("watch", json!({"create_request": {"key": base64("k")}}))
}

#[track_caller]
fn assert_grew_less(sidecar: &Sidecar, before: usize, mib: usize) {
    assert!(sidecar.peak_bytes() < before + mib * MIB, "{} to {} MiB", before / MIB, sidecar.peak_bytes() / MIB);
}

#[tokio::test]
async fn large_reads_are_streamed_so_those_that_stall_hold_up_no_other() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json --gateway-memory=8MiB");
    let writer = Client::connect(&Cluster::address(0)).await.unwrap();
    for number in 0..12 {
        writer.put(&format!("b{number}"), &vec![7; MIB]).await.unwrap();
    }
    let read = || post("kv/range", json!({"key": base64("b"), "range_end": base64("c")}));
    let whole = chunks(read()).flatten().count();
    assert!(whole > 16 * MIB);
    let before = sidecar.peak_bytes();
    let mut stalled: Vec<_> = (0..16).map(|_| read()).collect();
    stalled.iter_mut().for_each(|reply| _ = reply.fill_buf().unwrap());
    for reply in [read(), stalled.remove(0)] {
        assert_eq!(chunks(reply).map(|chunk| chunk.len()).sum::<usize>(), whole);
    }
    assert_grew_less(&sidecar, before, 8);
}

#[tokio::test]
async fn watchers_that_stop_reading_stay_within_the_budget_and_the_others_go_on() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json --gateway-memory=16MiB");
    let writer = Client::connect(&Cluster::address(0)).await.unwrap();
    // Some clients parse each chunk as one message.
    let mut reader = chunks(watch()).skip(1);
    sidecar.expect("watches_active", 1);
    writer.put("k", &vec![7; MIB]).await.unwrap();
    assert!(
        serde_json::from_slice::<serde_json::Value>(&reader.next().unwrap()).unwrap()["result"]["events"].is_array()
    );

    let (stalled, before): (Vec<_>, _) = ((0..40).map(|_| watch()).collect(), sidecar.peak_bytes());
    sidecar.expect("watches_active", 41);
    for _ in 0..3 {
        writer.put("k", &vec![7; MIB]).await.unwrap();
        assert!(reader.any(|chunk| chunk.ends_with(b"\n")));
    }
    sidecar.expect_that("gateway_memory_bytes", |bytes| bytes > 0.0 && bytes <= (16 * MIB) as f64);
    assert_grew_less(&sidecar, before, 16);
    drop(stalled);
    sidecar.expect("gateway_memory_bytes", 0);
}

#[test]
fn large_requests_take_turns() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json --gateway-memory=16MiB");
    write("body", json!({"key": "YQ==", "value": base64(vec![7; MIB])}).to_string());
    let put = "curl -fsS $M0/v3/kv/put --data-binary @body";
    sh(put).ok();
    let before = sidecar.peak_bytes();
    assert_eq!(sh(&format!("for n in {{1..120}}; do {put} & done; wait")).ok().matches("header").count(), 120);
    // The budget, each waiting connection and gaps in the heap come to 40 to 50 MiB. With no budget, it is over 100 MiB.
    assert_grew_less(&sidecar, before, 75);
    sidecar.expect("gateway_memory_bytes", 0);
}

/// Checks the memory that each connection keeps after `call` has used it.
#[track_caller]
fn assert_each_keeps_less<T>(sidecar: &Sidecar, kib: usize, call: impl Fn() -> T) {
    const CONNECTIONS: usize = 60;
    let _warm_up: Vec<_> = (0..5).map(|_| call()).collect();
    let before = sidecar.resident_bytes();
    let _open: Vec<_> = (0..CONNECTIONS).map(|_| call()).collect();
    let kept = sidecar.resident_bytes().saturating_sub(before) / CONNECTIONS / 1024;
    assert!(kept < kib, "{kept} KiB");
}

#[test]
fn a_connection_keeps_no_large_buffer_after_a_large_request() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    let sidecar = lab.sidecar("--translate=json");
    let body = json!({"key": "YQ==", "value": base64(vec![7; MIB])});
    assert_each_keeps_less(&sidecar, 150, || {
        let mut reply = post("kv/put", body.clone());
        assert!(reply.fill_buf().unwrap().starts_with(b"HTTP/1.1 200"));
        reply
    });
}

#[test]
#[ignore = "needs etcd's v2 store: `make test` runs it where there is one"]
fn a_connection_keeps_no_large_buffer_after_a_large_reply_that_was_sent_on() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, ..ClusterPlan::default() });
    let sidecar = lab.sidecar("--translate=json");
    write("value", "7".repeat(MIB));
    sh("curl -fsS -o /dev/null -X PUT $M0/v2/keys/a --data-urlencode value@value").ok();
    assert_each_keeps_less(&sidecar, 250, || {
        let mut socket = connect(&Cluster::address(0));
        socket.write_all(b"GET /v2/keys/a HTTP/1.1\r\nHost: etcd\r\n\r\n").unwrap();
        assert!(chunks(BufReader::new(socket.try_clone().unwrap())).map(|chunk| chunk.len()).sum::<usize>() > MIB);
        socket
    });
}

#[test]
fn the_connection_limit_counts_the_descriptor_for_paths_that_are_sent_on() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(grpc_only());
    sh("etcd-sidecar init").ok();
    let sidecar = Sidecar::run_as(2379, "prlimit --nofile=256", "--translate=json");
    let open = |_| {
        let mut socket = BufReader::new(TcpStream::connect(Cluster::address(0)).ok()?);
        socket.get_mut().write_all(b"POST /v3/lease/leases HTTP/1.1\r\n\r\n").ok()?;
        socket.fill_buf().is_ok_and(|reply| reply.starts_with(b"HTTP/1.1 200")).then_some(socket)
    };
    let pool: Vec<_> = (0..100).filter_map(open).collect();
    assert!((30..100).contains(&pool.len()), "{}", pool.len());
    pool.iter().for_each(|reply| assert!(keep_alive_call(reply.get_ref()).unwrap().contains("etcdserver")));
    sidecar.expect("connections_refused_total reason=file_descriptors", 100 - pool.len() as u64);
}
