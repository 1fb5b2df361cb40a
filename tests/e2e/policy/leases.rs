//! Revoking a lease deletes its keys, so it needs the right to change each of them.

use serde_json::json;

use super::{change_policy, client, is_denied, logged, number, sidecar_under};
use crate::lab::http1::Http1;
use crate::lab::{Cluster, Lab, sh};

const POLICY: &str = "rules: [{allow: [write, lease], prefix: /app/mine/}]";
const REVOKE: &str = "/etcdserverpb.Lease/LeaseRevoke";

/// Another client makes it.
fn lease_of(cluster: &Cluster, keys: &[&str]) -> u64 {
    let id = cluster.admin(0, "lease grant 600").ok().split(' ').nth(1).unwrap().to_owned();
    for key in keys {
        cluster.admin(0, &format!("put --lease {id} {key} value")).ok();
    }
    u64::from_str_radix(&id, 16).unwrap()
}

fn keys(cluster: &Cluster) -> String {
    Vec::from_iter(cluster.admin(0, "get --prefix / --keys-only").ok().split_whitespace()).join(" ")
}

#[tokio::test]
async fn a_revoke_is_judged_by_its_leases_keys_over_grpc_and_json() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = sidecar_under(&lab, &format!("{POLICY}\nlimits: {{inFlight: 1}}"), "");
    let client = client().await;
    let mut http = Http1::connect(&Cluster::address(0)).await;
    let shared = lease_of(&cluster, &["/app/mine/a", "/patroni/leader"]);

    let denial = client.call_bytes(REVOKE, &[], &number(1, shared)).await;
    assert!(is_denied(&denial) && !denial.unwrap_err().to_string().contains("patroni"));
    for path in ["lease/revoke", "kv/lease/revoke"] {
        let (status, reply) = http.post(path, json!({"ID": shared.to_string()})).await;
        assert!(status == 403 && !reply.to_string().contains("patroni"), "{reply}");
    }
    assert_eq!(logged("/patroni/leader")[0]["verdict"], "denied");
    sidecar.expect("policy_decisions_total verdict=denied", 3);

    let own = lease_of(&cluster, &["/app/mine/b", "/app/mine/c"]);
    client.call_bytes(REVOKE, &[], &number(1, own)).await.unwrap();
    let again = client.call_bytes(REVOKE, &[], &number(1, own)).await.unwrap_err();
    assert!(again.to_string().contains("requested lease not found"), "{again}");
    let own = lease_of(&cluster, &["/app/mine/d"]);
    assert_eq!(http.post("lease/revoke", json!({"ID": own.to_string()})).await.0, 200);
    assert_eq!(keys(&cluster), "/app/mine/a /patroni/leader");

    // Neither an audit nor a policy for all keys asks etcd.
    let lookups = || cluster.metric(0, "grpc_server_started_total.*LeaseTimeToLive");
    let before = lookups();
    for policy in [&format!("mode: audit\n{POLICY}"), "rules: [{allow: [write, lease], prefix: ''}]"] {
        change_policy(&sidecar, policy);
        client.call_bytes(REVOKE, &[], &number(1, lease_of(&cluster, &["/other"]))).await.unwrap();
    }
    assert!(before > 0.0 && lookups() == before);
}

#[test]
fn a_leases_keys_are_asked_for_as_the_apps_own_user() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    let _sidecar = sidecar_under(&lab, "rules: [{allow: [write, lease], prefix: /roots/}]", "");
    let revoke = |user: &str, lease: u64| sh(&format!("etcdctl --endpoints $M0 {user} lease revoke {lease:x}"));
    // The certificate's user may neither read nor write these keys.
    let lease = lease_of(&cluster, &["/roots/a"]);
    revoke("", lease).fails();
    revoke("--user root:secret", lease).ok();
    assert!(revoke("--user root:secret", lease_of(&cluster, &["/other"])).fails().contains("the policy denies"));
    assert_eq!(keys(&cluster), "/other");
}

#[tokio::test]
async fn a_revoke_whose_keys_cannot_be_learnt_is_not_sent_and_may_be_tried_again() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let _sidecar = sidecar_under(&lab, POLICY, "");
    let client = client().await;
    client.member_list().await.unwrap();
    let revoke = number(1, lease_of(&cluster, &["/app/mine/a"]));

    let rule = "OUTPUT -d 10.79.0.10 -p tcp --syn -j REJECT --reject-with tcp-reset";
    sh(&format!("iptables -I {rule}")).ok();
    let failure = client.call_bytes(REVOKE, &[], &revoke).await.unwrap_err().to_string();
    assert!(failure.contains(r#""grpc-status": "14""#) && failure.contains("the lease's keys"), "{failure}");
    assert_eq!(keys(&cluster), "/app/mine/a");

    sh(&format!("iptables -D {rule}")).ok();
    client.call_bytes(REVOKE, &[], &revoke).await.unwrap();
    assert_eq!(keys(&cluster), "");
}
