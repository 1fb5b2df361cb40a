//! How an app that stays on `https://` is given the sidecar's CA.

use serde_json::{Value, json};

use super::{annotated, assert_refused, inject, names, variables};
use crate::app_tls::terminating;
use crate::lab::{Ca, Lab, eventually, read, sh, write};

const PATH: &str = "/etc/ssl/etcd/ca.pem";

fn with_mount(volume: &str, mount: Value) -> Value {
    let mut pod = annotated(&[("app-ca-path", PATH)]);
    pod["spec"]["volumes"] = json!([{"name": "certs", volume: {}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([mount]);
    pod["spec"]["containers"][0]["volumeMounts"][0]["name"] = json!("certs");
    pod
}

#[test]
fn the_bundle_is_laid_over_the_apps_file_wherever_that_is_and_comes_off_again() {
    let _lab = Lab::new();
    let over_file = format!("etcd-sidecar-ca apps/file-0.crt {PATH}");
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
fn the_apps_file_is_followed_in_a_volume_and_copied_where_the_sidecar_may_not_read_it() {
    let _lab = Lab::new();
    let (folder, file) = (json!({"mountPath": "/etc/ssl/etcd"}), json!({"mountPath": PATH, "subPath": "a"}));
    let overlay = "OVERLAYS=/var/run/etcd-sidecar-originals/0:ca.pem";
    let followed = |path: &str| format!("BUNDLES=file-0:/var/run/etcd-sidecar-originals/file-0{path}");
    for (kind, source, mount, flag, is_copied) in [
        ("configMap", json!({"defaultMode": 0o644}), &folder, overlay, false),
        ("secret", json!({"defaultMode": 0o400}), &folder, overlay, true),
        ("projected", json!({"sources": [{"secret": {"items": [{"mode": 0o640}]}}]}), &folder, overlay, true),
        ("csi", json!({}), &folder, overlay, true),
        ("secret", json!({}), &file, &followed(""), false),
        ("hostPath", json!({}), &json!({"mountPath": PATH}), &followed(""), true),
        ("emptyDir", json!({}), &file, &followed("/a"), true),
        ("persistentVolumeClaim", json!({}), &json!({"mountPath": "/etc"}), &followed("/ssl/etcd/ca.pem"), true),
        ("secret", json!({}), &json!({"mountPath": "/elsewhere"}), "BUNDLES=file-0", true),
    ] {
        let mut pod = with_mount(kind, mount.clone());
        pod["spec"]["volumes"][0][kind] = source;
        let mut injected = inject(&pod);
        let flags = variables(&injected, 1);
        assert!(flags.contains(&format!("APP_CA_{flag}")), "{kind}: {flags:?}");
        assert_eq!(flags.contains(&"APP_CA_COPIER=true".to_owned()), is_copied, "{kind}");
        assert_eq!(names(&injected["spec"]["initContainers"]).contains(&"etcd-sidecar-ca-0"), is_copied, "{kind}");
        assert_eq!(inject(&injected), injected);
        injected["metadata"]["labels"]["etcd-sidecar/inject"] = json!("false");
        assert_eq!(inject(&injected)["spec"], pod["spec"]);
    }
}

#[test]
fn each_container_has_its_own_copy_made_as_its_own_user_after_the_file_is_written() {
    let _lab = Lab::new();
    let mut pod = with_mount("emptyDir", json!({"mountPath": "/etc/ssl/etcd"}));
    let mounts = pod["spec"]["containers"][0]["volumeMounts"].clone();
    pod["spec"]["initContainers"] =
        json!([{"name": "writer", "volumeMounts": mounts}, {"name": "reader", "volumeMounts": mounts}]);
    pod["spec"]["containers"][0]["envFrom"] = json!([{"secretRef": {"name": "passwords"}}]);
    let proxy = json!({"name": "istio-proxy", "image": "mesh", "securityContext": {"runAsUser": 1337}});
    pod["spec"]["containers"].as_array_mut().unwrap().push(proxy.clone());
    let injected = inject(&pod);
    let added = &injected["spec"]["initContainers"];
    assert_eq!(names(added)[2..], ["writer", "etcd-sidecar-ca-0", "reader", "etcd-sidecar-ca-1", "etcd-sidecar-ca-2"]);
    assert!(!added[2].to_string().contains(PATH), "the writer can write the file");
    assert!(added[5]["envFrom"].is_null());
    assert_eq!([&added[6]["image"], &added[6]["securityContext"]], [&proxy["image"], &proxy["securityContext"]]);
    let command = ["/var/run/etcd-sidecar/bin/etcd-sidecar", "copy-ca", PATH, "/var/run/etcd-sidecar/apps/file-2.crt"];
    assert_eq!(added[6]["command"], json!(command));
    assert!(variables(&injected, 0).contains(&"EXEMPT_UIDS=1337".to_owned()));
}

#[test]
fn what_cannot_be_laid_over_is_refused() {
    let _lab = Lab::new();
    assert_refused(&annotated(&[("app-ca-path", PATH), ("app-tls", "pass")]), &["etcd-sidecar/app-tls is pass"]);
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

/// Waits until a bundle has the local CA and just these of the lab's CAs.
#[track_caller]
fn assert_trusts(bundle: &str, expected: &[&str]) {
    eventually(|| {
        let text = read(bundle);
        let holds = expected.iter().all(|ca| text.contains(read(&format!("{ca}.crt")).trim()));
        let is_whole = holds && text.matches("-----BEGIN").count() == expected.len() + 1;
        is_whole.then_some(()).ok_or(format!("{bundle} should have {expected:?}:\n{text}"))
    });
}

#[test]
fn a_mirror_follows_its_volume_and_keeps_what_the_apps_file_trusted() {
    let lab = Lab::new();
    let _cas = ["web", "next"].map(Ca::new);
    sh("mkdir -p volume/etcd; cat web.crt web.key >volume/etcd/ca.pem; echo 1 >volume/etcd/password; echo 2 >volume/gone").ok();
    let _sidecar = terminating(&lab, "--app-ca-overlays=/run/lab/volume:etcd/ca.pem");
    assert_trusts("state/overlay-0/etcd/ca.pem", &["web", "ca"]);
    assert_trusts("state/app-ca.crt", &["ca"]);
    assert_eq!(sh("cat state/overlay-0/{etcd/password,gone}").ok(), "1\n2");
    sh("mv volume/gone volume/added; cp next.crt new; mv new volume/etcd/ca.pem").ok();
    eventually(|| sh("ls state/overlay-0 | xargs | grep -x 'added etcd'").result());
    assert_trusts("state/overlay-0/etcd/ca.pem", &["next", "ca"]);
}

#[test]
fn a_copy_reaches_one_bundle_and_outlasts_the_sidecars_restart_and_rotation() {
    let lab = Lab::new();
    let _cas = ["web", "next"].map(Ca::new);
    sh("cat web.key web.crt >private.pem; chown 1000 private.pem; chmod 400 private.pem").ok();
    let flags = "--app-ca-copier --app-ca-bundles=file-0:/run/lab/private.pem,file-1";
    let sidecar = terminating(&lab, flags);
    sidecar.wait_for("cannot be followed");
    let copy = "setpriv --reuid 1000 state/bin/etcd-sidecar copy-ca";
    sh(&format!("{copy} private.pem state/apps/file-0.crt; {copy} absent.pem state/apps/file-1.crt")).ok();
    drop(sidecar);

    let _sidecar = terminating(&lab, flags);
    sh("cat next.crt >>tls/ca.crt").ok();
    assert_trusts("state/apps/file-0.crt", &["web", "ca", "next"]);
    assert_trusts("state/apps/file-1.crt", &["ca", "next"]);
}

#[test]
fn on_a_host_the_apps_file_keeps_its_certificates_and_the_sidecar_does_not_trust_them() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _cas = ["web", "next"].map(Ca::new);
    let (flag, call) = ("--app-ca-file=app.pem", "curl -fsS --cacert app.pem https://10.79.0.10:2379/version");
    sh("(echo '# ours'; cat web.crt ca.crt) >app.pem; chown 2379 app.pem").ok();
    let original = read("app.pem");
    let sidecar = terminating(&lab, flag);
    assert!(read("app.pem").starts_with(&original));
    sh(call).ok();
    // As configuration management would.
    write("app.pem", &original);
    eventually(|| sh(call).result());
    drop(sidecar);

    // Now only the app's own part of the file has the members' CA.
    let sidecar = terminating(&lab, &format!("{flag} --cacert=next.crt"));
    assert_trusts("app.pem", &["web", "ca", "next"]);
    sh(call).fails();
    sidecar.expect_some("tls_errors_total");
    drop(sidecar);

    sh("openssl x509 -in web.crt -outform der >app.pem").ok();
    sh(&format!("etcd-sidecar run --app-tls terminate --state-dir state {flag}")).fails_with_one_line(&["binary"]);
}

#[test]
fn a_ca_that_is_marked_as_rejected_is_not_given_to_apps() {
    let lab = Lab::new();
    Ca::new("rejected");
    sh("openssl x509 -in rejected.crt -addreject serverAuth -trustout >>tls/ca.crt").ok();
    let _sidecar = terminating(&lab, "");
    assert_trusts("state/app-ca.crt", &["ca"]);
}

#[test]
fn a_bundle_that_release_0_2_0_wrote_is_all_the_sidecars() {
    let lab = Lab::new();
    Ca::new("retired");
    drop(terminating(&lab, ""));
    let unmarked = sh("grep -v '^#' state/app-ca.crt; cat retired.crt").ok();
    write("state/app-ca.crt", unmarked);
    let _sidecar = terminating(&lab, "");
    assert_trusts("state/app-ca.crt", &["ca"]);
}

#[test]
fn terminate_alone_takes_the_path_that_the_app_names_and_says_so() {
    let _lab = Lab::new();
    let with = |path: &str, variable: Value| {
        let mut pod = annotated(&[("app-tls", "terminate"), ("app-ca-path", path)]);
        pod["spec"]["containers"][0]["env"] = json!([variable]);
        let spec = inject(&pod)["spec"].take();
        (spec, crate::lab::sh(&format!("{} in.json", super::INJECT)).stderr)
    };
    let literal = || json!({"name": "PATRONI_ETCD3_CACERT", "value": "/etc/ca.pem"});
    let ((found, warning), (given, _)) = (with("", literal()), with("/etc/ca.pem", literal()));
    assert_eq!(found, given);
    assert!(warning.contains("\"/etc/ca.pem\"") && warning.contains("PATRONI_ETCD3_CACERT"), "{warning}");

    let (untouched, warning) = with("none", literal());
    assert!(untouched != given && warning.is_empty(), "{warning}");
    let (unknown, warning) = with("", json!({"name": "ETCDCTL_CACERT", "valueFrom": {"configMapKeyRef": {}}}));
    assert_eq!(unknown["containers"][0]["volumeMounts"], untouched["containers"][0]["volumeMounts"]);
    assert!(warning.contains("name it in etcd-sidecar/app-ca-path"), "{warning}");
}
