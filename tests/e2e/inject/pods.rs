//! What a pod is given, and which pods are refused.

use serde_json::json;

use super::{INJECT, annotated, assert_refused, inject, inject_with, names, pod, variables};
use crate::lab::{Lab, Sidecar, sh};

#[test]
fn the_added_containers_go_first_and_the_sidecar_alone_mounts_the_secret() {
    let _lab = Lab::new();
    let mut pod = annotated(&[("secret", "bitnami"), ("secret-cert", "cert.pem"), ("secret-key", "key.pem")]);
    pod["spec"]["initContainers"] = json!([{"name": "migrate"}]);
    let spec = &inject(&pod)["spec"];
    assert_eq!(names(&spec["initContainers"]), ["etcd-sidecar-init", "etcd-sidecar", "migrate"]);
    assert_eq!(spec["containers"], pod["spec"]["containers"]);

    let (init, sidecar, secret) =
        (&spec["initContainers"][0], &spec["initContainers"][1], &spec["volumes"][0]["secret"]);
    assert_eq!(names(&init["volumeMounts"]), ["etcd-sidecar-state", "etcd-sidecar-no-token"]);
    assert_eq!(names(&sidecar["volumeMounts"]), names(&spec["volumes"]));
    assert_eq!(sidecar["restartPolicy"], "Always");
    assert_eq!(
        sidecar["lifecycle"]["postStart"]["exec"]["command"],
        json!(["etcd-sidecar", "probe", "15380", "/readyz"])
    );
    assert!(names(&sidecar["env"]).contains(&"ETCD_SIDECAR_EXIT_UNLESS_READY"));
    assert_eq!(sidecar["resources"], json!({"requests": {"cpu": "50m", "memory": "32Mi"}}));
    assert_eq!(secret["secretName"], "bitnami");
    let files = [("ca.crt", "ca.crt"), ("cert.pem", "tls.crt"), ("key.pem", "tls.key")];
    assert_eq!(secret["items"], json!(files.map(|(key, path)| json!({"key": key, "path": path}))));
}

#[test]
fn init_and_run_work_with_the_variables_that_annotations_become() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let pod = inject(&annotated(&[
        ("etcd-ports", "2379,\n 4001"),
        ("include-cidrs", "10.79.0.0/16"),
        ("exclude-cidrs", "10.79.0.200"),
        ("capture-local", "true"),
        ("http-proxy", "http://10.79.0.200:3128"),
        ("endpoints", "https://10.79.0.10:2379"),
        ("server-name", "10.79.0.100"),
        ("listen", "127.0.0.1:12379"),
        ("mode", "l4"),
        ("ktls", "off"),
    ]));
    let env = |container| format!("env ETCD_SIDECAR_{}", variables(&pod, container).join(" ETCD_SIDECAR_"));
    let rules = sh(&format!("{} etcd-sidecar init; nft list ruleset", env(0))).ok();
    for rule in ["daddr 10.79.0.0/16 tcp dport 4001", "daddr 10.79.0.200 return", "dport 3128"] {
        assert!(rules.contains(rule), "{rule} is not in {rules}");
    }
    assert!(!rules.contains("type local"), "{rules}");

    sh("install -d -o 2379 state").ok();
    let sidecar = Sidecar::run_as(2379, &env(1), "--state-dir state");
    sh("etcdctl --endpoints $M0 put a b; etcdctl --endpoints http://127.0.0.1:12379 get a").ok();
    sidecar.expect("connections_total", 2);
    sidecar.expect("requests_total", 0);
    sidecar.wait_for("--ktls off");
}

#[test]
fn with_no_capture_there_is_a_listener_and_no_init_container() {
    let _lab = Lab::new();
    let mut pod = annotated(&[("capture", "false"), ("endpoints", "etcd")]);
    pod["spec"]["containers"][0]["env"] = json!([{"name": "HTTP_PROXY", "value": "http://proxy:3128"}]);
    pod["spec"]["securityContext"] = json!({"runAsUser": 2379});
    let pod = inject(&pod);
    assert_eq!(names(&pod["spec"]["initContainers"]), ["etcd-sidecar"]);
    assert_eq!(variables(&pod, 0)[1..], ["ENDPOINTS=etcd", "LISTEN=127.0.0.1:2379", "NO_CAPTURE=true"]);
}

#[test]
fn injecting_again_follows_the_annotations() {
    let _lab = Lab::new();
    let changed = annotated(&[("capture", "false"), ("endpoints", "etcd")]);
    let mut injected = inject(&pod());
    injected["metadata"]["annotations"] = changed["metadata"]["annotations"].clone();
    assert_eq!(inject(&injected), inject(&changed));
}

#[test]
fn opting_out_takes_an_earlier_injection_out() {
    let _lab = Lab::new();
    let mut pod = pod();
    pod["spec"]["volumes"] = json!([{"name": "own", "emptyDir": {}}]);
    let mut injected = inject(&pod);
    for pod in [&mut pod, &mut injected] {
        pod["metadata"]["labels"]["etcd-sidecar/inject"] = json!("false");
    }
    assert_eq!(inject(&injected), pod);
}

#[test]
fn literal_proxy_variables_are_captured_or_warned_of() {
    let _lab = Lab::new();
    let mut pod = pod();
    pod["spec"]["initContainers"] =
        json!([{"name": "migrate", "env": [{"name": "https_proxy", "value": "10.0.0.9:8080"}]}]);
    pod["spec"]["containers"][0]["env"] = json!([
        {"name": "HTTP_PROXY", "value": "http://$(USER):hunter2@proxy.corp:3128/"},
        {"name": "HTTPS_PROXY", "value": "http://proxy.corp:3128"},
        {"name": "NO_PROXY", "value": "localhost"},
        {"name": "all_proxy", "value": ""},
        {"name": "http_proxy", "value": "$(HTTP_PROXY)"},
        {"name": "https_proxy", "valueFrom": {"fileKeyRef": {"volumeName": "settings", "path": "env", "key": "url"}}},
        {"name": "ALL_PROXY", "value": "socks5://user:hunter2@proxy:1080"},
    ]);
    let injected = inject(&pod);
    for container in [0, 1] {
        assert_eq!(variables(&injected, container)[1..], ["HTTP_PROXY=http://10.0.0.9:8080,http://proxy.corp:3128"]);
    }
    let warnings = sh(&format!("{INJECT} in.json")).stderr;
    let warned: Vec<_> = warnings.split("the proxy in ").skip(1).filter_map(|rest| rest.split(' ').next()).collect();
    assert_eq!(warned, ["https_proxy", "ALL_PROXY"]);
    assert!(!warnings.contains("hunter2"));

    pod["metadata"]["annotations"] = json!({"etcd-sidecar/http-proxy": ""});
    assert_eq!(variables(&inject(&pod), 0), ["PROXY_UID=2379"]);
}

#[test]
fn annotation_text_stays_one_value_and_is_not_expanded() {
    let _lab = Lab::new();
    let injected = inject(&annotated(&[("endpoints", "$(HOME):2379")]));
    assert_eq!(variables(&injected, 1)[1..], ["ENDPOINTS=$$(HOME):2379"]);
    assert_refused(&annotated(&[("endpoints", "etcd --admin=1")]), &["etcd-sidecar/endpoints"]);
    assert_refused(&annotated(&[("secret", "a\n  hostPath: /")]), &["etcd-sidecar/secret"]);
}

#[test]
fn a_low_limit_lowers_the_default_request() {
    let _lab = Lab::new();
    let pod = inject(&annotated(&[("cpu-limit", "0.02"), ("memory-request", "1000M"), ("memory-limit", "1Gi")]));
    let expected = json!({"requests": {"cpu": "0.02", "memory": "1000M"}, "limits": {"cpu": "0.02", "memory": "1Gi"}});
    assert_eq!(pod["spec"]["initContainers"][1]["resources"], expected);
}

#[test]
fn bad_and_unknown_annotations_are_refused() {
    let _lab = Lab::new();
    for (annotations, words) in [
        (&[("image", "mine")][..], &["Pod \"web\"", "etcd-sidecar/image", "unknown", "server-name"][..]),
        (&[("proxy-uid", "1")], &["unknown"]),
        (&[("watch", "true")], &["unknown"]),
        (&[("inject", "true")], &["label"]),
        (&[("capture", "no")], &["\"true\" or \"false\""]),
        (&[("capture", "false")], &["etcd-sidecar/endpoints"]),
        (&[("etcd-ports", "2379,70000")], &["70000", "1 to 65535"]),
        (&[("etcd-ports", "15379")], &["15379", "would not start"]),
        (&[("exclude-cidrs", "10.0.0.0/33")], &["10.0.0.0/33"]),
        (&[("listen", "0.0.0.0:2379"), ("endpoints", "etcd")], &["loopback"]),
        (&[("listen", "127.0.0.1:15380"), ("endpoints", "etcd")], &["15380", "admin"]),
        (&[("mode", "l5")], &["l7, l4"]),
        (&[("secret-key", "../key")], &["secret-key"]),
        (&[("memory-limit", "64MB")], &["64MB", "quantity"]),
        (&[("memory-request", "64m")], &["64m", "thousandths"]),
        (&[("cpu-request", "2"), ("cpu-limit", "1500m")], &["above the limit"]),
    ] {
        assert_refused(&annotated(annotations), words);
    }
}

#[test]
fn pods_that_cannot_hold_the_sidecar_are_refused() {
    let _lab = Lab::new();
    for (section, field, value, words) in [
        ("spec", "hostNetwork", json!(true), &["hostNetwork", "etcd-sidecar/inject"][..]),
        ("spec", "os", json!({"name": "windows"}), &["Linux"]),
        ("spec", "securityContext", json!({"runAsUser": 2379}), &["\"app\"", "uid 2379"]),
        ("spec", "initContainers", json!([{"name": "a", "securityContext": {"runAsUser": 2379}}]), &["\"a\"", "uid"]),
        ("spec", "containers", json!([{"name": "a", "ports": [{"containerPort": 15380}]}]), &["\"a\"", "port 15380"]),
        ("spec", "containers", json!([{"name": "a", "ports": [{"containerPort": 15378}]}]), &["port 15378"]),
        ("spec", "containers", json!([{"name": "etcd-sidecar"}]), &["container named"]),
        ("spec", "containers", json!([{"volumeMounts": [{"name": "etcd-sidecar-tls"}]}]), &["sidecar alone"]),
        ("spec", "volumes", json!({"name": "a"}), &["spec.volumes", "list"]),
        ("metadata", "labels", json!(["a"]), &["metadata.labels", "mapping"]),
        ("metadata", "labels", json!({"etcd-sidecar/inject": false}), &["in quotes"]),
        ("metadata", "annotations", json!({"etcd-sidecar/etcd-ports": 2379}), &["in quotes"]),
    ] {
        let mut pod = pod();
        pod[section][field] = value;
        assert_refused(&pod, words);
    }
}

#[test]
fn another_proxy_uid_ends_a_clash() {
    let _lab = Lab::new();
    let mut pod = pod();
    pod["spec"]["securityContext"] = json!({"runAsUser": 2379});
    let pod = inject_with("--proxy-uid 7 --secret mine", &pod);
    assert_eq!(variables(&pod, 0), ["PROXY_UID=7"]);
    assert_eq!(pod["spec"]["initContainers"][1]["securityContext"]["runAsUser"], 7);
    assert_eq!(pod["spec"]["volumes"][0]["secret"]["secretName"], "mine");
}

#[test]
fn a_policy_is_mounted_in_the_sidecar_alone_and_a_bad_one_refuses_the_pod() {
    let _lab = Lab::new();
    let pod = inject(&annotated(&[("policy", "rules: []"), ("access-log", "true")]));
    assert_eq!(
        variables(&pod, 1)[1..],
        ["ACCESS_LOG=-", "POLICY=/etc/etcd-sidecar-policy/policy.yaml", "FIRST_POLICY=rules: []"]
    );
    let volume = |pod: &serde_json::Value| pod["spec"]["volumes"].as_array().unwrap().last().unwrap().clone();
    let source = &volume(&pod)["downwardAPI"]["items"][0]["fieldRef"]["fieldPath"];
    assert_eq!(source, "metadata.annotations['etcd-sidecar/policy']");
    assert!(names(&pod["spec"]["initContainers"][1]["volumeMounts"]).contains(&"etcd-sidecar-policy"));
    assert_eq!(pod["spec"]["containers"][0]["volumeMounts"], json!(null));
    assert_eq!(volume(&inject(&annotated(&[("policy-configmap", "keys")])))["configMap"]["name"], "keys");

    assert_refused(&annotated(&[("policy", "rules:\n- allow: leese")]), &["etcd-sidecar/policy", "line 2", "`lease`"]);
    assert_refused(&annotated(&[("policy", "rules: []"), ("mode", "l4")]), &["l7"]);
    assert_refused(&annotated(&[("policy", "rules: []"), ("policy-configmap", "keys")]), &["policy is set too"]);
    assert_refused(&annotated(&[("policy", "")]), &["it is empty"]);
    assert_refused(&annotated(&[("policy-configmap", "")]), &["the name of a ConfigMap"]);
    assert_refused(&annotated(&[("access-log", "/var/log/calls")]), &["etcd-sidecar/access-log"]);
}
