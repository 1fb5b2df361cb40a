//! What an operator sees: counts, latencies and names, in a real Prometheus.

use std::time::Duration;

use crate::lab::grpc::Client;
use crate::lab::{Cluster, Lab, POD_IP, SERVICE, eventually, http_get, sh, spawn, write};

#[tokio::test]
async fn counts_equal_the_calls_made_from_the_very_first() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    let sidecar = lab.sidecar("--threads=2");
    for member in 0..3 {
        let client = Client::connect(&Cluster::address(member)).await.unwrap();
        for _ in 0..5 * (member + 1) {
            futures_util::future::try_join_all((0..20).map(|_| client.put("a", b"value"))).await.unwrap();
        }
        client.get("a").await.unwrap();
        client.put("", b"no key").await.unwrap_err();
    }
    for member in 0..3 {
        let (of, puts) = (format!("member=etcd-{member}"), 100 * (member as u64 + 1));
        sidecar.expect(&format!("requests_total {of} api=grpc method=Put code=OK"), puts);
        sidecar.expect(&format!("requests_total {of} method=Put code=InvalidArgument"), 1);
        sidecar.expect(&format!("request_duration_seconds_count {of} method=Put"), puts + 1);
        sidecar.expect(&format!("requests_total {of}"), puts + 2);
        sidecar.expect(&format!("connections_total {of} protocol=http2"), 1);
        sidecar.expect(&format!("tls_handshake_duration_seconds_count {of}"), 1);
        sidecar
            .expect(&format!("member_info {of} id={:x} address={}", cluster.id(member), Cluster::address(member)), 1);
        sidecar.expect_some(&format!("certificate_expiry_timestamp_seconds role=server {of}"));
        sidecar.expect_some(&format!("bytes_total {of} direction=received"));
    }
    sidecar.expect("requests_total", 606);
    write("scrape", sidecar.metrics().0);
    sh("promtool check metrics <scrape").ok();
}

#[tokio::test]
async fn prometheus_shows_the_slow_member_and_tls_errors_by_cause() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    let plain = lab.listen(2379);
    std::thread::spawn(move || plain.incoming().take(10).for_each(drop));
    let _sidecar = lab.sidecar("");
    let target = format!("{{job_name: pod, static_configs: [{{targets: ['{POD_IP}:15380']}}]}}");
    write("prometheus.yml", format!("global: {{scrape_interval: 250ms}}\nscrape_configs: [{target}]"));
    let _prometheus = lab.outside(|| spawn("prometheus --config.file prometheus.yml --storage.tsdb.path tsdb"));

    for member in 0..3 {
        let client = Client::connect(&Cluster::address(member)).await.unwrap();
        client.put("a", b"b").await.unwrap();
        for _ in 0..5 {
            let slowed = async {
                if member == 1 {
                    cluster.freeze(1);
                    tokio::time::sleep(Duration::from_millis(300)).await;
                    cluster.thaw(1);
                }
            };
            tokio::join!(biased; slowed, client.get("a")).1.unwrap();
        }
    }
    http_get("10.79.0.200:2379", "/health").unwrap_err();

    let answers = |query: &str, expected: &str| {
        eventually(|| {
            let answer =
                lab.outside(|| sh(&format!("promtool query instant http://127.0.0.1:9090 '{query}'"))).result()?;
            (answer.lines().count() == 1 && answer.starts_with(expected)).then_some(()).ok_or(answer)
        });
    };
    let median =
        "histogram_quantile(0.5, sum by (member, le) (etcd_sidecar_request_duration_seconds_bucket{method=\"Range\"}))";
    answers(&format!("count({median})"), "{} => 3 ");
    answers(&format!("topk(1, {median}) > 0.15"), "{member=\"etcd-1\"}");
    answers("sum by (reason) (etcd_sidecar_tls_errors_total)", "{reason=\"server_not_tls\"} => 1 ");
}

#[test]
fn behind_a_service_each_call_is_counted_under_the_member_that_answered() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    cluster.add_service();
    let sidecar = lab.sidecar("");
    let ids = [0, 1, 2].map(|member| cluster.id(member).to_string());

    let mut answered = [0; 3];
    for _ in 0..6 {
        for call in ["etcdctl --endpoints {} get a -w json", r#"curl -fsS {}/v3/kv/range -d '{"key":"YQ=="}'"#] {
            let reply = sh(&call.replace("{}", &format!("http://{SERVICE}"))).ok();
            answered[ids.iter().position(|id| reply.contains(id)).unwrap()] += 1;
        }
    }
    for (member, calls) in answered.into_iter().enumerate() {
        assert!(calls > 0, "{answered:?}");
        sidecar.expect(&format!("requests_total member=etcd-{member} method=Range"), calls);
        sidecar.expect(&format!("connections_total member=etcd-{member}"), calls);
    }
}

#[test]
#[ignore = "needs etcd's v2 store: `make test` runs it where there is one"]
fn a_v2_reply_names_no_member_so_a_service_keeps_its_address() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    cluster.add_service();
    let sidecar = lab.sidecar("");
    sh(&format!("curl -fsS http://{SERVICE}/v2/keys")).ok();
    sidecar.expect(&format!("requests_total member={SERVICE} api=v2"), 1);
}

#[tokio::test]
async fn a_hung_or_lost_member_shows_as_failing() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(1);
    let sidecar = lab.sidecar("--slow-request=200ms");
    let client = Client::connect(&Cluster::address(0)).await.unwrap();
    client.get("a").await.unwrap();
    sidecar.expect("member_info address=10.79.0.10:2379", 1);

    cluster.freeze(0);
    client.with_timeout(Duration::from_millis(500)).put("secret-key", b"b").await.unwrap_err();
    tokio::time::timeout(Duration::from_millis(100), client.get("a")).await.unwrap_err();
    let killed = async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        cluster.members[0].kill();
    };
    tokio::join!(client.get("a"), killed).0.unwrap_err();
    sidecar.expect("requests_total member=etcd-0 method=Range code=Canceled", 1);
    sidecar.expect("requests_total member=etcd-0 method=Range code=Unavailable", 1);
    sidecar.expect("requests_total member=etcd-0 method=Put code=DeadlineExceeded", 1);
    let line = sidecar.wait_for("slow call");
    let words = ["etcd-0", "Put", "DeadlineExceeded", "request_bytes=20", "seconds="];
    assert!(words.iter().all(|word| line.contains(word)), "{line}");
    assert!(!sidecar.output().contains("secret-key"));

    http_get(&Cluster::address(0), "/health").unwrap_err();
    sidecar.expect("connect_errors_total member=etcd-0 address=10.79.0.10:2379 reason=refused", 1);
    assert!(sidecar.get("/readyz").contains(" 200 "));
}

#[test]
fn the_member_table_is_for_loopback_callers_only() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    sh("etcdctl --endpoints $M0 get a").ok();
    sidecar.expect("member_info address=10.79.0.10:2379", 1);

    let table: serde_json::Value = serde_json::from_str(&sh("curl -fsS http://[::1]:15380/members").ok()).unwrap();
    assert_eq!(table["members"][0]["name"], "etcd-0");
    let from_outside = |path| lab.outside(|| http_get(&format!("{POD_IP}:15380"), path).unwrap());
    assert!(from_outside("/members").contains(" 403 "));
    assert!(from_outside("/healthz").contains(" 200 "));
    assert!(from_outside("/other").contains(" 404 "));
}

#[tokio::test]
async fn a_connection_whose_member_could_not_be_named_at_first_gets_the_name_later() {
    let lab = Lab::new();
    let _cluster = lab.cluster(2);
    let sidecar = lab.sidecar("");
    // Member 0 takes the app's connection, and not the one that would read its list.
    lab.outside(|| sh("iptables -A INPUT -d 10.79.0.10 -p tcp --syn --dport 2379 -m statistic --mode nth --every 1000 --packet 0 -j ACCEPT
                       iptables -A INPUT -d 10.79.0.10 -p tcp --syn --dport 2379 -j REJECT --reject-with tcp-reset").ok());
    let client = Client::connect(&Cluster::address(0)).await.unwrap();
    client.get("a").await.unwrap();
    sidecar.expect("connections_active member=10.79.0.10:2379", 1);

    sh("etcdctl --endpoints $M1 get a").ok();
    sidecar.expect("member_info member=etcd-0", 1);
    tokio::time::sleep(Duration::from_secs(1)).await;
    client.put("a", b"b").await.unwrap();
    sidecar.expect("connections_active member=etcd-0", 1);
    sidecar.expect("requests_total member=etcd-0 method=Put", 1);
}

#[test]
fn buckets_can_be_chosen_scrapes_are_compressed_and_cpu_time_is_fine_grained() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("--latency-buckets=0.01,150ms,1");
    sh("etcdctl --endpoints $M0 put a b").ok();
    sidecar.expect("request_duration_seconds_count", 1);
    assert_eq!(sidecar.metrics().series("request_duration_seconds_bucket").len(), 4);
    assert_eq!(sidecar.metrics().series("request_duration_seconds_bucket le=0.15").len(), 1);
    let cpu = sh("curl -s -H 'Accept-Encoding: br, gzip;q=0.5' localhost:15380/metrics | gunzip | grep ^process_cpu | cut -d' ' -f2").ok();
    assert!(cpu.parse::<f64>().unwrap().fract() > 0.0, "{cpu}");
    assert!(sh("curl -s -H 'Accept-Encoding: gzip;q=0' localhost:15380/metrics").ok().starts_with("# HELP"));
    for bounds in ["1,0.5", "0", "nan", "1,1"] {
        sh(&format!("etcd-sidecar run --latency-buckets {bounds}")).fails_with_one_line(&["--latency-buckets"]);
    }
}

#[test]
fn control_characters_in_a_members_name_or_certificate_reach_no_terminal() {
    let lab = Lab::new();
    sh(r#"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj $'/CN=odd\e[31m\a' \
          -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:10.79.0.10 -keyout etcd-0.key -out etcd-0.crt"#)
    .ok();
    let flags = r"--name $'odd\e[31m\x7f' --initial-cluster $'odd\e[31m\x7f=http://10.79.0.10:2380'";
    let _cluster = lab.cluster_with(crate::lab::ClusterPlan { size: 1, names: &[], flags, ..Default::default() });
    let sidecar = lab.sidecar("");
    sh("etcdctl --endpoints $M0 put a b").ok();
    sidecar.expect("requests_total method=Put code=OK", 1);
    let shown = [sidecar.metrics().0, sidecar.get("/members").replace("\r\n", "\n"), sidecar.output()].concat();
    assert!(shown.contains(r#"member="odd\\u{1b}[31m\\u{7f}-"#) && shown.contains(r"CN=odd\\u{1b}"), "{shown}");
    assert!(!shown.contains(|symbol: char| symbol.is_control() && symbol != '\n'), "{shown:?}");
}

#[test]
fn an_apps_pause_before_its_body_is_not_charged_to_the_member() {
    use std::io::{Read, Write};
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    for flags in ["", "--translate=json", "--access-log=-"] {
        let (sidecar, body) = (lab.sidecar(flags), r#"{"key":"aw==","serializable":true}"#);
        let mut app = crate::lab::connect("10.79.0.10:2379");
        write!(app, "POST /v3/kv/range HTTP/1.1\r\nHost: 10.79.0.10\r\nContent-Length: {}\r\n\r\n", body.len())
            .unwrap();
        std::thread::sleep(std::time::Duration::from_secs(2));
        app.write_all(body.as_bytes()).unwrap();
        app.read_exact(&mut [0; 12]).unwrap();
        sidecar.expect("request_duration_seconds_count method=Range", 1);
        assert!(sidecar.metrics().sum("request_duration_seconds_sum") < 1.5, "{flags}");
    }
}

#[test]
fn a_member_gets_its_name_soon_after_a_probe_that_got_no_answer() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = lab.sidecar("--connect-timeout=1s --translate=none");
    // Only the app's connection gets through, so the sidecar's own cannot fetch the member list.
    let first_connection = "-i hosts -p tcp --syn -m statistic --mode nth --every 1000 --packet 0";
    let rules =
        format!("iptables -A INPUT {first_connection} -j ACCEPT; iptables -A INPUT -i hosts -p tcp --syn -j DROP");
    lab.outside(|| sh(&rules).ok());
    sh("curl -fsS $M0/version").ok();
    sidecar.expect("requests_total member=10.79.0.10:2379", 1);

    cluster.restore_network();
    crate::lab::eventually(|| {
        sh("curl -fsS $M0/version").ok();
        let is_named = sidecar.metrics().sum("requests_total member=etcd-0") > 0.0;
        is_named.then_some(()).ok_or("the member is still labelled by its address".into())
    });
}
