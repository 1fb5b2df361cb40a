//! Several identities in one pod, none at all, and one that cannot be renewed.

use crate::lab::{Ca, ClusterPlan, Lab, Leaf, Process, eventually, http_get, sh, spawn};

const OTHER: &str = "10.79.0.200:2379";

/// A cluster of one, with `other.crt` and these flags.
fn other_cluster(lab: &Lab, flags: &str) -> Process {
    let etcd = lab.outside(|| {
        spawn(&format!(
            "etcd --name other --data-dir data-other --logger zap --listen-client-urls https://{OTHER} \
             --advertise-client-urls https://{OTHER} --cert-file other.crt --key-file other.key --bcrypt-cost 4 {flags}"
        ))
    });
    etcd.wait_for("serving client traffic");
    etcd
}

fn second_ca() -> Ca {
    let ca = Ca::new("second");
    sh("mkdir events; cp second.crt events/ca.crt").ok();
    ca.issue("events/tls", Leaf::client("root"));
    ca
}

#[test]
fn each_cluster_is_shown_its_own_identity_which_rotates_by_itself() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    let ca = second_ca();
    ca.issue("other", Leaf::server(&["10.79.0.200"]));
    let other = other_cluster(&lab, "--client-cert-auth --trusted-ca-file second.crt");
    sh("install -d -o 2379 state").ok();
    let sidecar = lab.sidecar("--extra-identities=events/ --app-tls=terminate --state-dir=state");
    let at_other = |command: &str| sh(&format!("etcdctl --endpoints http://{OTHER} {command}"));
    for command in ["user add root:x", "role add root", "user grant-role root root", "auth enable", "put /any a"] {
        at_other(command).ok();
        sh("etcdctl --endpoints $M0 put /app/a b").ok();
    }
    sh(&format!("etcdctl --endpoints https://{OTHER} --cacert state/app-ca.crt get /any")).ok();
    assert!(sh("etcdctl --endpoints $M0 put /any a").fails().contains("permission denied"));
    sidecar.expect("tls_errors_total", 0);
    sidecar.expect("requests_total member=other method=Put code=OK", 1);
    assert_eq!(other.output().matches("remote error").count(), 1, "{}", other.output());

    let report = sh("etcd-sidecar doctor --verbose").stdout;
    assert!(
        report.lines().filter(|line| line.starts_with("FAIL")).all(|line| line.contains("permission_denied")),
        "{report}"
    );
    for words in
        ["events user", "the etcd user \"root\"", "the etcd user \"app\"", "trusted both ways with the identity events"]
    {
        assert!(report.contains(words), "{words}: {report}");
    }

    ca.issue("events/tls", Leaf::client("nobody").valid_for_days(3));
    sidecar.expect("identity_reloads_total identity=events result=ok", 1);
    sidecar.expect("identity_reloads_total result=ok", 1);
    assert!(at_other("put /any a").fails().contains("permission denied"));
    let expiry =
        |labels: &str| sidecar.metrics().sum(&format!("certificate_expiry_timestamp_seconds role=client{labels}"));
    let (extra, both) = (expiry(" identity=events"), expiry(""));
    assert_eq!(((both - 2.0 * extra) / 86_400.0).round(), 27.0);
    sidecar.expect("certificate_info role=client identity=events", 1);
    assert!(!sidecar.metrics().0.contains("identity=\"\""));
}

#[test]
fn one_clusters_list_does_not_vouch_for_a_server_of_another_ca() {
    let lab = Lab::new();
    let plan = ClusterPlan {
        size: 1,
        advertise: "https://10.79.0.200:2379,https://claimed.lab:2379",
        ..ClusterPlan::default()
    };
    let _cluster = lab.cluster_with(plan);
    second_ca().issue("other", Leaf::server(&["claimed.lab"]));
    let _other = other_cluster(&lab, "");
    let sidecar = lab.sidecar("--extra-identities=events --endpoints=10.79.0.10:2379");
    sh("etcdctl --endpoints $M0 get a").ok();
    sidecar.expect_some("member_info member=etcd-0");
    http_get(OTHER, "/version").unwrap_err();
    sidecar.expect("tls_errors_total reason=server_name_mismatch", 1);

    // It does for one of its own CA.
    lab.ca.issue("other", Leaf::server(&["claimed.lab"]));
    http_get(OTHER, "/version").unwrap();
}

#[test]
fn another_identitys_ca_cannot_take_over_an_address() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(1);
    let ca = second_ca();
    let sidecar = lab.sidecar("--extra-identities=events");
    http_get("10.79.0.10:2379", "/version").unwrap();
    ca.issue("etcd-0", Leaf::server(&["10.79.0.10"]));
    cluster.replace_with_stranger(0, &[]);
    http_get("10.79.0.10:2379", "/version").unwrap_err();
    assert!(sidecar.wait_for("other_cluster").contains("now leads to one of the identity events"));
}

#[test]
fn a_member_that_two_identities_trust_is_refused_unless_they_are_one_user() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.enable_auth();
    sh("mkdir spare; cp ca.crt spare; cp root.crt spare/tls.crt; cp root.key spare/tls.key").ok();
    let sidecar = lab.sidecar("--extra-identities=spare");
    http_get("10.79.0.10:2379", "/version").unwrap_err();
    sidecar.expect("tls_errors_total reason=identity_shadowed", 1);
    let report = sh("etcd-sidecar doctor").fails();
    assert!(report.contains("is trusted by the default identity and by the identity spare"), "{report}");

    lab.ca.issue("spare/tls", Leaf::client("app"));
    eventually(|| sh("etcdctl --endpoints $M0 --command-timeout 500ms put /app/a b").result());

    drop(sidecar);
    sh("etcd-sidecar run --extra-identities a/x,b/x").fails_with_one_line(&["a name of its own"]);
    sh("etcd-sidecar run --extra-identities missing").fails_with_one_line(&["--extra-identities", "missing/ca.crt"]);
}

#[test]
fn with_no_client_certificate_a_password_is_enough_and_a_member_that_wants_one_says_so() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    lab.ca.issue("other", Leaf::server(&["10.79.0.200"]));
    let _other = other_cluster(&lab, "");
    sh("rm tls/tls.*").ok();
    sh("etcd-sidecar run").fails_with_one_line(&["no such file", "--no-client-cert"]);

    let sidecar = lab.sidecar("--no-client-cert");
    for command in
        ["user add root:x", "role add root", "user grant-role root root", "auth enable", "--user root:x put a b"]
    {
        sh(&format!("etcdctl --endpoints http://{OTHER} {command}")).ok();
    }
    assert!(sh("etcd-sidecar doctor --verbose").ok().contains("there is no client certificate"));
    assert_eq!(sidecar.metrics().series("certificate_expiry_timestamp_seconds role=client"), [""; 0]);

    http_get("10.79.0.10:2379", "/version").unwrap_err();
    assert!(sidecar.wait_for("client_cert_rejected").contains("in place of --no-client-cert"));
}

#[test]
fn a_sub_path_mount_of_a_file_or_a_folder_is_named() {
    let lab = Lab::new();
    for mount in [
        "mount --bind tls/tls.key tls/tls.key",
        "mkdir -p ..2026_01/in; cp tls/* ..2026_01/in; mount --bind ..2026_01/in tls",
    ] {
        lab.sidecar("").expect("findings_total kind=subpath_mount", 0);
        sh(mount).ok();
        assert!(lab.sidecar("").wait_for("subpath_mount").contains("tls/tls."));
        assert!(sh("etcd-sidecar doctor").fails().contains("WARN subpath_mount"));
        sh("umount tls/tls.key || umount tls").ok();
    }
}
