//! An etcd host and one pod for each peer, in namespaces with no route out.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};

use crate::load;
use crate::options::Options;
use crate::process::{Process, output, sh};
use crate::programs::Programs;

/// On tmpfs: certificates, configurations, logs and etcd's data.
pub const DIR: &str = "/run/bench";
pub const ETCD: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 79, 0, 10), 2379);
/// For the stand-in.
pub const PLAIN_ETCD: SocketAddrV4 = SocketAddrV4::new(*ETCD.ip(), 2479);
/// For `sick-member`.
pub const MEMBERS: [Ipv4Addr; 3] =
    [Ipv4Addr::new(10, 79, 1, 2), Ipv4Addr::new(10, 79, 2, 2), Ipv4Addr::new(10, 79, 3, 2)];
pub const SERVICE: Ipv4Addr = Ipv4Addr::new(10, 79, 0, 100);
/// The rules exempt it.
pub const PROXY_UID: u32 = 2379;

pub struct Lab {
    pub programs: Programs,
    /// Where etcd runs.
    pub outside: Network,
}

impl Lab {
    pub fn new(options: &Options) -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNS).context("the benchmark needs root: start it with bench/run")?;
        let outside = Network::create()?;
        sh(&format!(
            "mount --make-rprivate /
            mount -t tmpfs -o mode=755 bench /run
            install -d -m 755 {DIR}
            ip address add {}/32 dev lo",
            ETCD.ip()
        ))?;
        issue_certificates()?;
        Ok(Self { programs: Programs::mount(options)?, outside })
    }

    pub fn add_pod(&self, number: usize, captured: bool) -> Result<Network> {
        self.add_pod_behind(&self.outside, number, captured)
    }

    /// Every captured pod gets its rules from `etcd-sidecar init`, whichever proxy it holds.
    pub fn add_pod_behind(&self, router: &Network, number: usize, captured: bool) -> Result<Network> {
        let pod = router.add_host(Ipv4Addr::new(10, 80, number.try_into()?, 2))?;
        pod.enter()?;
        sh("echo 16384 65000 >/proc/sys/net/ipv4/ip_local_port_range; echo 1 >/proc/sys/net/ipv4/tcp_tw_reuse")?;
        if captured {
            output(&mut self.programs.sidecars[0].command("init"))?;
        }
        router.enter()?;
        Ok(pod)
    }

    /// A member that demands client certificates, and holds only the keys that the workloads read.
    pub fn start_etcd(&self) -> Result<Process> {
        self.outside.enter()?;
        _ = fs::remove_dir_all(format!("{DIR}/data"));
        // The short election makes it ready sooner.
        let mut command = self.programs.etcd.command(&format!(
            "--name etcd --data-dir data --logger zap --log-level error --heartbeat-interval 30 --election-timeout 150
            --listen-client-urls https://{ETCD},http://{PLAIN_ETCD} --advertise-client-urls https://{ETCD}
            --cert-file etcd.crt --key-file etcd.key --trusted-ca-file ca.crt --client-cert-auth
            --quota-backend-bytes 8589934592"
        ));
        let mut etcd = Process::spawn(&mut command, format!("{DIR}/etcd.log"))?;
        etcd.wait_until(load::seed).context("starting etcd")?;
        Ok(etcd)
    }
}

/// A network namespace.
pub struct Network(File);

impl Network {
    /// From now on, the sockets and processes that this thread makes are in there.
    pub fn enter(&self) -> Result<()> {
        Ok(setns(&self.0, CloneFlags::CLONE_NEWNET)?)
    }

    /// Enters it too.
    pub fn create() -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNET)?;
        sh("ip link set lo up")?;
        Ok(Self(File::open("/proc/thread-self/ns/net")?))
    }

    /// A new namespace with this address, whose only route leads here.
    pub fn add_host(&self, ip: Ipv4Addr) -> Result<Self> {
        let [first, second, third, _] = ip.octets();
        let gateway = Ipv4Addr::new(first, second, third, 1);
        let link = format!("to-{second}-{third}");
        let host = Self::create()?;
        sh(&format!(
            "ip link add eth0 type veth peer name {link} netns {}
            ip address add {ip}/24 dev eth0
            ip link set eth0 up
            ip route add 10.0.0.0/8 via {gateway}",
            self.path()
        ))?;
        self.enter()?;
        sh(&format!("ip address add {gateway}/24 dev {link}; ip link set {link} up"))?;
        Ok(host)
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

/// The app's has no CN, because `etcd grpc-proxy` refuses one.
fn issue_certificates() -> Result<()> {
    let members: String = MEMBERS.iter().map(|ip| format!("IP:{ip},")).collect();
    sh(&format!(
        r#"cd {DIR}
        issue() {{
            name=$1; shift
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
                -keyout $name.key -out $name.crt "$@"
        }}
        signed='-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE'
        issue ca -subj /CN=ca
        issue etcd -subj /CN=etcd $signed -addext subjectAltName=IP:{},DNS:etcd.bench
        issue members -subj /O=etcd $signed -addext subjectAltName={members}IP:{SERVICE},DNS:etcd.bench
        issue app -subj /O=app $signed
        cat app.crt app.key >app.pem
        cat etcd.crt etcd.key >front.pem
        install -d scratch
        chown {PROXY_UID} ca.crt app.* front.pem scratch"#,
        ETCD.ip()
    ))
    .map(drop)
}
