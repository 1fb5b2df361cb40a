//! The text of the rules, spelled as `iptables-save` prints it so that the two can be compared.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::config::{InitSettings, ProxyAddress};

const CHAIN: &str = "ETCD_SIDECAR";
const JUMP: &str = "OUTPUT -p tcp -j ETCD_SIDECAR";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    fn holds(self, ip: IpAddr) -> bool {
        ip.is_ipv4() == (self == Self::V4)
    }

    fn loopback(self) -> IpNet {
        match self {
            Self::V4 => IpAddr::from(Ipv4Addr::LOCALHOST).into(),
            Self::V6 => IpAddr::from(Ipv6Addr::LOCALHOST).into(),
        }
    }
}

/// The sidecar's part of one family's NAT table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ruleset {
    /// `None` if the chain does not exist.
    chain: Option<Vec<String>>,
    jumps: usize,
}

impl Ruleset {
    pub fn wanted(settings: &InitSettings, family: Family) -> Self {
        let capture = &settings.capture;
        let redirect = |destination: Option<IpNet>, port: u16, owner: &str| {
            let (destination, to) = (destination_match(destination), capture.capture_port);
            format!("{destination}-p tcp -m tcp --dport {port} {owner}-j REDIRECT --to-ports {to}")
        };
        let mut owners: Vec<_> =
            settings.capture_uids.iter().map(|uid| format!("-m owner --uid-owner {uid} ")).collect();
        if owners.is_empty() {
            owners.push(String::new());
        }
        let captured = |destination, port| owners.iter().map(move |owner| redirect(destination, port, owner));
        let of_family =
            |nets: &[IpNet]| nets.iter().copied().filter(|net| family.holds(net.addr())).collect::<Vec<_>>();

        let mut chain = vec![
            redirect(Some(family.loopback()), capture.canary_port(), ""),
            format!("-m owner --uid-owner {} -j RETURN", settings.proxy_uid),
        ];
        // A proxy that was named by its address is captured even if that is the pod's own.
        let mut proxy_ports = Vec::new();
        for ProxyAddress(proxy) in &capture.http_proxy {
            match proxy.ip() {
                Some(ip) if family.holds(ip) => chain.extend(captured(Some(ip.into()), proxy.port)),
                Some(_) => {}
                None if proxy.is_local() => chain.extend(captured(Some(family.loopback()), proxy.port)),
                None => proxy_ports.push(proxy.port),
            }
        }
        if !capture.capture_local {
            chain.push("-m addrtype --dst-type LOCAL -j RETURN".to_owned());
        }
        chain.extend(proxy_ports.into_iter().flat_map(|port| captured(None, port)));
        for net in of_family(&capture.exclude_cidrs) {
            chain.push(format!("{}-j RETURN", destination_match(Some(net))));
        }
        let included = match capture.include_cidrs.as_slice() {
            [] => vec![None],
            nets => of_family(nets).into_iter().map(Some).collect(),
        };
        for destination in included {
            chain.extend(capture.etcd_ports.iter().flat_map(|port| captured(destination, *port)));
        }
        Self { chain: Some(chain), jumps: 1 }
    }

    /// Finds the sidecar's part in the output of `iptables-save`.
    pub fn found_in(saved: &str) -> Self {
        let rules = || saved.lines().filter_map(|line| line.trim_end().strip_prefix("-A "));
        let own = rules().filter_map(|rule| rule.strip_prefix(CHAIN)?.strip_prefix(' ').map(str::to_owned));
        Self {
            chain: saved.contains(&format!("\n:{CHAIN} ")).then(|| own.collect()),
            jumps: rules().filter(|rule| *rule == JUMP).count(),
        }
    }

    pub fn exists(&self) -> bool {
        self.chain.is_some()
    }

    /// Input for `iptables-restore --noflush` that turns `current` into this, in one transaction.
    pub fn script_from(&self, current: &Self) -> String {
        // Declaring a chain empties it.
        let mut script = format!("*nat\n:{CHAIN} - [0:0]\n");
        for rule in self.chain.iter().flatten() {
            _ = writeln!(script, "-A {CHAIN} {rule}");
        }
        // Inserted, to come before a mesh's rules, which take all traffic.
        script += &format!("-I {JUMP}\n").repeat(self.jumps.saturating_sub(current.jumps));
        script += &format!("-D {JUMP}\n").repeat(current.jumps.saturating_sub(self.jumps));
        if !self.exists() {
            _ = writeln!(script, "-X {CHAIN}");
        }
        script + "COMMIT\n"
    }
}

fn destination_match(destination: Option<IpNet>) -> String {
    destination.filter(|net| net.prefix_len() > 0).map(|net| format!("-d {net} ")).unwrap_or_default()
}
