//! A TLS client that works against the member must work against the sidecar.

use crate::app_tls::terminating;
use crate::lab::{ClusterPlan, Lab, sh, write};

const VERSIONS: [&str; 2] = ["-tls1_2", "-tls1_3"];

/// What OpenSSL prints of the handshake, and the reply to one request.
fn s_client(options: &str) -> Result<String, String> {
    let client =
        format!("openssl s_client -connect 10.79.0.10:2379 -CAfile state/app-ca.crt -verify_return_error {options}");
    let output = sh(&format!(r"printf 'GET /version HTTP/1.0\r\n\r\n' | {client} -ign_eof 2>&1")).stdout;
    if output.contains("etcdserver") { Ok(output) } else { Err(output) }
}

#[test]
fn an_sni_that_is_no_host_name_is_served_and_a_name_in_it_still_counts() {
    let lab = Lab::new();
    lab.set_hosts("10.79.0.10 etcd-0.lab wrong.lab");
    let _cluster =
        lab.cluster_with(ClusterPlan { size: 1, names: &["etcd-0.lab", "10.79.0.10"], ..Default::default() });
    let sidecar = terminating(&lab, "");
    for name in ["etcd-0.lab:2379", "10.79.0.10:2379", "10.79.0.10", "[fd79::10]", "https://etcd-0.lab:2379", "a b/é"]
    {
        for version in VERSIONS {
            s_client(&format!("{version} -servername '{name}' -sess_out session")).unwrap();
            assert!(s_client(&format!("{version} -servername '{name}' -sess_in session")).unwrap().contains("Reused,"));
        }
    }
    sidecar.expect("tls_errors_total", 0);
    s_client("-servername wrong.lab:2379").unwrap_err();
    sidecar.expect("tls_errors_total reason=app_name_mismatch", 1);
}

#[test]
fn an_app_that_allows_only_rsa_gets_an_rsa_certificate() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar = terminating(&lab, "");
    assert!(s_client("").unwrap().contains("Server public key is 256 bit"));
    for options in [
        "-tls1_2 -cipher ECDHE-RSA-AES128-GCM-SHA256",
        "-tls1_2 -groups X25519",
        "-tls1_3 -sigalgs rsa_pss_rsae_sha256",
    ] {
        assert!(s_client(options).unwrap().contains("Server public key is 2048 bit"), "{options}");
    }
}

#[test]
fn a_session_is_resumed_only_with_the_same_names_and_keeps_its_user() {
    let lab = Lab::new();
    let _cluster = lab.cluster(2);
    let sidecar = terminating(&lab, "--app-identity=replace");
    for (round, version) in VERSIONS.into_iter().enumerate() {
        s_client(&format!("{version} -cert root.crt -key root.key -sess_out session")).unwrap();
        assert!(s_client(&format!("{version} -sess_in session")).unwrap().contains("Reused,"));
        assert!(s_client(&format!("{version} -sess_in session -connect 10.79.0.11:2379")).unwrap().contains("New,"));
        sidecar.expect("findings_total kind=app_identity_replaced", 2 * (round as u64 + 1));
    }
}

#[test]
fn the_certificate_has_every_name_of_the_members_own() {
    let lab = Lab::new();
    write(
        "names",
        "subjectAltName=IP:10.79.0.10,URI:spiffe://lab/etcd,email:etcd@lab.example\nextendedKeyUsage=serverAuth,clientAuth",
    );
    sh("openssl req -newkey rsa:2048 -nodes -keyout etcd-0.key -subj /O=storage/OU=etcd/CN=etcd-0.lab \
        | openssl x509 -req -CA ca.crt -CAkey ca.key -extfile names -out etcd-0.crt")
    .ok();
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, names: &[], ..Default::default() });
    let _sidecar = terminating(&lab, "");
    // OpenSSL checks the CN, since the certificate has no DNS name.
    write("shown", s_client("-verify_hostname etcd-0.lab -verify_email etcd@lab.example").unwrap());
    let names = |file| sh(&format!("openssl x509 -in {file} -noout -subject -ext subjectAltName")).ok();
    assert_eq!(names("shown"), names("etcd-0.crt"));
}

#[test]
fn an_app_that_offers_both_protocols_gets_http_2_for_grpc_and_for_json() {
    let lab = Lab::new();
    let cluster = lab.cluster_with(ClusterPlan { size: 1, flags: "--enable-grpc-gateway=false", ..Default::default() });
    cluster.admin(0, "put k stored").ok();
    let _sidecar = terminating(&lab, "--translate=json");
    write("range", b"\0\0\0\0\x03\n\x01k");
    let curl = "curl -fsS --http2 --cacert state/app-ca.crt https://10.79.0.10:2379";
    assert!(
        sh(&format!("{curl}/etcdserverpb.KV/Range -H content-type:application/grpc --data-binary @range"))
            .ok()
            .contains("stored")
    );
    assert!(sh(&format!(r#"{curl}/v3/kv/range -d '{{"key":"aw=="}}'"#)).ok().contains("kvs"));
}
