//! `doctor` beside a sidecar: it needs no flags, whichever uid it has.

use std::io::Write;

use super::{AS_SIDECAR, doctor, doctor_with};
use crate::lab::{ClusterPlan, Lab, Leaf, POD_IP, Sidecar, eventually, http_get, sh};

const NO_VARIABLES: &str = "env -u ETCD_SIDECAR_CACERT -u ETCD_SIDECAR_CERT -u ETCD_SIDECAR_KEY";
const AS_APP: &str = "setpriv --reuid 1000 --regid 1000 --clear-groups";

/// Has the app make a call, from which the sidecar learns the members.
fn use_etcd(sidecar: &Sidecar, members: u64) {
    sh("curl -fsS $M0/version").ok();
    sidecar.expect("member_info", members);
}

#[test]
fn a_healthy_pod_raises_nothing_under_any_uid_and_doctor_leaves_no_trace() {
    let lab = Lab::new();
    let _cluster = lab.cluster(3);
    sh("chown 2379 tls/tls.key; chmod 600 tls/tls.key").ok();
    let sidecar = lab.sidecar("");
    doctor_with(AS_SIDECAR, "").raises(&[]).says("warn sidecar nothing_seen", "");

    use_etcd(&sidecar, 3);
    let without_files = format!(r#"unshare --mount sh -c 'mount -t tmpfs none tls && exec "$@"' - {AS_SIDECAR}"#);
    for wrapper in [AS_SIDECAR, "", &format!("{NO_VARIABLES} {AS_APP}"), &without_files] {
        let report = doctor_with(wrapper, "");
        report.raises(&[]).says("ok capture", "canary").says("ok status etcd-2", "").says("ok counted", "no errors");
        report.says("ok proxy here", "").says("not_checked proxy other containers", "");
    }
    sidecar.expect("findings_total", 0);
    sidecar.expect("connections_total", 1);
}

#[test]
fn a_checkup_leaves_no_task_or_connection_in_the_sidecar() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    let sidecar = lab.sidecar("--endpoints $M0");
    use_etcd(&sidecar, 3);
    let footprint = || (sidecar.descriptors(), sidecar.metrics().sum("tasks") as usize);
    let before = footprint();
    for _ in 0..3 {
        assert!(sidecar.get("/checkup").contains("trusted both ways"));
    }
    cluster.freeze(2);
    assert!(sidecar.get("/checkup").contains("handshake_timeout"));
    cluster.thaw(2);
    eventually(|| {
        let after = footprint();
        // The sidecar itself may since have connected to each member.
        (after.0 <= before.0 + 3 && after.1 <= before.1 + 3).then_some(()).ok_or(format!("{before:?} became {after:?}"))
    });
}

#[test]
fn a_sidecar_that_was_started_with_flags_tells_doctor_all_of_them() {
    let lab = Lab::new();
    lab.ca.issue("flagged", Leaf::client("flagged"));
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, names: &["only.lab"], ..Default::default() });
    let capture = "--capture-port 16000 --http-proxy http://me:hunter2@10.79.0.200:3128";
    sh(&format!("etcd-sidecar init {capture}")).ok();
    let cluster = "--cacert ca.crt --cert flagged.crt --key flagged.key --endpoints $M0 --server-name only.lab";
    let _sidecar = Sidecar::run_as(2379, NO_VARIABLES, &format!("{capture} {cluster} --admin {POD_IP}:9000"));

    let elsewhere = format!("cd /; {NO_VARIABLES} {AS_SIDECAR}");
    let report = doctor_with(&elsewhere, "");
    report.says("ok sidecar", ":9000").says("ok capture", "").says("ok identity user", "flagged");
    report.says("ok status etcd-0", "");
    // A flag wins over the sidecar's setting, even if it gives the default.
    doctor_with(&elsewhere, "--capture-port 15379").says("fail capture capture_missing", "15378");

    let settings = sh(&format!("curl -fsS --interface 127.0.0.1 {POD_IP}:9000/settings")).ok();
    assert!(settings.contains("10.79.0.200:3128") && !settings.contains("hunter2"), "{settings}");
    for path in ["/settings", "/checkup"] {
        assert!(lab.outside(|| http_get(&format!("{POD_IP}:9000"), path)).unwrap().contains(" 403 "));
    }
}

#[test]
fn where_no_connection_ever_worked_the_error_metrics_show_where_to_look() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, names: &["elsewhere.lab"], ..Default::default() });
    let _sidecar = lab.sidecar("");
    for _ in 0..2 {
        sh("curl -fsS $M0/version").fails();
    }
    let report = doctor_with(AS_SIDECAR, "");
    report.raises(&["fail server_name_mismatch", "warn server_name_mismatch"]);
    report.says("fail names 10.79.0.10:2379", "elsewhere.lab").says("warn counted 10.79.0.10:2379", "2 times");

    // Once it is fixed, the count is only history.
    lab.ca.issue("etcd-0", Leaf::server(&["10.79.0.10"]));
    doctor_with(AS_SIDECAR, "").says("ok status etcd-0", "").says("warn counted", "server_name_mismatch");
}

#[test]
fn a_cluster_that_was_built_again_is_not_mourned() {
    let lab = Lab::new();
    let first = lab.cluster(1);
    let sidecar = lab.sidecar("");
    use_etcd(&sidecar, 1);
    drop(first);
    sh("rm -r data-0").ok();
    let _second = lab.cluster_with(ClusterPlan { size: 1, flags: "--initial-cluster-token new", ..Default::default() });
    doctor_with(AS_SIDECAR, "").raises(&[]).says("ok status etcd-0 ", "the leader");
}

#[test]
fn capture_does_not_hide_from_another_uid_why_a_member_is_down() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    use_etcd(&sidecar, 1);
    cluster.members[0].kill();
    doctor("").raises(&["fail refused"]).says("fail tcp etcd-0", "");
    // With settings of its own, doctor cannot leave the dialling to the sidecar.
    let report = doctor("--endpoints $M0");
    report
        .raises(&["fail refused"])
        .says("fail tcp", "captured")
        .says("not_checked capture doctor", "app_uses_own_tls");
    assert!(!report.lines().contains("ok tcp"), "{}", report.lines());

    cluster.black_hole(0);
    doctor("").says("fail tcp etcd-0 timeout", "");
}

#[test]
fn missing_rules_and_a_missing_sidecar_are_told_apart() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let in_kubernetes = "KUBERNETES_SERVICE_HOST=10.79.0.100";
    doctor_with(in_kubernetes, "--endpoints $M0").raises(&["fail sidecar_down", "fail capture_missing"]);
    doctor_with(in_kubernetes, "--endpoints $M0 --no-capture").raises(&[]);

    let sidecar = Sidecar::run_as(2379, "", "--endpoints $M0");
    doctor_with(AS_SIDECAR, "").raises(&["fail capture_missing"]);
    drop(sidecar);
    sh("etcd-sidecar init").ok();
    doctor("--endpoints $M0").raises(&["fail sidecar_down"]).says("not_checked tcp", "no sidecar runs");
}

#[test]
fn a_sidecar_that_listens_needs_no_rules() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar = lab.sidecar("--no-capture --listen=127.0.0.1:2379 --endpoints=$M0");
    doctor_with(AS_SIDECAR, "").raises(&[]).says("ok capture", "--no-capture").says("ok status etcd-0", "");
}

#[test]
fn a_sidecar_under_the_wrong_uid() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    sh("etcd-sidecar init --proxy-uid 7").ok();
    let _sidecar = Sidecar::run_as(2379, "", "--endpoints $M0");
    doctor_with(AS_SIDECAR, "").raises(&["fail sidecar_captured"]);
    doctor("").raises(&["fail sidecar_captured"]);
}

#[test]
fn rules_that_leave_etcd_out() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    for (flag, why) in [("--etcd-ports=4001", "--etcd-ports"), ("--exclude-cidrs=10.79.0.0/24", "--exclude-cidrs")] {
        let _sidecar = lab.sidecar(flag);
        doctor_with(AS_SIDECAR, "--endpoints $M0")
            .raises(&["fail not_captured"])
            .says("fail capture 10.79.0.10:2379", why);
    }
}

#[test]
fn rules_made_from_other_flags_than_the_sidecars() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar = Sidecar::run_as(2379, "", "--endpoints $M0 --etcd-ports 2379,4001");
    sh("etcd-sidecar init --etcd-ports 4001,2379 --capture-uids 1000").ok();
    doctor_with(AS_SIDECAR, "").raises(&[]);
    for flag in [
        "--etcd-ports 7",
        "--include-cidrs 10.0.0.0/8",
        "--exclude-cidrs 10.79.0.0/24",
        "--capture-local",
        "--http-proxy 10.79.0.200:3128",
    ] {
        sh(&format!("etcd-sidecar init --etcd-ports 2379,4001 {flag}")).ok();
        doctor_with(AS_SIDECAR, "").raises(&["fail capture_flags_differ"]);
    }
}

#[test]
fn proxy_variables_fail_unless_etcd_is_exempt_or_the_proxy_is_captured() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let proxy = "http://me:hunter2@10.79.0.200:3128";
    let with = |variables: &str| doctor_with(&format!("{variables} {AS_SIDECAR}"), "");
    let sidecar = lab.sidecar("--endpoints=$M0");
    let report = with(&format!("HTTPS_PROXY={proxy} NO_PROXY=localhost ALL_PROXY=socks5://me:hunter2@10.79.0.200"));
    report.raises(&["fail proxy_diverts_etcd"]).says("fail proxy HTTPS_PROXY", "10.79.0.10:2379");
    assert!(!report.says("fail proxy ALL_PROXY", "").0.to_string().contains("hunter2"));
    with(&format!("http_proxy={proxy} no_proxy=10.79.0.0/16")).raises(&[]).says("ok proxy http_proxy", "exempt");

    drop(sidecar);
    let _sidecar = lab.sidecar(&format!("--endpoints=$M0 --http-proxy={proxy}"));
    with(&format!("HTTPS_PROXY={proxy}")).raises(&[]).says("ok proxy HTTPS_PROXY", "--http-proxy");
}

#[test]
fn an_api_that_is_closed_fails_once_the_app_has_used_it() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(ClusterPlan { size: 1, flags: "--enable-v2=false", ..Default::default() });
    cluster.enable_auth();
    let sidecar = lab.sidecar("--endpoints=$M0 --translate=none");
    let report = doctor_with(AS_SIDECAR, "");
    report.raises(&["warn gateway_common_name"]).says("ok v2", "not served").says("not_checked grpc", "auth is on");
    report.says("ok status etcd-0", "etcd 3.");

    sh("curl -sS $M0/v2/keys; curl -sS $M0/v3/kv/range -d '{}'").ok();
    sidecar.expect("findings_total", 2);
    let report = doctor_with(AS_SIDECAR, "");
    report
        .says("fail v2", "v2_disabled")
        .says("fail gateway", "gateway_common_name")
        .says("fail counted", "v2_disabled");

    drop(sidecar);
    lab.ca.issue("tls/tls", Leaf::client(""));
    let _sidecar = lab.sidecar("--endpoints=$M0");
    doctor_with(AS_SIDECAR, "").raises(&[]).says("ok identity user", "no CN").says("ok gateway", "with a token");
}

#[test]
fn an_admin_port_that_hangs_or_is_not_the_sidecars() {
    let lab = Lab::new();
    let other = std::net::TcpListener::bind("127.0.0.1:9000").unwrap();
    std::thread::spawn(move || {
        for mut socket in other.incoming().take(10).flatten() {
            _ = std::io::Read::read(&mut socket, &mut [0; 1024]);
            _ = socket.write_all(b"HTTP/1.0 200 OK\r\n\r\nhunter2");
        }
    });
    let report = doctor("--admin 9000");
    assert!(!report.says("fail sidecar admin_unreachable", "not a sidecar's").lines().contains("hunter2"));

    let sidecar = lab.sidecar("");
    sidecar.signal(nix::sys::signal::Signal::SIGSTOP);
    eventually(|| sh(&format!("grep stopped /proc/{}/status", sidecar.pid())).result());
    doctor("").says("fail sidecar admin_unreachable", "no reply");
}

#[test]
fn a_firewall_that_stops_captured_connections_fails_readiness_and_doctor() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let outgoing = "type filter hook output priority 0; policy drop; oif lo accept; ct state established accept; tcp dport 2379 accept";
    let incoming = "type filter hook input priority 0; policy drop; ip saddr 127.0.0.0/8 accept; ip6 saddr ::1 accept; ct state established accept";
    let untracked = "type filter hook output priority raw; tcp dport 2379 notrack";
    let walls = [
        (outgoing, "add rule inet wall rules ct status dnat tcp dport 15379 accept"),
        (incoming, "add rule inet wall rules iif lo accept"),
        (untracked, "flush chain inet wall rules"),
    ];
    lab.outside(|| sh("iptables -t raw -A PREROUTING -d 192.0.0.8").ok());
    for backend in crate::capture::BACKENDS {
        let sidecar = lab.sidecar(&format!("--backend={backend} --endpoints=$M0"));
        for (rules, fix) in walls {
            sh(&format!("nft 'table inet wall {{ chain rules {{ {rules}; }}; }}'")).ok();
            let reply = sidecar.get("/readyz");
            assert!(reply.contains(" 503 ") && reply.contains("127.0.0.1:15379"), "{backend}, {rules}: {reply}");
            doctor_with(AS_SIDECAR, "").says("fail capture capture_blocked", "127.0.0.1:15379");

            sh(&format!("nft {fix}; curl -fsS $M0/version; curl -fsS localhost:15380/readyz")).ok();
            sh("nft delete table inet wall").ok();
        }
        // The canary starts in another way where there is a default route.
        sh("ip route replace default via 10.79.0.200").ok();
    }
    let counted = lab.outside(|| sh("iptables-save -c -t raw").ok());
    assert!(counted.contains("[0:0] -A PREROUTING"), "a canary left the pod: {counted}");
}

#[test]
fn with_syn_cookies_always_on_the_sidecar_is_not_ready_and_does_not_start() {
    let lab = Lab::new();
    let sidecar = lab.sidecar("");
    sh("echo 2 >/proc/sys/net/ipv4/tcp_syncookies").ok();
    let reply = sidecar.get("/readyz");
    assert!(reply.contains(" 503 ") && reply.contains("tcp_syncookies"), "{reply}");
    doctor_with(AS_SIDECAR, "").says("fail capture capture_blocked", "tcp_syncookies");

    drop(sidecar);
    assert!(sh(&format!("timeout 20 {AS_SIDECAR} etcd-sidecar run")).fails().contains("tcp_syncookies"));
    doctor_with(AS_SIDECAR, "").says("fail capture capture_blocked", "tcp_syncookies");
    let refused = std::net::TcpStream::connect("10.79.0.10:2379").unwrap_err();
    assert_eq!(refused.kind(), std::io::ErrorKind::ConnectionRefused);
}
