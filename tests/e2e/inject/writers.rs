//! Identities that another container, or the kubelet, writes.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{INJECT, annotated, assert_refused, inject, names, variables};
use crate::lab::{Lab, sh, spawn};

fn written_by(name: &str) -> Value {
    let mut pod = annotated(&[("identity-from", name), ("identity-volume", "svid"), ("app-ca-path", "/etc/ca.pem")]);
    pod["spec"]["volumes"] = json!([{"name": "svid", "emptyDir": {}}]);
    pod["spec"]["initContainers"] = json!([{"name": "first"}, {"name": "agent"}, {"name": "migrate"}]);
    pod["spec"]["containers"] = json!([{"name": "helper"}, {"name": "app"}]);
    pod
}

/// The init containers, with `copier` for each that copies a CA file.
fn order(pod: &Value) -> String {
    let name = |name| if str::starts_with(name, "etcd-sidecar-ca-") { "copier" } else { name };
    names(&pod["spec"]["initContainers"]).into_iter().map(name).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_sidecar_that_waits_for_its_writer_holds_the_app_back_with_a_probe() {
    let _lab = Lab::new();
    let pod = inject(&written_by("agent"));
    let sidecar = &pod["spec"]["initContainers"][3];
    assert_eq!(sidecar["startupProbe"]["httpGet"]["path"], "/readyz");
    assert!(sidecar["lifecycle"].is_null());
}

#[test]
fn the_sidecar_starts_after_its_writer_and_nothing_before_it_needs_its_files() {
    let _lab = Lab::new();
    for (writer, expected) in [
        ("agent", "etcd-sidecar-init first agent etcd-sidecar copier migrate copier copier"),
        ("helper", "etcd-sidecar-init first agent migrate helper etcd-sidecar copier"),
    ] {
        let pod = inject(&inject(&written_by(writer)));
        assert_eq!(order(&pod), expected);
        let before = pod["spec"]["initContainers"].as_array().unwrap()[1..].iter();
        for container in before.take_while(|container| container["name"] != "etcd-sidecar") {
            assert!(container["volumeMounts"].is_null(), "{container}");
            assert_eq!(container["restartPolicy"].is_null(), container["name"] != "helper");
        }
        assert_eq!(inject(&pod), pod);
    }
    let once = inject(&written_by("helper"));
    assert_eq!(names(&once["spec"]["containers"]), ["app"]);
    assert!(order(&once).starts_with("etcd-sidecar-init first agent migrate helper etcd-sidecar copier"));
}

#[test]
fn a_writer_that_could_never_write_is_refused_and_a_missing_one_is_warned_of() {
    let _lab = Lab::new();
    assert_refused(&annotated(&[("identity-from", "agent")]), &["needs etcd-sidecar/identity-volume"]);
    assert_refused(&annotated(&[("identity-from", "app"), ("identity-volume", "v")]), &["only container"]);
    let mut pod = written_by("agent");
    pod["spec"]["initContainers"][1]["env"] = json!([{"name": "HTTPS_PROXY", "value": "http://proxy:3128"}]);
    assert_refused(&pod, &["wait for each other", "exempt-uids"]);
    pod["spec"]["initContainers"][1]["securityContext"] = json!({"runAsUser": 100});
    pod["metadata"]["annotations"]["etcd-sidecar/exempt-uids"] = json!("100");
    inject(&pod);

    inject(&annotated(&[("identity-from", "vault-agent-init"), ("identity-volume", "vault-secrets")]));
    assert!(sh(&format!("{INJECT} in.json")).stderr.contains("unless a later webhook adds that container"));
}

#[test]
fn the_sidecar_waits_for_one_file_with_the_key_and_the_chain_and_follows_its_renewal() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let both = [("secret-cert", "both.pem"), ("secret-key", "both.pem")];
    let pod = inject(&annotated(&[("identity-from", "agent"), ("identity-volume", "issued"), both[0], both[1]]));
    let variables = variables(&pod, 1).into_iter().filter(|variable| !variable.starts_with("STATE_DIR"));
    let env: String = variables.map(|variable| format!(" ETCD_SIDECAR_{variable}")).collect();
    sh("mkdir issued; etcd-sidecar init --proxy-uid 7").ok();
    let run = format!("env {} setpriv --reuid 7 etcd-sidecar run", env.replace("/etc/etcd-sidecar/tls", "issued"));

    let mut stopped = spawn(&run);
    assert!(stopped.wait_for("waiting for the identity").contains("ca.crt"));
    stopped.signal(Signal::SIGTERM);
    assert!(stopped.wait().success());

    let sidecar = spawn(&run);
    sh("cp ca.crt issued; cat tls/tls.key >issued/both.pem").ok();
    sidecar.wait_for("both.pem");
    sh("cat tls/tls.crt >>issued/both.pem").ok();
    sidecar.wait_for("listening");
    sh("etcdctl --endpoints $M0 put a b").ok();
    lab.ca.issue("next", crate::lab::Leaf::client("renewed"));
    sh("cat next.key next.crt >issued/both.pem").ok();
    sidecar.wait_for("renewed");
}
