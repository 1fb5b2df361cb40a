//! Identity files as OpenSSL and people make them.

use crate::lab::{ClusterPlan, Lab, http_get, sh, write};

/// Signs `tls/tls.key` with no extensions, which with OpenSSL 3.0 makes X.509 v1.
const SIGN: &str = "openssl req -new -key tls/tls.key -subj /CN=app | openssl x509 -req -CA ca.crt -CAkey ca.key -days 1 -out tls/tls.crt";

#[track_caller]
fn assert_works(lab: &Lab, what: &str, flags: &str) {
    sh("chmod -R a+rX tls").ok();
    let _sidecar = lab.sidecar(flags);
    assert!(http_get("10.79.0.10:2379", "/version").expect(what).contains("etcdserver"));
}

#[test]
fn every_kind_of_key_that_go_takes_works() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    for (generate, label) in [
        ("genrsa -traditional 2048", "RSA PRIVATE KEY"),
        ("genrsa 2048", "BEGIN PRIVATE KEY"),
        ("ecparam -genkey -name prime256v1", "EC PARAMETERS"),
        ("ecparam -genkey -noout -name secp384r1", "EC PRIVATE KEY"),
        ("ecparam -genkey -noout -name secp521r1", "EC PRIVATE KEY"),
        ("genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-521", "BEGIN PRIVATE KEY"),
        ("genpkey -algorithm ed25519", "BEGIN PRIVATE KEY"),
    ] {
        sh(&format!("openssl {generate} >tls/tls.key; grep '{label}' tls/tls.key; {SIGN}")).ok();
        assert_works(&lab, generate, "");
    }
}

#[test]
fn a_version_1_certificate_works() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let v1 = "openssl x509 -in tls/tls.crt -noout -text | grep 'Version: 1'";
    // From 3.2 on, OpenSSL makes v1 only on request.
    sh(&format!("{SIGN}; {v1} || openssl req -x509v1 -key tls/tls.key -subj /CN=app -CA ca.crt -CAkey ca.key -out tls/tls.crt; {v1}")).ok();
    assert_works(&lab, "v1", "");
}

#[test]
fn chains_bundles_and_combined_files_work() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    sh("new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1'
        $new -subj /CN=unrelated -keyout unrelated.key -out unrelated.crt
        $new -subj /CN=middle -CA ca.crt -CAkey ca.key -keyout middle.key -out middle.crt
        leaf=\"$new -CA middle.crt -CAkey middle.key -addext basicConstraints=CA:FALSE\"
        $leaf -subj /CN=app -keyout tls/tls.key -out leaf.crt
        $leaf -subj /CN=member -addext subjectAltName=IP:10.79.0.10 -keyout etcd-0.key -out etcd-0.crt
        cat middle.crt >>etcd-0.crt
        { openssl x509 -in unrelated.crt -text; openssl x509 -in ca.crt -trustout -addtrust serverAuth; } | sed 's/$/\\r/' >tls/ca.crt")
    .ok();
    for (what, make, flags) in [
        ("a chain", "cat leaf.crt middle.crt >tls/tls.crt", ""),
        ("a chain from the root down", "cat ca.crt middle.crt leaf.crt >tls/tls.crt", ""),
        (
            "one file out of PKCS#12",
            "openssl pkcs12 -export -in leaf.crt -inkey tls/tls.key -certfile middle.crt -passout pass: | openssl pkcs12 -nodes -passin pass: >tls/all.pem",
            "--cert=tls/all.pem --key=tls/all.pem",
        ),
    ] {
        sh(make).ok();
        assert_works(&lab, what, flags);
    }
}

#[test]
fn a_self_signed_server_in_the_bundle_is_trusted_for_its_name_and_dates() {
    let lab = Lab::new();
    let self_signed = |ip: &str| {
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-521 -nodes -keyout etcd-0.key";
        let extensions = format!("-addext basicConstraints=critical,CA:TRUE -addext subjectAltName=IP:{ip}");
        sh(&format!("openssl req -x509 {key} -days 1 -subj /CN=etcd {extensions} -out etcd-0.crt")).ok();
    };
    let fails_as = |reason: &str| {
        let sidecar = lab.sidecar("");
        http_get("10.79.0.10:2379", "/version").unwrap_err();
        sidecar.expect(&format!("tls_errors_total reason={reason}"), 1);
    };
    self_signed("10.79.0.10");
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, names: &[], ..ClusterPlan::default() });
    fails_as("server_untrusted");
    sh("cat etcd-0.crt >>tls/ca.crt").ok();
    assert_works(&lab, "self-signed", "");

    self_signed("10.79.0.11");
    sh("cat etcd-0.crt >>tls/ca.crt").ok();
    fails_as("server_name_mismatch");
    lab.ca.issue("etcd-0", crate::lab::Leaf::server(&["10.79.0.10"]).valid_for_days(-1));
    sh("cp etcd-0.crt tls/ca.crt").ok();
    fails_as("server_expired");
}

#[test]
fn what_cannot_work_is_refused_with_the_file_the_cause_and_the_fix() {
    let _lab = Lab::new();
    write("empty", "");
    sh("openssl pkey -in tls/tls.key -aes128 -passout pass:x >pkcs8.enc
        openssl ec -in tls/tls.key -aes128 -passout pass:x >sec1.enc
        openssl req -x509 -newkey rsa:1024 -nodes -subj /CN=weak -keyout weak.key -out weak.crt
        openssl req -new -key tls/tls.key -subj /CN=app >request.csr
        openssl x509 -in tls/tls.crt -outform der >binary.der
        base64 tls/tls.crt >twice.b64; head -n 4 tls/tls.crt >half.crt; mkfifo pipe")
    .ok();
    for (flags, words) in [
        ("--key pkcs8.enc", ["pkcs8.enc", "encrypted", "openssl pkey"]),
        ("--key sec1.enc", ["sec1.enc", "encrypted", "openssl pkey"]),
        ("--key ca.key", ["ca.key", "does not match", "tls.crt"]),
        ("--cert tls/tls.key --key tls/tls.crt", ["--cert", "private key", "swapped"]),
        ("--key tls/tls.crt", ["--key", "CERTIFICATE", "swapped"]),
        ("--cacert tls/tls.crt --cert ca.crt", ["--key", "does not match", "swapped"]),
        ("--cacert empty", ["--cacert \"empty\"", "is empty", "Secret"]),
        ("--cacert pipe", ["--cacert \"pipe\"", "is empty", "Secret"]),
        ("--cert weak.crt --key weak.key", ["weak.key", "RSA-1024", "2048"]),
        ("--cert request.csr", ["request.csr", "CERTIFICATE REQUEST", "signed"]),
        ("--cert binary.der", ["binary.der", "DER", "openssl x509"]),
        ("--cert twice.b64", ["twice.b64", "base64-encoded", "base64 -d"]),
        ("--cert half.crt", ["half.crt", "cut off", "again"]),
        ("--cacert /dev/zero", ["/dev/zero", "1 MiB", "PEM"]),
    ] {
        sh(&format!("etcd-sidecar run {flags}")).fails_with_one_line(&words);
    }
}

#[test]
fn a_certificate_in_the_bundle_that_is_no_ca_cannot_sign_for_others() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    sh("new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -addext basicConstraints=CA:FALSE'
        $new -subj /CN=pinned -keyout pinned.key -out tls/ca.crt
        $new -subj /CN=minted -addext subjectAltName=IP:10.79.0.10 -CA tls/ca.crt -CAkey pinned.key -keyout etcd-0.key -out etcd-0.crt")
    .ok();
    let sidecar = lab.sidecar("");
    http_get("10.79.0.10:2379", "/version").unwrap_err();
    sidecar.expect("tls_errors_total reason=server_untrusted", 1);
}
