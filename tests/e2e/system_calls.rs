//! What a new connection costs in system calls.

use std::io::{Read, Write};

use nix::sys::signal::Signal;

use crate::data_path::echo;
use crate::lab::{Lab, TLS13, connect, eventually, read, sh, spawn};

#[test]
fn a_handshake_is_read_by_the_flight_and_probes_wait_until_the_connection_has_lasted() {
    let lab = Lab::new();
    let server = lab.tls_server(TLS13, |stream| echo(stream, false));
    let sidecar = lab.sidecar("--ktls=off");
    let mut strace = spawn(&format!("strace -o trace -s 0 -e trace=connect,recvfrom,setsockopt -p {}", sidecar.pid()));
    strace.wait_for("attached");
    let mut app = connect(&server);
    app.write_all(b"hello").unwrap();
    app.read_exact(&mut [0; 5]).unwrap();
    strace.signal(Signal::SIGINT);
    strace.wait();

    let trace = read("trace");
    assert!(trace.contains("MSG_PEEK") && !trace.contains("..., 5, 0,"), "a record's head is read alone:\n{trace}");
    let before_handshake = trace.split("MSG_PEEK").next().unwrap();
    assert!(!before_handshake.contains("SO_KEEPALIVE"), "{trace}");
    eventually(|| sh(&format!("ss -Htno state established dst {server} | grep keepalive")).result());
}
