//! With a policy and an access log, the app and the member still settle HTTP/2 between themselves.

use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{client, field, number, range, sidecar_under};
use crate::lab::grpc::Client;
use crate::lab::{Cluster, Lab, sh};

const ALL: &str = "rules: [{allow: [read, write, watch, lease], prefix: ''}]";
const MIB: usize = 1 << 20;

#[test]
fn each_connection_of_the_apps_costs_the_member_one() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, ALL, "");
    sh("etcdctl --endpoints $M0 get a").ok();
    sidecar.expect("member_has_leader", 1);
    lab.outside(|| sh("iptables -A INPUT -i hosts -p tcp --syn --dport 2379").ok());
    sh("for _ in {1..10}; do etcdctl --endpoints $M0 get a; done").ok();
    assert_eq!(lab.outside(|| sh("iptables -nvxL INPUT | awk 'NR == 3 { print $1 }'").ok()), "10");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_member_that_hangs_answers_no_ping_and_its_late_replies_do_no_harm() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, ALL, "");
    let socket = TcpStream::connect(Cluster::address(0)).await.unwrap();
    let (sender, mut connection) = h2::client::handshake(socket).await.unwrap();
    let mut pings = connection.ping_pong().unwrap();
    tokio::spawn(connection);
    let client = Client::over(sender);
    client.put("a", b"b").await.unwrap();

    cluster.freeze(0);
    let mut ping = Box::pin(pings.ping(h2::Ping::opaque()));
    let impatient = client.with_timeout(Duration::from_millis(500));
    let given_up = futures_util::future::join_all((0..40).map(|_| impatient.get("a"))).await;
    assert!(given_up.iter().all(Result::is_err));
    timeout(Duration::from_millis(100), &mut ping).await.unwrap_err();
    cluster.thaw(0);
    ping.await.unwrap();
    assert_eq!(client.get("a").await.unwrap(), b"b");
    assert_eq!(sidecar.metrics().sum("connections_lost_total"), 0.0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn unread_watches_and_waiting_writes_stay_out_of_the_sidecar_and_stop_no_renewal() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, ALL, "");
    let mut builder = h2::client::Builder::new();
    builder.initial_window_size(MIB as u32).initial_connection_window_size(1 << 30);
    let client = Client::connect_with(&Cluster::address(0), &builder).await.unwrap();
    client.call_bytes("/etcdserverpb.Lease/LeaseGrant", &[], &[number(1, 600), number(2, 7)].concat()).await.unwrap();
    let before = sidecar.peak_bytes();
    let mut unread = Vec::new();
    for _ in 0..20 {
        unread.push(client.watch("watched", 0).await.unwrap());
    }
    for _ in 0..3 {
        client.put("watched", &[7; MIB / 2]).await.unwrap();
    }
    let mut renewals = client.open("/etcdserverpb.Lease/LeaseKeepAlive", &[], &number(1, 7), false).await.unwrap();
    renewals.next_bytes().await.unwrap();

    cluster.freeze(0);
    let value = vec![7; MIB];
    let mut writes = Box::pin(futures_util::future::join_all((0..30).map(|_| client.put("other", &value))));
    assert!(timeout(Duration::from_millis(500), &mut writes).await.is_err());
    cluster.thaw(0);
    assert!(writes.await.iter().all(Result::is_ok));
    assert!(sidecar.peak_bytes() < before + 8 * MIB, "{before} to {}", sidecar.peak_bytes());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn large_denied_requests_leave_the_connections_window_whole() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let _sidecar = sidecar_under(&lab, "rules: [{allow: write, key: mine}]", "");
    let client = client().await;
    let value = vec![7; MIB];
    // What makes it a read comes after the value.
    let reveals = [range("mine", &value), number(4, 1)].concat();
    for _ in 0..6 {
        assert!(super::is_denied(&client.put("other", &value).await));
        assert!(super::is_denied(&client.call_bytes("/etcdserverpb.KV/Put", &[], &reveals).await));
    }
    assert_eq!(client.put("mine", &value).await.unwrap().header.revision, 2);
    assert_eq!(cluster.admin(0, "get other").ok(), "");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_denial_never_comes_between_the_fragments_of_a_reply() {
    #[derive(prost::Message)]
    struct Reply {
        #[prost(bool, tag = "4")]
        canceled: bool,
        #[prost(bool, tag = "7")]
        fragment: bool,
    }
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar = sidecar_under(&lab, "rules: [{allow: [watch, write], key: mine}]", "");
    let client = client().await;
    for _ in 0..8 {
        client.put("mine", &[7; 700_000]).await.unwrap();
    }
    let in_fragments = field(1, [field(1, "mine"), number(3, 1), number(8, 1)].concat());
    let mut stream = client.open("/etcdserverpb.Watch/Watch", &[], &in_fragments, false).await.unwrap();
    while !stream.next::<Reply>().await.unwrap().fragment {}
    stream.send(&field(1, field(1, "other")));
    let mut is_inside = true;
    loop {
        let reply: Reply = stream.next().await.unwrap();
        if reply.canceled {
            return assert!(!is_inside);
        }
        is_inside = reply.fragment;
    }
}
