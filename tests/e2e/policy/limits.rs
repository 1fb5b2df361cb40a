//! `inFlight` and `perSecond` make calls wait.

use std::time::{Duration, Instant};

use super::{change_policy, client, number, sidecar_under};
use crate::lab::grpc::Client;
use crate::lab::{Cluster, Lab};

const ALL: &str = "rules: [{allow: [read, write, lease], prefix: ''}]";

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn calls_wait_in_order_and_one_that_is_given_up_is_never_sent() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, &format!("{ALL}\nlimits: {{inFlight: 1}}"), "");
    let (patient, leaver) = (client().await, client().await);
    for client in [&patient, &leaver] {
        client.get("a").await.unwrap();
    }
    cluster.freeze(0);
    let put = |client: &Client, key: &'static str| {
        let client = client.clone();
        tokio::spawn(async move { client.put(key, b"value").await.map(|reply| reply.header.revision) })
    };
    let mut puts = vec![put(&patient, "first")];
    sidecar.expect("policy_decisions_total method=Put", 1);
    let mut waiting = 0;
    let mut queue = |client, key| {
        let call = put(client, key);
        waiting += 1;
        sidecar.expect("calls_delayed_total limit=inFlight", waiting);
        call
    };
    puts.push(queue(&patient, "second"));
    queue(&leaver, "left").abort();
    puts.extend(["third", "fourth"].map(|key| queue(&patient, key)));
    let (path, headers) = ("/etcdserverpb.KV/Put", [("grpc-timeout", "50m")]);
    let expired = patient.call_bytes(path, &headers, &super::range("late", "value")).await.unwrap_err().to_string();
    assert!(expired.contains("the deadline passed while the call waited"), "{expired}");
    sidecar.expect("call_delay_seconds_count", 2);
    // Neither of the two has reached the member, so neither counts as its failure.
    sidecar.expect("requests_total method=Put code=Canceled", 2);

    cluster.thaw(0);
    for (put, revision) in puts.into_iter().zip(2..) {
        assert_eq!(put.await.unwrap().unwrap(), revision);
    }
    assert_eq!(cluster.admin(0, "get --prefix l").ok(), "");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_stampede_is_spread_out_and_holds_up_no_renewal() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, &format!("{ALL}\nlimits: {{perSecond: 2}}"), "");
    let (client, start) = (client().await.with_timeout(Duration::from_secs(900)), Instant::now());
    client.call_bytes("/etcdserverpb.Lease/LeaseGrant", &[], &[number(1, 600), number(2, 7)].concat()).await.unwrap();
    let calls = Vec::from_iter((0..200).map(|_| {
        let client = client.clone();
        tokio::spawn(async move { client.get("a").await.unwrap() })
    }));
    sidecar.expect_that("calls_delayed_total limit=perSecond", |delayed| delayed >= 190.0);
    let mut renewals = client.open("/etcdserverpb.Lease/LeaseKeepAlive", &[], &number(1, 7), false).await.unwrap();
    renewals.next_bytes().await.unwrap();
    let login = client.call_bytes("/etcdserverpb.Auth/Authenticate", &[], &super::range("app", "secret")).await;
    assert!(login.unwrap_err().to_string().contains("authentication is not enabled"));
    let sent = sidecar.metrics().sum("policy_decisions_total method=Range");
    assert!(sent <= 2.0 + 2.0 * start.elapsed().as_secs_f64() && sent < 200.0, "{sent} calls were sent");

    change_policy(&sidecar, ALL);
    for call in calls {
        call.await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_member_that_hangs_holds_up_no_call_to_another() {
    let lab = Lab::new();
    let cluster = lab.cluster(2);
    let sidecar = sidecar_under(&lab, &format!("{ALL}\nlimits: {{inFlight: 1}}"), "");
    let healthy = client().await;
    let hung = Client::connect(&Cluster::address(1)).await.unwrap();
    hung.get("a").await.unwrap();
    cluster.freeze(1);
    for _ in 0..3 {
        let hung = hung.clone();
        tokio::spawn(async move { hung.get("a").await });
    }
    sidecar.expect("calls_delayed_total limit=inFlight", 2);
    for _ in 0..3 {
        healthy.get("a").await.unwrap();
    }
    assert_eq!(sidecar.metrics().sum("calls_delayed_total"), 2.0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_call_that_waits_when_its_member_shuts_down_may_be_sent_again() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, &format!("{ALL}\nlimits: {{perSecond: 1}}"), "");
    let client = client().await;
    let mut calls = Vec::new();
    for _ in 0..30 {
        let client = client.clone();
        calls.push(tokio::spawn(async move { client.put("a", b"b").await }));
    }
    sidecar.expect_that("calls_delayed_total", |delayed| delayed >= 25.0);
    // A member that has not yet taken up the connection would close it with no GOAWAY.
    sidecar.expect_some("requests_total method=Put code=OK");
    cluster.members[0].signal(nix::sys::signal::Signal::SIGTERM);
    let error = calls.pop().unwrap().await.unwrap().unwrap_err();
    assert_eq!(error.downcast_ref::<h2::Error>().unwrap().reason(), Some(h2::Reason::REFUSED_STREAM));
}
