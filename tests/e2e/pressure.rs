//! Many readers that stall, and connections that come and go quickly.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use crate::data_path::MIB;
use crate::lab::{Lab, Sidecar, TLS13, connect, eventually, keep_alive_call, noise, sh};

#[test]
fn stalled_readers_share_a_bound_on_memory_and_lose_nothing() {
    const READERS: usize = 100;
    let lab = Lab::new();
    let reply = Arc::new(noise(6 * MIB));
    let sent = reply.clone();
    let server = lab.tls_server(TLS13, move |stream| _ = stream.write_all(&sent));
    let sidecar = lab.sidecar("--ktls=off");
    let before = sidecar.resident_bytes();
    let ask = |_| Some(connect(&server)).filter(|mut app| app.write_all(b"hello").is_ok()).unwrap();
    let apps: Vec<TcpStream> = (0..READERS).map(ask).collect();

    let held = eventually(|| {
        let earlier = socket_bytes(&sidecar);
        sleep(Duration::from_secs(1));
        Some(socket_bytes(&sidecar)).filter(|now| *now == earlier).ok_or("bytes still move".into())
    });
    assert!((READERS * MIB / 16..READERS * MIB).contains(&held), "its sockets hold {held} bytes");
    let growth = sidecar.resident_bytes() - before;
    assert!(growth < 12 * MIB, "it grew by {growth} bytes");

    let mut received = vec![0; reply.len()];
    for mut app in apps {
        app.read_exact(&mut received).unwrap();
        assert!(received == *reply);
    }
    eventually(|| {
        let after = sidecar.resident_bytes();
        (after < before + 2 * MIB).then_some(()).ok_or(format!("memory went from {before} to {after}"))
    });
}

#[test]
fn churn_leaves_the_app_most_of_its_ports_and_is_counted() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    sh("echo 40000 40799 >/proc/sys/net/ipv4/ip_local_port_range").ok();
    let sidecar = lab.sidecar("");
    let churn = |count| (0..count).for_each(|_| _ = keep_alive_call(&connect("10.79.0.10:2379")).unwrap());
    churn(300);
    sidecar.expect("findings_total", 0);
    churn(420);
    sidecar.expect("findings_total kind=connection_churn", 1);
    sidecar.expect("connect_errors_total", 0);
}

/// What the kernel holds for it, received and to be sent.
fn socket_bytes(sidecar: &Sidecar) -> usize {
    let sizes = sh(&format!("ss -HOtnmp | grep pid={}, | grep -oP '(\\(r|,w)\\K[0-9]+'", sidecar.pid())).ok();
    sizes.lines().map(|size| size.parse::<usize>().unwrap()).sum()
}
