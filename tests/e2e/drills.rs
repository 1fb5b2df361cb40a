//! On-call drills: etcd hurts the app, and the cause must be readable from the sidecar alone.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::lab::http1::{Http1, base64};
use crate::lab::{Cluster, ClusterPlan, Lab, Process, SERVICE, Sidecar, eventually, sh, spawn};

fn one_member<'a>(lab: &'a Lab, flags: &'static str) -> Cluster<'a> {
    lab.cluster_with(ClusterPlan { size: 1, flags, ..ClusterPlan::default() })
}

/// The log's one line for an error, which must have a fix.
#[track_caller]
fn logged(sidecar: &Sidecar, error: &str) -> String {
    let line = sidecar.wait_for(&format!("error=\"{error}\""));
    assert!(
        line.contains("fix=") && sidecar.output().matches(&format!("error=\"{error}\"")).count() == 1,
        "{}",
        sidecar.output()
    );
    line
}

fn watch_until_open(sidecar: &Sidecar, command: &str) -> Process {
    let watcher = spawn(command);
    sidecar.expect("watches_active", 1);
    watcher
}

#[test]
fn a_cut_off_member_is_named_with_no_call_and_no_polling() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    let sidecar = lab.sidecar("");
    let watcher = watch_until_open(&sidecar, "curl -sN $M2/v3/watch -d '{\"create_request\":{\"key\":\"YQ==\"}}'");
    sidecar.expect("member_has_leader member=etcd-2", 1);
    let calls = || {
        lab.outside(|| sh("curl -fsS --cacert ca.crt --cert root.crt --key root.key https://10.79.0.12:2379/metrics | grep ^grpc_server_started").ok())
    };
    std::thread::sleep(Duration::from_secs(1));
    let before = calls();
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(calls(), before);

    cluster.cut_off_from_peers(2);
    sidecar.expect_that("member_has_leader member=etcd-2", |has_leader| has_leader == 0.0);
    assert_eq!(sidecar.metrics().series("member_has_leader").len(), 1);
    assert!(logged(&sidecar, "no_leader").contains("stale reads"));
    assert!(sh("etcd-sidecar doctor").fails().contains("FAIL no_leader (status etcd-2"));

    // Without the flag, the watch stays, and goes on once the member is back.
    eventually(|| cluster.admin(0, "put a later").result());
    cluster.restore_network();
    sidecar.expect("member_has_leader member=etcd-2", 1);
    watcher.wait_for(&base64("later"));
    sidecar.expect("connections_lost_total", 0);
}

#[test]
fn a_fenced_watcher_goes_on_with_no_event_missed_also_behind_a_service() {
    for endpoints in ["$ALL", SERVICE] {
        let lab = Lab::new();
        let cluster = lab.cluster(3);
        cluster.add_service();
        if endpoints == SERVICE {
            sh("iptables -A OUTPUT -d 10.79.0.8/29 -m owner --uid-owner 2379 -j REJECT").ok();
        }
        let sidecar = lab.sidecar("--fence-leaderless");
        // grpcio requires no leader, unlike etcdctl, so its watch would stay silent.
        crate::lab::write("watcher.py", WATCHER);
        let watcher = watch_until_open(&sidecar, &format!("/usr/bin/python3 watcher.py {endpoints}"));
        let watched = (0..3)
            .find(|number| sidecar.metrics().sum(&format!("watches_active member=etcd-{number}")) == 1.0)
            .unwrap();
        sidecar.expect(&format!("member_has_leader member=etcd-{watched}"), 1);
        cluster.admin(watched, "put k 0").ok();
        watcher.wait_for("0");

        cluster.cut_off_from_peers(watched);
        for value in 1..=5 {
            eventually(|| {
                cluster
                    .admin(
                        (watched + 1) % 3,
                        &format!("txn <<< $'version(\"k\") = \"{value}\"\\n\\nput k {value}\\n\\n\\n'"),
                    )
                    .result()
            });
        }
        watcher.wait_for("5");
        assert_eq!(watcher.output().split_whitespace().collect::<Vec<_>>(), ["0", "1", "2", "3", "4", "5"]);
        sidecar.expect_some(&format!("connections_lost_total member=etcd-{watched} reason=fenced"));
        if endpoints != SERVICE {
            let read = format!("curl -fsS $M{watched}/v3/kv/range -d '{{\"key\":\"aw==\",\"serializable\":true}}'");
            sh(&read).fails();
            sidecar.expect_some("connections_refused_total reason=fenced");
            cluster.restore_network();
            eventually(|| sh(&read).result());
        }
    }
}

const WATCHER: &str = "
import itertools, sys, time, grpc
from etcd3 import etcdrpc
revision = 1
for endpoint in itertools.islice(itertools.cycle(sys.argv[1].replace('http://', '').split(',')), 300):
    with grpc.insecure_channel(endpoint) as channel:
        request = etcdrpc.WatchRequest(create_request=etcdrpc.WatchCreateRequest(key=b'k', start_revision=revision))
        try:
            for reply in etcdrpc.WatchStub(channel).Watch(iter([request])):
                for event in reply.events:
                    revision = event.kv.mod_revision + 1
                    print(event.kv.value.decode(), flush=True)
        except grpc.RpcError:
            time.sleep(.1)
";

#[test]
fn elections_show_in_the_term_and_neither_they_nor_a_lost_quorum_fence() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(3);
    let sidecar = lab.sidecar("--fence-leaderless");
    let watchers: Vec<_> = (0..3)
        .map(|number| spawn(&format!("curl -sN $M{number}/v3/watch -d '{{\"create_request\":{{\"key\":\"YQ==\"}}}}'")))
        .collect();
    sidecar.expect("member_has_leader", 3);
    let first = sidecar.metrics().sum("member_raft_term member=etcd-0");
    for round in 0..3 {
        let leader = cluster.leader();
        if round == 0 {
            cluster.freeze(leader);
            eventually(|| cluster.admin((leader + 1) % 3, "--command-timeout 1s put b c").result());
            cluster.thaw(leader);
        } else {
            eventually(|| {
                cluster
                    .admin(cluster.leader(), &format!("move-leader {:x}", cluster.id((cluster.leader() + 1) % 3)))
                    .result()
            });
        }
    }
    eventually(|| cluster.admin(0, "put a b").result());
    watchers.iter().for_each(|watcher| _ = watcher.wait_for("events"));
    sidecar.expect_that("member_raft_term member=etcd-0", |term| term >= first + 3.0);
    sidecar.expect_that("member_revision member=etcd-0", |revision| revision >= 3.0);

    cluster.members[1..].iter_mut().for_each(Process::kill);
    sidecar.wait_for("error=\"no_leader\" member=\"etcd-0\"");
    std::thread::sleep(Duration::from_secs(4));
    sidecar.expect("watches_active member=etcd-0", 1);
    sidecar.expect("connections_lost_total reason=fenced", 0);
}

#[tokio::test]
async fn watches_and_leases_count_the_same_for_grpc_the_gateway_and_translated_json() {
    for api in ["grpc", "gateway", "translated"] {
        let lab = Lab::new();
        let cluster = one_member(&lab, "");
        let sidecar = lab.sidecar(if api == "translated" { "--translate=json" } else { "" });
        let command = |grpc: &str, path: &str, body: serde_json::Value| match api {
            "grpc" => format!("etcdctl --endpoints $M0 {grpc}"),
            _ => format!("curl -sN $M0/v3/{path} -d '{body}'"),
        };
        let watch = |from: u8| {
            command(
                &format!("watch a --rev {from}"),
                "watch",
                json!({"create_request": {"key": "YQ==", "start_revision": from}}),
            )
        };
        (0..3).for_each(|_| _ = sh("head -c 50000 /dev/zero | tr '\\0' x | etcdctl --endpoints $M0 put a").ok());
        let watcher = watch_until_open(&sidecar, &watch(1));
        sidecar.expect("watch_events_total member=etcd-0", 3);
        watcher.wait_for(if api == "grpc" { "PUT" } else { "events" });
        drop(watcher);
        sidecar.expect("watch_cancels_total reason=client", 1);

        cluster.admin(0, "compact 4").ok();
        let _compacted = spawn(&watch(2));
        sidecar.expect("watch_cancels_total member=etcd-0 reason=compacted", 1);
        sidecar.expect("etcd_errors_total method=Watch error=compacted", 1);
        sidecar.expect("watches_active", 0);
        assert!(logged(&sidecar, "compacted").contains("list again"));

        let mut client = Http1::connect(&Cluster::address(0)).await;
        client.post("lease/grant", json!({"ID": 1, "TTL": 6})).await;
        let renew = command("lease keep-alive --once 1", "lease/keepalive", json!({"ID": 1}));
        sh(&renew).ok();
        sidecar.expect("lease_renewals_total member=etcd-0 result=ok", 1);
        tokio::time::sleep(Duration::from_millis(4100)).await;
        sh(&renew).ok();
        sidecar.expect("lease_renewals_total result=late", 1);
        logged(&sidecar, "lease_late");
        cluster.admin(0, "lease revoke 1").ok();
        sh(&renew);
        sidecar.expect("lease_renewals_total result=expired", 1);
        sidecar.expect("lease_renewal_duration_seconds_count member=etcd-0", 3);
        logged(&sidecar, "lease_not_found");
        sidecar.expect_that("response_bytes_total member=etcd-0 method=Watch", |bytes| bytes > 150_000.0);

        let new = ["etcd_errors", "member_has", "member_revision", "member_raft", "watch", "lease_", "response_bytes"];
        let metrics = sidecar.metrics().0;
        let is_new = |line: &&str| new.iter().any(|name| line.starts_with(&format!("etcd_sidecar_{name}")));
        assert!(metrics.lines().filter(is_new).count() < 30, "{metrics}");
    }
}

#[test]
fn a_renewal_that_a_stalled_member_holds_up_is_in_the_slow_log() {
    let lab = Lab::new();
    let cluster = one_member(&lab, "");
    let sidecar = lab.sidecar("--slow-request=500ms");
    let lease = sh("etcdctl --endpoints $M0 lease grant 6 | cut -d' ' -f2").ok();
    let _holder = spawn(&format!("etcdctl --endpoints $M0 lease keep-alive {lease}"));
    sidecar.expect_some("lease_renewals_total");
    cluster.members[0].signal(Signal::SIGSTOP);
    std::thread::sleep(Duration::from_millis(3500));
    cluster.thaw(0);
    assert!(sidecar.wait_for("slow call").contains("LeaseKeepAlive"));
    // The member's kernel answered all along, so this is not the path.
    sidecar.expect_that("member_rtt_seconds", |rtt| rtt > 0.0 && rtt < 0.02);
}

#[test]
fn nospace_shows_as_it_nears_and_when_it_comes_to_a_user_that_is_not_root() {
    let lab = Lab::new();
    let cluster = one_member(&lab, "--quota-backend-bytes 3000000");
    cluster.enable_auth();
    let sidecar = lab.sidecar("--translate=json");
    let put = || sh("head -c 100000 /dev/zero | etcdctl --endpoints $M0 put /app/big; sleep .1");
    put().ok();
    let report = sh("etcd-sidecar doctor --verbose").ok();
    assert!(report.contains("of its quota of 2.9 MiB; term 2, revision 2"), "{report}");
    let size = || {
        sh("curl -s $M0/metrics | awk '/^etcd_mvcc_db_total_size_in_bytes/ {printf \"%d\", $2}'")
            .ok()
            .parse::<u32>()
            .unwrap()
    };
    assert!((0..30).any(|_| put().status.success() && size() > 2_400_000));
    assert!(sh("etcd-sidecar doctor").ok().contains("WARN near_quota"));

    assert!((0..20).any(|_| put().stderr.contains("space exceeded")));
    sh(&format!("curl -s $M0/v3/kv/put -d '{}'", json!({"key": base64("/app/a")}))).ok();
    sidecar.expect("etcd_errors_total member=etcd-0 method=Put error=no_space", 2);
    sidecar.expect("requests_total code=429", 1);
    logged(&sidecar, "no_space");
    let report = sh("etcd-sidecar doctor --verbose").fails();
    assert!(report.contains("alarm NOSPACE") && report.contains("no_space: 2 times"), "{report}");
}

#[tokio::test]
async fn an_expired_token_and_a_denied_prefix_are_told_apart_and_tap_has_the_key() {
    let lab = Lab::new();
    lab.ca.issue("tls/tls", crate::lab::Leaf::client(""));
    let cluster = one_member(&lab, "--bcrypt-cost 4 --auth-token-ttl 2");
    cluster.enable_auth();
    let sidecar = lab.sidecar_with_state("");
    let tap = spawn("etcd-sidecar tap --state-dir state --errors");
    tap.wait_for("OUTCOME");
    sh("etcdctl --endpoints $M0 --user app:secret get --prefix /theirs/").fails();
    let _watch = spawn("etcdctl --endpoints $M0 --user app:secret watch /their-key");
    sidecar.expect("etcd_errors_total method=Range error=permission_denied", 1);
    sidecar.expect("watch_cancels_total reason=permission_denied", 1);
    assert!(
        tap.wait_for("/theirs/ (prefix)").contains("permission_denied") && tap.wait_for("/their-key").contains("Watch")
    );
    logged(&sidecar, "permission_denied");

    let mut client = Http1::connect(&Cluster::address(0)).await;
    let (_, login) = client.post("auth/authenticate", json!({"name": "app", "password": "secret"})).await;
    client.headers.insert("authorization", login["token"].as_str().unwrap().parse().unwrap());
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert_eq!(client.post("kv/range", json!({"key": base64("/app/a")})).await.0, 401);
    sidecar.expect("etcd_errors_total method=Range error=invalid_auth_token", 1);
    assert!(logged(&sidecar, "invalid_auth_token").contains("log in again"));
    assert!(!(sidecar.output() + &sidecar.metrics().0 + &sidecar.get("/status")).contains("their"));
    assert!(!tap.output().contains("secret"));
}
