//! How an app that stays on `https://` is given the sidecar's CA.

use serde_json::{Value, json};

use super::{annotated, assert_refused, inject};
use crate::lab::{Lab, eventually, read, sh};

const PATH: &str = "/etc/ssl/etcd/ca.pem";

fn with_mount(volume: &str, mount: Value) -> Value {
    let mut pod = annotated(&[("app-tls", "terminate"), ("app-ca-path", PATH)]);
    pod["spec"]["volumes"] = json!([{"name": "certs", volume: {}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([mount]);
    pod["spec"]["containers"][0]["volumeMounts"][0]["name"] = json!("certs");
    pod
}

#[test]
fn the_bundle_is_laid_over_the_apps_file_wherever_that_is_and_comes_off_again() {
    let _lab = Lab::new();
    let over_file = format!("etcd-sidecar-ca ca.crt {PATH}");
    for (volume, mount, expected) in [
        ("secret", json!({"mountPath": "/etc/ssl/etcd-other"}), ["certs  /etc/ssl/etcd-other", &over_file]),
        ("hostPath", json!({"mountPath": "/etc/ssl"}), ["certs  /etc/ssl", &over_file]),
        (
            "secret",
            json!({"mountPath": PATH, "subPath": "a"}),
            ["certs a /var/run/etcd-sidecar-originals/file", &over_file],
        ),
        (
            "secret",
            json!({"mountPath": "/etc/ssl/etcd/"}),
            ["certs  /var/run/etcd-sidecar-originals/0", "etcd-sidecar-ca overlay-0 /etc/ssl/etcd/"],
        ),
    ] {
        let pod = with_mount(volume, mount);
        let mut injected = inject(&pod);
        let mounts = injected["spec"]["containers"][0]["volumeMounts"].as_array().unwrap().iter();
        let shown: Vec<_> = mounts
            .map(|mount| ["name", "subPath", "mountPath"].map(|key| mount[key].as_str().unwrap_or("")).join(" "))
            .collect();
        assert_eq!(shown, [expected[0], expected[1], "etcd-sidecar-ca  /var/run/etcd-sidecar"]);
        assert_eq!(inject(&injected), injected);

        injected["metadata"]["labels"]["etcd-sidecar/inject"] = json!("false");
        assert_eq!(inject(&injected)["spec"], pod["spec"]);
    }
}

#[test]
fn what_cannot_be_laid_over_is_refused() {
    let _lab = Lab::new();
    assert_refused(&annotated(&[("app-ca-path", PATH)]), &["needs etcd-sidecar/app-tls"]);
    for path in ["ca.pem", "/etc/../ca.pem", "/etc/ssl/", "/a,b"] {
        assert_refused(&annotated(&[("app-tls", "terminate"), ("app-ca-path", path)]), &["absolute path"]);
    }
    let mut nested = with_mount("secret", json!({"mountPath": "/etc/ssl"}));
    nested["spec"]["containers"][0]["volumeMounts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "more", "mountPath": "/etc/ssl/more"}));
    assert_refused(&nested, &["/etc/ssl/more", "/var/run/etcd-sidecar/ca.crt"]);
}

#[test]
fn a_mirror_follows_its_volume_but_for_the_one_file() {
    let lab = Lab::new();
    sh("mkdir -p volume/etcd; echo old >volume/etcd/ca.pem; echo 1 >volume/etcd/password; echo 2 >volume/gone").ok();
    let _sidecar = crate::app_tls::terminating(&lab, "--app-ca-overlays=/run/lab/volume:etcd/ca.pem");
    assert_eq!(read("state/overlay-0/etcd/ca.pem"), read("state/app-ca.crt"));
    assert_eq!(sh("cat state/overlay-0/{etcd/password,gone}").ok(), "1\n2");
    sh("mv volume/gone volume/added").ok();
    eventually(|| sh("ls state/overlay-0 | xargs | grep -x 'added etcd'").result());
}
