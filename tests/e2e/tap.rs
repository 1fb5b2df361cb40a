//! `tap` and `top`.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::lab::grpc::Client;
use crate::lab::{Cluster, Lab, Process, eventually, sh, spawn};

const AS_APP: &str = "setpriv --reuid 1000 --regid 1000 --clear-groups";

/// Returns once the sidecar is telling it of calls.
fn tap(flags: &str) -> Process {
    let tap = spawn(&format!("etcd-sidecar tap --state-dir state {flags}"));
    eventually(|| {
        sh("etcdctl --endpoints $M0 get /hello")
            .result()
            .and(tap.output().contains("/hello").then_some(()).ok_or("deaf".into()))
    });
    tap
}

#[test]
fn tap_tells_who_called_for_which_key_and_never_a_value() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let _sidecar = lab.sidecar_with_state("");
    let (text, lines, filtered) = (tap(""), tap("--output json"), tap("--prefix /h --method range --member etcd-0"));
    sh(&format!(
        r#"{AS_APP} etcdctl --endpoints $M0 put $'/a/\e[2J\n\xff\xe2\x80\xae' secret
        etcdctl --endpoints http://[fd79::10]:2379 get --prefix /b/; etcdctl --endpoints $M0 del /c /e
        etcdctl --endpoints $M0 txn <<< $'value("/hat") = "secret"\n\nput /g secret\n\n\n'
        etcdctl --endpoints $M0 user add someone:secret
        {AS_APP} curl -s $M0/v3/kv/put -d '{{"value":"c2VjcmV0","key":"L2o="}}'; curl -s $M0/v2/keys/last"#
    ))
    .ok();
    text.wait_for("/last");
    lines.wait_for("/last");
    let calls: Vec<Value> = lines
        .output()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .filter(|call: &Value| call["key"] != "/hello")
        .collect();
    let told: Vec<_> = calls
        .iter()
        .map(|call| json!([call["uid"], call["method"], call["key"], call["scope"], call["code"]]))
        .collect();
    let expected = json!([
        [1000, "Put", r"/a/\u{1b}[2J\n\xff\u{202e}", "key", "OK"],
        [0, "Range", "/b/", "prefix", "OK"],
        [0, "DeleteRange", "/c", "range", "OK"],
        [0, "Txn", "/hat", "key", "OK"],
        [0, "UserAdd", null, "key", "OK"],
        [1000, "Put", "/j", "key", "200"],
        [0, "GET", "/last", "key", "404"],
    ]);
    assert_eq!(json!(told), expected);
    assert!(
        calls.iter().all(|call| call["member"] == "etcd-0"
            && call["seconds"].as_f64() > Some(0.0)
            && call["response_bytes"] != 0)
    );
    assert!(text.wait_for("/b/ (prefix)").contains(" etcd-0 "));
    let all = text.output() + &lines.output();
    assert!(!all.contains("secret") && !all.contains(['\x1b', '\u{202e}']), "{all}");
    assert!(filtered.output().lines().skip(1).all(|line| line.ends_with("/hello")), "{}", filtered.output());

    sh(&format!("{AS_APP} etcd-sidecar tap --state-dir state")).fails_with_one_line(&["own uid"]);
    sh("etcd-sidecar top --state-dir elsewhere").fails_with_one_line(&["no sidecar listens", "--state-dir"]);
    assert_eq!(sh("etcd-sidecar tap --state-dir state --duration 100ms --output json").ok(), "");
}

#[tokio::test]
async fn a_listener_that_stalls_loses_lines_is_told_so_and_holds_nothing_up() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar_with_state("");
    let tap = tap("");
    tap.signal(Signal::SIGSTOP);
    let client = Client::connect(&Cluster::address(0)).await.unwrap();
    for _ in 0..70 {
        futures_util::future::try_join_all((0..100).map(|_| client.get("/many"))).await.unwrap();
    }
    sidecar.expect_that("requests_total", |calls| calls > 7000.0);
    tap.signal(Signal::SIGCONT);
    let lost: usize = tap.wait_for("calls were lost").split(' ').next().unwrap().parse().unwrap();
    eventually(|| (tap.output().matches("/many").count() + lost == 7000).then_some(()).ok_or(format!("{lost} lost")));
}

#[test]
fn top_finds_the_client_that_hammers_a_prefix_and_lists_what_was_open_before_it() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar_with_state("");
    let lease = sh("etcdctl --endpoints $M0 lease grant 60 | cut -d' ' -f2").ok();
    let _open = [
        spawn(&format!("{AS_APP} etcdctl --endpoints $M0 watch --prefix /config/")),
        spawn(&format!("etcdctl --endpoints $M0 lease keep-alive {lease}")),
    ];
    sidecar.expect("watches_active", 1);
    sidecar.expect("lease_renewals_total", 1);
    let _quiet = spawn("bash -c 'for i in {1..100}; do etcdctl --endpoints $M0 put /other/a b; sleep .5; done'");
    let _hammer = spawn(&format!(
        "{AS_APP} curl -s --rate 50/s $M0/v3/kv/range?[1-3000] -d '{{\"key\":\"L2pvYnMvcXVldWUvMQ==\"}}'"
    ));

    let summary: Value =
        serde_json::from_str(&sh("etcd-sidecar top --state-dir state --duration 2s --output json").ok()).unwrap();
    let (busiest, watch) = (&summary["calls"][0], &summary["watches"][0]);
    assert_eq!(
        json!([busiest["uid"], busiest["method"], busiest["prefix"]]),
        json!([1000, "Range", "/jobs/queue/"]),
        "{summary}"
    );
    assert_eq!(
        json!([watch["uid"], watch["key"], summary["leases"][0]["ttl_seconds"]]),
        json!([1000, "/config/", 60]),
        "{summary}"
    );

    let text = sh("etcd-sidecar top --state-dir state --duration 1s").ok();
    // `script` gives it a terminal.
    let screen = sh("(sleep 2; echo q) | TERM=xterm script -qec 'stty cols 100 rows 24; etcd-sidecar top --state-dir state' /dev/null").ok();
    assert!(screen.contains("\x1b[?1049h") && screen.contains("\x1b[?1049l") && !text.contains('\x1b'));
    for words in ["CALLS/S", "/jobs/queue/", "/config/", lease.trim_start_matches('0')] {
        assert!(text.contains(words) && screen.contains(words), "{words}: {text}\n{screen}");
    }
}

#[test]
fn a_prefix_hides_nothing_that_touches_it() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar_with_state("");
    let tap = tap("--prefix /h");
    sh(r#"txn() { etcdctl --endpoints $M0 txn <<< "version(\"$1\") = \"0\""$'\n\n'"$2"$'\n\n\n'; }
        txn /guard 'put /hat v'; txn /elsewhere 'put /other v'
        txn /long "put /other $(printf %020000d 0)"$'\nput /hat v'
        etcdctl --endpoints $M0 del /a /b; etcdctl --endpoints $M0 del /c /z"#)
    .ok();
    tap.wait_for("/c (range)");
    let output = tap.output();
    let keys = output.lines().skip(1).filter_map(|line| line.split(' ').find(|word| word.starts_with('/')));
    assert_eq!(keys.filter(|key| *key != "/hello").collect::<Vec<_>>(), ["/guard", "/long", "/c"]);

    let watches = "{ printf 'watch /old/%d\\n' {1..520}; echo watch /hat; sleep 100; }";
    let _watcher = spawn(&format!("etcdctl --endpoints $M0 watch -i < <({watches})"));
    sidecar.expect("watches_active", 521);
    assert!(sh("etcd-sidecar top --state-dir state --prefix /h --duration 2s").ok().contains("/hat"));
}
