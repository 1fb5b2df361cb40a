//! The admission server, called as the API server calls it.

use base64::Engine;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{annotated, inject, pod, variables};
use crate::lab::{Ca, Lab, Leaf, Process, connect, eventually, sh, spawn, write};

pub(super) const WEBHOOK: &str =
    "etcd-sidecar webhook --image registry.example/sidecar:1 --serving-cert serving.crt --serving-key serving.key";
const URL: &str = "https://127.0.0.1:8443";

fn start(lab: &Lab) -> Process {
    start_with(lab, "")
}

pub(super) fn start_with(lab: &Lab, flags: &str) -> Process {
    lab.ca.issue("serving", Leaf::server(&["127.0.0.1"]));
    let webhook = spawn(&format!("{WEBHOOK} {flags}"));
    webhook.wait_for("listening");
    webhook
}

pub(super) fn review(operation: &str, pod: &Value) -> Value {
    let kind = json!({"group": "", "version": "v1", "kind": "Pod"});
    let request = json!({"uid": "7", "kind": kind, "operation": operation, "namespace": "apps", "object": pod});
    write(
        "review",
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}).to_string(),
    );
    let reply = sh(&format!("curl -fsS --cacert ca.crt --json @review '{URL}/inject?timeout=10s'")).ok();
    let mut reply: Value = serde_json::from_str(&reply).unwrap();
    assert_eq!(reply["apiVersion"], "admission.k8s.io/v1");
    reply["response"].take()
}

pub(super) fn apply(response: &Value, pod: &mut Value) {
    let patch = base64::engine::general_purpose::STANDARD.decode(response["patch"].as_str().unwrap()).unwrap();
    json_patch::patch(pod, &serde_json::from_slice::<json_patch::Patch>(&patch).unwrap()).unwrap();
}

#[test]
fn the_patch_gives_what_inject_gives() {
    let lab = Lab::new();
    let _webhook = start(&lab);
    let mut labelled = annotated(&[("mode", "l4")]);
    labelled["metadata"]["labels"] = json!({"etcd-sidecar/inject": "true"});
    labelled["spec"]["initContainers"] = json!([{"name": "migrate", "fromTheFuture": 1}]);
    // Lists are compared by position, so nothing of these may end up in the containers that take their places.
    let mut crowded = pod();
    let init_container = |name| {
        json!({
            "name": name,
            "command": ["sh"],
            "args": ["-c", "true"],
            "env": vec![json!({"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}); 5],
            "securityContext": {"privileged": true, "capabilities": {"add": ["SYS_ADMIN", "CHOWN", "KILL"]}},
            "volumeMounts": [{"name": "data", "mountPath": "/data", "subPath": name}],
        })
    };
    crowded["spec"]["initContainers"] = json!(["first", "second", "third"].map(init_container));
    crowded["spec"]["volumes"] = json!([{"name": "data", "emptyDir": {}}]);
    for mut pod in [pod(), labelled, crowded] {
        let (response, expected) = (review("CREATE", &pod), inject(&pod));
        assert_eq!([&response["uid"], &response["allowed"]], [&json!("7"), &json!(true)]);
        apply(&response, &mut pod);
        assert_eq!(pod, expected);
    }
}

#[test]
fn updates_and_pods_that_opted_out_or_have_the_sidecar_are_left_alone() {
    let lab = Lab::new();
    let _webhook = start(&lab);
    let (mut opted_out, mut injected) = (annotated(&[("unknown", "")]), inject(&pod()));
    opted_out["metadata"]["labels"] = json!({"etcd-sidecar/inject": "false"});
    injected["spec"]["volumes"][0]["secret"]["secretName"] = json!("another");
    for (operation, pod) in [("UPDATE", pod()), ("CREATE", opted_out), ("CREATE", injected)] {
        assert_eq!(review(operation, &pod), json!({"uid": "7", "allowed": true}));
    }
}

#[test]
fn a_host_network_pod_is_refused_only_if_it_opted_in_itself() {
    let lab = Lab::new();
    let _webhook = start(&lab);
    let mut pod = pod();
    pod["spec"]["hostNetwork"] = json!(true);
    let response = review("CREATE", &pod);
    assert!(response["allowed"] == true && response["patch"].is_null(), "{response}");
    assert!(response["warnings"][0].as_str().unwrap().contains("hostNetwork"));

    pod["metadata"]["labels"] = json!({"etcd-sidecar/inject": "true"});
    let response = review("CREATE", &pod);
    assert_eq!(response["allowed"], false);
    assert!(response["status"]["message"].as_str().unwrap().contains("hostNetwork"));
}

#[test]
fn bad_requests_and_idle_connections_do_not_stop_it() {
    let lab = Lab::new();
    let _webhook = start(&lab);
    write("large", vec![b' '; 5 << 20]);
    write("deep", "[".repeat(100_000));
    for (options, expected) in [
        ("-d nonsense", "400"),
        ("-d {}", "400"),
        ("-d @deep", "400"),
        ("--data-binary @large", "413"),
        ("-X GET", "405"),
    ] {
        let status =
            sh(&format!("curl -sS --cacert ca.crt -o /dev/null -w '%{{http_code}}' {options} {URL}/inject")).ok();
        assert_eq!(status, expected, "{options}");
    }
    for pod in [json!(null), json!([]), json!({"metadata": 1, "spec": {"containers": [1]}})] {
        assert_eq!(review("CREATE", &pod)["allowed"], false, "{pod}");
    }
    let _idle: Vec<_> = (0..530).map(|_| connect("127.0.0.1:8443")).collect();
    assert_eq!(review("CREATE", &pod())["allowed"], true);
}

#[test]
fn the_serving_certificate_is_reloaded_and_a_broken_one_ignored() {
    let lab = Lab::new();
    let webhook = start(&lab);
    let healthy_for = |ca: &str| sh(&format!("curl -fsS --cacert {ca}.crt {URL}/healthz")).result();
    write("serving.key", "broken");
    webhook.wait_for("keeping the last good one");
    healthy_for("ca").unwrap();

    Ca::new("next").issue("serving", Leaf::server(&["127.0.0.1"]));
    eventually(|| healthy_for("next"));
    healthy_for("ca").unwrap_err();
}

#[test]
fn it_answers_for_a_while_after_sigterm_and_exits_with_zero() {
    let lab = Lab::new();
    sh(WEBHOOK).fails_with_one_line(&["--serving-cert", "no such file"]);
    let mut webhook = start(&lab);
    webhook.signal(Signal::SIGTERM);
    webhook.wait_for("draining");
    assert_eq!(review("CREATE", &pod())["allowed"], true);
    assert!(webhook.wait().success());
}

#[test]
fn the_sidecar_moves_behind_a_writer_that_a_later_webhook_adds() {
    let lab = Lab::new();
    let _webhook = start(&lab);
    let mut pod = inject(&annotated(&[("identity-from", "agent"), ("identity-volume", "secrets")]));
    pod["spec"]["initContainers"].as_array_mut().unwrap().push(json!({"name": "agent"}));
    apply(&review("CREATE", &pod), &mut pod);
    assert_eq!(super::names(&pod["spec"]["initContainers"]), ["etcd-sidecar-init", "agent", "etcd-sidecar"]);
}

#[test]
fn a_mesh_proxy_that_a_later_webhook_adds_is_exempted_when_this_one_is_called_again() {
    let lab = Lab::new();
    let _webhook = start(&lab);
    let mut pod = inject(&pod());
    let proxy = json!({"name": "linkerd-proxy", "securityContext": {"runAsUser": 7102}});
    pod["spec"]["containers"].as_array_mut().unwrap().push(proxy);
    apply(&review("CREATE", &pod), &mut pod);
    assert!(variables(&pod, 0).contains(&"EXEMPT_UIDS=7102".to_owned()), "{pod}");
    assert!(review("CREATE", &pod)["patch"].is_null());
}

#[test]
fn a_container_that_a_later_webhook_adds_is_treated_as_if_it_had_been_there_at_first() {
    let lab = Lab::new();
    let _webhook = start(&lab);
    let with = |mut pod: Value, container: &Value| {
        pod["spec"]["containers"].as_array_mut().unwrap().push(container.clone());
        pod
    };
    let app = annotated(&[("app-tls", "terminate")]);
    let proxied = json!({"name": "agent", "env": [{"name": "HTTP_PROXY", "value": "http://proxy.test:3128"}]});
    for container in [&proxied, &json!({"name": "agent"}), &json!({"name": "istio-proxy"})] {
        let mut later = with(inject(&app), container);
        apply(&review("CREATE", &later), &mut later);
        assert_eq!(later, inject(&with(app.clone(), container)));
    }
    let clashing = json!({"name": "agent", "securityContext": {"runAsUser": 2379}});
    assert_eq!(review("CREATE", &with(inject(&app), &clashing))["allowed"], false);

    // What `inject` chose stays.
    for flags in ["--secret other", "--proxy-uid 7", "--default translate=json", "--default http-proxy=other:3128"] {
        assert!(review("CREATE", &with(super::inject_with(flags, &pod()), &proxied))["patch"].is_null(), "{flags}");
    }
}

#[test]
fn a_pod_that_selects_windows_nodes_is_left_alone() {
    let lab = Lab::new();
    let _webhook = start(&lab);
    let mut pod = pod();
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/os": "windows"});
    let response = review("CREATE", &pod);
    assert!(response["allowed"] == true && response["patch"].is_null(), "{response}");
}

#[test]
fn its_metrics_count_each_result() {
    let lab = Lab::new();
    let _webhook = start(&lab);
    for (operation, pod) in [("CREATE", pod()), ("UPDATE", pod()), ("CREATE", annotated(&[("unknown", "")]))] {
        review(operation, &pod);
    }
    sh(&format!("curl -sS --cacert ca.crt -d nonsense {URL}/inject")).ok();
    let metrics = sh(&format!("curl -fsS --cacert ca.crt {URL}/metrics | tee page")).ok();
    for result in ["injected", "skipped", "refused", "invalid"] {
        assert!(metrics.contains(&format!("etcd_sidecar_webhook_reviews_total{{result=\"{result}\"}} 1")), "{metrics}");
    }
    let end = sh(r#"date +%s -d "$(openssl x509 -in serving.crt -noout -enddate | cut -d= -f2)""#).ok();
    assert!(metrics.contains(&format!("webhook_certificate_expiry_timestamp_seconds {end}")), "{metrics}");
    sh("promtool check metrics <page").ok();
}

#[test]
fn bodies_that_never_end_share_one_budget_and_leave_room_for_a_pod() {
    let lab = Lab::new();
    let webhook = start(&lab);
    let before = webhook.peak_bytes();
    let head = "POST /inject HTTP/1.1\r\nHost: a\r\nContent-Length: 4000000\r\n\r\n";
    write("unfinished", head.to_owned() + &" ".repeat(3_900_000));
    sh("for _ in {1..30}; do timeout 4 openssl s_client -quiet -connect 127.0.0.1:8443 <unfinished &>/dev/null & done; sleep 3").ok();
    assert_eq!(review("CREATE", &pod())["allowed"], true);
    assert!(webhook.peak_bytes() < before + (60 << 20), "{before} to {}", webhook.peak_bytes());
}

#[test]
fn a_second_call_keeps_what_the_api_servers_own_plugins_filled_in() {
    let lab = Lab::new();
    let limits = json!({"cpu": "500m", "memory": "256Mi"});
    for flags in ["", "--default 'policy=rules: []' --locked policy"] {
        let _webhook = start_with(&lab, flags);
        let mut pod = annotated(&[("app-ca-path", "/etc/ssl/etcd/ca.crt")]);
        apply(&review("CREATE", &pod), &mut pod);
        pod["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "agent", "image": "agent"}));
        for list in ["initContainers", "containers"] {
            for container in pod["spec"][list].as_array_mut().unwrap() {
                container["resources"]["limits"] = limits.clone();
                container["imagePullPolicy"] = json!("Always");
            }
        }
        apply(&review("CREATE", &pod), &mut pod);
        let added = pod["spec"]["initContainers"].as_array().unwrap();
        assert_eq!(added.len(), 4, "the later container has a copier too");
        for container in added {
            assert_eq!(container["resources"]["limits"], limits, "{container}");
            assert_eq!(container["imagePullPolicy"], "Always", "{container}");
        }
    }
}

#[test]
fn pod_level_resources_grow_to_cover_what_a_limit_range_gives_the_sidecar() {
    let lab = Lab::new();
    let _webhook = start(&lab);
    let mut pod = pod();
    pod["spec"]["resources"] =
        json!({"requests": {"cpu": "0.1", "memory": "1Gi"}, "limits": {"cpu": "150m", "memory": "1Gi"}});
    pod["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "100m", "memory": "64Mi"}});
    let own = pod["spec"]["resources"].clone();
    apply(&review("CREATE", &pod), &mut pod);
    assert_eq!(pod["spec"]["resources"], own);
    for container in pod["spec"]["initContainers"].as_array_mut().unwrap() {
        container["resources"] = json!({"requests": {"cpu": "100m", "memory": "64Mi"}});
    }
    apply(&review("CREATE", &pod), &mut pod);
    let grown = json!({"cpu": "200m", "memory": "1Gi"});
    assert_eq!(pod["spec"]["resources"], json!({"requests": grown, "limits": grown}));
}
