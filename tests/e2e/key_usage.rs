//! Connections whose key reaches its usage limit, which is lowered here to 64 full records.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rustls::CipherSuite;

use crate::data_path::{self, MIB};
use crate::lab::{Lab, ServerStream, Sidecar, TLS12, TLS13, connect, sh};

const RECORD: usize = 16 * 1024;
const REPLY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}";

#[test]
fn with_tls_1_2_it_is_closed_between_calls() {
    closed_between_calls(TLS12, "--ktls=off");
}

#[test]
fn with_no_quiet_moment_it_is_reset_at_the_limit() {
    reset_at_the_limit(TLS12, "--ktls=off");
}

#[test]
fn with_tls_1_2_small_calls_count_as_their_blocks() {
    small_calls_count_as_their_blocks(TLS12, "--ktls=off");
}

#[test]
fn where_calls_cannot_be_seen_it_is_closed_in_a_silence() {
    closed_between_calls(TLS12, "--ktls=off --mode=l4");
}

#[test]
fn a_translator_stops_at_the_limit() {
    let lab = Lab::new();
    let server = lab.tls_server_with_h2(TLS12, |stream| match stream.conn.alpn_protocol() {
        Some(b"h2") => _ = std::io::copy(stream, &mut std::io::sink()),
        _ => answer_posts(stream),
    });
    let _sidecar = with_lowered_limit("--ktls=off --translate=v2");
    let app = connect(&server);
    let answered = (0..200).take_while(|_| post(&app, RECORD).is_ok()).count();
    assert!((16..=64).contains(&answered), "{answered}");
}

#[test]
fn with_tls_1_3_it_lasts() {
    let lab = Lab::new();
    let server = lab.tls_server(TLS13, data_path::echo_with_key_updates);
    let _sidecar = with_lowered_limit("--ktls=off");
    data_path::assert_echoed(&server, b"other", 4 * MIB);
}

pub fn closed_between_calls(suite: CipherSuite, flags: &str) {
    let lab = Lab::new();
    let server = lab.tls_server(suite, answer_posts);
    let sidecar = with_lowered_limit(flags);
    let app = connect(&server);
    (0..50).for_each(|_| post(&app, RECORD).unwrap());
    sidecar.expect("tls_errors_total", 0);
    // This request wears the key out, and its reply is slow to come.
    post(&app, 7 * RECORD).unwrap();
    assert_eq!((&app).read(&mut [0]).unwrap(), 0);
    sidecar.expect("requests_total code=200", if flags.contains("l4") { 0 } else { 51 });
    sidecar.expect("tls_errors_total reason=key_usage_limit", 1);
    post(&connect(&server), RECORD).unwrap();
}

pub fn reset_at_the_limit(suite: CipherSuite, flags: &str) {
    let lab = Lab::new();
    let (sender, received) = std::sync::mpsc::channel();
    let server = lab.tls_server(suite, move |stream| {
        let mut bytes = Vec::new();
        _ = stream.read_to_end(&mut bytes);
        sender.send(bytes.len()).unwrap();
    });
    let sidecar = with_lowered_limit(flags);
    let error = connect(&server).write_all(&vec![1; 64 * MIB]).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe), "{error}");
    // The real limit leaves 64 records for the write that crosses it.
    assert!(received.recv().unwrap() <= 128 * RECORD);
    sidecar.expect("tls_errors_total reason=key_usage_limit", 1);
}

pub fn small_calls_count_as_their_blocks(suite: CipherSuite, flags: &str) {
    let lab = Lab::new();
    let server = lab.tls_server(suite, answer_posts);
    let sidecar = with_lowered_limit(flags);
    let app = connect(&server);
    (0..500).for_each(|_| post(&app, 100).unwrap());
    sidecar.expect("tls_errors_total", 0);
}

pub fn with_lowered_limit(flags: &str) -> Sidecar {
    sh("etcd-sidecar init").ok();
    Sidecar::run_as(2379, "env LAB_KEY_LIMIT=64", flags)
}

/// `size` includes the head.
fn post(mut app: &TcpStream, size: usize) -> std::io::Result<()> {
    let head = |length| format!("POST /v3/kv/put HTTP/1.1\r\nContent-Length: {length:06}\r\n\r\n");
    let (length, mut reply) = (size - head(0).len(), [0; REPLY.len()]);
    app.write_all((head(length) + &" ".repeat(length)).as_bytes())?;
    app.read_exact(&mut reply)?;
    assert_eq!(reply, REPLY);
    Ok(())
}

fn answer_posts(stream: &mut ServerStream) {
    let mut stream = BufReader::new(stream);
    while let Some(length) = content_length(&mut stream) {
        if stream.read_exact(&mut vec![0; "\r\n".len() + length]).is_err() {
            return;
        }
        if length > RECORD {
            std::thread::sleep(Duration::from_millis(200));
        }
        stream.get_mut().write_all(REPLY).unwrap();
    }
}

fn content_length(request: impl BufRead) -> Option<usize> {
    request.lines().map_while(Result::ok).find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok())
}
