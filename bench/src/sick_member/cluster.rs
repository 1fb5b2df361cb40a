//! Three members and a Service, behind a router of their own, and what can go wrong with them.

use std::fs;
use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};

use crate::lab::{DIR, ETCD, MEMBERS, Network, SERVICE};
use crate::metrics;
use crate::process::{Process, eventually, sh};
use crate::programs::Programs;

const METRICS_PORT: u16 = 2381;

#[derive(Clone, Copy)]
pub enum Fault {
    /// The process is stopped. Its kernel still accepts connections and data.
    Hang,
    /// It cannot reach its peers, and still answers its clients' pings.
    CutOff,
}

pub struct Cluster {
    /// Not the lab's own, where the Service's connection tracking would slow the other workloads.
    pub router: Network,
    members: Vec<Process>,
}

impl Cluster {
    pub fn start(programs: &Programs) -> Result<Self> {
        let router = Network::create()?;
        sh("echo 1 >/proc/sys/net/ipv4/ip_forward")?;
        let peers: Vec<_> = MEMBERS.iter().map(|ip| format!("{ip}=http://{ip}:2380")).collect();
        let mut members = Vec::new();
        for ip in MEMBERS {
            let host = router.add_host(ip)?;
            host.enter()?;
            _ = fs::remove_dir_all(format!("{DIR}/data-{ip}"));
            // With --pre-vote, the default since 3.5, a member that comes back starts no election.
            let mut command = programs.etcd.command(&format!(
                "--name {ip} --data-dir data-{ip} --logger zap --log-level error --pre-vote
                --listen-client-urls https://{ip}:2379 --advertise-client-urls https://{ip}:2379
                --listen-peer-urls http://{ip}:2380 --initial-advertise-peer-urls http://{ip}:2380
                --listen-metrics-urls http://{ip}:{METRICS_PORT} --initial-cluster {}
                --cert-file members.crt --key-file members.key --trusted-ca-file ca.crt --client-cert-auth",
                peers.join(",")
            ));
            members.push(Process::spawn(&mut command, format!("{DIR}/etcd-{ip}.log"))?);
        }
        router.enter()?;
        for (member, ip) in members.iter_mut().zip(MEMBERS) {
            member.wait_until(|| ensure_leader(ip)).context("starting etcd")?;
        }
        Ok(Self { router, members })
    }

    pub fn follower(&self) -> Result<usize> {
        self.router.enter()?;
        for (number, ip) in MEMBERS.into_iter().enumerate() {
            if metric(ip, "etcd_server_is_leader")? == 0 {
                return Ok(number);
            }
        }
        anyhow::bail!("every member says that it leads")
    }

    /// How many leaders there have been, as seen by a member other than `sick`.
    pub fn leaders_seen(&self, sick: usize) -> Result<u64> {
        self.router.enter()?;
        eventually(|| metric(MEMBERS[(sick + 1) % MEMBERS.len()], "etcd_server_leader_changes_seen_total"))
    }

    /// The Service gives each new connection to one of these at random, as kube-proxy does.
    pub fn serve(&self, members: &[Ipv4Addr]) -> Result<()> {
        let mut rules = String::new();
        for (number, ip) in members.iter().enumerate() {
            let chance = 1.0 / (members.len() - number) as f64;
            rules += &format!(
                "-A PREROUTING -d {SERVICE} -p tcp -m statistic --mode random --probability {chance} \
                 -j DNAT --to-destination {ip}:{}\n",
                ETCD.port()
            );
        }
        self.router.enter()?;
        sh(&format!("printf '*nat\n{rules}COMMIT\n' | iptables-restore")).map(drop)
    }

    pub fn begin(&self, fault: Fault, sick: usize) -> Result<()> {
        self.router.enter()?;
        match fault {
            Fault::Hang => kill(self.members[sick].pid(), Signal::SIGSTOP)?,
            Fault::CutOff => {
                let drop = "-A FORWARD -p tcp -m multiport --ports 2380 -j DROP";
                let ip = MEMBERS[sick];
                sh(&format!("printf '*filter\n{drop} -s {ip}\n{drop} -d {ip}\nCOMMIT\n' | iptables-restore"))?;
            }
        }
        Ok(())
    }

    pub fn end(&self, fault: Fault, sick: usize) -> Result<()> {
        self.router.enter()?;
        match fault {
            Fault::Hang => kill(self.members[sick].pid(), Signal::SIGCONT)?,
            Fault::CutOff => drop(sh("iptables -F FORWARD")?),
        }
        Ok(())
    }
}

fn ensure_leader(ip: Ipv4Addr) -> Result<()> {
    ensure!(metric(ip, "etcd_server_has_leader")? == 1, "{ip} has no leader");
    Ok(())
}

fn metric(ip: Ipv4Addr, name: &str) -> Result<u64> {
    metrics::sum(&SocketAddrV4::new(ip, METRICS_PORT).to_string(), name, "")
}
