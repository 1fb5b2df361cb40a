//! Clusters that are rebuilt, that move, and that take each other's addresses.

use std::io::Write;

use crate::aliases::{client_urls, distinct_members};
use crate::lab::{ClusterPlan, Lab, Sidecar, connect, eventually, http_get, keep_alive_call, read, sh, spawn};
use crate::listen::{members_reached, settles_on};

const NAMES: &str = "10.79.0.10 etcd-0.lab\n10.79.0.11 etcd-1.lab\n10.79.0.12 etcd-2.lab";
const LISTEN: &str = "--listen=127.0.0.1:2379 --no-capture";

fn behind_aliases() -> ClusterPlan {
    ClusterPlan { advertise: "https://etcd-#.gone:2379", ..ClusterPlan::default() }
}

#[track_caller]
fn expect_aliases(count: usize) {
    eventually(|| {
        let (bound, saved) = (sh("ss -Hltn 'sport >= 15400 and sport < 15900'").ok(), read("state/aliases.json"));
        (bound.lines().count() == count && saved.matches("\"port\"").count() == count)
            .then_some(())
            .ok_or(bound + &saved)
    });
}

#[test]
fn a_stranger_that_inherits_a_members_address_gets_no_connection() {
    // With a certificate of its own, and with the member's.
    for names in [&["stranger.lab"][..], &[]] {
        let lab = Lab::new();
        lab.set_hosts(NAMES);
        let plan = ClusterPlan { names: &["etcd-#.lab"], advertise: "https://etcd-#.lab:2379", ..Default::default() };
        let mut cluster = lab.cluster_with(plan);
        let sidecar = lab.sidecar(&format!("{LISTEN} --endpoints=etcd-0.lab,etcd-1.lab,etcd-2.lab"));
        settles_on(&["etcd-0", "etcd-1", "etcd-2"]);
        let list = sh("etcdctl member list | grep etcd-2").ok();
        let alias = list.split(", ").nth(4).unwrap().trim_start_matches("http://");

        lab.set_hosts(&format!("{NAMES} stranger.lab"));
        cluster.members[2].kill();
        // Two servers with one certificate can be told apart only once the last answer has lapsed.
        if names.is_empty() {
            std::thread::sleep(std::time::Duration::from_secs(2));
        }
        cluster.replace_with_stranger(2, names);
        eventually(|| {
            assert_eq!(members_reached(), ["etcd-0", "etcd-1"]);
            http_get(alias, "/v2/stats/self").unwrap_err();
            (sidecar.metrics().sum("findings_total kind=cluster_mismatch") > 0.0).then_some(()).ok_or("unseen".into())
        });
        assert!(sidecar.wait_for("cluster_mismatch").contains("10.79.0.12:2379 answers as cluster"));

        // Nor does it while it is all that answers.
        cluster.members.drain(..2);
        for _ in 0..6 {
            http_get("127.0.0.1:2379", "/v2/stats/self").unwrap_err();
            std::thread::sleep(std::time::Duration::from_millis(500));
        }
    }
}

#[test]
fn a_listener_follows_its_endpoints_to_another_cluster_and_the_old_aliases_go() {
    let lab = Lab::new();
    lab.set_hosts("10.79.0.10 etcd.lab");
    let mut cluster = lab.cluster(3);
    cluster.replace_with_stranger(2, &["10.79.0.12", "etcd.lab"]);
    sh("install -d -o 2379 state").ok();
    let flags = format!("{LISTEN} --endpoints=etcd.lab --state-dir=state");
    let sidecar = lab.sidecar(&flags);
    eventually(|| sh("etcdctl member list").result());
    expect_aliases(3);

    let open = connect("127.0.0.1:2379");
    keep_alive_call(&open).unwrap();

    lab.set_hosts("10.79.0.12 etcd.lab");
    settles_on(&["strang"]);
    (&open).write_all(b"POST /v3/cluster/member/list HTTP/1.0\r\nContent-Length: 2\r\n\r\n{}").unwrap();
    assert_eq!(std::io::read_to_string(open).unwrap().matches("http://127.0.0.1:2379").count(), 3);
    expect_aliases(0);

    // The same, if it happens while the sidecar is down.
    sh("etcdctl member list").ok();
    expect_aliases(1);
    drop(sidecar);
    lab.set_hosts("10.79.0.10 etcd.lab\n10.79.0.12 stranger.lab");
    let alias = read("state/aliases.json").split("\"port\": ").nth(1).unwrap()[..5].to_owned();
    let _sidecar = lab.sidecar(&flags);
    http_get(&format!("127.0.0.1:{alias}"), "/version").unwrap_err();
    expect_aliases(0);
}

#[test]
fn a_stranger_behind_the_same_name_or_service_gets_no_connection() {
    let lab = Lab::new();
    lab.set_hosts("10.79.0.12 etcd.lab\n10.79.0.10 etcd.lab\n10.79.0.11 etcd.lab");
    let mut cluster = lab.cluster(3);
    cluster.replace_with_stranger(2, &["10.79.0.12", "10.79.0.100"]);
    crate::lab::write("nsswitch.conf", "hosts: dns\n");
    crate::lab::write("resolv.conf", "nameserver 127.0.0.1\n");
    let dns = spawn("dnsmasq -d -C /dev/null -R -a 127.0.0.1 -z");
    dns.wait_for("started");
    cluster.add_service();
    for endpoints in ["etcd.lab", "10.79.0.10,10.79.0.11,10.79.0.100"] {
        let _sidecar = lab.sidecar(&format!("{LISTEN} --endpoints={endpoints}"));
        for _ in 0..5 {
            assert!(!members_reached().contains(&"strang".to_owned()), "{endpoints}");
        }
    }
}

#[test]
fn a_rebuilt_cluster_keeps_its_labels_and_the_old_one_leaves_nothing_behind() {
    let lab = Lab::new();
    let mut cluster = lab.cluster_with(behind_aliases());
    sh("install -d -o 2379 state").ok();
    let use_etcd = |sidecar: &Sidecar, puts| {
        sh("etcdctl --endpoints $M0 put a b").ok();
        assert_eq!(distinct_members("etcdctl --endpoints $M0"), 3);
        sidecar.expect("requests_total member=etcd-0 method=Put", puts);
        sidecar.expect("member_info", 3);
        expect_aliases(3);
    };
    let sidecar = lab.sidecar("--state-dir=state");
    use_etcd(&sidecar, 1);
    cluster.rebuild();
    use_etcd(&sidecar, 2);
    sidecar.expect(&format!("member_info member=etcd-0 id={:x}", cluster.id(0)), 1);

    drop(sidecar);
    cluster.rebuild();
    use_etcd(&lab.sidecar("--state-dir=state"), 1);
}

#[test]
fn a_member_that_left_while_the_sidecar_was_down_loses_its_alias_and_an_outage_costs_none() {
    for released_format in [false, true] {
        let lab = Lab::new();
        let mut cluster = lab.cluster_with(behind_aliases());
        sh("install -d -o 2379 state").ok();
        let sidecar = lab.sidecar("--state-dir=state");
        let urls = client_urls();
        expect_aliases(3);
        drop(sidecar);
        if released_format {
            sh(r#"sed -i -z -E 's/,\s*"cluster_id": [0-9]+,\s*"from_endpoints": false,\s*"twin": 0//g' state/aliases.json; ! grep cluster_id state/aliases.json"#).ok();
        }

        (0..3).for_each(|member| cluster.black_hole(member));
        let sidecar = lab.sidecar("--state-dir=state --connect-timeout=300ms");
        sh(&format!("curl -fsS {}/version", urls[0])).fails();
        expect_aliases(3);
        drop(sidecar);
        cluster.restore_network();

        let last = cluster.id(2);
        eventually(|| cluster.admin(0, &format!("member remove {last:x}")).result());
        cluster.members[2].kill();
        let _sidecar = lab.sidecar("--state-dir=state");
        expect_aliases(2);
        sh(&format!("curl -fsS {}/version {}/version", urls[0], urls[1])).ok();
    }
}

#[test]
fn the_sidecars_own_calls_share_a_connection() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar = lab.sidecar(&format!("{LISTEN} --endpoints=10.79.0.10 --translate=none"));
    lab.outside(|| sh("iptables -A INPUT -i hosts -p tcp --syn --dport 2379").ok());
    // Longer than an answer is good for, so the member is asked several times.
    sh("for _ in {1..10}; do curl -fsS 127.0.0.1:2379/version; sleep 0.5; done").ok();
    assert_eq!(lab.outside(|| sh("iptables -vxnL INPUT | awk 'END { print $1 }'").ok()), "11");
}

#[test]
fn a_grpc_proxy_has_no_ids_and_is_not_called_broken() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    lab.ca.issue("proxy", crate::lab::Leaf::server(&["10.79.0.200"]));
    let command = "etcd grpc-proxy start --listen-addr 10.79.0.200:2379 --advertise-client-url https://10.79.0.200:2379 \
        --endpoints https://10.79.0.10:2379 --cacert ca.crt --cert nobody.crt --key nobody.key --data-dir proxy \
        --trusted-ca-file ca.crt --cert-file proxy.crt --key-file proxy.key";
    lab.ca.issue("nobody", crate::lab::Leaf::client(""));
    let _proxy = lab.outside(|| spawn(command));
    eventually(|| std::net::TcpStream::connect("10.79.0.200:2379").map_err(|error| error.to_string()));
    let sidecar = lab.sidecar(&format!("{LISTEN} --endpoints=10.79.0.200"));

    sh("etcdctl put a b; etcdctl put a c").ok();
    assert!(sh("etcdctl member list").ok().contains("http://127.0.0.1:2379"));
    sidecar.expect("requests_total member=10.79.0.200:2379 method=Put code=OK", 2);
    for family in ["findings_total", "connect_errors_total", "tls_errors_total"] {
        sidecar.expect(family, 0);
    }
    assert!(sh("etcd-sidecar doctor --verbose").ok().contains("has no ids"));
}

#[test]
fn a_twin_with_the_same_ids_never_gets_a_listeners_or_an_aliases_connection() {
    // The twin differs in its client URL, or only in its certificate.
    for advertise in ["twin.lab", "etcd-0.lab"] {
        let lab = Lab::new();
        lab.set_hosts("10.79.0.10 etcd-0.lab\n10.79.0.11 twin.lab");
        let plan =
            ClusterPlan { size: 1, names: &["etcd-0.lab"], advertise: "https://etcd-0.lab:2379", ..Default::default() };
        let mut cluster = lab.cluster_with(plan);
        lab.ca.issue("twin", crate::lab::Leaf::server(&["twin.lab"]));
        let twin = lab.outside(|| {
            spawn(&format!(
                "etcd --name etcd-0 --data-dir twin --logger zap --listen-client-urls https://10.79.0.11:2379 \
                 --advertise-client-urls https://{advertise}:2379 --listen-peer-urls http://10.79.0.11:2380 \
                 --initial-advertise-peer-urls http://10.79.0.10:2380 --initial-cluster etcd-0=http://10.79.0.10:2380 \
                 --initial-cluster-token build-0 --trusted-ca-file ca.crt --cert-file twin.crt --key-file twin.key"
            ))
        });
        twin.wait_for("serving client traffic");
        assert_eq!(cluster.id(0), cluster.id(1));

        let _sidecar = lab.sidecar("--listen=127.0.0.1:2379 --endpoints=etcd-0.lab --include-cidrs=10.79.0.11");
        let alias = sh("etcdctl member list | cut -d, -f5").ok();
        assert!(alias.starts_with("http://127.0.0.1:15"), "{alias}");
        sh("etcdctl --endpoints http://twin.lab:2379 put for-the-twin v; etcdctl --endpoints http://twin.lab:2379 member list").ok();
        sh(&format!(
            "for n in {{1..6}}; do etcdctl put listener v; etcdctl --endpoints {alias} put alias v; sleep 0.4; done"
        ))
        .ok();
        cluster.members[0].kill();
        for endpoint in ["127.0.0.1:2379", &alias] {
            sh(&format!("etcdctl --endpoints {endpoint} --command-timeout 1s put in-an-outage v")).fails();
        }
        assert_eq!(cluster.admin(1, "get '' --prefix --keys-only").ok(), "for-the-twin");
    }
}
