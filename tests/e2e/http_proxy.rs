//! Apps whose NO_PROXY forgets etcd.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use crate::lab::{ClusterPlan, Lab, TLS13, connect, exchange, noise, sh, with_v2};

const PROXY: &str = "10.79.0.200:3128";
const FLAG: &str = "--http-proxy=http://user:secret@10.79.0.200:3128";

/// A proxy that cannot reach etcd. It answers for other hosts itself, and echoes in a tunnel.
/// Returns what it has been sent, with a `+` for each connection.
fn start_proxy(lab: &Lab) -> Arc<Mutex<String>> {
    let (listener, seen) = (lab.listen(3128), Arc::<Mutex<String>>::default());
    let log = seen.clone();
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            log.lock().unwrap().push('+');
            let (log, mut reader) = (log.clone(), BufReader::new(socket.try_clone().unwrap()));
            std::thread::spawn(move || {
                while let Some(head) = read_head(&mut reader) {
                    log.lock().unwrap().push_str(&head);
                    if head.contains(":2379") {
                        _ = socket.write_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n");
                        return;
                    } else if head.starts_with("CONNECT") {
                        _ = socket.write_all(b"HTTP/1.1 200 Tunnel\r\n\r\n");
                        _ = std::io::copy(&mut reader, &mut socket);
                        return;
                    }
                    _ = socket.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n<proxied>");
                }
            });
        }
    });
    seen
}

fn read_head(reader: &mut impl BufRead) -> Option<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|length| *length > 0)?;
    }
    Some(head)
}

fn with_proxy(proxy: &str, command: &str) -> String {
    format!(
        "export {{http,https}}_proxy=http://user:secret@{proxy} {{HTTP,HTTPS}}_PROXY=http://user:secret@{proxy}; {command}"
    )
}

#[test]
fn clients_behind_a_proxy_reach_etcd_and_the_proxy_is_never_dialled() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let seen = start_proxy(&lab);
    let clients = [
        "ETCDCTL_API=2 etcdctl --endpoints $M0 ls",
        "curl -fsS $M0/health",
        "curl -fsS --proxytunnel http://[fd79::10]:2379/health",
        crate::discovery::PYTHON_GRPC,
        r#"python3 -c 'import etcd3gw; assert etcd3gw.Etcd3Client("10.79.0.10", api_path="/v3/").put("a", "b")'"#,
    ];
    let sidecar = lab.sidecar(&with_v2(""));
    for client in clients {
        sh(&with_proxy(PROXY, client)).fails();
    }
    drop(sidecar);
    seen.lock().unwrap().clear();

    // The second proxy does not exist.
    let sidecar = lab.sidecar(&with_v2(&format!("{FLAG},10.79.0.201:8080")));
    for proxy in [PROXY, "10.79.0.201:8080"] {
        for client in clients.iter().chain(&["etcdctl --endpoints $M0 put a b"]) {
            sh(&with_proxy(proxy, client)).ok();
        }
    }
    assert_eq!(*seen.lock().unwrap(), "");
    sidecar.expect_that("findings_total kind=etcd_via_http_proxy", |count| count >= 10.0);
    sidecar.expect("requests_total member=etcd-0 api=json method=Put code=200", 2);
    assert!(sidecar.wait_for("etcd_via_http_proxy").contains("NO_PROXY") && !sidecar.output().contains("secret"));
}

#[test]
fn one_proxy_connection_is_routed_request_by_request() {
    let lab = Lab::new();
    lab.set_hosts("10.79.0.200 proxy.lab\n10.79.0.11 etcd-1.lab");
    let names = &["10.79.0.1#", "etcd-#.lab"];
    let _cluster = lab.cluster_with(ClusterPlan { size: 2, names, ..ClusterPlan::default() });
    let seen = start_proxy(&lab);
    let sidecar = lab.sidecar(&with_v2("--http-proxy=proxy.lab:3128"));

    let other = "GET http://example.lab/a HTTP/1.1\r\nHost: example.lab\r\nProxy-Authorization: Basic eDp5\r\n\r\n";
    let etcd =
        |host: &str, last: &str| format!("GET http://{host}:2379/v2/stats/self HTTP/1.1\r\nHost: {host}\r\n{last}\r\n");
    let requests = [
        &etcd("10.79.0.10", ""),
        other,
        other,
        &etcd("etcd-1.lab", ""),
        other,
        &etcd("10.79.0.10", "Connection: close\r\n"),
    ];
    let replies = exchange(PROXY, requests.concat().as_bytes()).unwrap();

    let marks = ["\"etcd-0\"", "\"etcd-1\"", "<proxied>"];
    let order: Vec<_> =
        replies.split("HTTP/1.1 200").filter_map(|reply| marks.iter().position(|mark| reply.contains(mark))).collect();
    assert_eq!(order, [0, 2, 2, 1, 2, 0], "{replies}");
    assert_eq!(*seen.lock().unwrap(), format!("+{other}{other}+{other}"));
    sidecar.expect("requests_total", 3);
}

#[test]
fn a_member_never_sees_the_proxys_credentials() {
    let lab = Lab::new();
    let server = lab.tls_server(TLS13, |stream| {
        let head = read_head(&mut BufReader::new(&mut *stream)).unwrap();
        _ = write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{head}", head.len());
    });
    for mode in ["l7", "l4"] {
        let _sidecar = lab.sidecar(&format!("{FLAG} --mode={mode}"));
        let head = sh(&with_proxy(PROXY, &format!("curl -fsS -H 'Authorization: token' http://{server}/path?a"))).ok();
        assert!(
            head.starts_with("GET /path?a HTTP/1.1")
                && head.contains("Authorization: token")
                && !head.contains("Proxy"),
            "{head}"
        );
    }
}

#[test]
fn a_tunnel_to_another_host_is_the_proxys_and_is_spliced() {
    let lab = Lab::new();
    let seen = start_proxy(&lab);
    let sidecar = lab.sidecar(FLAG);
    let (mut app, request) = (connect(PROXY), "CONNECT example.lab:443 HTTP/1.1\r\nProxy-Authorization: x\r\n\r\n");
    app.write_all(request.as_bytes()).unwrap();
    assert_eq!(read_head(&mut BufReader::new(&app)).unwrap(), "HTTP/1.1 200 Tunnel\r\n\r\n");

    let (sent, mut echoed) = (noise(1_000_000), vec![0; 1_000_000]);
    std::thread::scope(|scope| {
        scope.spawn(|| (&app).write_all(&sent).unwrap());
        (&app).read_exact(&mut echoed).unwrap();
    });
    assert!(echoed == sent);
    assert_eq!(*seen.lock().unwrap(), format!("+{request}"));
    sidecar.expect("bytes_total member=http-proxy direction=sent", (request.len() + sent.len()) as u64);
    // The start of a run is copied.
    assert!(sidecar.metrics().sum("bytes_total member=http-proxy direction=sent path=splice") > 900_000.0);
}

#[test]
fn what_cannot_be_served_or_understood_is_reset_and_not_passed_on() {
    let lab = Lab::new();
    let seen = start_proxy(&lab);
    let sidecar = lab.sidecar(FLAG);
    for (request, counted) in [
        ("CONNECT 10.79.0.10:2379 HTTP/1.1\r\n\r\n", "connect_errors_total reason=refused"),
        ("GET http://only-the-proxy-knows.lab:2379/ HTTP/1.1\r\n\r\n", "connect_errors_total reason=dns"),
        ("\x05\x01\x00", "findings_total kind=unparsed_traffic"),
    ] {
        assert_eq!(exchange(PROXY, request.as_bytes()).unwrap_err().kind(), ErrorKind::ConnectionReset);
        sidecar.expect(counted, 1);
    }
    exchange(PROXY, b"GET http://127.0.0.1:15400/an-alias-that-has-gone HTTP/1.1\r\n\r\n").unwrap_err();
    assert_eq!(*seen.lock().unwrap(), "");
    TcpStream::connect("10.79.0.200:3129").unwrap_err();
}

#[test]
fn aliases_work_through_the_proxy_and_the_sidecar_ignores_proxy_variables() {
    let lab = Lab::new();
    let _cluster =
        lab.cluster_with(ClusterPlan { size: 1, advertise: "https://localhost:2379", ..ClusterPlan::default() });
    let seen = start_proxy(&lab);
    sh(&format!("etcd-sidecar init {FLAG}")).ok();
    let variables = format!("env HTTP_PROXY=http://{PROXY} HTTPS_PROXY=http://{PROXY} https_proxy=http://{PROXY}");
    let sidecar = crate::lab::Sidecar::run_as(2379, &variables, &with_v2(FLAG));

    sh(&with_proxy(PROXY, "alias=$(curl -fsS $M0/v2/machines); [[ $alias = http://127.* ]]; curl -fsS $alias/health"))
        .ok();
    sidecar.expect("requests_total member=etcd-0 method=/health", 1);
    assert_eq!(*seen.lock().unwrap(), "");
}

#[test]
fn other_hosts_on_a_named_proxys_port_are_left_alone_whatever_they_speak() {
    let lab = Lab::new();
    lab.set_hosts("10.79.0.200 proxy.lab");
    let _cluster = lab.cluster(1);
    let other = lab.outside(|| std::net::TcpListener::bind("10.79.0.13:3128").unwrap());
    let _sidecar = lab.sidecar("--http-proxy=proxy.lab:3128");
    let starts: [&[u8]; 5] =
        [b"", b"GET / HTTP/1.1\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x16\x03\x01\x00\x2a\x01", b"\x05\x01\x00"];
    for start in starts {
        let mut app = connect("10.79.0.13:3128");
        app.write_all(start).unwrap();
        let (mut server, mut heard) = (other.accept().unwrap().0, vec![0; start.len()]);
        server.read_exact(&mut heard).and_then(|()| server.write_all(b"hello")).unwrap();
        drop(server);
        assert_eq!((heard.as_slice(), std::io::read_to_string(app).unwrap().as_str()), (start, "hello"));
    }
    // The proxy may have been at that address a moment ago, so it still gets none of etcd's requests.
    sh("curl -fsS -x 10.79.0.13:3128 $M0/version").ok();
    assert_eq!(std::io::read_to_string(other.accept().unwrap().0).unwrap(), "");
}
