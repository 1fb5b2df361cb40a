//! Defaults for all pods, and what a pod's platform changes.

use serde_json::{Value, json};

use super::{INJECT, annotated, assert_refused, inject, inject_with, names, pod, variables};
use crate::lab::{Lab, sh};

fn sidecar(pod: &Value) -> &Value {
    pod["spec"]["initContainers"].as_array().unwrap().iter().find(|added| added["name"] == "etcd-sidecar").unwrap()
}

#[test]
fn a_default_holds_until_a_pod_says_otherwise() {
    let _lab = Lab::new();
    let defaults = "--default translate=json --default no-rewrite=true --default ca-configmap=trust";
    assert_eq!(
        variables(&inject_with(defaults, &pod()), 1)[1..],
        ["CACERT=/etc/etcd-sidecar/trust/ca.crt", "NO_REWRITE=true", "TRANSLATE=json"]
    );
    let own = inject_with(defaults, &annotated(&[("translate", ""), ("no-rewrite", "false"), ("ca-secret", "mine")]));
    assert_eq!(variables(&own, 1)[1..], ["CACERT=/etc/etcd-sidecar/trust/ca.crt"]);
    assert_eq!(own["spec"]["volumes"][1]["secret"]["secretName"], "mine");
    let templated = inject_with(defaults, &annotated(&[("ca-secret", "")]));
    assert_eq!(templated["spec"]["volumes"][1]["configMap"]["name"], "trust");
    sh(&format!("{INJECT} --default mode=l5 in.json")).fails_with_one_line(&["--default", "l7, l4"]);
}

#[test]
fn an_injected_sidecar_gives_its_fixes_as_annotations() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    assert!(sidecar(&inject(&pod()))["env"].to_string().contains("ETCD_SIDECAR_INJECTED"));
    let in_pod = "env ETCD_SIDECAR_INJECTED=true";
    sh(&format!("{in_pod} etcd-sidecar run --cacert absent")).fails_with_one_line(&["etcd-sidecar/secret-cacert"]);
    sh("etcd-sidecar init").ok();
    let sidecar = crate::lab::Sidecar::run_as(2379, in_pod, "");
    sh("curl -sS --cacert ca.crt https://10.79.0.10:2379/health").fails();
    for told in [sidecar.wait_for("app_uses_own_tls"), sh(&format!("{in_pod} etcd-sidecar doctor")).stdout] {
        assert!(told.contains("annotation etcd-sidecar/app-ca-path") && !told.contains("--app-tls"), "{told}");
    }
}

#[test]
fn an_identity_that_cannot_be_mounted_is_refused() {
    let _lab = Lab::new();
    assert_refused(&annotated(&[("identity-volume", "csi")]), &["\"csi\"", "no such volume"]);
    assert_refused(&annotated(&[("identity-volume", "csi"), ("secret", "a")]), &["both set"]);
    assert_refused(&annotated(&[("ca-configmap", "a"), ("ca-secret", "b")]), &["ca-secret", "ca-configmap is set too"]);
    assert_refused(&annotated(&[("extra-secrets", "a,../b")]), &["extra-secrets", "../b"]);
}

#[test]
fn a_pod_with_its_own_resources_gets_no_requests_and_a_guaranteed_one_a_warning() {
    let _lab = Lab::new();
    let (mut shared, mut guaranteed) = (pod(), pod());
    shared["spec"]["resources"] = json!({"limits": {"memory": "64Mi"}});
    assert_eq!(
        sidecar(&inject_with("--default cpu-request=1 --default memory-limit=1Gi", &shared))["resources"],
        json!({})
    );

    guaranteed["spec"]["containers"][0]["resources"] = json!({"limits": {"cpu": "1", "memory": "1Gi"}});
    inject(&guaranteed);
    assert!(sh(&format!("{INJECT} in.json")).stderr.contains("no longer Guaranteed"));
    assert_eq!(sh(&format!("{INJECT} --default cpu-limit=50m --default memory-limit=32Mi in.json")).stderr, "");
}

#[test]
fn a_policy_that_allows_less_than_it_seems_to_gets_a_warning() {
    let _lab = Lab::new();
    inject(&annotated(&[("policy", "rules: [{allow: Maintenance.Snapshot, prefix: /app/}]")]));
    let warnings = sh(&format!("{INJECT} in.json")).stderr;
    assert!(warnings.contains("etcd-sidecar/policy: line 1") && warnings.contains("Snapshot"), "{warnings}");
}

#[test]
fn the_uid_is_left_out_with_no_capture_and_is_in_openshifts_range() {
    let _lab = Lab::new();
    let listening = inject(&annotated(&[("capture", "false"), ("endpoints", "etcd")]));
    assert!(sidecar(&listening)["securityContext"]["runAsUser"].is_null());

    let mut pod = pod();
    pod["metadata"]["annotations"] = json!({"openshift.io/scc": "restricted-v2"});
    pod["spec"]["securityContext"] = json!({"fsGroup": 1_000_680_000});
    let pod = inject_with("--capture-by cni", &pod);
    assert_eq!(names(&pod["spec"]["initContainers"]), ["etcd-sidecar"]);
    assert_eq!(sidecar(&pod)["securityContext"]["runAsUser"], 1_000_680_001);
    assert_eq!(pod["metadata"]["annotations"]["etcd-sidecar/cni-policy"], r#"{"proxy-uid":"1000680001"}"#);
}

#[test]
fn a_meshs_proxy_is_exempted_beside_the_uids_that_the_pod_names() {
    let _lab = Lab::new();
    let mut pod = annotated(&[("exempt-uids", "7")]);
    pod["spec"]["initContainers"] = json!([{"name": "istio-proxy", "restartPolicy": "Always"}]);
    assert_eq!(variables(&inject(&pod), 0)[1..], ["EXEMPT_UIDS=7,1337"]);
    let annotations = &inject_with("--capture-by cni", &pod)["metadata"]["annotations"];
    assert!(annotations["etcd-sidecar/cni-policy"].as_str().unwrap().contains(r#""exempt-uids":"7,1337""#));

    pod["spec"]["securityContext"] = json!({"runAsUser": 1000});
    assert_eq!(variables(&inject(&pod), 0)[1..], ["EXEMPT_UIDS=7"]);
    assert!(sh(&format!("{INJECT} in.json")).stderr.contains("uid 1000 of the mesh's proxy is not exempted"));
}

#[test]
fn beside_istio_root_stays_captured_and_the_probes_need_no_proxy() {
    let _lab = Lab::new();
    let mut pod = annotated(&[("admin", "9000")]);
    pod["metadata"]["labels"] = json!({"istio.io/dataplane-mode": "ambient"});
    let proxy = json!({"name": "istio-proxy", "securityContext": {"runAsUser": 0, "runAsGroup": 1337}});
    pod["spec"]["containers"].as_array_mut().unwrap().push(proxy);
    let pod = inject_with("--capture-by cni", &pod);
    let policy = &pod["metadata"]["annotations"]["etcd-sidecar/cni-policy"];
    assert_eq!(policy, r#"{"exempt-marks":"0x539/0xfff","proxy-uid":"2379"}"#);
    let probe = &pod["spec"]["initContainers"][0]["readinessProbe"];
    assert!(probe["httpGet"].is_null());
    assert_eq!(probe["exec"]["command"], json!(["etcd-sidecar", "probe", "9000", "/readyz"]));
}
