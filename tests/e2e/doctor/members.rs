//! Faults in the cluster and on the way to it, seen from a machine with no sidecar.

use super::doctor;
use crate::lab::{Ca, ClusterPlan, Lab, Leaf, SERVICE, eventually, sh, spawn};

#[test]
fn a_healthy_cluster_raises_nothing_and_is_not_written_to() {
    let lab = Lab::new();
    lab.set_hosts("10.79.0.10 etcd-0.lab\n10.79.0.11 etcd-1.lab\n10.79.0.12 etcd-2.lab");
    let names = &["etcd-#.lab", "10.79.0.1#", "10.79.0.100"];
    let cluster = lab.cluster_with(ClusterPlan { names, advertise: "https://etcd-#.lab:2379", ..Default::default() });
    cluster.add_service();
    let version = sh("etcd --version | sed -n 's/etcd Version: //p'").ok();

    let report = doctor(&format!("--endpoints {SERVICE}"));
    report.raises(&[]).says("ok identity user", "\"app\"").says("ok identity chain", "leads to --cacert");
    for number in 0..3 {
        report.says(&format!("ok dns etcd-{number}"), &format!("etcd-{number}.lab:2379, which is 10.79.0.1{number}"));
        report.says(&format!("ok tcp etcd-{number}"), " ms").says(&format!("ok tls etcd-{number}"), "both ways");
        report.says(&format!("ok names etcd-{number}"), &format!("DNS:etcd-{number}.lab, IP:10.79.0.1{number}"));
        report.says(&format!("ok status etcd-{number}"), &format!("etcd {version}"));
    }
    report.says("ok status", "the leader, replies in").says("ok status", "follows etcd-");
    report.says(&format!("ok status {SERVICE}"), "answers as etcd-");
    report
        .says("ok gateway", "takes this identity")
        .says("ok v2", if crate::lab::has_v2_store() { "served, from" } else { "not served" })
        .says("ok ktls", "available");
    report.says("not_checked capture", "outside a pod").says("not_checked counted", "");

    // A new cluster writes entries of its own at first, so one quiet run is enough.
    let index = || cluster.admin(0, "endpoint status -w fields | grep RaftIndex").ok();
    let table = eventually(|| {
        let (before, table) = (index(), sh(&format!("etcd-sidecar doctor --verbose --endpoints {SERVICE}")).ok());
        (index() == before).then_some(table).ok_or("doctor has added to the raft log".to_owned())
    });
    assert_eq!(table.lines().next(), Some("Working. No problem was found."));
    assert_eq!(table.lines().count(), report.checks().count() + 5, "{table}");
    assert!(table.lines().last().unwrap().starts_with("0 failed, 0 warned"), "{table}");
    assert_eq!(sh(&format!("etcd-sidecar doctor --endpoints {SERVICE}")).ok().lines().count(), 3);
}

#[test]
fn members_that_are_stopped_cut_off_or_frozen_are_told_apart_in_time() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(3);
    cluster.members[2].kill();
    cluster.freeze(1);
    eventually(|| {
        cluster
            .admin(0, "endpoint status -w json")
            .result()
            .and_then(|status| status.contains("no leader").then_some(()).ok_or(status))
    });
    let report = doctor("--endpoints $M0");
    report.raises(&["fail no_leader", "fail handshake_timeout", "fail refused"]);
    report
        .says("fail status etcd-0", "no_leader")
        .says("fail tls etcd-1", "timeout")
        .says("fail tcp etcd-2", "refused");

    cluster.black_hole(0);
    let table = sh("timeout 10 etcd-sidecar doctor --endpoints $ALL").fails();
    let advice =
        "FAIL timeout (tcp 10.79.0.10:2379)\n  cause: the member's address does not answer\n  seen:  no answer";
    assert!(table.contains(advice) && table.contains("3 failed"), "{table}");
}

#[test]
fn faults_of_a_members_certificate() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let diagnose = || doctor("--endpoints $M0");
    // etcd reads its certificate again for every handshake.
    Ca::new("stranger").issue("etcd-0", Leaf::server(&["10.79.0.10"]));
    diagnose().raises(&["fail server_untrusted"]).says("ok tcp", "");
    lab.ca.issue("etcd-0", Leaf::server(&["10.79.0.10"]).valid_for_days(-1));
    diagnose().raises(&["fail server_expired"]).says("fail tls", "expired on 2");
    lab.ca.issue("etcd-0", Leaf::client("not a server"));
    diagnose().raises(&["fail server_cert_invalid"]);
    lab.ca.issue("etcd-0", Leaf::server(&["elsewhere.lab"]));
    diagnose()
        .raises(&["fail server_name_mismatch"])
        .says("fail names", "tried 10.79.0.10; presented DNS:elsewhere.lab");
    doctor("--endpoints $M0 --server-name elsewhere.lab").says("ok names etcd-0", "elsewhere.lab");
}

#[test]
fn endpoints_that_are_not_etcd() {
    let lab = Lab::new();
    doctor("").raises(&["fail no_endpoints"]);
    doctor("--endpoints typo.lab").raises(&["fail dns"]).says("not_checked gateway", "no member answered");
    doctor("--endpoints 10.80.0.1").raises(&["fail unreachable"]);

    let plain = lab.listen(2379);
    std::thread::spawn(move || plain.incoming().take(10).for_each(drop));
    doctor("--endpoints 10.79.0.200").raises(&["fail server_not_tls"]);

    lab.ca.issue("web", Leaf::server(&["10.79.0.200"]));
    let web = lab.outside(|| spawn("openssl s_server -www -accept 10.79.0.200:443 -cert web.crt -key web.key"));
    web.wait_for("ACCEPT");
    doctor("--endpoints 10.79.0.200:443").raises(&["fail no_reply"]);
}

#[test]
fn a_resolver_that_never_answers_does_not_hold_doctor_up() {
    let lab = Lab::new();
    let _silent = lab.outside(|| std::net::UdpSocket::bind("10.79.0.200:53").unwrap());
    crate::lab::write("nsswitch.conf", "hosts: files dns\n");
    crate::lab::write("resolv.conf", "nameserver 10.79.0.200\noptions timeout:30\n");
    doctor("--endpoints etcd.lab").raises(&["fail dns"]).says("fail dns", "no answer from DNS");
}

#[test]
fn members_that_advertise_what_does_not_lead_to_them() {
    let lab = Lab::new();
    let peers = "10.79.0.10 peer-0\n10.79.0.11 peer-1";
    lab.set_hosts(peers);
    let advertise = "https://etcd-#.gone:2379,https://localhost:2379";
    let _cluster = lab.cluster_with(ClusterPlan { size: 2, advertise, peer_host: "peer-#", ..Default::default() });
    let report = doctor("--endpoints $M0");
    report.raises(&["warn unresolvable_member"]).says("ok status etcd-1", "");
    report.says("warn dns etcd-1", "etcd-1.gone:2379, which does not resolve").says("warn dns etcd-1", "this machine");

    lab.set_hosts(&format!("{peers}\n10.79.0.10 etcd-0.gone etcd-1.gone"));
    doctor("--endpoints $M0").says("warn dns etcd-1", "leads to etcd-0").says("ok dns etcd-0", "10.79.0.10");

    lab.set_hosts("");
    doctor("--endpoints $M0").says("fail tcp etcd-1 member_not_found", "etcd-1.gone").says("ok status etcd-0", "");
}

#[test]
fn a_learner_is_healthy_and_a_member_that_never_started_is_not() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(1);
    cluster.grow("--learner");
    doctor("--endpoints $M0").raises(&[]).says("ok status etcd-1", "a learner that follows etcd-0");

    cluster.admin(0, &format!("member remove {:x}", cluster.id(1))).ok();
    eventually(|| cluster.admin(0, "member add late --learner --peer-urls http://10.79.0.13:2380").result());
    doctor("--endpoints $M0").raises(&["warn member_not_started"]);
}

#[test]
fn a_full_store_raises_its_alarm_under_a_name_that_stays_text() {
    let lab = Lab::new();
    let flags = r"--quota-backend-bytes 1 --name $'a\e[2Jb' --initial-cluster $'a\e[2Jb=http://10.79.0.10:2380'";
    let cluster = lab.cluster_with(ClusterPlan { size: 1, flags, ..Default::default() });
    assert!(cluster.admin(0, "put a b").fails().contains("space exceeded"));
    doctor("--endpoints $M0").raises(&["fail alarm"]).says(r"fail database a\u{1b}[2Jb", "NOSPACE");
    assert!(!sh("etcd-sidecar doctor --verbose --endpoints $M0").fails().contains('\x1b'));
}

#[test]
fn a_gateway_that_cannot_reach_its_own_member() {
    let lab = Lab::new();
    lab.ca.issue("etcd-0", Leaf::server(&["10.79.0.10"]).only_server_auth());
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, names: &[], ..Default::default() });
    doctor("--endpoints $M0").raises(&["warn gateway_broken"]);
}
