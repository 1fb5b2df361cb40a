//! `init`, and what its rules do and do not capture.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;

use crate::lab::{Lab, POD_IP, Sidecar, connect, exchange, http_get, keep_alive_call, sh, spawn, with_v2, write};

pub const BACKENDS: [&str; 3] = ["nftables", "nft", "legacy"];
/// Between them, these call for every kind of rule.
const MANY_FLAGS: &str = "--etcd-ports 2379,4001 --include-cidrs 10.79.0.7/16,::/0 --exclude-cidrs 10.79.0.11,fd79::12/127 \
    --capture-uids 0,7 --exempt-uids 8 --exempt-marks 0x539/0xfff --http-proxy http://10.79.0.200:3128,proxy.lab:8080";

/// Both families' rules, without the lines that change by themselves.
pub fn saved_rules(backend: &str) -> String {
    sh(&match backend {
        "nftables" => {
            "if nft list tables | grep 'sidecar$' >/dev/null; then nft list table inet etcd_sidecar; fi".to_owned()
        }
        _ => format!("(iptables-{backend}-save; ip6tables-{backend}-save) | grep -E '^-A|^:ETCD' | sort || true"),
    })
    .ok()
}

#[test]
fn every_backend_captures_both_families() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = Sidecar::run_as(2379, "", "");
    for backend in BACKENDS {
        assert!(sidecar.get("/readyz").contains("capture is not in effect"));
        sh("curl -fsS $M0/health").fails();

        assert!(sh(&format!("etcd-sidecar init --backend {backend}")).ok().contains(backend));
        assert!(sidecar.get("/readyz").contains(" 200 "));
        sh("curl -fsS $M0/health; etcdctl --endpoints http://[fd79::10]:2379 put a b").ok();

        sh("etcd-sidecar init --remove").ok();
        assert_eq!(saved_rules(backend), "");
    }
    sidecar.expect("requests_total member=etcd-0 method=Put code=OK", BACKENDS.len() as u64);
}

#[test]
fn a_second_run_changes_nothing_and_other_flags_replace_the_rules() {
    let _lab = Lab::new();
    sh("for backend in nft legacy; do iptables-$backend -t nat -A OUTPUT -p udp -j RETURN; done").ok();
    for backend in BACKENDS {
        sh(&format!("etcd-sidecar init --backend {backend}")).ok();
        let plain = saved_rules(backend);
        sh(&format!("etcd-sidecar init {MANY_FLAGS}")).ok();
        let first = saved_rules(backend);
        assert!(sh(&format!("etcd-sidecar init {MANY_FLAGS}")).ok().contains("already in place"));
        assert_eq!(saved_rules(backend), first);

        sh("etcd-sidecar init").ok();
        assert!(first.contains("4001") && saved_rules(backend) == plain, "{first}");
        sh("etcd-sidecar init --remove; etcd-sidecar init --remove").ok();
        assert_eq!(BACKENDS.map(saved_rules), ["", "-A OUTPUT -p udp -j RETURN", "-A OUTPUT -p udp -j RETURN"]);
    }
}

#[test]
fn a_move_between_backends_leaves_no_rule_behind_and_no_gap() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar = lab.sidecar("");
    let open = connect("10.79.0.10:2379");
    let moves = ["nft", "nftables", "legacy", "nft", "legacy", "nftables"];
    let mut mover = spawn(&format!("sh -ec 'for to in {}; do etcd-sidecar init --backend $to; done'", moves.join(" ")));
    // The member answers plaintext only through the sidecar.
    for _ in (0..10_000).take_while(|_| mover.exit_status().is_none()) {
        keep_alive_call(&open).unwrap();
        keep_alive_call(&connect("10.79.0.10:2379")).unwrap();
    }
    assert!(mover.wait().success());
    for to in moves {
        sh(&format!("etcd-sidecar init --backend {to}")).ok();
        assert_eq!(BACKENDS.map(|backend| !saved_rules(backend).is_empty()), BACKENDS.map(|backend| backend == to));
    }
}

#[test]
fn a_connection_from_before_init_goes_on_if_it_was_tracked_and_is_otherwise_reset() {
    let lab = Lab::new();
    let member = lab.listen(2379);
    for tracked in [false, true] {
        if tracked {
            sh("etcd-sidecar init --remove; iptables -t nat -A OUTPUT -p udp -j REDIRECT").ok();
        }
        let mut app = connect(&member.local_addr().unwrap().to_string());
        let mut accepted = member.accept().unwrap().0;
        sh("etcd-sidecar init").ok();
        app.write_all(b"hello").unwrap();
        if tracked {
            accepted.read_exact(&mut [0; 5]).unwrap();
        } else {
            assert_eq!(app.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
    }
}

#[test]
fn auto_needs_no_other_program_and_falls_back_on_iptables() {
    let _lab = Lab::new();
    let without_iptables = "unshare --mount sh -c 'mount -t tmpfs none /usr/sbin; exec \"$@\"' -";
    assert!(sh(&format!("{without_iptables} etcd-sidecar init")).ok().contains("(nftables backend"));
    sh("etcd-sidecar init --remove").ok();

    // strace leaves the iptables programs alone. The three sockets try kernel TLS, look for old rules, and install.
    let init = "strace -o /dev/null -e trace=socket -e inject=socket:error=EPROTONOSUPPORT:when=1..3 etcd-sidecar init";
    sh(&format!("{without_iptables} {init}")).fails_with_one_line(&["refused the nftables", "is not installed"]);
    assert!(sh(&format!("{init}; etcd-sidecar init --remove")).ok().contains("(nft backend"));
    sh("iptables-legacy -A INPUT -p udp -j ACCEPT").ok();
    assert!(sh(init).ok().contains("(legacy backend"));
}

#[test]
fn a_dry_run_needs_no_privilege_and_prints_what_init_would_install() {
    let _lab = Lab::new();
    let printed = sh("setpriv --reuid 7 etcd-sidecar init --dry-run --backend nft").ok();
    sh(&format!("setpriv --reuid 7 etcd-sidecar init --dry-run {MANY_FLAGS} >rules.nft")).ok();
    assert_eq!(BACKENDS.map(saved_rules).concat(), "");
    sh("etcd-sidecar init --backend nft").ok();
    let chain = |rules: &str| {
        let mut rules: Vec<_> = rules.lines().filter(|rule| rule.starts_with("-A ETCD")).map(str::to_owned).collect();
        rules.sort();
        rules
    };
    assert!(printed.contains("--dport 2379"));
    assert_eq!(chain(&printed), chain(&saved_rules("nft")));

    // This also holds the sidecar's netlink messages against those of nft, which adds a family where it sees a need.
    let listed = || sh("nft list table inet etcd_sidecar | sed -E 's/ comment .*|meta nfproto ipv. //g'").ok();
    sh(&format!("etcd-sidecar init --backend nftables {MANY_FLAGS}")).ok();
    let installed = listed();
    // A host's firewall may be saved with these rules in it, and must load again.
    sh("nft list ruleset >saved.nft; nft flush ruleset; nft -f saved.nft").ok();
    sh("nft -f rules.nft").ok();
    assert_eq!(listed().lines().collect::<Vec<_>>(), installed.lines().collect::<Vec<_>>());
}

#[test]
fn a_missing_privilege_or_binary_is_named_and_leaves_no_rules() {
    let _lab = Lab::new();
    sh("setpriv --reuid 7 etcd-sidecar init").fails_with_one_line(&["CAP_NET_ADMIN"]);
    sh("setpriv --reuid 7 etcd-sidecar init --remove").fails_with_one_line(&["CAP_NET_ADMIN"]);
    sh("setpriv --bounding-set=-net_admin etcd-sidecar init").fails_with_one_line(&["CAP_NET_ADMIN"]);
    sh("setpriv --bounding-set=-net_raw etcd-sidecar init --backend legacy").fails_with_one_line(&["CAP_NET_RAW"]);
    sh("XTABLES_LOCKFILE=/proc/lock etcd-sidecar init --backend legacy").fails_with_one_line(&["XTABLES_LOCKFILE"]);
    sh("unshare --mount sh -c 'mount -t tmpfs none /usr/sbin; etcd-sidecar init --backend nft'")
        .fails_with_one_line(&["iptables-nft-save is not installed"]);
    assert_eq!(BACKENDS.map(saved_rules).concat(), "");
}

#[test]
fn if_ipv6_fails_the_ipv4_rules_are_put_back() {
    let _lab = Lab::new();
    let break_ipv6 = || {
        write("bin/ip6tables-nft-restore", "#!/bin/sh\necho no IPv6 NAT >&2; exit 1");
        sh("chmod +x bin/ip6tables-nft-restore").ok();
    };
    break_ipv6();
    sh("etcd-sidecar init --backend nft").fails_with_one_line(&["no IPv6 NAT"]);
    assert_eq!(saved_rules("nft"), "");

    sh("rm bin/ip6tables-nft-restore; etcd-sidecar init --backend nft").ok();
    let before = saved_rules("nft");
    break_ipv6();
    sh("etcd-sidecar init --etcd-ports 4001").fails_with_one_line(&["no IPv6 NAT"]);
    assert_eq!(saved_rules("nft"), before);
}

#[test]
fn a_pod_without_ipv6_is_served() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    sh("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6").ok();
    for backend in BACKENDS {
        let _sidecar = lab.sidecar(&format!("--backend={backend}"));
        sh("etcdctl --endpoints $M0 put a b").ok();
    }
}

#[test]
fn a_socket_that_is_bound_to_an_interface_is_served() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    lab.outside(|| sh("ip address add fe80::10/64 dev hosts").ok());
    let link_local = lab.outside(|| TcpListener::bind("[::]:4001").unwrap());
    link_local.set_nonblocking(true).unwrap();
    let routes = || sh("ip route show table all; ip -6 route show table all | grep -w ::1").ok();
    let before = routes();
    for backend in BACKENDS {
        let _sidecar = lab.sidecar(&format!("--backend={backend} --etcd-ports=2379,4001"));
        sh("curl -fsS --max-time 20 --interface 'if!eth0' $M0/version http://[fd79::10]:2379/version").ok();

        let _app = spawn("curl -gsS --max-time 20 http://[fe80::10%25eth0]:4001/version");
        let (mut upstream, _) = crate::lab::eventually(|| link_local.accept().map_err(|error| error.to_string()));
        let mut first_byte = [0];
        upstream.read_exact(&mut first_byte).unwrap();
        assert_eq!(first_byte, [0x16], "a TLS handshake");

        sh("etcd-sidecar init --remove").ok();
        assert_eq!(routes(), before);
    }
}

#[test]
fn only_the_chosen_ports_networks_and_users_are_captured() {
    let _lab = Lab::new();
    let _sidecar = Sidecar::run_as(2379, "", "--capture-port 16000");
    for backend in BACKENDS {
        sh(&format!(
            "etcd-sidecar init --backend {backend} --capture-port 16000 --etcd-ports 4001,4002 \
             --include-cidrs 10.79.0.8/30 --exclude-cidrs 10.79.0.11 --capture-uids 7"
        ))
        .ok();
        // Nothing listens outside, so only a captured connect succeeds.
        for (uid, address, captured) in [
            (7, "10.79.0.10/4001", true),
            (7, "10.79.0.10/4002", true),
            (7, "10.79.0.10/2379", false),
            (7, "10.79.0.11/4001", false),
            (7, "10.79.0.12/4001", false),
            (7, "fd79::10/4001", false),
            (8, "10.79.0.10/4001", false),
        ] {
            let dial = sh(&format!("setpriv --reuid {uid} bash -c ': </dev/tcp/{address}'"));
            assert_eq!(dial.status.success(), captured, "{backend}: uid {uid} to {address}");
        }
    }
}

#[test]
fn the_pods_own_addresses_are_captured_only_on_request() {
    let lab = Lab::new();
    let local = TcpListener::bind("0.0.0.0:2379").unwrap();
    let first_byte_at = |ip: &str| {
        let mut app = connect(&format!("{ip}:2379"));
        std::io::Write::write_all(&mut app, b"plain").unwrap();
        let mut byte = [0];
        local.accept().unwrap().0.read_exact(&mut byte).unwrap();
        byte[0]
    };
    for backend in BACKENDS {
        let sidecar = lab.sidecar(&format!("--backend={backend}"));
        assert_eq!(["127.0.0.1", POD_IP].map(first_byte_at), [b'p'; 2]);
        drop(sidecar);
        let _sidecar = lab.sidecar("--capture-local");
        assert_eq!(["127.0.0.1", POD_IP].map(first_byte_at), [0x16; 2], "a TLS handshake");
    }
}

#[test]
fn a_sidecar_with_the_wrong_uid_says_so_and_does_not_loop() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    sh("etcd-sidecar init").ok();
    let sidecar = Sidecar::run_as(1234, "", "--threads 2");
    let not_ready = sidecar.get("/readyz");
    assert!(not_ready.contains(" 503 ") && not_ready.contains("uid 1234"), "{not_ready}");

    // The rules keep apps from such a sidecar. It must not loop without that rule either.
    sh("nft flush chain inet etcd_sidecar owner").ok();
    assert_eq!(http_get("10.79.0.10:2379", "/health").unwrap_err().kind(), ErrorKind::ConnectionReset);
    sidecar.expect("connect_errors_total reason=loop", 1);
    sidecar.expect("connections_refused_total reason=loop", 1);
    sidecar.expect("tls_errors_total", 0);
    assert!(sidecar.wait_for("uid 1234").contains("--proxy-uid"));
    http_get("[fd79::10]:2379", "/health").unwrap_err();
    sidecar.expect("connections_refused_total reason=loop", 2);
}

#[test]
fn an_app_whose_source_port_was_changed_to_one_of_the_sidecars_is_no_loop() {
    let lab = Lab::new();
    let outside = lab.listen(2379);
    let sidecar = lab.sidecar("");
    let hello = || {
        let mut app = connect("10.79.0.200:2379");
        std::io::Write::write_all(&mut app, b"\x16\x03\x01\x02\x00\x01").unwrap();
        app
    };
    let _first = hello();
    let (_upstream, sidecars_end) = outside.accept().unwrap();
    // REDIRECT does the same by chance, when two of the app's connections share a source port.
    sh(&format!("iptables-nft -t nat -A POSTROUTING -p tcp --dport 15379 -j SNAT --to-source {sidecars_end}")).ok();
    let _second = hello();
    sidecar.expect("connections_active protocol=tls", 2);
}

#[test]
fn another_user_that_takes_the_capture_port_gets_no_connection() {
    for backend in BACKENDS {
        let lab = Lab::new();
        let _cluster = lab.cluster(1);
        sh(&format!("etcd-sidecar init --backend {backend}")).ok();
        let squatter = TcpListener::bind("[::]:15379").unwrap();
        for member in ["10.79.0.10:2379", "[fd79::10]:2379"] {
            sh(&format!("curl -sS --connect-timeout 0.3 --max-time 1 http://{member}/secret")).fails();
        }
        squatter.set_nonblocking(true).unwrap();
        assert_eq!(squatter.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
        drop(squatter);

        let _sidecar = Sidecar::run_as(2379, "", "");
        sh("curl -fsS $M0/version http://[fd79::10]:2379/version").ok();
    }
}

#[test]
fn an_endpoint_on_a_port_that_is_not_captured_stops_the_start_and_the_injection() {
    let lab = Lab::new();
    sh("etcd-sidecar run --endpoints etcd.lab:12379").fails_with_one_line(&["--etcd-ports lacks 12379", "plaintext"]);
    let pod = r#"{"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "app"}]}}"#;
    sh(&format!("etcd-sidecar inject --image i --default endpoints=etcd.lab:12379 <<<'{pod}'"))
        .fails_with_one_line(&["--etcd-ports lacks 12379"]);
    drop(lab.sidecar("--endpoints=etcd.lab:12379 --etcd-ports=12379"));
    drop(lab.sidecar("--endpoints=etcd.lab:443 --listen=127.0.0.1:2379"));
}

#[test]
fn dialling_the_capture_port_itself_is_refused() {
    let lab = Lab::new();
    let sidecar = lab.sidecar("");
    exchange("127.0.0.1:15379", b"GET / HTTP/1.0\r\n\r\n").unwrap_err();
    sidecar.expect("connections_refused_total reason=not_redirected", 1);
    lab.outside(|| std::net::TcpStream::connect((POD_IP, 15379))).unwrap_err();
}

#[test]
fn a_bare_connect_succeeds_and_a_silent_one_is_closed() {
    let lab = Lab::new();
    let sidecar = lab.sidecar("--first-byte-timeout=200ms");
    let mut silent = connect("10.79.0.10:2379");
    assert_eq!(silent.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    sidecar.expect("connections_refused_total reason=first_byte_timeout", 1);
    sidecar.expect("connect_errors_total", 0);
}

#[test]
fn an_app_cannot_inherit_the_exemption_of_a_dial_that_went_unanswered() {
    for backend in BACKENDS {
        let lab = Lab::new();
        let outside = lab.listen(2379);
        outside.set_nonblocking(true).unwrap();
        sh(&format!("etcd-sidecar init --backend {backend}")).ok();
        let from_one_port = "curl -sS --max-time 0.3 --local-port 40000 http://10.79.0.200:2379/plaintext";

        lab.outside(|| sh("iptables -A INPUT -p tcp -j DROP").ok());
        sh(&format!("setpriv --reuid 2379 {from_one_port}")).fails();
        lab.outside(|| sh("iptables -F").ok());
        sh(from_one_port).fails();
        assert_eq!(outside.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn the_app_and_the_sidecar_never_meet_in_each_others_reset_connections() {
    let lab = Lab::new();
    // So few ports that they are drawn again while the kernel remembers them.
    sh("echo 40000 40099 >/proc/sys/net/ipv4/ip_local_port_range").ok();
    let sidecar = lab.sidecar("");
    for _ in 0..300 {
        assert_eq!(http_get("10.79.0.200:2379", "/").unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
    sidecar.expect("connect_errors_total reason=refused", 300);
}

#[test]
fn while_the_rules_are_not_known_to_match_apps_are_given_aliases() {
    let lab = Lab::new();
    let _cluster = lab.cluster(2);
    sh("etcd-sidecar init --exclude-cidrs 10.79.0.11").ok();
    let sidecar = Sidecar::run_as(2379, "", &with_v2("--listen 127.0.0.1:2379 --endpoints $M0"));
    let only_aliases = |list: String| assert_eq!(list.matches("http://127.0.0.1:15").count(), 2, "{list}");
    only_aliases(sh("curl -fsS $M0/v2/members").ok());
    sidecar.wait_for("capture_flags_differ");
    assert!(sidecar.get("/readyz").contains(" 503 "));

    // A user whom the rules leave alone can still come by the listener.
    sh("etcd-sidecar init --capture-uids 0").ok();
    crate::lab::eventually(|| sh("curl -fsS $M0/v2/members | grep http://10.79.0.11:2379").result());
    only_aliases(sh("setpriv --reuid 1000 curl -fsS 127.0.0.1:2379/v2/members").ok());
}

#[test]
fn init_spares_the_rules_of_a_live_sidecar_on_another_port() {
    let lab = Lab::new();
    for backend in BACKENDS {
        let sidecar = lab.sidecar(&format!("--backend={backend}"));
        sh("etcd-sidecar init --capture-port 16000").fails_with_one_line(&["15379"]);
        assert!(sidecar.get("/readyz").contains(" 200 "));
        drop(sidecar);
        sh("etcd-sidecar init --capture-port 16000").ok();
    }
}

#[test]
fn a_failed_look_at_the_interfaces_is_not_taken_for_no_ipv6() {
    let _lab = Lab::new();
    let without_netlink = "strace -o /dev/null -e trace=bind -e inject=bind:error=EPERM";
    sh(&format!("{without_netlink} etcd-sidecar init --backend nft")).fails_with_one_line(&["network interfaces"]);
    assert_eq!(saved_rules("nft"), "");
}
