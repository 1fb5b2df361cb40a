//! Members that advertise URLs which do not lead to them.

use std::collections::HashSet;

use crate::lab::{Ca, ClusterPlan, Lab, Leaf, SERVICE, eventually, read, sh, with_v2, write};

const PEER_NAMES: &str = "10.79.0.10 etcd-0.etcd-discovery.ns.svc\n10.79.0.11 etcd-1.etcd-discovery.ns.svc\n10.79.0.12 etcd-2.etcd-discovery.ns.svc";

/// How many different members `endpoint status --cluster` reaches.
pub fn distinct_members(etcdctl: &str) -> usize {
    let table = sh(&format!("{etcdctl} endpoint status --cluster")).ok();
    table.lines().map(|line| line.split(", ").nth(1).unwrap()).collect::<HashSet<_>>().len()
}

/// Each member's client URL as an app is told it, in the order of their names.
pub fn client_urls() -> Vec<String> {
    let list = sh("etcdctl --endpoints $M0 member list | sort -t, -k3").ok();
    list.lines().map(|line| line.split(", ").nth(4).unwrap().to_owned()).collect()
}

fn advertising(advertise: &'static str) -> ClusterPlan {
    ClusterPlan { advertise, ..ClusterPlan::default() }
}

#[test]
fn members_whose_client_names_do_not_resolve_are_reached_at_their_peer_names() {
    let lab = Lab::new();
    lab.set_hosts(PEER_NAMES);
    let _cluster = lab.cluster_with(ClusterPlan {
        // Only the first can be verified without the member list's word.
        names: &["etcd-#.etcd-client.ns.svc", "10.79.0.10"],
        peer_host: "etcd-#.etcd-discovery.ns.svc",
        ..advertising("https://etcd-#.etcd-client.ns.svc:2379")
    });
    let sidecar = lab.sidecar("--no-rewrite");
    sh("etcdctl --endpoints $M0 --command-timeout 400ms endpoint status --cluster").fails();
    drop(sidecar);

    let sidecar = lab.sidecar("");
    assert_eq!(distinct_members("etcdctl --endpoints $M0"), 3);
    sh(crate::discovery::PYTHON_GRPC).ok();
    sidecar.expect_some("findings_total kind=unresolvable_member");
    assert!(sidecar.wait_for("etcd-2 advertises etcd-2.etcd-client.ns.svc:2379").contains("--advertise-client-urls"));
    assert!(sidecar.get("/members").contains("\"alias\": \"127.0.0.1:"));
}

#[test]
fn an_alias_still_verifies_the_members_certificate() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(advertising("https://localhost:2379"));
    Ca::new("stranger").issue("etcd-1", Leaf::server(&["10.79.0.11"]));
    lab.ca.issue("etcd-2", Leaf::server(&["localhost", "10.79.0.11"]));
    let sidecar = lab.sidecar("");
    let urls = client_urls();

    sh(&format!("curl -fsS {}/version", urls[0])).ok();
    for (member, reason) in [(1, "server_untrusted"), (2, "server_name_mismatch")] {
        sh(&format!("curl -fsS {}/version", urls[member])).fails();
        sidecar.expect(&format!("tls_errors_total member=etcd-{member} reason={reason}"), 1);
    }
}

#[test]
fn members_that_advertise_localhost_or_one_service_are_told_apart() {
    for advertise in ["https://localhost:2379", "https://0.0.0.0:2379", "https://10.79.0.100:2379"] {
        let lab = Lab::new();
        let cluster = lab.cluster_with(advertising(advertise));
        cluster.add_service();
        let _sidecar = lab.sidecar(&with_v2(""));
        assert_eq!(distinct_members(&format!("etcdctl --endpoints http://{SERVICE}")), 3, "{advertise}");

        let machines = sh("curl -fsS $M0/v2/machines").ok();
        let names = machines.split(", ").map(|url| sh(&format!("curl -fsS {url}/v2/stats/self | cut -d, -f1")).ok());
        assert_eq!(names.collect::<HashSet<_>>().len(), 3, "{machines}");
    }
}

#[test]
fn a_url_that_is_not_captured_or_is_another_members_becomes_an_alias() {
    let lab = Lab::new();
    lab.set_hosts("10.79.0.10 etcd-0.lab etcd-1.lab\n10.79.0.12 etcd-2.lab");
    let cluster = lab.cluster_with(advertising("https://etcd-#.lab:2379"));
    let _sidecar = lab.sidecar("--exclude-cidrs=10.79.0.12");
    // Until a member has answered, its URL has the benefit of the doubt.
    let urls = eventually(|| Some(client_urls()).filter(|urls| urls[1].contains("127.0.0.1")).ok_or("no alias".into()));
    // An address that two names lead to might be a router's.
    assert!(urls[0].contains("127.0.0.1"));
    for (member, url) in urls.iter().enumerate() {
        assert!(
            sh(&format!("etcdctl --endpoints {url} endpoint status"))
                .ok()
                .contains(&format!("{:x}", cluster.id(member)))
        );
    }
}

#[test]
fn a_client_that_knows_only_aliases_outlives_the_sidecar() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(advertising("https://localhost:2379"));
    sh("install -d -o 2379 state").ok();
    let mut sidecar = lab.sidecar("--state-dir=state");
    let urls = client_urls();
    let watch = crate::lab::spawn(&format!("etcdctl --endpoints {} watch a", urls.join(",")));
    sidecar.expect("streams_active method=Watch", 1);

    sidecar.kill();
    let _sidecar = lab.sidecar("--state-dir=state");
    for (member, url) in urls.iter().enumerate().rev() {
        assert!(
            sh(&format!("etcdctl --endpoints {url} endpoint status"))
                .ok()
                .contains(&format!("{:x}", cluster.id(member)))
        );
    }
    eventually(|| {
        cluster.admin(0, "put a after-the-restart").ok();
        watch.output().contains("after-the-restart").then_some(()).ok_or("the watch has not resumed".into())
    });
}

#[test]
fn a_damaged_state_file_is_set_aside_with_a_warning() {
    let lab = Lab::new();
    sh("install -d -o 2379 state").ok();
    for (number, contents) in (1..).zip([r#"{"version":1,"alia"#, r#"{"version":2,"aliases":{}}"#, ""]) {
        write("state/aliases.json", contents);
        lab.sidecar("--state-dir=state").wait_for("the state file is damaged");
        assert_eq!(sh(&format!("cat state/aliases.json.damaged-{number}")).ok(), contents);
        assert!(read("state/aliases.json").contains("\"version\": 1"));
    }
}

#[test]
fn from_inside_an_etcd_pod_localhost_is_the_local_member_alone() {
    let lab = Lab::new();
    let names = &["10.79.0.1#", "localhost"];
    let _cluster = lab.cluster_with(ClusterPlan { first_in_pod: true, names, ..advertising("https://localhost:2379") });
    sh("etcdctl --command-timeout 400ms endpoint status").fails();

    let sidecar = lab.sidecar("--capture-local");
    assert_eq!(distinct_members("etcdctl"), 3);
    eventually(|| Some(()).filter(|()| client_urls()[0] == "http://localhost:2379").ok_or("an alias".into()));
    assert!(client_urls()[1].starts_with("http://127.0.0.1:15"));
    sidecar.expect("connections_refused_total", 0);
}

#[test]
fn without_a_listener_an_alias_is_only_for_users_whom_the_rules_capture() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, ..advertising("https://nowhere.lab:2379") });
    for rules in ["--exempt-uids 1500", "--capture-uids 0,1000", "--capture-uids 0,1000 --exempt-uids 1500"] {
        sh(&format!("etcd-sidecar init {rules}")).ok();
        let call = |uid, alias: &str| sh(&format!("setpriv --reuid {uid} curl -fsS {alias}/version"));
        let sidecar = crate::lab::Sidecar::run_as(2379, "", "");
        let alias = client_urls().remove(0);
        call(1000, &alias).ok();
        call(1500, &alias).fails();
        assert!(sidecar.wait_for("user_not_captured").contains("uid 1500"), "{rules}");
        drop(sidecar);

        let _sidecar = crate::lab::Sidecar::run_as(2379, "", "--listen 127.0.0.1:2379 --endpoints $M0");
        call(1500, &client_urls()[0]).ok();
    }
}
