//! Exact bytes on every path. The `ktls` module runs these scenarios with the kernel encrypting.

use std::io::{Read, Write};
use std::net::Shutdown;

use rustls::NamedGroup::{X25519, X25519MLKEM768, secp256r1, secp384r1};
use rustls::server::Acceptor;
use rustls::{CipherSuite, HandshakeKind};

use crate::lab::grpc::Client;
use crate::lab::{Lab, ServerStream, Sidecar, TLS12, TLS13, connect, exchange, noise, sh, write};

pub const MIB: usize = 1024 * 1024;
const CLIENT_HELLO: &[u8] = b"\x16\x03\x01\x02\x00\x01";

#[tokio::test]
async fn large_values_and_a_snapshot_arrive_exactly_in_user_space() {
    for mode in ["l7", "l4"] {
        let (spliced, copied) = large_values_arrive_exactly(&format!("--ktls=off --mode={mode}")).await;
        assert!(spliced == 0 && copied > 12 * MIB, "{spliced} spliced, {copied} copied");
    }
}

#[test]
fn every_cipher_carries_exact_bytes_in_user_space() {
    every_cipher_carries_exact_bytes("--ktls=off");
}

#[test]
fn tickets_resume_sessions_in_user_space() {
    tickets_resume_sessions("--ktls=off");
}

#[test]
fn a_post_quantum_key_exchange_is_offered_first_and_the_dearest_curve_last() {
    let lab = Lab::new();
    let (member, _sidecar) = (lab.listen(2379), lab.sidecar(""));
    let mut app = connect(&member.local_addr().unwrap().to_string());
    app.write_all(b"hello").unwrap();
    let (mut socket, mut acceptor) = (member.accept().unwrap().0, Acceptor::default());
    let accepted = loop {
        assert_ne!(acceptor.read_tls(&mut socket).unwrap(), 0);
        if let Some(accepted) = acceptor.accept().unwrap() {
            break accepted;
        }
    };
    assert_eq!(accepted.client_hello().named_groups().unwrap(), [X25519MLKEM768, X25519, secp256r1, secp384r1]);
}

#[test]
fn half_close_works_both_ways_in_user_space() {
    half_close_works_both_ways("--ktls=off");
}

#[test]
fn key_updates_are_followed_in_user_space() {
    let lab = Lab::new();
    let server = lab.tls_server(TLS13, echo_with_key_updates);
    let _sidecar = lab.sidecar("--ktls=off");
    assert_echoed(&server, b"other", MIB);
}

#[test]
fn an_apps_own_tls_is_spliced_on_every_kernel() {
    let lab = Lab::new();
    let listener = lab.listen(2379);
    std::thread::spawn(move || {
        for mut socket in listener.incoming().take(4).flatten() {
            std::thread::spawn(move || std::io::copy(&mut socket.try_clone().unwrap(), &mut socket));
        }
    });
    let sidecar = lab.sidecar("--ktls=off");
    let (spliced, copied) = sidecar.trace(|| assert_echoed("10.79.0.200:2379", CLIENT_HELLO, 16 * MIB));
    assert!(spliced > 63 * MIB && copied < MIB / 4, "{spliced} spliced, {copied} copied");
    sidecar.expect_that("bytes_total direction=sent path=splice", |bytes| bytes as usize > 15 * MIB);
    sidecar.expect("bytes_total direction=received", (16 * MIB + CLIENT_HELLO.len()) as u64);
}

#[test]
fn small_messages_are_read_whole_and_not_spliced() {
    let lab = Lab::new();
    let (member, sidecar) = (lab.listen(2379), lab.sidecar("--ktls=off"));
    let mut app = connect("10.79.0.200:2379");
    app.write_all(CLIENT_HELLO).unwrap();
    let (mut member, mut message) = (member.accept().unwrap().0, [0; 300]);
    member.read_exact(&mut message[..CLIENT_HELLO.len()]).unwrap();
    for _ in 0..100 {
        member.write_all(&message).and_then(|()| app.read_exact(&mut message)).unwrap();
        app.write_all(&message).and_then(|()| member.read_exact(&mut message)).unwrap();
    }
    sidecar.expect("bytes_total direction=received path=copy", 100 * 300);
    sidecar.expect("bytes_total path=splice", 0);
}

/// Returns the bytes that system calls spliced and copied, while 6 MiB or more crossed the sidecar.
pub async fn large_values_arrive_exactly(flags: &str) -> (usize, usize) {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = lab.sidecar(flags);
    let slow = "--dial-timeout 60s --command-timeout 120s";

    let client = Client::connect("10.79.0.10:2379").await.unwrap();
    for length in [0, 1, 4095, 4096, 16_383, 16_384, 16_385, 70_000, 300_000] {
        let value = noise(length);
        client.put("sized", &value).await.unwrap();
        assert!(client.get("sized").await.unwrap() == value, "{length} bytes");
    }

    write("value", noise(MIB));
    let traced = sidecar.trace(|| {
        sh(&format!("for key in a b; do etcdctl --endpoints $M0 {slow} put $key <value; done")).ok();
        sh(&format!("etcdctl --endpoints $M0 {slow} get a c -w protobuf >through")).ok();
        sh(&format!("etcdctl --endpoints $M0 {slow} snapshot save snapshot.db")).ok();
    });
    cluster.admin(0, &format!("{slow} get a c -w protobuf >direct")).ok();
    sh(&format!(
        "cmp through direct; etcdctl --endpoints $M0 {slow} get b --print-value-only | head -c -1 | cmp - value"
    ))
    .ok();
    // etcd ends a snapshot with its SHA-256.
    let sums =
        sh("head -c -32 snapshot.db | sha256sum | cut -c-64; tail -c 32 snapshot.db | od -An -v -tx1 | tr -d ' \\n'")
            .ok();
    assert_eq!(sums.lines().next(), sums.lines().nth(1));

    sh(r#"{ printf '{"key":"Yw==","value":"'; base64 -w0 value; printf '"}'; } | curl -fsS $M0/v3/kv/put --data-binary @-
          curl -fsS $M0/v3/kv/range -d '{"key":"Yw=="}' | grep -o '"value": *"[^"]*' | cut -d'"' -f4 | base64 -d | cmp - value"#)
    .ok();
    assert_counted(&sidecar, flags);
    traced
}

fn assert_counted(sidecar: &Sidecar, flags: &str) {
    let observed = u64::from(flags.contains("l7"));
    sidecar.expect("requests_total method=Put code=OK", 11 * observed);
    sidecar.expect("requests_total method=Snapshot code=OK", observed);
    sidecar.expect("requests_total api=json code=200", 2 * observed);
    sidecar.expect("findings_total", 0);
    sidecar.expect("tls_errors_total", 0);
}

pub fn every_cipher_carries_exact_bytes(flags: &str) {
    let lab = Lab::new();
    let _sidecar = lab.sidecar(flags);
    for suite in [
        TLS13,
        CipherSuite::TLS13_AES_256_GCM_SHA384,
        CipherSuite::TLS13_CHACHA20_POLY1305_SHA256,
        TLS12,
        CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
        CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
    ] {
        assert_echoed(&lab.tls_server(suite, |stream| echo(stream, false)), b"other", 2 * MIB);
    }
}

pub fn tickets_resume_sessions(flags: &str) {
    let lab = Lab::new();
    let server = lab.tls_server(TLS13, |stream| {
        let resumed = stream.conn.handshake_kind() == Some(HandshakeKind::Resumed);
        _ = write!(stream, "{resumed}");
    });
    let _sidecar = lab.sidecar(flags);
    // No more than the first connection's tickets could resume, so the later ones are its heirs'.
    let resumed: Vec<_> = (0..12).map(|_| exchange(&server, b"hello").unwrap()).collect();
    assert!(resumed[0] == "false" && resumed[11] == "true", "{resumed:?}");
}

pub fn half_close_works_both_ways(flags: &str) {
    let lab = Lab::new();
    let sidecar = lab.sidecar(flags);
    for suite in [TLS12, TLS13] {
        // rustls reads to the end without an error only if close_notify came.
        let server = lab.tls_server(suite, |stream| {
            let received = std::io::copy(stream, &mut std::io::sink());
            _ = write!(stream, "{received:?}");
        });
        let mut app = connect(&server);
        app.write_all(b"hello").unwrap();
        app.shutdown(Shutdown::Write).unwrap();
        assert_eq!(std::io::read_to_string(app).unwrap(), "Ok(5)");

        let (sender, received) = std::sync::mpsc::channel();
        let server = lab.tls_server(suite, move |stream| {
            stream.conn.writer().write_all(b"bye").unwrap();
            stream.conn.send_close_notify();
            stream.flush().unwrap();
            sender.send(std::io::read_to_string(stream).unwrap()).unwrap();
        });
        let mut app = connect(&server);
        app.write_all(b"before, ").unwrap();
        assert_eq!(std::io::read_to_string(&app).unwrap(), "bye");
        app.write_all(b"after").unwrap();
        drop(app);
        assert_eq!(received.recv().unwrap(), "before, after");
    }
    sidecar.expect("connections_active", 0);
    sidecar.expect("tls_errors_total", 0);
}

pub fn echo_with_key_updates(stream: &mut ServerStream) {
    echo(stream, true);
}

pub fn echo(stream: &mut ServerStream, update_keys: bool) {
    let mut buffer = vec![0; 64 * 1024];
    while let Ok(length @ 1..) = stream.read(&mut buffer) {
        if update_keys {
            // This asks the client to change its keys too.
            stream.conn.refresh_traffic_keys().unwrap();
        }
        if stream.write_all(&buffer[..length]).and_then(|()| stream.flush()).is_err() {
            return;
        }
    }
    stream.conn.send_close_notify();
    _ = stream.flush();
}

/// Sends `start` and `length` more bytes while reading, and half-closes.
#[track_caller]
pub fn assert_echoed(address: &str, start: &[u8], length: usize) {
    let (sent, mut received) = ([start, &noise(length)].concat(), Vec::new());
    let app = connect(address);
    std::thread::scope(|scope| {
        scope.spawn(|| (&app).write_all(&sent).and_then(|()| app.shutdown(Shutdown::Write)));
        (&app).read_to_end(&mut received).unwrap();
    });
    assert!(received == sent, "{} bytes came back, of {}", received.len(), sent.len());
}
