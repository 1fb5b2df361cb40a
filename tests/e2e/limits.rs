//! Too many, too slow and too strange.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::lab::{Lab, Sidecar, connect, eventually, exchange, http_get, keep_alive_call, sh};

const MEMBER: &str = "10.79.0.10:2379";
const MIB: usize = 1024 * 1024;

/// Opens connections until one is refused, and returns those that work.
fn fill_up() -> Vec<TcpStream> {
    let open = || {
        let socket = TcpStream::connect(MEMBER)?;
        socket.set_read_timeout(Some(crate::lab::patience()))?;
        keep_alive_call(&socket).map(|_| socket)
    };
    let was_reset = |error: &std::io::Error| {
        assert!(matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe), "{error}")
    };
    (0..200).map_while(|_| open().inspect_err(was_reset).ok()).collect()
}

/// It is full, and yet at rest, answering, and serving those it let in. Then it recovers.
fn assert_copes(sidecar: &Sidecar, open: Vec<TcpStream>, reason: &str) {
    let extra: Vec<_> = (0..20).map(|_| TcpStream::connect(MEMBER)).collect();
    sidecar.expect_that(&format!("connections_refused_total reason={reason}"), |count| count >= 18.0);
    let ticks = || sh(&format!("awk '{{print $14 + $15}}' /proc/{}/stat", sidecar.pid())).ok().parse::<u64>().unwrap();
    let before = ticks();
    std::thread::sleep(Duration::from_secs(1));
    assert!(ticks() - before < 10, "it spins");
    assert!(sidecar.get("/healthz").contains(" 200 "));
    for socket in &open {
        keep_alive_call(socket).unwrap();
    }
    drop((open, extra));
    eventually(|| http_get(MEMBER, "/version").map_err(|error| error.to_string()));
}

#[test]
fn past_max_connections_the_refusal_is_quick_and_counted() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("--max-connections=5");
    let open = fill_up();
    assert_eq!(open.len(), 5);
    assert!(sidecar.get("/readyz").contains(" 200 "));
    assert_copes(&sidecar, open, "max_connections");
}

#[test]
fn out_of_descriptors_the_refusal_is_quick_and_counted() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    sh("etcd-sidecar init").ok();
    let sidecar = Sidecar::run_as(2379, "prlimit --nofile=128", "");
    let open = fill_up();
    assert!((10..64).contains(&open.len()), "{}", open.len());
    assert!(sidecar.get("/readyz").contains(" 200 "));
    assert_copes(&sidecar, open, "file_descriptors");
    drop(sidecar);

    // A limit that is lowered later takes the sidecar by surprise.
    let sidecar = lab.sidecar("");
    sh(&format!("setpriv --reuid 2379 --regid 2379 --clear-groups prlimit --pid {} --nofile=40", sidecar.pid())).ok();
    assert_copes(&sidecar, fill_up(), "file_descriptors");
}

#[test]
fn slow_and_oversized_admin_requests_harm_nothing() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let sidecar = lab.sidecar("");
    let before = sidecar.descriptors();
    let slow = [(); 200].map(|()| connect("127.0.0.1:15380"));
    slow.iter().for_each(|mut socket| _ = socket.write_all(b"GET /metr"));
    let oversized =
        exchange("127.0.0.1:15380", format!("GET /metrics HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(MIB)).as_bytes());
    assert!(!oversized.is_ok_and(|reply| reply.contains(" 200 ")));

    assert!(sidecar.get("/readyz").contains(" 200 "));
    assert!(sidecar.descriptors() <= before + 20);
    sh("etcdctl --endpoints $M0 put a b").ok();
}

#[test]
fn random_paths_and_destinations_give_a_bounded_number_of_series() {
    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    lab.outside(|| sh("ip route add local 10.79.8.0/22 dev lo").ok());
    sh("ip route add 10.79.8.0/22 via 10.79.0.200").ok();
    let sidecar = lab.sidecar("");
    let wander = |numbers: std::ops::Range<usize>| {
        for number in numbers.clone() {
            http_get(&format!("10.79.{}.{}:2379", 8 + number / 250, 1 + number % 250), "/").unwrap_err();
            http_get(MEMBER, &format!("/{}{number}", ["", "v3/"][number % 2])).unwrap();
        }
        sidecar.expect("connect_errors_total", numbers.end as u64);
        sidecar.expect("requests_total member=etcd-0 method=other", numbers.end as u64);
        sidecar.metrics().0.lines().count()
    };
    assert_eq!(wander(0..100), wander(100..400));
    sidecar.expect_some("connect_errors_total member=other address=other");
}

#[test]
fn ten_thousand_open_and_a_hundred_thousand_short_connections_leave_nothing_behind() {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).unwrap();
    assert!(hard_limit >= 20_000, "this test needs `ulimit -Hn` of 20000 or more");
    // The sidecar needs two descriptors for each, and some for itself.
    let at_once = 10_000.min((hard_limit - 400) / 2);

    let lab = Lab::new();
    let _cluster = lab.cluster(1);
    let listener = lab.listen(2379);
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            _ = socket.read(&mut [0; 512]).and_then(|_| socket.write_all(b"!"));
        }
    });
    let sidecar = lab.sidecar("");
    // A reset leaves no TIME_WAIT, which would use up the ports.
    let reset = |socket: TcpStream| socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
    // One in ten is mTLS to etcd; the others bring their own TLS, which is quicker to set up.
    let short = |number: u64| {
        let mut socket = connect(if number.is_multiple_of(10) { MEMBER } else { "10.79.0.200:2379" });
        if number.is_multiple_of(10) {
            keep_alive_call(&socket).unwrap();
        } else {
            socket.write_all(b"\x16\x03\x01\x02\x00\x01").and_then(|()| socket.read_exact(&mut [0])).unwrap();
        }
        reset(socket);
    };
    (0..100).for_each(short);
    sidecar.expect("connections_total", 100);
    sidecar.expect("connections_active", 0);
    let footprint = || (sidecar.descriptors(), sidecar.metrics().sum("tasks") as usize, sidecar.resident_bytes());
    let before = footprint();

    let in_parallel = |count: u64, each: &(dyn Fn(u64) -> Option<TcpStream> + Sync)| -> Vec<TcpStream> {
        std::thread::scope(|scope| {
            let threads = [0, 1, 2, 3].map(|_| scope.spawn(|| (0..count / 4).filter_map(each).collect::<Vec<_>>()));
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        })
    };
    let open = in_parallel(at_once, &|_| Some(connect(MEMBER)).filter(|socket| keep_alive_call(socket).is_ok()));
    sidecar.expect("connections_active", at_once);
    open.into_iter().for_each(reset);
    sidecar.expect("connections_active", 0);
    in_parallel(100_000, &|number| {
        short(number);
        None
    });

    sidecar.expect("connections_total", 100_100 + at_once);
    eventually(|| {
        let after = footprint();
        // Two idle pipes are kept.
        let same = after.0 <= before.0 + 4 && after.1 <= before.1 && after.2 <= before.2 + 4 * MIB;
        same.then_some(()).ok_or(format!("descriptors, tasks and memory went from {before:?} to {after:?}"))
    });
}
