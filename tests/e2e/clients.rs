//! Unmodified plaintext clients against etcd that demands certificates.

use nix::sys::signal::Signal;

use crate::lab::{Lab, exchange, sh, spawn};

#[test]
fn etcdctl_fails_alone_and_does_everything_through_the_sidecar() {
    let lab = Lab::new();
    let _cluster = lab.cluster(3);
    assert!(sh("etcdctl --endpoints $ALL --command-timeout 500ms put a 1").fails().contains("deadline exceeded"));

    let sidecar = lab.sidecar("");
    let etcdctl = |arguments: &str| sh(&format!("etcdctl --endpoints $ALL {arguments}")).ok();
    let watch = spawn("etcdctl --endpoints $ALL watch a --rev 1");
    assert_eq!(etcdctl("put a 1"), "OK");
    assert_eq!(etcdctl("get a --print-value-only"), "1");
    assert!(etcdctl("txn <<< $'value(\"a\") = \"1\"\\n\\nput a watched\\n\\n\\n'").starts_with("SUCCESS"));
    watch.wait_for("watched");

    let lease = etcdctl("lease grant 60").split(' ').nth(1).unwrap().to_owned();
    let keep_alive = spawn(&format!("etcdctl --endpoints $ALL lease keep-alive {lease}"));
    keep_alive.wait_for("keepalived");
    sidecar.expect("streams_active method=LeaseKeepAlive", 1);

    let holder = spawn("etcdctl --endpoints $ALL lock mutex");
    holder.wait_for("mutex/");
    let waiter = spawn("etcdctl --endpoints $ALL lock mutex echo second");
    sidecar.expect("streams_active method=Watch", 2);
    assert!(!waiter.output().contains("second"));
    holder.signal(Signal::SIGINT);
    waiter.wait_for("second");

    sh("etcdctl --endpoints $M1 snapshot save backup.db").ok();
    // A snapshot ends with the checksum of the rest.
    sh("[ $(head -c -32 backup.db | sha256sum | cut -c -64) = $(tail -c 32 backup.db | od -An -vtx1 | tr -d ' \\n') ]")
        .ok();
    sidecar.expect("requests_total member=etcd-1 method=Snapshot code=OK", 1);
    drop((watch, keep_alive));
    sidecar.expect("streams_active", 0);
    sidecar.expect("request_duration_seconds_count method=Watch", 0);
    sidecar.expect("findings_total", 0);
}

#[test]
fn curl_reaches_the_json_gateway() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");

    sh(r#"curl -fsS $M0/v3/kv/put -d '{"key":"YQ==","value":"Yg=="}'"#).ok();
    for version in ["--http1.1", "--http2-prior-knowledge"] {
        assert!(sh(&format!(r#"curl -fsS {version} $M0/v3beta/kv/range -d '{{"key":"YQ=="}}'"#)).ok().contains("Yg=="));
    }
    let watch = spawn(r#"curl -sN $M0/v3/watch -d '{"create_request":{"key":"YQ==","start_revision":1}}'"#);
    watch.wait_for("Yg==");
    sidecar.expect("streams_active member=etcd-0 method=Watch", 1);
    drop(watch);
    sidecar.expect("requests_total member=etcd-0 api=json method=Put code=200", 1);
    sidecar.expect("requests_total member=etcd-0 api=json method=Range code=200", 2);
    sidecar.expect("requests_total api=json method=Watch code=200", 1);
}

#[test]
#[ignore = "needs etcd's v2 store: `make test` runs it where there is one"]
fn curl_reaches_v2() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let long_poll = spawn("curl -s $M0/v2/keys/a?wait=true");
    sidecar.expect("streams_active method=GET", 1);
    sh("curl -fsS -X PUT -H 'Expect: 100-continue' -H 'Transfer-Encoding: chunked' $M0/v2/keys/a -d value=hello").ok();
    long_poll.wait_for("hello");
    sh("curl -sS --head $M0/v2/keys/a $M0/v2/keys/missing --next -fsS $M0/health $M0/version").ok();

    sidecar.expect("requests_total api=v2 method=PUT code=201", 1);
    sidecar.expect("requests_total api=v2 method=GET code=200", 1);
    sidecar.expect("requests_total api=v2 method=HEAD", 2);
    sidecar.expect("requests_total api=http method=/health code=200", 1);
    sidecar.expect("request_duration_seconds_count api=v2 method=GET", 0);
    sidecar.expect("findings_total kind=unparsed_traffic", 0);
}

#[test]
fn a_websocket_watch_goes_on_after_its_upgrade() {
    use std::io::{BufRead, BufReader, Write};
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let mut socket = BufReader::new(crate::lab::connect("10.79.0.10:2379"));
    let upgrade = "GET /v3/watch HTTP/1.1\r\nHost: etcd\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
                   Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
    socket.get_mut().write_all(upgrade.as_bytes()).unwrap();
    let head: Vec<_> = (&mut socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(head[0].contains("101"), "{head:?}");

    let create = br#"{"create_request":{"key":"YQ=="}}"#;
    socket.get_mut().write_all(&[&[0x81, 0x80 | create.len() as u8, 0, 0, 0, 0][..], create].concat()).unwrap();
    let mut pieces = socket.split(b'}').map(|piece| String::from_utf8_lossy(&piece.unwrap()).into_owned());
    assert!(pieces.any(|piece| piece.contains("\"created\"")));
    sidecar.expect("streams_active method=Watch", 1);
    drop(pieces);
    sidecar.expect("requests_total api=json method=Watch code=101", 1);
}

#[test]
fn the_certificates_common_name_is_the_etcd_user() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    let sidecar = lab.sidecar("");

    assert_eq!(sh("etcdctl --endpoints $M0 put /app/a 1").ok(), "OK");
    assert!(sh("etcdctl --endpoints $M0 put /other/a 1").fails().contains("permission denied"));
    sidecar.expect("requests_total member=etcd-0 method=Put code=PermissionDenied", 1);
}

#[test]
fn an_app_with_its_own_tls_passes_through_as_itself() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    let sidecar = lab.sidecar("");

    sh("etcdctl --endpoints https://10.79.0.10:2379 --cacert ca.crt --cert root.crt --key root.key put /other/a 1")
        .ok();
    sidecar.expect("connections_total member=etcd-0 protocol=tls", 1);
    sidecar.expect("requests_total", 0);
}

#[test]
fn no_plaintext_leaves_the_pod() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let leaks = |name: &str| {
        let mut tcpdump = lab.outside(|| {
            spawn(&format!("tcpdump -i hosts -Z root -n -l -A --immediate-mode port 2379 or port 9 >{name}"))
        });
        tcpdump.wait_for("listening on");
        sh("etcdctl --endpoints $M0 --command-timeout 1s put secret-key secret-value");
        sh("curl -s -X PUT http://[fd79::10]:2379/v2/keys/secret-key -d value=secret-value");
        _ = exchange("10.79.0.10:2379", b"secret bytes of no known protocol\r\n\r\n");
        // Once this last packet is in the capture, all before it are.
        _ = std::net::TcpStream::connect("10.79.0.10:9");
        crate::lab::eventually(|| sh(&format!("grep -a '10.79.0.10.9:' {name}")).result());
        tcpdump.kill();
        let capture = crate::lab::read(name);
        assert!(capture.contains("10.79.0.10.2379") && capture.contains("fd79::10.2379"), "{capture}");
        ["secret-", "secret bytes", "PRI * HTTP"].map(|plaintext| capture.contains(plaintext))
    };
    assert_eq!(leaks("without"), [true; 3]);
    let sidecar = lab.sidecar("");
    assert_eq!(leaks("with"), [false; 3]);
    assert!(!(sidecar.output() + &sidecar.metrics().0).contains("secret"));
}

#[test]
fn l4_mode_relays_without_observing() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("--mode=l4");

    assert!(sh("etcdctl --endpoints $M0 member list").ok().contains("https://10.79.0.10:2379"));
    sh("curl -fsS $M0/health").ok();
    sidecar.expect("connections_total member=etcd-0 protocol=http2", 1);
    sidecar.expect("connections_total member=etcd-0 protocol=http1", 1);
    sidecar.expect_some("member_rtt_seconds member=etcd-0");
    sidecar.expect("requests_total", 0);
}
