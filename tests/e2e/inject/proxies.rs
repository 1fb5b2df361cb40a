//! Proxy variables whose values are known only once the pod starts.

use serde_json::{Value, json};

use super::{INJECT, inject, inject_with, pod};
use crate::lab::{Lab, Sidecar, read, sh};

fn with_variables(env: Value, env_from: Value) -> Value {
    let mut pod = pod();
    pod["spec"]["containers"][0]["env"] = env;
    pod["spec"]["containers"][0]["envFrom"] = env_from;
    pod
}

/// What an added container is told about the app's proxies, a line for each variable.
fn passed_on(pod: &Value, container: usize) -> Vec<String> {
    let container = &pod["spec"]["initContainers"][container];
    assert!(container["envFrom"].is_null());
    let describe = |variable: &Value| {
        let name =
            variable["name"].as_str()?.strip_prefix("ETCD_SIDECAR_APP_").filter(|name| *name != "PROXIES_FILE")?;
        let Some((kind, source)) = variable["valueFrom"].as_object().and_then(|from| from.iter().next()) else {
            return Some(format!("{name} {}", variable["value"].as_str()?));
        };
        assert_eq!(source["optional"] == true, kind != "fieldRef", "{variable}");
        let words = ["name", "key", "fieldPath"].into_iter().filter_map(|field| source[field].as_str());
        Some(format!("{name} {kind} {}", words.collect::<Vec<_>>().join("/")))
    };
    container["env"].as_array().unwrap().iter().filter_map(describe).collect()
}

#[test]
fn only_the_keys_that_become_proxy_variables_are_passed_on() {
    let _lab = Lab::new();
    let mut pod = with_variables(
        json!([
            {"name": "ALL_PROXY", "valueFrom": {"secretKeyRef": {"name": "corp", "key": "url"}}},
            {"name": "https_proxy", "value": ""},
        ]),
        json!([
            {"configMapRef": {"name": "egress"}},
            {"secretRef": {"name": "short"}, "prefix": "HTTP_"},
            {"secretRef": {"name": "database"}, "prefix": "DB_"},
        ]),
    );
    let injected = inject(&pod);
    let expected = [
        "PROXY_0_ALL_PROXY secretKeyRef corp/url",
        "PROXY_1_HTTP_PROXY configMapKeyRef egress/HTTP_PROXY",
        "PROXY_2_HTTP_PROXY secretKeyRef short/PROXY",
        "PROXY_3_http_proxy configMapKeyRef egress/http_proxy",
        "PROXY_4_HTTPS_PROXY configMapKeyRef egress/HTTPS_PROXY",
        "PROXY_5_all_proxy configMapKeyRef egress/all_proxy",
        "PROXY_6_GRPC_PROXY configMapKeyRef egress/GRPC_PROXY",
        "PROXY_7_grpc_proxy configMapKeyRef egress/grpc_proxy",
    ];
    assert_eq!([passed_on(&injected, 0), passed_on(&injected, 1)], [expected, expected]);
    assert_eq!(sh(&format!("{INJECT} in.json")).stderr, "");
    assert_eq!(inject(&injected), injected);
    assert_eq!(passed_on(&inject_with("--capture-by cni", &pod), 0), expected);

    pod["metadata"]["annotations"] = json!({"etcd-sidecar/http-proxy": "http://proxy:3128"});
    assert!(passed_on(&inject(&pod), 1).is_empty());
}

#[test]
fn references_to_other_variables_are_followed_but_not_to_credentials() {
    let _lab = Lab::new();
    let pod = with_variables(
        json!([
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}},
            {"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "corp", "key": "password"}}},
            {"name": "HTTP_PROXY", "value": "http://me:$(PASSWORD)@$(NODE):$(SQUID_PORT)"},
            {"name": "HTTPS_PROXY", "value": "$(HTTP_PROXY)"},
        ]),
        json!([{"configMapRef": {"name": "squid"}, "prefix": "SQUID_"}]),
    );
    let expected = [
        "VALUE_0 fieldRef status.hostIP",
        "VALUE_1 configMapKeyRef squid/PORT",
        "PROXY_2_HTTP_PROXY http://$(ETCD_SIDECAR_APP_VALUE_0):$(ETCD_SIDECAR_APP_VALUE_1)",
        "PROXY_3_HTTP_PROXY http://$(ETCD_SIDECAR_APP_VALUE_0):$(SQUID_PORT)",
    ];
    assert_eq!(passed_on(&inject(&pod), 0), expected);

    let doubling = vec![json!({"name": "HTTP_PROXY", "value": "$(HTTP_PROXY)$(HTTP_PROXY)"}); 100];
    inject(&with_variables(doubling.into(), Value::Null));
    assert!(sh(&format!("{INJECT} in.json")).stderr.contains("too many other variables"));
}

#[test]
fn init_run_and_doctor_capture_what_they_can_and_name_the_rest() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let env = |proxy: &str| {
        let variables = [
            &format!("0_HTTP_PROXY=http://me:hunter2@{proxy}"),
            "1_http_proxy=",
            "2_HTTPS_PROXY='http://$(ETCD_SIDECAR_APP_VALUE_9):3128'",
            "3_ALL_PROXY=socks5://me:hunter2@10.79.0.200:1080",
            "4_grpc_proxy=http://me:hunter2@10.79.0.200:2379",
        ];
        let variables = variables.map(|variable| format!("ETCD_SIDECAR_APP_PROXY_{variable}")).join(" ");
        format!("env ETCD_SIDECAR_APP_PROXIES_FILE=app-proxies {variables}")
    };
    let assert_warns = |output: &str| {
        let warned = output.split("the proxy in the app's ").skip(1).filter_map(|rest| rest.split(' ').next());
        assert_eq!(warned.collect::<Vec<_>>(), ["ALL_PROXY", "grpc_proxy"], "{output}");
        assert!(!output.contains("hunter2"), "{output}");
    };
    // Nothing listens at the proxy's address, so the call works only if the sidecar takes it.
    let (first, call) = (env("10.79.0.200:3128"), "curl -fsS --proxy http://10.79.0.200:3128 $M0/version");
    assert_warns(&sh(&format!("{first} etcd-sidecar init 2>&1")).ok());
    assert_eq!(read("app-proxies"), "http://10.79.0.200:3128\n");
    let sidecar = Sidecar::run_as(2379, &first, "");
    sh(call).ok();
    assert_warns(&sidecar.output());
    assert_warns(&sh(&format!("{first} etcd-sidecar doctor")).stderr);
    drop(sidecar);

    let restarted = Sidecar::run_as(2379, &env("10.79.0.200:8080"), "");
    restarted.wait_for("HTTP_PROXY has changed to 10.79.0.200:8080");
    assert!(restarted.get("/readyz").contains(" 200 ") && !restarted.output().contains("capture_flags_differ"));
    sh(call).ok();
}
