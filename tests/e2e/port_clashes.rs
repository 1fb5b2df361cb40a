//! Linux gives one source port to connections for different members, and NAT then changes the later one's.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use socket2::{Domain, Socket, Type};

use crate::lab::{Lab, POD_IP, eventually, keep_alive_call, patience, read, sh};

/// Only the first notes the port in the SYN.
const BACKENDS: [&str; 2] = ["nftables", "nft"];
const MEMBER: &str = "10.79.0.10:2379";
const OTHER_HOST: &str = "10.79.0.11:2379";

fn dial(uid: u32, port: u16, address: &str) -> TcpStream {
    let address: SocketAddr = address.parse().unwrap();
    // A socket belongs to the file-system uid of the thread that makes it.
    nix::unistd::setfsuid(uid.into());
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
    nix::unistd::setfsuid(0.into());
    socket.set_reuse_address(true).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    let any = if address.is_ipv4() { "0.0.0.0" } else { "[::]" };
    socket.bind(&format!("{any}:{port}").parse::<SocketAddr>().unwrap().into()).unwrap();
    socket.connect(&address.into()).unwrap();
    socket.into()
}

/// Does to one connection what NAT does by chance.
fn change_port(from: u16, to: u16) {
    sh(&format!("iptables -t nat -A POSTROUTING -p tcp --sport {from} -j SNAT --to-source {POD_IP}:{to}")).ok();
}

#[test]
fn an_app_has_not_left_because_a_closed_socket_has_its_new_port() {
    for backend in BACKENDS {
        has_not_left(backend);
    }
}

fn has_not_left(backend: &str) {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar(&format!("--backend={backend}"));
    for (port, half_closes) in [(20000, false), (20010, true)] {
        drop(dial(2379, port + 1, MEMBER));
        change_port(port, port + 1);
        let mut app = dial(0, port, MEMBER);
        write!(app, "GET /version HTTP/1.1\r\nHost: etcd\r\nPadding: {}\r\n\r\n", "x".repeat(3000)).unwrap();
        if half_closes {
            app.shutdown(Shutdown::Write).unwrap();
        }
        let mut status = [0; 12];
        app.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    }
    sidecar.expect("connections_refused_total reason=app_left", 0);
}

#[test]
fn a_call_is_logged_under_its_own_uid_whatever_became_of_its_port() {
    for backend in BACKENDS {
        is_logged_under_its_own_uid(backend);
    }
}

fn is_logged_under_its_own_uid(backend: &str) {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar =
        lab.sidecar_with_state(&format!("--backend={backend} --access-log=state/log --first-byte-timeout=60s"));
    let put = |mut app: &TcpStream, uid: u32| {
        let body = format!(r#"{{"key":"{}"}}"#, crate::lab::http1::base64(format!("of-{uid}")));
        let request = format!("POST /v3/kv/put HTTP/1.1\r\nHost: etcd\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        app.write_all(request.as_bytes()).unwrap();
        let line = eventually(|| {
            let log = read("state/log");
            log.lines().find(|line| line.contains(&format!("of-{uid}"))).map(str::to_owned).ok_or(log.clone())
        });
        assert_eq!(serde_json::from_str::<serde_json::Value>(&line).unwrap()["uid"], uid, "{line}");
    };

    // Another user's socket has the port that this one is given.
    change_port(20000, 20001);
    change_port(20001, 20002);
    let other = dial(1001, 20001, MEMBER);
    keep_alive_call(&other).unwrap();
    put(&dial(1000, 20000, MEMBER), 1000);

    let _first = dial(1002, 20010, OTHER_HOST);
    put(&dial(1003, 20010, MEMBER), 1003);
    // Java dials IPv4 addresses from IPv6 sockets.
    let _first = dial(1004, 20020, OTHER_HOST);
    put(&dial(1005, 20020, "[::ffff:10.79.0.10]:2379"), 1005);
    let _first = dial(1006, 20030, "[fd79::11]:2379");
    put(&dial(1007, 20030, "[fd79::10]:2379"), 1007);
}

#[test]
fn users_who_send_the_same_at_the_same_time_are_told_apart() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar = lab.sidecar_with_state("--access-log=state/log --first-byte-timeout=60s");
    let mut open = Vec::new();
    for uid in 1000..1008 {
        let port = 20000 + uid as u16;
        open.push((uid, dial(uid, port, OTHER_HOST), dial(uid, port, MEMBER)));
    }
    for (uid, _, app) in &mut open {
        let body = format!(r#"{{"key":"{}"}}"#, crate::lab::http1::base64(uid.to_string()));
        let request = format!("POST /v3/kv/put HTTP/1.1\r\nHost: etcd\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        app.write_all(request.as_bytes()).unwrap();
    }
    let log =
        eventually(|| Some(read("state/log")).filter(|log| log.matches("}\n").count() == 8).ok_or(read("state/log")));
    for line in log.lines() {
        let call: serde_json::Value = serde_json::from_str(line).unwrap();
        assert_eq!(call["key"], call["uid"].to_string(), "{line}");
    }
}
