//! Which documents are changed, and how they are read and written.

use serde_json::{Value, json};

use super::{INJECT, assert_refused, inject, names, pod};
use crate::lab::{Lab, read, sh, write};

const POD: &str = "apiVersion: v1\nkind: Pod\nmetadata: {name: web}\nspec:\n  containers: [{name: app, image: app}]\n";

fn workload(api_version: &str, kind: &str) -> Value {
    let mut spec = json!({"template": {"spec": pod()["spec"]}, "fromTheFuture": [1, 0.1, null]});
    if kind == "CronJob" {
        spec = json!({"jobTemplate": {"spec": spec}});
    }
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "web"}, "spec": spec})
}

#[test]
fn every_kind_of_workload_is_injected_once_and_otherwise_unchanged() {
    let _lab = Lab::new();
    let mut cases = vec![(pod(), ""), (workload("batch/v1", "CronJob"), "/spec/jobTemplate/spec/template")];
    for kind in ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"] {
        cases.push((workload("apps/v1", kind), "/spec/template"));
    }
    cases.push((workload("batch/v1", "Job"), "/spec/template"));
    cases.push((workload("v1", "ReplicationController"), "/spec/template"));
    cases.push((json!({"apiVersion": "v1", "kind": "List", "items": [{"kind": "Service"}, pod()]}), "/items/1"));
    cases.push((json!({"apiVersion": "v1", "kind": "PodList", "items": [{"spec": pod()["spec"]}]}), "/items/0"));
    for (mut original, pointer) in cases {
        let injected = inject(&original);
        assert_eq!(inject(&injected), injected);

        let (added, expected) = (injected.pointer(pointer).unwrap(), original.pointer_mut(pointer).unwrap());
        assert_eq!(names(&added["spec"]["initContainers"]), ["etcd-sidecar-init", "etcd-sidecar"]);
        expected["metadata"]["labels"] = json!({"etcd-sidecar/injected": "true"});
        for list in ["initContainers", "volumes"] {
            expected["spec"][list] = added["spec"][list].clone();
        }
        assert_eq!(injected, original);
    }
}

#[test]
fn other_documents_are_copied_byte_for_byte() {
    let _lab = Lab::new();
    let before = "# licence\n---\nkind: ConfigMap   # odd spacing\ndata: {a: &a 0644, b: *a}\n---\n---\n";
    let opted_out = POD.replace("{name: web}", "{labels: {etcd-sidecar/inject: 'false'}}");
    let after = format!("--- # another group's\n{}\n---\n{opted_out}", workload("batch.example/v1", "Job"));
    write("in.yaml", format!("{before}# Source: pod.yaml\n{POD}{after}"));
    sh(&format!("{INJECT} in.yaml >once.yaml; {INJECT} <once.yaml | cmp - once.yaml")).ok();
    let output = read("once.yaml");
    assert!(output.starts_with(&format!("{before}# Source: pod.yaml\napiVersion: v1\n")), "{output}");
    assert!(output.ends_with(&after), "{output}");
    assert_eq!(output.matches("name: etcd-sidecar-init").count(), 1);
}

#[test]
fn an_unknown_kind_is_warned_of_unless_its_pods_opted_out() {
    let _lab = Lab::new();
    let mut rollout = workload("argoproj.io/v1alpha1", "Rollout");
    assert_eq!(inject(&rollout), rollout);
    assert!(
        sh(&format!("{INJECT} in.json")).stderr.contains("\"Rollout\" of \"argoproj.io/v1alpha1\" is left unchanged")
    );
    (rollout["kind"], rollout["items"]) = (json!("TaskList"), json!(["a"]));
    assert_eq!(inject(&rollout), rollout);
    assert!(sh(&format!("{INJECT} in.json")).stderr.contains("holds a pod template"));
    rollout["spec"]["template"]["metadata"]["labels"] = json!({"etcd-sidecar/inject": "false"});
    assert_eq!(inject(&rollout), rollout);
    assert_eq!(sh(&format!("{INJECT} in.json")).stderr, "");
}

#[test]
fn a_long_list_is_injected_item_by_item_and_its_nulls_are_passed_over() {
    let _lab = Lab::new();
    let mut pod = pod();
    pod["spec"]["containers"][0]["args"] = json!(vec![1; 1000]);
    write("list.json", format!(r#"{{"kind": "List", "items": [{}null]}}"#, format!("{pod},").repeat(1000)));
    write("list.yaml", format!("kind: List\nitems:\n{}- null\n", format!("- {pod}\n").repeat(1000)));
    // Held as one tree, either takes more than this.
    for file in ["list.json", "list.yaml"] {
        let injected = sh(&format!("ulimit -d 70000; {INJECT} {file} | grep -c etcd-sidecar-init")).ok();
        assert_eq!(injected, "1000", "{file}");
    }
}

#[test]
fn several_files_make_one_stream() {
    let _lab = Lab::new();
    write("a.yaml", "kind: Namespace");
    write("b.json", format!("{0}{0}", pod()));
    write("c.yaml", POD);
    let mixed = sh(&format!("{INJECT} a.yaml b.json - <c.yaml")).ok();
    let documents: Vec<_> = mixed.split("\n---\n").map(str::trim).collect();
    assert_eq!(documents, ["kind: Namespace", documents[3], documents[3], documents[3]]);
    assert!(documents[3].contains("etcd-sidecar-init"));

    let json = sh(&format!("{INJECT} b.json b.json")).ok();
    let objects: Vec<Value> = serde_json::Deserializer::from_str(&json).into_iter().map(Result::unwrap).collect();
    assert_eq!(objects, vec![inject(&pod()); 4]);
}

#[test]
fn files_saved_on_windows_are_read() {
    let _lab = Lab::new();
    write("plain.yaml", POD);
    let expected = sh(&format!("{INJECT} plain.yaml")).ok();
    let text = format!("\u{feff}{}", POD.replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        write("windows.yaml", bytes);
        assert_eq!(sh(&format!("{INJECT} windows.yaml")).ok(), expected);
    }
}

#[test]
fn a_comment_ends_at_a_lone_carriage_return() {
    let _lab = Lab::new();
    let text = format!("# A pod.\n{POD}");
    write("lf.yaml", &text);
    write("cr.yaml", text.replace('\n', "\r"));
    assert_eq!(sh(&format!("{INJECT} cr.yaml")).ok(), sh(&format!("{INJECT} lf.yaml")).ok());
}

#[test]
fn a_bad_file_gives_one_line_and_no_output() {
    let _lab = Lab::new();
    write("good.yaml", POD);
    for (text, words) in [
        (format!("{POD}---\nkind: Pod\n\tspec: {{}}\n").into_bytes(), &["bad.yaml", "line 8", "a tab"][..]),
        (format!("{POD}---\nname: {{{{ .Values.name }}}}\n").into_bytes(), &["line 7", "not been rendered"]),
        (format!("{POD}---\n- a list\n").into_bytes(), &["line 6", "Kubernetes object"]),
        (POD.repeat(2).into_bytes(), &["second `kind`", "`---`"]),
        (b"{\"kind\": \"Pod\",\n".into(), &["not valid YAML or JSON"]),
        (b"a: [!!str, b]".into(), &["line 1"]),
        (b"apiVersion: apps/v1\nkind: Deployment\nspec: 3".into(), &["Deployment", "no spec.template"]),
        (b"kind: caf\xe9".into(), &["UTF-8"]),
        (b"\xff\xfea\0:".into(), &["UTF-16"]),
        (b"\xff\xfe\0\xd8a\0".into(), &["UTF-16"]),
        (b"\n".into(), &["empty"]),
    ] {
        write("bad.yaml", text);
        sh(&format!("{INJECT} good.yaml bad.yaml")).fails_with_one_line(words);
    }
    sh(&format!("{INJECT} missing.yaml")).fails_with_one_line(&["missing.yaml", "No such file"]);
    sh(&format!("{INJECT} /dev/zero")).fails_with_one_line(&["32 MiB"]);
    sh(&format!("{INJECT} good.yaml >/dev/full")).fails_with_one_line(&["standard output"]);
    sh("etcd-sidecar inject good.yaml").fails_with_one_line(&["--image"]);
    sh(&format!("{INJECT} --proxy-uid 0 good.yaml")).fails_with_one_line(&["--proxy-uid"]);
}

#[test]
fn a_setting_on_the_workload_and_not_on_its_pods_is_refused() {
    let _lab = Lab::new();
    for (section, key) in [("annotations", "etcd-sidecar/secret"), ("labels", "etcd-sidecar/inject")] {
        let mut deployment = workload("apps/v1", "Deployment");
        deployment["metadata"][section][key] = json!("false");
        assert_refused(&deployment, &["Deployment \"web\"", key, "spec.template.metadata"]);
    }
}
