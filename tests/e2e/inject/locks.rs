//! `--locked` and `--namespaces`. The chart's admission policy is tested in tests/kubernetes/admission.

use serde_json::{Value, json};

use super::webhook::{WEBHOOK, apply, review, start_with};
use super::{INJECT, annotated, inject_with, names, pod, variables};
use crate::lab::{Lab, sh, write};

const LOCKED: &str = "--default 'policy=rules: []' --locked policy";
const OWNER: &str = "the platform locks policy";

#[track_caller]
fn assert_refused_with(flags: &str, object: &Value, words: &[&str]) {
    write("in.json", object.to_string());
    sh(&format!("{INJECT} {flags} in.json")).fails_with_one_line(words);
}

#[track_caller]
fn assert_denied(pod: &Value, words: &str) {
    let response = review("CREATE", pod);
    assert!(response["status"]["message"].as_str().is_some_and(|message| message.contains(words)), "{response}");
    assert_eq!(response["allowed"], false);
}

/// A plain pod with this JSON merge patch.
fn with(patch: Value) -> Value {
    let mut pod = pod();
    json_patch::merge(&mut pod, &patch);
    pod
}

#[test]
fn a_pod_may_repeat_a_locked_default_but_not_change_or_cancel_it() {
    let _lab = Lab::new();
    let flags = "--default translate=json --locked translate --locked ktls,secret,app-tls";
    let same = annotated(&[("translate", "json"), ("ktls", ""), ("secret", "etcd-client-tls"), ("exempt-uids", "7")]);
    assert!(variables(&inject_with(flags, &same), 1).contains(&"TRANSLATE=json".to_owned()));
    for (name, value, lock) in [
        ("translate", "none", "translate"),
        ("translate", "", "translate"),
        ("ktls", "off", "ktls"),
        ("identity-volume", "own", "secret"),
        ("app-ca-path", "/ca.crt", "app-tls"),
    ] {
        assert_refused_with(flags, &annotated(&[(name, value)]), &[name, &format!("the platform locks {lock},")]);
    }
    assert_refused_with("--locked polcy", &pod(), &["--locked", "unknown"]);
    assert_refused_with("--locked policy", &pod(), &["there is none"]);
}

#[test]
fn a_locked_policy_fixes_what_narrows_capture_or_changes_the_identity() {
    let _lab = Lab::new();
    let ordinary = inject_with(LOCKED, &annotated(&[("log-format", "json"), ("memory-limit", "64Mi")]));
    assert_eq!(ordinary["metadata"]["annotations"]["etcd-sidecar/policy"], "rules: []");
    assert_eq!(inject_with(LOCKED, &ordinary), ordinary);
    for (name, value) in [
        ("policy", "mode: audit\nrules: []"),
        ("policy-configmap", "mine"),
        ("capture", "false"),
        ("capture-uids", "7"),
        ("etcd-ports", "9"),
        ("exclude-cidrs", "0.0.0.0/0"),
        ("exempt-marks", "1"),
        ("exempt-uids", "1000"),
        ("http-proxy", ""),
        ("include-cidrs", "192.0.2.1"),
        ("secret", "other"),
        ("extra-secrets", "other"),
        ("identity-from", "app"),
        ("identity-volume", "own"),
    ] {
        assert_refused_with(LOCKED, &annotated(&[(name, value)]), &[&format!("\"etcd-sidecar/{name}\""), OWNER]);
    }
    assert_refused_with(LOCKED, &annotated(&[("mode", "l4")]), &["l7"]);
}

#[test]
fn under_a_locked_policy_only_the_sidecar_has_the_identity() {
    let _lab = Lab::new();
    let flags = format!("{LOCKED} --default extra-secrets=events");
    for secret in ["etcd-client-tls", "events", "unrelated"] {
        let key = json!({"secretKeyRef": {"name": secret, "key": "tls.key"}});
        for spec in [
            json!({"volumes": [{"name": "v", "secret": {"secretName": secret}}]}),
            json!({"volumes": [{"name": "v", "projected": {"sources": [{"secret": {"name": secret}}]}}]}),
            json!({"containers": [{"name": "app", "envFrom": [{"secretRef": {"name": secret}}]}]}),
            json!({"initContainers": [{"name": "first", "env": [{"name": "KEY", "valueFrom": key}]}]}),
        ] {
            for label in ["true", "false"] {
                let pod = with(json!({"metadata": {"labels": {"etcd-sidecar/inject": label}}, "spec": spec}));
                match secret {
                    "unrelated" => _ = inject_with(&flags, &pod),
                    _ => assert_refused_with(&flags, &pod, &[secret, OWNER]),
                }
            }
        }
    }
    let mounting =
        |name: &str, volume: &str| json!({"name": name, "volumeMounts": [{"name": volume, "mountPath": "/t"}]});
    let borrower = with(json!({"spec": {"containers": [mounting("app", "etcd-sidecar-tls")]}}));
    assert_refused_with(LOCKED, &borrower, &["etcd-sidecar-tls"]);

    let written = format!("{LOCKED} --default identity-volume=svid --default identity-from=writer");
    let volumes = json!([{"name": "svid", "emptyDir": {}}]);
    let mut pod = with(json!({"spec": {"volumes": volumes, "initContainers": [mounting("writer", "svid")]}}));
    inject_with(&written, &pod);
    pod["spec"]["containers"][0] = mounting("app", "svid");
    assert_refused_with(&written, &pod, &["\"app\" mounts volume \"svid\"", OWNER]);
}

#[test]
fn under_a_locked_policy_no_container_can_escape_capture() {
    let _lab = Lab::new();
    for (context, words) in [
        (json!({"runAsUser": 2379}), "uid 2379"),
        (json!({"privileged": true}), "privileged"),
        (json!({"capabilities": {"add": ["CHOWN", "NET_ADMIN"]}}), "NET_ADMIN"),
        (json!({"capabilities": {"add": ["cap_net_admin"]}}), "NET_ADMIN"),
        (json!({"capabilities": {"add": ["ALL"]}}), "ALL"),
    ] {
        let pod = with(json!({"spec": {"initContainers": [{"name": "first", "securityContext": context}]}}));
        assert_refused_with(LOCKED, &pod, &["\"first\"", words]);
    }
    for field in ["shareProcessNamespace", "hostPID"] {
        assert_refused_with(LOCKED, &with(json!({"spec": {field: true}})), &[field, OWNER]);
    }

    let meshed = with(json!({
        "metadata": {"labels": {"istio.io/dataplane-mode": "ambient"}},
        "spec": {"containers": [{"name": "istio-proxy", "securityContext": {"runAsUser": 1000}}]},
    }));
    assert_eq!(variables(&inject_with(LOCKED, &meshed), 0), ["PROXY_UID=2379"]);
    let allowed = inject_with(&format!("{LOCKED} --default exempt-uids=1337"), &meshed);
    assert_eq!(variables(&allowed, 0), ["PROXY_UID=2379", "EXEMPT_UIDS=1337"]);
}

#[test]
fn under_a_lock_the_webhook_takes_no_sidecar_on_trust() {
    let lab = Lab::new();
    let _webhook = start_with(&lab, LOCKED);
    let genuine = inject_with(LOCKED, &pod());
    assert!(review("CREATE", &genuine)["patch"].is_null());

    for (flags, words) in [
        ("", "another policy"),
        ("--default policy-configmap=mine", "another policy"),
        ("--default 'policy=rules: []' --default exempt-uids=1000", "another exempt-uids"),
        ("--default 'policy=rules: []' --proxy-uid 7", "another uid"),
        ("--default 'policy=rules: []' --secret other", "another secret"),
    ] {
        assert_denied(&inject_with(flags, &pod()), words);
    }
    for (field, value) in [("image", json!("mine")), ("command", json!(["sh"]))] {
        let mut edited = genuine.clone();
        edited["spec"]["initContainers"][1][field] = value;
        assert_denied(&edited, &format!("another {field}"));
    }
    // Other webhooks make such changes too, so they are undone and not refused.
    let mut edited = genuine.clone();
    let sidecar = &mut edited["spec"]["initContainers"][1];
    sidecar["lifecycle"] = json!({"postStart": {"exec": {"command": ["etcd-sidecar", "run"]}}});
    sidecar["envFrom"] = json!([{"configMapRef": {"name": "mine"}}]);
    sidecar["securityContext"]["privileged"] = json!(true);
    apply(&review("CREATE", &edited), &mut edited);
    assert_eq!(edited, genuine);

    // A namespace's label lets such a pod through with no injection.
    let mut on_the_node = genuine.clone();
    on_the_node["spec"]["hostNetwork"] = json!(true);
    assert_denied(&on_the_node, "is not injected");
    let volumes = json!([{"name": "v", "secret": {"secretName": "etcd-client-tls"}}]);
    assert_denied(&with(json!({"spec": {"hostNetwork": true, "volumes": volumes}})), "etcd-client-tls");
    assert_eq!(review("CREATE", &with(json!({"spec": {"hostNetwork": true}})))["allowed"], true);
}

#[test]
fn a_namespace_has_its_own_defaults_image_and_capture_and_adds_to_the_locks() {
    let lab = Lab::new();
    let defaults = json!({"policy-configmap": "keys", "threads": 2});
    let own = json!({"defaults": defaults, "locked": ["threads"], "image": "next:2", "captureBy": "cni"});
    let webhook = start_with(&lab, &format!("{LOCKED} --default ktls=off --namespaces '{}'", json!({"apps": own})));
    let mut injected = pod();
    apply(&review("CREATE", &injected), &mut injected);
    assert_eq!(names(&injected["spec"]["initContainers"]), ["etcd-sidecar"]);
    assert_eq!(injected["spec"]["initContainers"][0]["image"], "next:2");
    assert_eq!(variables(&injected, 0)[1..], ["KTLS=off", "POLICY=/etc/etcd-sidecar-policy/policy.yaml", "THREADS=2"]);
    assert!(injected["spec"]["volumes"].as_array().unwrap().iter().any(|volume| volume["configMap"]["name"] == "keys"));
    assert_denied(&annotated(&[("threads", "3")]), "locks threads");
    assert_denied(&annotated(&[("exempt-uids", "3")]), OWNER);
    drop(webhook);

    let _webhook = start_with(&lab, &format!("--namespaces '{}'", json!({"others": own})));
    let mut injected = annotated(&[("threads", "3")]);
    let expected = inject_with("", &injected);
    apply(&review("CREATE", &injected), &mut injected);
    assert_eq!(injected, expected);

    for (own, words) in [
        (json!({"locked": ["policy"]}), "there is none"),
        (json!({"defaults": {"threads": 0}}), "default \"threads\""),
        (json!({"lock": []}), "unknown field"),
    ] {
        sh(&format!("{WEBHOOK} --namespaces '{}'", json!({"apps": own}))).fails_with_one_line(&[words]);
    }
}
