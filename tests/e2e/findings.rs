//! Mistakes that the running sidecar names: each is counted, and logged once with its fix.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::lab::grpc::Client;
use crate::lab::{Cluster, ClusterPlan, Lab, Leaf, Sidecar, eventually, http_get, sh, write};

/// Checks that `kind` is the only finding, and returns the fix from its one log line.
#[track_caller]
fn assert_only_finding(sidecar: &Sidecar, kind: &str, count: u64) -> String {
    sidecar.expect(&format!("findings_total kind={kind}"), count);
    sidecar.expect("findings_total", count);
    let line = sidecar.wait_for(kind);
    assert_eq!(sidecar.output().matches(kind).count(), 1, "{}", sidecar.output());
    line.split_once(" fix=").expect("the line has a fix").1.to_owned()
}

#[track_caller]
fn assert_v2_lacks(key: &str) {
    let reply = http_get(&Cluster::address(0), &format!("/v2/keys{key}")).unwrap();
    assert!(reply.contains("Key not found"), "{reply}");
}

/// By etcd's own count.
fn ranges_served(lab: &Lab) -> u64 {
    let scrape = "curl -fsS --cacert ca.crt --cert root.crt --key root.key https://10.79.0.10:2379/metrics";
    let metrics = lab.outside(|| sh(scrape)).ok();
    let series = metrics.lines().find(|line| line.starts_with("grpc_server_started_total{grpc_method=\"Range\""));
    series.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_start_with_nothing_wrong_logs_nothing_that_looks_wrong() {
    let _lab = Lab::new();
    let start = |flags: &str| {
        let flags = format!("--no-capture --listen 127.0.0.1:2379 --endpoints $M0 {flags}");
        Sidecar::run_as(2379, "prlimit --nofile=4096", &flags).output()
    };
    let log = start("");
    assert!(["WARN", "ERROR", "fix", "open files"].iter().all(|word| !log.contains(word)), "{log}");
    assert!(start("--max-connections 5000").contains("the limit on open files allows fewer"));
}

#[test]
#[ignore = "needs etcd's v2 store: `make test` runs it where there is one"]
fn a_v2_client_is_told_the_gateway_call_that_finds_its_v3_keys() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let long = format!("/registry/secret-pods/{}", "x".repeat(80));
    for key in ["/registry/secret-pods/a", &long, "/registry/secret-pods-old", "/secret config", "secret-bare"] {
        cluster.admin(0, &format!("put '{key}' secret-value")).ok();
    }
    let sidecar = lab.sidecar("");
    for (count, key) in [(1, "/secret%20config"), (2, "/registry/secret-pods/?recursive=true"), (3, "/secret-bare")] {
        assert_v2_lacks(key);
        sidecar.expect("findings_total kind=v2_key_in_v3", count);
    }
    let fix = assert_only_finding(&sidecar, "v2_key_in_v3", 3);

    write("advice", fix.split_once("run: ").unwrap().1);
    let follow_advice = |key: &str| {
        let reply: serde_json::Value =
            serde_json::from_str(&sh(&format!("ENDPOINT=$M0 KEY='{key}' sh advice")).ok()).unwrap();
        let text =
            |field: &serde_json::Value| String::from_utf8(STANDARD.decode(field.as_str().unwrap()).unwrap()).unwrap();
        let pairs = reply["kvs"].as_array().unwrap_or_else(|| panic!("{key}: {reply}"));
        assert!(pairs.iter().all(|pair| text(&pair["value"]) == "secret-value"), "{reply}");
        pairs.iter().map(|pair| text(&pair["key"])).collect::<Vec<_>>()
    };
    assert_eq!(follow_advice("/secret config"), ["/secret config"]);
    assert_eq!(follow_advice(&long), [long.as_str()]);
    assert_eq!(follow_advice("/registry/secret-pods/"), ["/registry/secret-pods/a", &long]);
    sidecar.expect("requests_total api=json method=Range code=200", 3);

    let all_that_it_shows = sidecar.output() + &sidecar.metrics().0 + &sidecar.get("/checkup");
    assert!(!all_that_it_shows.contains("secret"), "{all_that_it_shows}");
}

#[test]
#[ignore = "needs etcd's v2 store: `make test` runs it where there is one"]
fn the_v3_check_is_rate_limited_and_a_polled_key_does_not_take_every_turn() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    cluster.admin(0, "put /registry/a b").ok();
    let sidecar = lab.sidecar("");
    let (before, started) = (ranges_served(&lab), Instant::now());
    // A key that is in neither store takes four calls to rule out.
    let wait_for_ranges = |least| {
        eventually(|| Some(ranges_served(&lab) - before).filter(|served| *served >= least).ok_or("too few".into()))
    };

    (0..20).for_each(|_| assert_v2_lacks("/nowhere"));
    assert_eq!(wait_for_ranges(4), 4);
    sidecar.expect("findings_total", 0);
    assert_v2_lacks("/registry/a");
    assert_only_finding(&sidecar, "v2_key_in_v3", 1);

    (0..100).for_each(|number| assert_v2_lacks(&format!("/nowhere-{number}")));
    let served = wait_for_ranges(4 + 1 + 4);
    assert!(served <= 4 + 1 + 4 + 4 * (started.elapsed().as_secs() / 10), "{served} in {:?}", started.elapsed());
}

#[test]
fn a_v2_client_of_a_member_without_v2() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, flags: "--enable-v2=false", ..ClusterPlan::default() });
    let sidecar = lab.sidecar("--translate=none");
    assert_eq!(sh("curl -sS $M0/no-such-path").ok(), "404 page not found");
    for _ in 0..2 {
        assert_eq!(sh("curl -sS $M0/v2/keys/secret").ok(), "404 page not found");
    }
    assert!(assert_only_finding(&sidecar, "v2_disabled", 2).contains("--enable-v2"));
    assert!(!sidecar.output().contains("secret"));
    sh("ETCDCTL_API=3 etcdctl --endpoints $M0 put a b").ok();
}

#[test]
fn the_gateway_refuses_a_common_name_once_auth_is_on() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = lab.sidecar("--translate=none");
    let range = r#"curl -sS $M0/v3/kv/range -d "{\"key\":\"$(printf /app/secret | base64)\"}""#;
    assert!(sh(range).ok().contains("revision"));
    assert!(sh("curl -sS $M0/v3/kv/range -d '{}'").ok().contains("key is not provided"));

    cluster.enable_auth();
    for _ in 0..2 {
        assert!(sh(range).ok().starts_with("CommonName of client"));
    }
    let fix = assert_only_finding(&sidecar, "gateway_common_name", 2);
    assert!(fix.contains("use gRPC") && fix.contains("no CN"), "{fix}");
    assert!(!sidecar.output().contains("secret"));

    // Both of the fixes work.
    sh("etcdctl --endpoints $M0 put /app/secret value").ok();
    lab.ca.issue("tls/tls", Leaf::client(""));
    sidecar.expect("identity_reloads_total result=ok", 1);
    let login = sh(r#"curl -fsS $M0/v3/auth/authenticate -d '{"name":"app","password":"secret"}'"#).ok();
    let token = serde_json::from_str::<serde_json::Value>(&login).unwrap()["token"].take();
    assert!(sh(&format!("{range} -H Authorization:{token}")).ok().contains(&STANDARD.encode("value")));
    assert_only_finding(&sidecar, "gateway_common_name", 2);
}

#[test]
fn an_app_that_dials_https_is_told_to_use_http() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let own_tls = "curl -fsS --cacert ca.crt https://10.79.0.10:2379/version";
    sh(&format!("{own_tls} --cert root.crt --key root.key")).ok();
    sh("curl -fsS $M0/version").ok();
    assert!(assert_only_finding(&sidecar, "app_uses_own_tls", 1).contains("http://"));
}

#[tokio::test]
async fn slow_calls_are_logged_once_in_five_seconds_with_the_number_left_out() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("--slow-request=1ns --log-format=json");
    let slow_puts = || -> Vec<serde_json::Value> {
        let output = sidecar.output();
        output
            .lines()
            .filter(|line| line.contains("slow call"))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    };
    let (client, started) = (Client::connect(&Cluster::address(0)).await.unwrap(), Instant::now());
    let mut calls = 0;
    while slow_puts().len() < 2 {
        assert!(calls < 600, "{}", sidecar.output());
        client.put("secret-key", b"secret-value").await.unwrap();
        calls += 1;
        sidecar.expect("requests_total method=Put", calls);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert!(started.elapsed() >= Duration::from_secs(5));
    let [first, second] = slow_puts().try_into().unwrap();
    assert_eq!((&first["suppressed"], &second["suppressed"]), (&0.into(), &(calls - 2).into()));
    assert_eq!([&first["member"], &first["method"], &first["code"]], ["etcd-0", "Put", "OK"]);
    assert!(first["request_bytes"] == 31 && first["response_bytes"].as_u64() > Some(5) && first["seconds"].is_f64());
    assert!(!sidecar.output().contains("secret"));
}

#[test]
fn doctor_fails_on_a_gateway_that_is_off_or_broken_once_the_app_uses_it() {
    for (flags, kind) in [("--enable-grpc-gateway=false", "gateway_disabled"), ("", "gateway_broken")] {
        let lab = Lab::new();
        lab.ca.issue("etcd-0", Leaf::server(&["10.79.0.10"]).only_server_auth());
        let _cluster = lab.cluster_with(ClusterPlan { size: 1, names: &[], flags, ..ClusterPlan::default() });
        let sidecar = lab.sidecar("--endpoints=10.79.0.10 --translate=none");
        sh("etcd-sidecar doctor").ok();
        sh("curl -s $M0/v3/kv/range?[1-2] -d '{}'").ok();
        assert!(assert_only_finding(&sidecar, kind, 2).contains("--translate json"));
        assert!(sh("etcd-sidecar doctor").fails().contains(&format!("FAIL {kind} (gateway")));
    }
}

#[test]
fn http_sent_to_a_port_that_serves_only_grpc_is_named() {
    let lab = Lab::new();
    // As etcd's does, this server starts with its SETTINGS. etcd 3.4.23 cannot split its ports.
    let server =
        lab.tls_server(crate::lab::TLS13, |stream| _ = std::io::Write::write_all(stream, &[0, 0, 0, 4, 0, 0, 0, 0, 0]));
    let sidecar = lab.sidecar("");
    _ = http_get(&server, "/version");
    assert!(assert_only_finding(&sidecar, "grpc_only_port", 1).contains("dial the HTTP port"));
}

#[test]
fn doctor_warns_with_no_member_and_passes_a_stray_request_and_a_member_behind_a_balancer() {
    let lab = Lab::new();
    let plan = ClusterPlan {
        size: 1,
        advertise: "https://localhost:2379",
        peer_host: "localhost",
        flags: "--enable-v2=false",
        ..ClusterPlan::default()
    };
    let _cluster = lab.cluster_with(plan);
    let sidecar = lab.sidecar("--translate=none");
    assert!(sh("etcd-sidecar doctor").ok().contains("WARN nothing_seen"));
    sh("curl -s $M0/v2/keys; etcdctl --endpoints $M0 put a b").ok();
    sidecar.expect("requests_total method=Put", 1);
    let report = eventually(|| sh("sleep 1; etcd-sidecar doctor --verbose").result());
    assert!(
        report.contains("takes this identity, and lets it read") && report.contains("WARN v2_disabled"),
        "{report}"
    );
}
