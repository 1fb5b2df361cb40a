//! Members and sidecars that fail, stall and stop.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::lab::grpc::{Client, Error, WatchReply};
use crate::lab::http1::Http1;
use crate::lab::{Cluster, Lab, TLS13, connect, eventually, exchange, http_get, keep_alive_call, noise, sh, spawn};

const MIB: usize = 1024 * 1024;

/// Values by revision.
type History = Mutex<BTreeMap<i64, String>>;

#[derive(Default)]
struct Load {
    acknowledged: History,
    watched: History,
    stop_writing: AtomicBool,
    stop_watching: AtomicBool,
}

impl Load {
    /// Writes values that are all different, and moves to the next member on any failure.
    async fn write(&self, writer: usize) {
        let mut values = (0..200_000).map(|number| format!("{writer}-{number}"));
        for member in (writer..).take(10_000).take_while(|_| !self.stop_writing.load(Ordering::Relaxed)) {
            let client =
                Client::connect(&Cluster::address(member % 3)).await.unwrap().with_timeout(Duration::from_secs(2));
            for value in values.by_ref().take_while(|_| !self.stop_writing.load(Ordering::Relaxed)) {
                tokio::time::sleep(Duration::from_millis(5)).await;
                let Ok(reply) = client.put("key", value.as_bytes()).await else { break };
                assert_eq!(self.acknowledged.lock().unwrap().insert(reply.header.revision, value), None);
            }
        }
    }

    /// Has no timeout of its own: only the sidecar's reset moves it on.
    async fn watch(&self) {
        let mut next = 2;
        for member in (0..10_000).map(|turn| turn % 3) {
            let _: Result<(), Error> = async {
                let mut watch = Client::connect(&Cluster::address(member)).await?.watch("key", next).await?;
                loop {
                    for event in watch.next::<WatchReply>().await?.events {
                        assert_eq!(event.pair.revision, next, "every revision once, in order");
                        self.watched.lock().unwrap().insert(next, String::from_utf8(event.pair.value)?);
                        next += 1;
                    }
                }
            }
            .await;
        }
    }

    #[tokio::main(flavor = "current_thread")]
    async fn run(&self) {
        let stopped = async {
            tokio::join!(self.write(0), self.write(1), self.write(2));
            while !self.stop_watching.load(Ordering::Relaxed) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! { () = stopped => {}, () = self.watch() => panic!("the watcher gave up") }
    }

    /// Waits until more writes are acknowledged, and the watcher has seen them.
    #[track_caller]
    fn goes_on(&self) {
        let newest = |history: &History| history.lock().unwrap().last_key_value().map_or(0, |(revision, _)| *revision);
        let goal = newest(&self.acknowledged) + 30;
        eventually(|| {
            (newest(&self.acknowledged).min(newest(&self.watched)) >= goal)
                .then_some(())
                .ok_or("the load has stalled".into())
        });
    }
}

#[test]
fn under_load_no_fault_loses_or_repeats_a_write_or_a_revision() {
    let lab = Lab::new();
    let mut cluster = lab.cluster(3);
    let sidecar = lab.sidecar("--connect-timeout=2s");
    let etcdctl_watch = spawn("etcdctl --endpoints $ALL watch key --rev 2");
    let load = Arc::new(Load::default());
    let running = std::thread::spawn({
        let load = load.clone();
        move || load.run()
    });
    let carries_on = || {
        load.goes_on();
        sh("for _ in 1 2 3; do etcdctl --endpoints $ALL --command-timeout 20s get other; done").ok();
    };
    carries_on();

    // The watcher starts on member 0, and moves to member 1.
    cluster.members[0].kill();
    carries_on();
    cluster.restart(0);
    cluster.black_hole(1);
    carries_on();
    cluster.restore_network();
    let leader = cluster.leader();
    cluster.members[leader].kill();
    carries_on();

    load.stop_writing.store(true, Ordering::Relaxed);
    let (acknowledged, watched) = eventually(|| {
        let (acknowledged, watched) = (load.acknowledged.lock().unwrap().clone(), load.watched.lock().unwrap().clone());
        (watched.keys().last() >= acknowledged.keys().last())
            .then_some((acknowledged, watched))
            .ok_or("the watcher lags".into())
    });
    load.stop_watching.store(true, Ordering::Relaxed);
    running.join().unwrap();
    assert!(acknowledged.iter().all(|(revision, value)| watched.get(revision) == Some(value)));
    assert_eq!(
        watched.values().collect::<std::collections::HashSet<_>>().len(),
        watched.len(),
        "a write was applied twice"
    );
    let expected: String = watched.values().map(|value| format!("PUT\nkey\n{value}\n")).collect();
    eventually(|| {
        let events: String =
            etcdctl_watch.output().split_inclusive('\n').filter(|line| !line.starts_with('{')).collect();
        events.starts_with(&expected).then_some(()).ok_or("etcdctl's watch saw something else".into())
    });
    sidecar.expect_some("connect_errors_total member=etcd-0 reason=refused");
}

#[tokio::test]
async fn a_silent_watch_is_closed_early_only_if_its_member_is_black_holed() {
    let lab = Lab::new();
    let cluster = lab.cluster(2);
    let sidecar = lab.sidecar("");
    let client = async |member| Client::connect(&Cluster::address(member)).await.unwrap();
    let (healthy, silent, late_writer) = (client(0).await, client(1).await, client(1).await);
    let mut stays = healthy.watch("key", 0).await.unwrap();
    let mut lost = silent.watch("key", 0).await.unwrap();
    late_writer.get("key").await.unwrap();

    cluster.black_hole(1);
    // A write stops the kernel's probes.
    let late_write = async {
        tokio::time::sleep(Duration::from_secs(6)).await;
        late_writer.get("key").await
    };
    let both =
        tokio::time::timeout(Duration::from_secs(20), async { tokio::join!(lost.next::<WatchReply>(), late_write) });
    assert!(matches!(both.await, Ok((Err(_), Err(_)))));
    sidecar.expect("requests_total member=etcd-1 method=Watch code=Unavailable", 1);
    sidecar.expect("connections_lost_total member=etcd-1 reason=timeout", 2);
    assert!(sidecar.wait_for("connection lost").contains("etcd-1"));

    tokio::time::timeout(Duration::from_secs(4), stays.next::<WatchReply>()).await.unwrap_err();
    healthy.put("key", b"still here").await.unwrap();
    assert_eq!(stays.next::<WatchReply>().await.unwrap().events[0].pair.value, b"still here");
}

#[tokio::test]
async fn a_short_outage_ends_no_connection_whose_client_has_nowhere_to_go_or_would_not_reconnect() {
    let lab = Lab::new();
    let cluster = lab.cluster(2);
    let sidecar = lab.sidecar("");
    let create = serde_json::json!({"create_request": {"key": "a2V5"}});
    let mut json = Http1::connect(&Cluster::address(1)).await.send("POST", "/v3/watch", create).await.unwrap();
    json.next().await.unwrap();
    let client = Client::connect(&Cluster::address(0)).await.unwrap();
    let mut grpc = client.watch("key", 0).await.unwrap();
    sidecar.expect("member_has_leader", 2);

    cluster.black_hole(0);
    cluster.black_hole(1);
    tokio::time::sleep(Duration::from_secs(12)).await;
    // Member 0 serves again, while the JSON watch's member is still silent.
    lab.outside(|| sh("iptables -D INPUT 1; iptables -D OUTPUT 1").ok());
    tokio::time::sleep(Duration::from_secs(4)).await;
    cluster.restore_network();

    client.put("key", b"after").await.unwrap();
    assert_eq!(grpc.next::<WatchReply>().await.unwrap().events[0].pair.value, b"after");
    assert_eq!(json.next().await.unwrap().unwrap()["result"]["events"][0]["kv"]["value"], "YWZ0ZXI=");
    assert_eq!(sidecar.metrics().sum("connections_lost_total"), 0.0);
}

#[test]
fn a_slow_reader_at_either_end_slows_the_sender_and_costs_bounded_memory() {
    const PIECES: usize = 128;
    // Longer than a dead path is given.
    const STALL: Duration = Duration::from_secs(20);
    fn send(mut sink: impl Write, sent: &AtomicUsize) {
        let piece = noise(MIB);
        while sent.fetch_add(1, Ordering::Relaxed) < PIECES {
            sink.write_all(&piece).and_then(|()| sink.flush()).unwrap();
        }
    }
    fn receive(mut source: impl Read) -> bool {
        let (expected, mut piece) = (noise(MIB), vec![0; MIB]);
        (0..PIECES).all(|_| source.read_exact(&mut piece).is_ok() && piece == expected)
    }
    static SENT: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

    let lab = Lab::new();
    let resume = Arc::new(std::sync::Barrier::new(2));
    let resumed = resume.clone();
    let eager_member = lab.tls_server(TLS13, |stream| send(stream, &SENT[0]));
    let slow_member = lab.tls_server(TLS13, move |stream| {
        stream.read_exact(&mut [0; 5]).unwrap();
        resumed.wait();
        let intact = receive(&mut *stream);
        _ = write!(stream, "{intact}");
    });
    let sidecar = lab.sidecar("");
    let before = sidecar.resident_bytes();
    let [slow_app, eager_app] = [eager_member, slow_member].map(|member| connect(&member));
    [&slow_app, &eager_app].iter().for_each(|app| (&mut &**app).write_all(b"hello").unwrap());
    let upload = std::thread::spawn(move || {
        send(&eager_app, &SENT[1]);
        std::io::read_to_string(eager_app).unwrap()
    });

    std::thread::sleep(STALL);
    assert!(SENT.iter().all(|sent| (1..PIECES / 2).contains(&sent.load(Ordering::Relaxed))), "{SENT:?} MiB");
    assert!(sidecar.resident_bytes() < before + 4 * MIB);
    resume.wait();
    assert!(receive(&slow_app));
    assert_eq!(upload.join().unwrap(), "true");
}

#[test]
fn an_app_that_writes_and_never_reads_is_reset_when_its_member_goes() {
    let lab = Lab::new();
    let server = lab.tls_server(TLS13, |stream| {
        stream.sock.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
        let piece = noise(MIB);
        _ = (0..256).try_for_each(|_| stream.write_all(&piece).and_then(|()| stream.flush()));
        socket2::SockRef::from(&stream.sock).set_linger(Some(Duration::ZERO)).unwrap();
        stream.sock.shutdown(std::net::Shutdown::Read).unwrap();
    });
    let sidecar = lab.sidecar("");
    let mut app = connect(&server);
    eventually(|| app.write_all(b"hello").err().ok_or("the app can still write".into()));
    sidecar.expect("connections_active", 0);
}

#[test]
fn etcd_answers_an_app_that_has_half_closed() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let mut app = connect("10.79.0.10:2379");
    app.write_all(b"GET /version HTTP/1.1\r\nHost: etcd\r\n\r\n").unwrap();
    app.shutdown(std::net::Shutdown::Write).unwrap();
    assert!(std::io::read_to_string(app).unwrap().contains("etcdserver"));
    sidecar.expect("connections_active", 0);
}

#[test]
fn after_sigterm_it_serves_until_the_last_connection_has_gone() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let mut sidecar = lab.sidecar("--drain-timeout=10m");
    let open = connect("10.79.0.10:2379");
    keep_alive_call(&open).unwrap();

    sidecar.signal(Signal::SIGTERM);
    sidecar.wait_for("draining");
    sh("etcdctl --endpoints $M0 put a b").ok();
    keep_alive_call(&open).unwrap();
    assert_eq!(sidecar.exit_status(), None);
    drop(open);
    assert!(sidecar.wait().success());
}

#[test]
fn the_drain_timeout_ends_the_wait_and_then_nothing_leaves_the_pod() {
    let lab = Lab::new();
    let outside = lab.listen(2379);
    let mut sidecar = lab.sidecar("--drain-timeout=300ms");
    let _open = connect("10.79.0.200:2379");
    sidecar.get("/readyz");
    sidecar.signal(Signal::SIGTERM);
    assert!(sidecar.wait().success());
    assert!(sidecar.wait_for("stopped").contains("connections=1"));

    assert_eq!(http_get("10.79.0.200:2379", "/").unwrap_err().kind(), ErrorKind::ConnectionRefused);
    outside.set_nonblocking(true).unwrap();
    assert_eq!(outside.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[tokio::test]
async fn garbage_on_other_connections_affects_no_one() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let client = Client::connect("10.79.0.10:2379").await.unwrap();
    let mut watch = client.watch("key", 0).await.unwrap();

    let starts: [&[u8]; 5] = [
        b"",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0",
        b"GET ",
        b"\x16\x03\x01\x02\x00\x01",
    ];
    for round in 0..200 {
        let mut vandal = connect("10.79.0.10:2379");
        _ = vandal.write_all(&[starts[round % 5], &noise(1 + round * 97)].concat());
        client.put("key", &noise(round)).await.unwrap();
        assert_eq!(watch.next::<WatchReply>().await.unwrap().events[0].pair.value, noise(round));
    }
    _ = exchange("10.79.0.10:2379", b"GET\x01\r\n\r\n");
    sidecar.expect("requests_total method=Put code=OK", 200);
    sidecar.expect_some("findings_total kind=unparsed_traffic");
    sidecar.expect("connections_active", 1);
    assert!(!sidecar.output().contains("panicked"));
}

#[test]
fn only_a_connection_that_is_reset_under_the_app_counts_as_lost() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let [left, cut] = [(); 2].map(|()| connect("10.79.0.10:2379"));
    [&left, &cut].iter().for_each(|app| _ = keep_alive_call(app).unwrap());
    socket2::SockRef::from(&left).set_linger(Some(Duration::ZERO)).unwrap();
    drop(left);
    sidecar.expect("connections_active", 1);

    lab.outside(|| sh("iptables -A INPUT -i hosts -p tcp --dport 2379 -j REJECT --reject-with tcp-reset").ok());
    keep_alive_call(&cut).unwrap_err();
    sidecar.expect("connections_lost_total member=etcd-0 reason=reset", 1);
    sidecar.expect("connections_lost_total", 1);
    sidecar.wait_for("connection lost");
}

#[test]
fn an_app_that_resets_while_its_member_is_not_reading_frees_its_slot() {
    let lab = Lab::new();
    let cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let mut app = connect("10.79.0.10:2379");
    keep_alive_call(&app).unwrap();
    cluster.freeze(0);
    app.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    app.write_all(b"POST /v3/kv/put HTTP/1.1\r\nHost: etcd\r\nContent-Length: 999999999\r\n\r\n").unwrap();
    (0..256).try_for_each(|_| app.write_all(&[b' '; MIB])).unwrap_err();

    socket2::SockRef::from(&app).set_linger(Some(Duration::ZERO)).unwrap();
    drop(app);
    sidecar.expect("connections_active", 0);
    sidecar.expect("requests_total method=Put code=Canceled", 1);
}

#[test]
fn a_log_that_nobody_reads_stops_nothing() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    // `sed` passes on the first lines, and then the pipe stays open and unread.
    let unread = r#"bash -c 'exec "$@" 2> >(sed /listening/q; exec sleep 600)' -"#;
    sh("etcd-sidecar init").ok();
    let sidecar = crate::lab::Sidecar::run_as(2379, unread, "");
    sh(&format!("head -c 65536 /dev/zero >/proc/{}/fd/2", sidecar.pid())).ok();
    // Each address that cannot be reached is worth a line.
    for answer in ["tcp-reset", "icmp-net-unreachable"] {
        let from_sidecar = "-d 10.79.1.0/24 -m owner --uid-owner 2379 -p tcp";
        sh(&format!("iptables -A OUTPUT {from_sidecar} -j REJECT --reject-with {answer}")).ok();
        sh("curl -s 10.79.1.[1-60]:2379").fails();
        sh(&format!("iptables -D OUTPUT {from_sidecar} -j REJECT --reject-with {answer}")).ok();
    }
    sidecar.expect("connect_errors_total", 120);
    sidecar.expect_some("log_lines_dropped_total");
    sh("etcdctl --endpoints $M0 put a b").ok();
    assert!(sidecar.get("/healthz").contains(" 200 "));
}
