//! The plugin, called as a runtime calls it, and its installer.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{annotated, inject_with};
use crate::lab::{Lab, Leaf, Sidecar, eventually, read, sh, spawn, write};

const INSTALL: &str = "etcd-sidecar cni-install --bin-dir plugins --conf-dir net.d";
/// As `call` passes it on.
const POD: &str = "/proc/self/fd/9";

fn configure(annotations: &Value) -> Value {
    let result = json!({"cniVersion": "0.4.0", "ips": [{"version": "4", "address": "10.79.0.2/24"}]});
    let runtime = json!({"io.kubernetes.cri.pod-annotations": annotations});
    write("config", json!({"cniVersion": "0.4.0", "prevResult": result, "runtimeConfig": runtime}).to_string());
    result
}

/// From a namespace that stands for the node's. Returns the output, as an error if the plugin failed.
fn call(command: &str, namespace: &str) -> Result<Value, Value> {
    let script = format!(
        "exec 9</proc/self/ns/net; CNI_COMMAND={command} CNI_NETNS={namespace} unshare --net etcd-sidecar <config"
    );
    let has_passed = sh(&format!("{script} >answer")).result().is_ok();
    let answer = serde_json::from_str(&read("answer")).unwrap_or_default();
    if has_passed { Ok(answer) } else { Err(answer) }
}

#[test]
fn add_installs_the_policy_that_injection_wrote_and_check_misses_it_when_it_is_gone() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let pod = inject_with("--capture-by cni", &annotated(&[("exclude-cidrs", "10.79.0.200")]));
    let previous = configure(&pod["metadata"]["annotations"]);
    assert_eq!(call("CHECK", POD).unwrap_err()["code"], 100);
    assert_eq!(call("ADD", POD), Ok(previous));
    assert_eq!(call("CHECK", POD), Ok(Value::Null));
    assert!(sh("nft list ruleset").ok().contains("ip daddr 10.79.0.200 return"));

    let sidecar = Sidecar::run_as(2379, "", "--exclude-cidrs 10.79.0.200");
    sh("etcdctl --endpoints $M0 put a b").ok();
    sidecar.expect("requests_total method=Put", 1);
    assert_eq!([call("DEL", POD), call("DEL", "")], [Ok(Value::Null), Ok(Value::Null)]);
    assert!(call("VERSION", "").unwrap()["supportedVersions"].as_array().unwrap().contains(&json!("1.0.0")));
}

#[test]
fn a_pod_that_did_not_opt_in_passes_whatever_else_is_wrong() {
    let _lab = Lab::new();
    for annotations in [json!(null), json!({"etcd-sidecar/mode": "l5"}), json!([1])] {
        let previous = configure(&annotations);
        assert_eq!(call("ADD", "/absent"), Ok(previous));
        assert_eq!(call("CHECK", "/absent"), Ok(Value::Null));
    }
}

#[test]
fn a_forged_policy_and_the_nodes_own_namespace_are_refused() {
    let _lab = Lab::new();
    for (policy, namespace, code, words) in [
        ("{}", "/proc/self/ns/net", 4, "node's own"),
        ("{}", "/dev/null", 4, "CNI_NETNS"),
        ("[", POD, 7, "cni-policy"),
        (r#"{"remove": "true"}"#, POD, 7, "\"remove\" is no flag"),
        (r#"{"proxy-uid": "1 -j ACCEPT"}"#, POD, 7, "proxy-uid"),
        (r#"{"include-cidrs": "10.0.0.0/8\n-j ACCEPT"}"#, POD, 7, "10.0.0.0/8"),
    ] {
        configure(&json!({"etcd-sidecar/cni-policy": policy}));
        let error = call("ADD", namespace).unwrap_err();
        assert!(error["code"] == code && error["msg"].as_str().unwrap().contains(words), "{policy}: {error}");
    }
    assert_eq!(sh("nft list ruleset").ok(), "");
}

#[test]
fn the_installer_waits_for_the_primary_keeps_its_settings_and_puts_itself_back() {
    let _lab = Lab::new();
    sh("mkdir plugins net.d; touch plugins/bridge").ok();
    let mut installer = spawn(INSTALL);
    installer.wait_for("has written nothing");
    sh(&format!("{INSTALL} --check")).fails_with_one_line(&["has written nothing"]);

    let conflist = || serde_json::from_str::<Value>(&read("net.d/10-pods.conflist")).unwrap();
    let primary = |mtu| json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "mtu": mtu}], "unknown": [1.5]});
    for mtu in [1500, 1400] {
        write("net.d/10-pods.conflist", primary(mtu).to_string());
        eventually(|| sh(&format!("{INSTALL} --check")).result());
        let mut edited = conflist();
        assert_eq!(edited["plugins"].as_array_mut().unwrap().pop().unwrap()["type"], "etcd-sidecar");
        assert_eq!(edited, primary(mtu));
    }
    installer.signal(Signal::SIGTERM);
    assert!(installer.wait().success());
    sh(&format!("{INSTALL} --check; CNI_COMMAND=VERSION plugins/etcd-sidecar </dev/null")).ok();

    write("net.d/20-half-written.conflist", r#"{"plugins": [{"type": "etcd-sidecar"}"#);
    sh(&format!("{INSTALL} --remove")).fails_with_one_line(&["20-half-written", "not JSON"]);
    // Running pods are torn down with the plugins that they were set up with.
    sh(&format!("rm net.d/20-*; {INSTALL} --remove; CNI_COMMAND=DEL plugins/etcd-sidecar </dev/null")).ok();
    assert_eq!(conflist(), primary(1400));
}

#[test]
fn only_a_pod_that_opted_in_and_started_without_the_plugin_is_repaired() {
    let _lab = Lab::new();
    sh("mkdir plugins net.d results").ok();
    let record = |pod: &str, policy: Option<&str>, plugin: &str| {
        let config =
            sh(&format!("ip netns add {pod}; echo '{}' | base64 -w0", json!({"plugins": [{"type": plugin}]}))).ok();
        let record = json!({
            "config": config,
            "cniArgs": [["K8S_POD_NAME", pod]],
            "capabilityArgs": {"io.kubernetes.cri.pod-annotations": {"etcd-sidecar/cni-policy": policy}},
            "result": {"interfaces": [{"name": "veth"}, {"name": "eth0", "sandbox": format!("/run/netns/{pod}")}]},
        });
        write(&format!("results/{pod}"), record.to_string());
    };
    record("plain", None, "bridge");
    record("served", Some("{}"), "etcd-sidecar");
    record("forged", Some(r#"{"remove": "true"}"#), "bridge");
    write("results/half-written", "{");
    let installer = spawn(&format!("{INSTALL} --repair-from results"));
    assert!(installer.wait_for("lacks its rules").contains("/forged"));
    record("early", Some(r#"{"etcd-ports": "7777"}"#), "bridge");
    assert!(installer.wait_for("started without the plugin").contains("/early"));
    assert!(sh("ip netns exec early nft list ruleset").ok().contains("7777"));
    assert_eq!(
        sh("nft list ruleset; for pod in plain served forged; do ip netns exec $pod nft list ruleset; done").ok(),
        ""
    );
}

#[test]
fn a_configuration_that_cannot_be_joined_is_named_and_left_as_it_is() {
    let _lab = Lab::new();
    sh("mkdir plugins net.d").ok();
    let installer = spawn(INSTALL);
    for (text, words) in [
        (r#"{"plugins": ["#, "is not JSON"),
        (r#"{"type": "multus"}"#, "no list of plugins"),
        (r#"{"cniVersion": "0.2.0", "plugins": [{"type": "bridge"}]}"#, "the plugin needs 0.3.0"),
        (r#"{"cniVersion": "1.0.0", "plugins": [{"type": "bridge"}]}"#, "not the runtime's folder"),
    ] {
        write("net.d/10-pods.conf", text);
        installer.wait_for(words);
        assert_eq!(read("net.d/10-pods.conf"), text);
        sh(&format!("{INSTALL} --check")).fails_with_one_line(&[words]);
    }
    assert_eq!(sh("ls plugins").ok(), "");
}

#[test]
fn a_stopped_installer_takes_the_plugin_out_only_if_its_daemon_set_is_going() {
    let lab = Lab::new();
    lab.ca.issue("api", Leaf::server(&["127.0.0.1"]));
    sh("mkdir plugins net.d; touch plugins/bridge; account=/var/run/secrets/kubernetes.io/serviceaccount
        mkdir -p $account; cp ca.crt $account; echo system >$account/namespace; echo token >$account/token")
    .ok();
    let api = spawn(
        "python3 -uc \"import http.server as web, ssl
class Api(web.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(self.path[-3:])); self.send_header('Content-Length', 2); self.end_headers(); self.wfile.write(b'{}')
server, tls = web.HTTPServer(('127.0.0.1', 6443), Api), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain('api.crt', 'api.key'); server.socket = tls.wrap_socket(server.socket, server_side=True)
print('ready'); server.serve_forever()\"",
    );
    api.wait_for("ready");
    for (status, stays) in [(200, true), (401, true), (500, true), (403, false), (404, false)] {
        write("net.d/10-pods.conflist", r#"{"cniVersion": "1.0.0", "plugins": [{"type": "bridge"}]}"#);
        let api = "env KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT=6443";
        let mut installer = spawn(&format!("{api} {INSTALL} --daemon-set {status}"));
        installer.wait_for("the plugin is in effect");
        installer.signal(Signal::SIGTERM);
        assert!(installer.wait().success());
        assert_eq!(read("net.d/10-pods.conflist").contains("etcd-sidecar"), stays, "{status}");
    }
}
