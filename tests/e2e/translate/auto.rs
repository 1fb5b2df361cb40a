//! The default: only what the member would refuse is translated.

use serde_json::json;

use super::grpc_only;
use crate::lab::http1::Http1;
use crate::lab::{Cluster, ClusterPlan, Lab, Leaf, sh};

/// The key is `/app/a`.
const PUT: &str = r#"/v3/kv/put -d '{"key":"L2FwcC9h","value":"Yg=="}'"#;

/// Only etcd's own gateway sends this header.
fn is_translated(curl: &str) -> bool {
    !sh(&format!("curl -fsSi {curl}")).ok().to_lowercase().contains("access-control-allow")
}

#[test]
fn json_is_translated_where_the_member_would_refuse_it_however_the_app_connects() {
    for cause in ["none", "auth", "off", "broken"] {
        let lab = Lab::new();
        let server = Leaf::server(&["10.79.0.10"]);
        lab.ca.issue("etcd-0", if cause == "broken" { server.only_server_auth() } else { server });
        let flags = if cause == "off" { "--enable-grpc-gateway=false" } else { "" };
        let cluster = lab.cluster_with(ClusterPlan { size: 1, names: &[], flags, ..ClusterPlan::default() });
        if cause == "auth" {
            cluster.enable_auth();
        }
        let https = "--cacert state/app-ca.crt https://10.79.0.10:2379";
        for url in [
            "$M0",
            "-o /dev/null $M0/version --next -fsSi $M0",
            "--proxy 10.79.0.200:3128 $M0",
            &format!("--http1.1 {https}"),
            &format!("--http2 {https}"),
        ] {
            // A new sidecar each time, which has not asked the member yet.
            let sidecar =
                lab.sidecar_with_state("--app-tls=terminate --http-proxy=10.79.0.200:3128 --endpoints=10.79.0.10");
            for _ in 0..2 {
                assert_eq!(is_translated(&format!("{url}{PUT}")), cause != "none", "{cause}: {url}");
            }
            sidecar.expect("requests_total api=json method=Put code=200", 2);
            assert!(!sidecar.output().contains("gateway_"), "{}", sidecar.output());
            if url == "$M0" {
                assert!(!sh("etcd-sidecar doctor").ok().contains("WARN"));
            }
        }
    }
}

#[tokio::test]
async fn a_kept_connection_is_moved_to_the_gateway_when_auth_is_turned_on() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let mut client = Http1::connect(&Cluster::address(0)).await;
    let put = json!({"key": "L2FwcC9h"});
    assert_eq!(client.post("kv/put", put.clone()).await.0, 200);
    cluster.enable_auth();
    _ = client.send("POST", "/v3/kv/put", put).await;
    sidecar.expect("connections_active", 0);
    assert!(is_translated(&format!("$M0{PUT}")));
    sidecar.expect("findings_total", 0);
}

#[test]
fn v2_reads_v3_data_only_if_that_is_asked_for() {
    let lab = Lab::new();
    let cluster =
        lab.cluster_with(ClusterPlan { flags: "--enable-v2=false --enable-grpc-gateway=false", ..grpc_only() });
    cluster.admin(0, "put /app/a from-v3").ok();
    let sidecar = lab.sidecar("");
    assert_eq!(sh("curl -sS $M0/v2/keys/?recursive=true").ok(), "404 page not found");
    // Nor does it change on a connection that the gateway serves for its JSON calls.
    let after_json = sh(&format!("curl -fsS -o /dev/null $M0{PUT} --next -sS $M0/v2/keys/app/a")).ok();
    assert_eq!(after_json, "404 page not found");
    sidecar.expect("findings_total kind=v2_disabled", 2);
    assert!(sidecar.wait_for("v2_disabled").contains("--translate v2"));
    assert!(sh("etcd-sidecar doctor").fails().contains("--translate v2"));
    drop(sidecar);

    let _sidecar = lab.sidecar("--translate=auto,v2");
    assert_eq!(sh("ETCDCTL_API=2 etcdctl --endpoints $M0 get /app/a").ok(), "b");
    sh("etcd-sidecar run --translate none,v2").fails_with_one_line(&["cannot be combined"]);
}

#[test]
#[ignore = "needs etcd's v2 store: `make test` runs it where there is one"]
fn a_real_v2_store_is_not_hidden_even_at_a_member_that_does_not_serve_it() {
    let lab = Lab::new();
    let flags = "--enable-grpc-gateway=false --enable-v2=#";
    let cluster = lab.cluster_with(ClusterPlan { size: 2, flags, ..ClusterPlan::default() });
    cluster.admin(0, "put /app/a from-v3").ok();
    let sidecar = lab.sidecar("");
    // The JSON call brings the connection to the gateway, which must pass the v2 write on.
    sh(&format!("curl -fsS $M1{PUT} --next -fsS -X PUT $M1/v2/keys/app/a -d value=from-v2")).ok();
    assert!(sh("curl -fsS $M1/v2/keys/app/a").ok().contains("from-v2"));
    assert_eq!(sh("curl -sS $M0/v2/keys/app/a").ok(), "404 page not found");
    sidecar.expect("findings_total kind=v2_disabled", 1);
}

#[tokio::test]
async fn json_stays_translated_after_a_test_of_the_member_got_no_answer() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    let sidecar = lab.sidecar("--connect-timeout=1s");
    let mut client = Http1::connect(&Cluster::address(0)).await;
    let put = json!({"key": "L2FwcC9h"});
    assert_eq!(client.post("kv/put", put.clone()).await.0, 200);

    // The app's connection goes on working, while the test, which is repeated after 30 s, cannot connect.
    let refuse = "INPUT -i hosts -p tcp --syn -j REJECT --reject-with tcp-reset";
    lab.outside(|| sh(&format!("iptables -A {refuse}")).ok());
    tokio::time::sleep(std::time::Duration::from_secs(30)).await;
    for _ in 0..10 {
        assert_eq!(client.post("kv/put", put.clone()).await.0, 200);
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    lab.outside(|| sh(&format!("iptables -D {refuse}")).ok());
    assert!(is_translated(&format!("$M0{PUT}")));
    sidecar.expect("requests_total api=json method=Put code=200", 12);
}
