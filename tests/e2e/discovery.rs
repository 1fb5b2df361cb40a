//! Clients that ask for the member list and then dial what it says.

use futures_util::StreamExt;

use crate::lab::grpc::{Client, WatchReply};
use crate::lab::{ClusterPlan, Lab, noise, sh, with_v2, write};

/// Asks one member for the list, and then each member for its version.
pub const PYTHON_GRPC: &str = r#"python3 -c '
import etcd3, urllib.parse
for member in etcd3.client("10.79.0.10", timeout=5).members:
    url = urllib.parse.urlsplit(member.client_urls[0])
    assert url.scheme == "http", "this client has no certificates"
    print(etcd3.client(url.hostname, url.port, timeout=5).status().version)'"#;

const PYTHON_V2: &str = r#"python3 -c '
import etcd
for url in etcd.Client("10.79.0.10", 2379, allow_reconnect=True).machines:
    scheme, host, port = url.replace("//", "").split(":")
    etcd.Client(host, int(port), protocol=scheme, read_timeout=5).read("/")'"#;

#[test]
fn discovery_undoes_a_plain_tunnel_and_works_once_lists_are_rewritten() {
    let lab = Lab::new();
    let _cluster = lab.cluster(3);
    let commands = [
        "ETCDCTL_API=2 etcdctl --endpoints $M0 ls",
        "ETCDCTL_API=2 etcdctl --endpoints $M0 cluster-health",
        "etcdctl --endpoints $M0 $quickly endpoint health --cluster",
        "etcdctl --endpoints $M0 $quickly endpoint status --cluster",
        "etcdctl --endpoints $M0 $quickly defrag --cluster",
        PYTHON_GRPC,
        PYTHON_V2,
    ];
    let sidecar = lab.sidecar(&with_v2("--no-rewrite"));
    sh("etcdctl --endpoints $M0 put a b; ETCDCTL_API=2 etcdctl --endpoints $M0 --no-sync ls").ok();
    for command in commands {
        sh(&format!("quickly='--command-timeout 400ms'; {command}")).fails();
    }
    drop(sidecar);

    let sidecar = lab.sidecar(&with_v2(""));
    for command in commands {
        sh(&format!("quickly=; {command}")).ok();
    }
    for member in 0..3 {
        sidecar.expect(&format!("requests_total member=etcd-{member} method=Defragment code=OK"), 1);
    }
    sidecar.expect("findings_total", 0);
}

#[test]
fn every_reply_that_carries_client_urls_changes_in_those_alone() {
    let lab = Lab::new();
    let cluster = lab.cluster(3);
    let _sidecar = lab.sidecar("");
    for request in [
        "v2/members",
        "v2/members/leader",
        "v2/machines",
        "v3/cluster/member/list -d {}",
        "v3beta/cluster/member/list -d {}",
    ] {
        if request.starts_with("v2") && !crate::lab::has_v2_store() {
            continue;
        }
        let direct = format!(
            "curl -fsS --http1.1 --cacert ca.crt --cert root.crt --key root.key https://10.79.0.10:2379/{request}"
        );
        let direct = lab.outside(|| sh(&direct).ok());
        assert!(direct.contains("https://10.79.0.1"), "{direct}");
        for version in ["--http1.0", "--http1.1 --compressed", "--http2-prior-knowledge"] {
            assert_eq!(sh(&format!("curl -fsS {version} $M0/{request}")).ok(), direct.replace("https://", "http://"));
        }
    }
    let update = format!("member update {:x} --peer-urls http://10.79.0.11:2380 -w json", cluster.id(1));
    let add = "member add learner --learner --peer-urls https://10.79.0.13:2380 -w json";
    for command in ["member list -w json", &update, add] {
        let reply = crate::lab::eventually(|| sh(&format!("etcdctl --endpoints $M0 {command}")).result());
        assert_eq!(reply.matches(r#""clientURLs":["http://10.79.0.1"#).count(), 3, "{reply}");
        assert_eq!(reply.contains("https://10.79.0.13:2380"), command == add, "a peer URL stays as it is");
    }
}

#[tokio::test]
async fn flow_control_stays_exact_when_replies_shrink() {
    // The URL loses its `s`, or becomes an alias if the rules could not be checked in time. Both are shorter.
    rewrites_beside_a_watch("https://10.79.0.1#:2379", "http://1").await;
}

#[tokio::test]
async fn flow_control_stays_exact_when_replies_grow() {
    rewrites_beside_a_watch("https://e:2379", "http://127.0.0.1:15").await;
}

/// `h2` fails a connection whose window is overrun, and stalls on one that has lost credit.
async fn rewrites_beside_a_watch(advertise: &'static str, expected: &str) {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(ClusterPlan { size: 1, advertise, ..ClusterPlan::default() });
    let sidecar = lab.sidecar("");
    for (window, lists) in [(65_535, 20_000), (16, 400)] {
        let client = Client::connect_with("10.79.0.10:2379", h2::client::Builder::new().initial_window_size(window))
            .await
            .unwrap();
        let (key, value) = (format!("key-{window}"), noise(window as usize / 2));
        let mut watch = client.watch(&key, 0).await.unwrap();
        let calls = futures_util::stream::iter(0..lists).for_each_concurrent(16, async |number| {
            let list = client.member_list().await.unwrap();
            assert!(list.members[0].client_urls[0].starts_with(expected), "{list:?}");
            if number % 100 == 0 {
                client.put(&key, &value).await.unwrap();
            }
        });
        let events = async {
            let mut seen = 0;
            while seen < lists / 100 {
                let events = watch.next::<WatchReply>().await.unwrap().events;
                assert!(events.iter().all(|event| event.pair.value == value));
                seen += events.len();
            }
        };
        tokio::join!(calls, events);
    }
    sidecar.expect("requests_total method=MemberList code=OK", 20_400);
    sidecar.expect("connections_total", 2);
}

#[test]
fn a_list_that_cannot_be_parsed_goes_through_and_is_counted() {
    let lab = Lab::new();
    let reply = "HTTP/1.1 200 OK\r\nContent-Length: 12\r\n\r\n{\"members\":7";
    let server = lab.tls_server(crate::lab::TLS13, move |stream| {
        _ = std::io::Read::read(stream, &mut [0; 512]);
        _ = std::io::Write::write_all(stream, reply.as_bytes());
    });
    let sidecar = lab.sidecar("");
    assert_eq!(crate::lab::http_get(&server, "/v2/members").unwrap(), reply);
    sidecar.expect("findings_total kind=member_list_unchanged", 1);
}

#[tokio::test]
async fn a_list_that_waits_for_dns_holds_up_nothing_else_on_its_connection() {
    let lab = Lab::new();
    let _cluster = lab.cluster_with(ClusterPlan { advertise: "https://etcd-#.lab:2379", ..ClusterPlan::default() });
    // Each look-up now hangs for minutes, longer than anything here waits.
    let silent = std::net::UdpSocket::bind("127.0.0.1:53").unwrap();
    write("nsswitch.conf", "hosts: files dns\n");
    write("resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n");
    let sidecar = lab.sidecar("");
    let client = Client::connect("10.79.0.10:2379").await.unwrap();
    let mut watch = client.watch("key", 0).await.unwrap();

    let meanwhile = async {
        // etcd has long answered the list by then.
        tokio::time::sleep(std::time::Duration::from_millis(150)).await;
        client.put("key", b"value").await.unwrap();
        watch.next::<WatchReply>().await.unwrap();
    };
    let mut list = std::pin::pin!(client.member_list());
    tokio::select! { biased; _ = &mut list => panic!("the put and the watch waited for the list"), () = meanwhile => {} }
    assert!(list.await.unwrap().members[0].client_urls[0].starts_with("http://127.0.0.1:15"));
    sidecar.expect("request_duration_seconds_bucket method=MemberList le=0.5", 1);

    assert_eq!(crate::aliases::distinct_members("etcdctl --endpoints $M0"), 3);
    silent.set_nonblocking(true).unwrap();
    silent.recv(&mut [0; 512]).expect("the sidecar asked DNS");
}
