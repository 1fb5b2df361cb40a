//! `init --watch`, on a host whose firewall flushes the rules.

use nix::sys::signal::Signal;

use crate::capture::saved_rules;
use crate::lab::{Lab, Process, Sidecar, connect, eventually, http_get, keep_alive_call, patience, sh, spawn, within};

const MEMBER: &str = "10.79.0.10:2379";

fn watching(flags: &str) -> Process {
    let watcher = spawn(&format!("etcd-sidecar init --watch {flags}"));
    watcher.wait_for("watching the rules");
    watcher
}

#[test]
fn flushed_rules_come_back_and_nothing_escapes_meanwhile() {
    for (backend, flushes) in [
        ("nftables", &["nft flush ruleset", "nft flush chain inet etcd_sidecar capture"][..]),
        ("nft", &["nft flush ruleset", "iptables-nft -F; iptables-nft -X", "ip6tables-nft -t nat -F OUTPUT"]),
        ("legacy", &["printf '*nat\\nCOMMIT\\n*filter\\nCOMMIT\\n' | iptables-legacy-restore"]),
    ] {
        let lab = Lab::new();
        let _cluster = lab.cluster(1);
        let watcher = watching(&format!("--backend {backend}"));
        let (_sidecar, installed) = (Sidecar::run_as(2379, "", ""), saved_rules(backend));
        let open = connect(MEMBER);
        keep_alive_call(&open).unwrap();
        for flush in flushes {
            // The gap stays open for as long as the watcher is paused. The member answers only through the sidecar.
            watcher.signal(Signal::SIGSTOP);
            sh(flush).ok();
            assert_ne!(saved_rules(backend), installed);
            keep_alive_call(&open).unwrap();
            keep_alive_call(&connect(MEMBER)).unwrap();
            watcher.signal(Signal::SIGCONT);
            within(patience() / 2, || {
                (saved_rules(backend) == installed)
                    .then_some(())
                    .ok_or_else(|| format!("the rules are gone after {flush}"))
            });
        }
        watcher.wait_for("the rules were flushed or changed");
    }
}

#[test]
fn after_a_flush_the_same_connections_are_captured_as_before() {
    let _lab = Lab::new();
    let watcher = watching(
        "--proxy-uid 0 --capture-uids 7,9 --include-cidrs 10.79.0.0/24,fd79::/64 --exclude-cidrs 10.79.0.12/31,fd79::12",
    );
    // The test stands in for the sidecar. Nothing else listens, so a connection succeeds only if it is redirected.
    let _capture_port = std::net::TcpListener::bind("[::]:15379").unwrap();
    let captured = || {
        let dials = [
            "7 10.79.0.10/2379",
            "9 fd79::10/2379",
            "8 10.79.0.10/2379",
            "0 10.79.0.10/2379",
            "9 10.79.0.10/2380",
            "9 10.79.0.13/2379",
            "9 fd79::12/2379",
            "9 10.79.0.2/2379",
            "9 fd79::2/2379",
        ];
        let connects = |dial: &&str| {
            let (uid, address) = dial.split_once(' ').unwrap();
            sh(&format!("setpriv --reuid {uid} bash -c ': </dev/tcp/{address}'")).status.success()
        };
        dials.into_iter().filter(connects).collect::<Vec<_>>()
    };
    assert_eq!(captured(), ["7 10.79.0.10/2379", "9 fd79::10/2379"]);
    watcher.signal(Signal::SIGSTOP);
    sh("nft flush ruleset").ok();
    assert_eq!(captured(), ["7 10.79.0.10/2379", "9 fd79::10/2379"]);
}

#[test]
fn remove_stops_the_watcher_and_a_signal_leaves_the_rules() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar = Sidecar::run_as(2379, "", "");
    let mut watcher = watching("");
    sh("etcd-sidecar init --watch").fails_with_one_line(&["another `init --watch`"]);
    sh("setpriv --reuid 7 etcd-sidecar init --remove").fails();
    watcher.signal(Signal::SIGTERM);
    assert!(!watcher.wait().success());
    eventually(|| keep_alive_call(&connect(MEMBER)).map_err(|error| error.to_string()));

    let mut watcher = watching("");
    assert_eq!(sh("etcd-sidecar init --remove").ok(), "rules removed");
    assert!(watcher.wait().success());
    assert!(!sh("nft list ruleset").ok().to_lowercase().contains("etcd_sidecar"));
    assert!(!http_get(MEMBER, "/version").is_ok_and(|reply| reply.contains("etcdserver")));
}
