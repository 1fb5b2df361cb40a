//! Hosted etcd: one address, and a router that picks the member by SNI.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use crate::lab::{Cluster, ClusterPlan, Lab, sh};

const ENDPOINTS: &str = "--endpoints=etcd-0.lab,etcd-1.lab,etcd-2.lab";

/// The pod reaches only the router, which closes a connection that names no member.
fn behind_router(lab: &Lab) -> Cluster<'_> {
    let plan = ClusterPlan { names: &["etcd-#.lab"], advertise: "https://etcd-#.lab:2379", ..ClusterPlan::default() };
    let cluster = lab.cluster_with(plan);
    lab.set_hosts("10.79.0.200 router.lab etcd-0.lab etcd-1.lab etcd-2.lab");
    lab.outside(|| {
        sh("iptables -A INPUT -i hosts -p tcp -d 10.79.0.8/29 -j REJECT").ok();
        let listener = TcpListener::bind("10.79.0.200:2379").unwrap();
        std::thread::spawn(move || {
            listener.incoming().take(2000).flatten().for_each(|app| drop(std::thread::spawn(|| route(app))))
        });
    });
    cluster
}

fn route(mut client: TcpStream) -> Option<()> {
    let mut hello = vec![0; 5];
    client.read_exact(&mut hello).ok()?;
    (&client).take(u16::from_be_bytes([hello[3], hello[4]]).into()).read_to_end(&mut hello).ok()?;
    let number =
        (0..3).find(|number| memchr::memmem::find(&hello, format!("etcd-{number}.lab").as_bytes()).is_some())?;
    let mut member = TcpStream::connect(Cluster::address(number)).ok()?;
    member.write_all(&hello).ok()?;
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        _ = (to.set_nodelay(true), std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write));
    };
    std::thread::scope(|scope| {
        scope.spawn(|| pump(&member, &client));
        pump(&client, &member);
    });
    Some(())
}

/// The ids in all that a script prints.
fn answerers(script: &str) -> BTreeSet<u64> {
    let output = sh(script).ok().replace('"', "");
    output.split("member_id:").skip(1).map(|rest| rest.split(',').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn an_app_that_gives_a_name_reaches_that_member_and_one_that_gives_none_is_told_of_sni() {
    let lab = Lab::new();
    let cluster = behind_router(&lab);
    sh("install -d -o 2379 state").ok();
    let sidecar = lab.sidecar("--app-tls=terminate --state-dir=state --http-proxy=10.79.0.200:3128");
    sh("etcdctl --endpoints http://10.79.0.200:2379 --command-timeout 500ms get a").fails();
    assert!(sidecar.wait_for("server_not_tls").contains("name the members in --endpoints, so that SNI is sent"));

    for number in [2, 1, 0] {
        let url = format!("etcd-{number}.lab:2379");
        let script = format!(
            "curl -fsS http://{url}/v3/maintenance/status -d '{{}}'; \
             curl -fsS -px 10.79.0.200:3128 http://{url}/v3/maintenance/status -d '{{}}'; \
             etcdctl --endpoints https://{url} --cacert state/app-ca.crt endpoint status -w json"
        );
        assert_eq!(answerers(&script), [cluster.id(number)].into());
        sidecar.expect(&format!("requests_total member=etcd-{number} method=Status"), 3);
    }
    sidecar.expect("findings_total kind=ambiguous_address", 0);
    drop(sidecar);

    let sidecar = lab.sidecar("--endpoints=etcd-0.lab:2379");
    sh("curl -fsS http://etcd-0.lab:2379/version").ok();
    sidecar.expect("member_info address=10.79.0.200:2379", 3);
    sh("etcdctl --endpoints http://10.79.0.200:2379 get a").ok();
    sidecar.expect("findings_total kind=ambiguous_address", 1);
}

#[test]
fn a_grpc_call_reaches_the_member_that_it_names_with_no_flag_even_while_another_is_dead() {
    let lab = Lab::new();
    let mut cluster = behind_router(&lab);
    let ids = [0, 1, 2].map(|number| cluster.id(number));
    let sidecar = lab.sidecar("");
    let reaches = |number: usize| {
        let script = format!("etcdctl --endpoints http://etcd-{number}.lab:2379 get a --consistency s -w json");
        assert_eq!(answerers(&script), [ids[number]].into());
    };
    for number in [1, 2, 2, 0] {
        reaches(number);
    }
    sidecar.expect("member_info address=10.79.0.200:2379", 3);
    cluster.members[0].kill();
    reaches(2);
}

#[test]
fn a_grpc_call_for_one_of_two_clusters_behind_a_router_never_runs_on_the_other() {
    let lab = Lab::new();
    let mut cluster = behind_router(&lab);
    // The router's route for the third name now leads to a cluster of its own.
    cluster.replace_with_stranger(2, &["other.etcd-2.lab"]);
    lab.set_hosts("10.79.0.200 router.lab etcd-0.lab etcd-1.lab other.etcd-2.lab");
    let sidecar = lab.sidecar("--endpoints=etcd-0.lab");
    for (number, key) in [(0, "first"), (2, "second"), (0, "third"), (2, "fourth")] {
        let host = if number == 0 { "etcd-0.lab" } else { "other.etcd-2.lab" };
        sh(&format!("etcdctl --endpoints http://{host}:2379 put {key} v")).ok();
    }
    let keys = |number| cluster.admin(number, "get '' --prefix --keys-only").ok().replace("\n\n", " ");
    assert_eq!([keys(0), keys(2)], ["first third", "fourth second"]);
    assert_eq!(sidecar.metrics().sum("tls_errors_total"), 0.0);
}

#[test]
fn aliases_a_listener_and_doctor_reach_each_member() {
    let lab = Lab::new();
    let mut cluster = behind_router(&lab);
    let all: BTreeSet<_> = (0..3).map(|number| cluster.id(number)).collect();
    for flags in
        ["--endpoints=etcd-1.lab", ENDPOINTS, &format!("{ENDPOINTS} --server-name=etcd-0.lab,etcd-1.lab,etcd-2.lab")]
    {
        let sidecar = lab.sidecar(&format!("{flags} --listen=127.0.0.1:2379"));
        assert_eq!(
            answerers("etcdctl --endpoints http://etcd-0.lab:2379 endpoint status --cluster -w json"),
            all,
            "{flags}"
        );
        // Connections take turns, but a member that is slow to answer is passed over. `etcdctl endpoint status` would
        // not do: it opens two connections at once, and which of them gets which turn is a race.
        let mut reached = BTreeSet::new();
        crate::lab::eventually(|| {
            reached.extend(answerers("curl -fsS 127.0.0.1:2379/v3/maintenance/status -d '{}'"));
            (reached == all).then_some(()).ok_or(format!("{flags}: {reached:?}"))
        });
        sidecar.expect("findings_total kind=cluster_mismatch", 0);
        sidecar.expect("connect_errors_total", 0);
        sidecar.expect("findings_total kind=unresolvable_member", 0);
        let report = sh("etcd-sidecar doctor --verbose").ok();
        assert!((0..3).all(|number| report.contains(&format!("DNS:etcd-{number}.lab"))), "{report}");
    }
    let _sidecar = lab.sidecar(&format!("{ENDPOINTS} --listen=127.0.0.1:2379"));
    cluster.members[0].kill();
    sh("for i in {1..6}; do etcdctl get a --consistency s; done").ok();
}
