//! A pod and the network around it, in namespaces that belong to one test.
//!
//! [`Lab::new`] moves the calling thread into the pod, so whatever the test dials or starts is in
//! there. [`Lab::outside`] steps over to the hosts. Neither has a route out.

mod cluster;
pub mod grpc;
pub mod http1;
mod pki;
mod process;
mod selector;
mod sidecar;
pub mod steady;
mod tls_server;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

pub use cluster::{Cluster, ClusterPlan};
pub use pki::{Ca, Leaf};
pub use process::{Process, has_v2_store, sh, spawn};
pub use sidecar::{Sidecar, with_v2};
pub use tls_server::{ServerStream, TLS12, TLS13};

/// Every command's working directory. Each lab has its own.
pub const DIR: &str = "/run/lab";
pub const POD_IP: &str = "10.79.0.2";
/// Leads to each member in turn, once [`Cluster::add_service`] is called.
pub const SERVICE: &str = "10.79.0.100:2379";
/// A host for whatever else a test serves.
pub const SPARE_IP: &str = "10.79.0.200";

pub struct Lab {
    /// Signs the members' certificates and the pod's, which has the CN `app`.
    pub ca: Ca,
    outside: File,
}

impl Lab {
    pub fn new() -> Self {
        unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)
            .expect("the lab needs root, to make namespaces: run `make test`");
        let outside = File::open("/proc/thread-self/ns/net").unwrap();
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        make_files_private();
        let lab = Self { ca: Ca::new("ca"), outside };
        lab.connect_pod();
        fs::create_dir(path("tls")).unwrap();
        lab.ca.issue("tls/tls", Leaf::client("app"));
        sh("cp ca.crt tls/").ok();
        lab
    }

    /// Runs `action` among the hosts. Sockets and processes that it makes stay there.
    pub fn outside<T: Send>(&self, action: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| {
            let visitor = scope.spawn(|| {
                setns(&self.outside, CloneFlags::CLONE_NEWNET).unwrap();
                action()
            });
            visitor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Replaces the lab's DNS, which also answers reverse look-ups with a line's first name.
    pub fn set_hosts(&self, hosts: &str) {
        write("hosts", format!("127.0.0.1 localhost\n{hosts}\n"));
    }

    fn connect_pod(&self) {
        let quiet = "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad; echo 1 >/proc/sys/net/ipv4/conf/all/promote_secondaries; ip link set lo up";
        let namespace = format!("/proc/{}/fd/{}", std::process::id(), std::os::fd::AsRawFd::as_raw_fd(&self.outside));
        self.outside(|| sh(quiet).ok());
        sh(&format!(
            "{quiet}; ip -batch - <<END
            link add eth0 type veth peer name hosts netns {namespace}
            address add {POD_IP}/16 dev eth0
            address add fd79::2/64 dev eth0
            link set eth0 up\nEND"
        ))
        .ok();
        let addresses: String = [10, 11, 12, 13, 100, 200]
            .map(|host| format!("address add 10.79.0.{host}/16 dev hosts\naddress add fd79::{host}/64 dev hosts\n"))
            .concat();
        self.outside(|| sh(&format!("ip -batch - <<END\n{addresses}link set hosts up\nEND")).ok());
    }
}

pub fn path(name: &str) -> String {
    format!("{DIR}/{name}")
}

pub fn write(name: &str, contents: impl AsRef<[u8]>) {
    fs::write(path(name), contents).unwrap();
}

pub fn read(name: &str) -> String {
    String::from_utf8_lossy(&fs::read(path(name)).unwrap_or_default()).into_owned()
}

/// How long to wait for something that must happen. `LAB_SLOWNESS` stretches it under emulation.
pub fn patience() -> Duration {
    Duration::from_secs(30) * std::env::var("LAB_SLOWNESS").ok().and_then(|factor| factor.parse().ok()).unwrap_or(1)
}

/// Retries until `attempt` succeeds, and fails with its last complaint if it never does.
#[track_caller]
pub fn eventually<T>(attempt: impl FnMut() -> Result<T, String>) -> T {
    within(patience(), attempt)
}

#[track_caller]
pub fn within<T>(limit: Duration, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + limit;
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(complaint) if Instant::now() > deadline => panic!("still, after {limit:?}: {complaint}"),
            Err(_) => std::thread::sleep(Duration::from_millis(40)),
        }
    }
}

/// Waits until `is_done`, or until the limit has passed. Unlike [`within`], it does not fail then.
pub fn wait_at_most(limit: Duration, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + limit;
    while !is_done() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(40));
    }
}

pub fn connect(address: &str) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

/// Sends bytes, and reads until the other end closes.
pub fn exchange(address: &str, request: &[u8]) -> std::io::Result<String> {
    let (mut socket, mut reply) = (TcpStream::connect(address)?, Vec::new());
    socket.set_read_timeout(Some(patience()))?;
    socket.write_all(request)?;
    socket.read_to_end(&mut reply)?;
    Ok(String::from_utf8_lossy(&reply).into_owned())
}

/// Asks for `/version` on a connection that stays open, and returns the reply.
pub fn keep_alive_call(mut socket: &TcpStream) -> std::io::Result<String> {
    socket.write_all(b"GET /version HTTP/1.1\r\nHost: etcd\r\n\r\n")?;
    let (mut reply, mut buffer) = (String::new(), [0; 512]);
    while !reply.ends_with('}') {
        match socket.read(&mut buffer)? {
            0 => return Err(std::io::ErrorKind::UnexpectedEof.into()),
            length => reply += &String::from_utf8_lossy(&buffer[..length]),
        }
    }
    Ok(reply)
}

/// The whole reply, head included.
pub fn http_get(address: &str, path: &str) -> std::io::Result<String> {
    exchange(address, format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
}

/// Bytes with no short period, so that a lost, repeated or misplaced piece shows.
pub fn noise(length: usize) -> Vec<u8> {
    let mut state = 0x2379_u64 + length as u64;
    let mut bytes = Vec::with_capacity(length + 8);
    while bytes.len() < length {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        bytes.extend_from_slice(&(state ^ state >> 32).to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

/// Gives this thread its own `/run` and name service, and a copy of the binary that any uid can reach.
fn make_files_private() {
    const NONE: Option<&str> = None;
    let bind = |source: &str, target: &str| mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE).unwrap();
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
    let resolver = fs::canonicalize("/etc/resolv.conf").expect("the lab needs an /etc/resolv.conf to mount over");
    mount(Some("lab"), "/run", Some("tmpfs"), MsFlags::empty(), Some("mode=755")).unwrap();
    // With systemd-resolved, the file lives in the /run that was just hidden.
    if resolver.starts_with("/run") {
        fs::create_dir_all(resolver.parent().unwrap()).unwrap();
        fs::write(&resolver, "").unwrap();
    }
    fs::create_dir_all(path("bin")).unwrap();
    write("bin/etcd-sidecar", "");
    bind(&binary_under_test(), &path("bin/etcd-sidecar"));
    for (name, contents) in
        [("hosts", "127.0.0.1 localhost\n"), ("nsswitch.conf", "hosts: files\n"), ("resolv.conf", "")]
    {
        write(name, contents);
        bind(&path(name), Path::new("/etc").join(name).to_str().unwrap());
    }
}

/// The binary that cargo built, unless `SIDECAR_BIN` names another, such as the last release.
fn binary_under_test() -> String {
    let other = std::env::var("SIDECAR_BIN").ok().filter(|file| !file.is_empty());
    let binary = other.unwrap_or_else(|| env!("CARGO_BIN_EXE_etcd-sidecar").to_owned());
    assert!(Path::new(&binary).is_file(), "SIDECAR_BIN={binary} is not a file");
    binary
}
