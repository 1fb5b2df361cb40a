//! The text of the rules, spelled as `iptables-save` prints it so that the two can be compared.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::config::InitSettings;
use crate::net::ProxyAddress;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chain {
    Redirect,
    /// NAT is consulted once for each tracked connection. An app that draws the source port of one
    /// of the sidecar's unanswered dials inherits its exemption, and would leave in plaintext.
    /// This chain refuses every connection that should have been redirected and was not.
    Guard,
}

impl Chain {
    fn name(self) -> &'static str {
        match self {
            Self::Redirect => "ETCD_SIDECAR",
            Self::Guard => "ETCD_SIDECAR_GUARD",
        }
    }

    fn table(self) -> &'static str {
        match self {
            Self::Redirect => "nat",
            Self::Guard => "filter",
        }
    }

    fn jump(self) -> &'static str {
        match self {
            Self::Redirect => "OUTPUT -p tcp -j ETCD_SIDECAR",
            // SYNs alone: what a closed socket still sends has no owner, and may be the sidecar's.
            Self::Guard => "OUTPUT -p tcp -m tcp --tcp-flags FIN,SYN,RST,ACK SYN -j ETCD_SIDECAR_GUARD",
        }
    }
}

/// One of the sidecar's chains in one family, and the rules that lead to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ruleset {
    chain: Chain,
    /// `None` if the chain does not exist.
    rules: Option<Vec<String>>,
    jumps: usize,
}

impl Ruleset {
    pub fn absent(chain: Chain) -> Self {
        Self { chain, rules: None, jumps: 0 }
    }

    pub fn wanted(settings: &InitSettings, family: Family, chain: Chain) -> Self {
        let capture = &settings.capture;
        let target = match chain {
            Chain::Redirect => format!("REDIRECT --to-ports {}", capture.capture_port),
            Chain::Guard => "REJECT --reject-with tcp-reset".to_owned(),
        };
        let rule = |destination: Option<IpNet>, port: u16, owner: &str| {
            format!("{}-p tcp -m tcp --dport {port} {owner}-j {target}", destination_match(destination))
        };
        let mut owners: Vec<_> =
            settings.capture_uids.iter().map(|uid| format!("-m owner --uid-owner {uid} ")).collect();
        if owners.is_empty() {
            owners.push(String::new());
        }
        let captured = |destination, port| owners.iter().map(move |owner| rule(destination, port, owner));
        let of_family =
            |nets: &[IpNet]| nets.iter().copied().filter(|net| family.holds(net.addr())).collect::<Vec<_>>();

        let canaries = of_family(&[family.loopback(), IpAddr::from(capture.fingerprint()).into()]);
        let mut rules = match chain {
            Chain::Redirect => canaries.into_iter().map(|net| rule(Some(net), capture.canary_port(), "")).collect(),
            Chain::Guard => vec!["-m conntrack --ctstate DNAT -j RETURN".to_owned()],
        };
        rules.push(format!("-m owner --uid-owner {} -j RETURN", settings.proxy_uid));
        // A proxy that was named by its address is captured even if that is the pod's own.
        let mut proxy_ports = Vec::new();
        for ProxyAddress(proxy) in &capture.http_proxy {
            match proxy.ip() {
                Some(ip) if family.holds(ip) => rules.extend(captured(Some(ip.into()), proxy.port)),
                Some(_) => {}
                None if proxy.is_local() => rules.extend(captured(Some(family.loopback()), proxy.port)),
                None => proxy_ports.push(proxy.port),
            }
        }
        if !capture.capture_local {
            rules.push("-m addrtype --dst-type LOCAL -j RETURN".to_owned());
        }
        rules.extend(proxy_ports.into_iter().flat_map(|port| captured(None, port)));
        for net in of_family(&capture.exclude_cidrs) {
            rules.push(format!("{}-j RETURN", destination_match(Some(net))));
        }
        let included = match capture.include_cidrs.as_slice() {
            [] => vec![None],
            nets => of_family(nets).into_iter().map(Some).collect(),
        };
        for destination in included {
            rules.extend(capture.etcd_ports.iter().flat_map(|port| captured(destination, *port)));
        }
        Self { chain, rules: Some(rules), jumps: 1 }
    }

    /// Finds the chain in the output of `iptables-save`.
    pub fn found_in(saved: &str, chain: Chain) -> Self {
        let all = || saved.lines().filter_map(|line| line.trim_end().strip_prefix("-A "));
        let own = all().filter_map(|rule| rule.strip_prefix(chain.name())?.strip_prefix(' ').map(str::to_owned));
        Self {
            chain,
            rules: saved.contains(&format!("\n:{} ", chain.name())).then(|| own.collect()),
            jumps: all().filter(|rule| *rule == chain.jump()).count(),
        }
    }

    pub fn exists(&self) -> bool {
        self.rules.is_some()
    }

    /// Input for `iptables-restore --noflush` that turns `current` into this, in one transaction.
    pub fn script_from(&self, current: &Self) -> String {
        let (name, jump) = (self.chain.name(), self.chain.jump());
        // Declaring a chain empties it.
        let mut script = format!("*{}\n:{name} - [0:0]\n", self.chain.table());
        for rule in self.rules.iter().flatten() {
            _ = writeln!(script, "-A {name} {rule}");
        }
        // Inserted, to come before a mesh's rules, which take all traffic.
        script += &format!("-I {jump}\n").repeat(self.jumps.saturating_sub(current.jumps));
        script += &format!("-D {jump}\n").repeat(current.jumps.saturating_sub(self.jumps));
        if !self.exists() {
            _ = writeln!(script, "-X {name}");
        }
        script + "COMMIT\n"
    }
}

fn destination_match(destination: Option<IpNet>) -> String {
    destination.filter(|net| net.prefix_len() > 0).map(|net| format!("-d {net} ")).unwrap_or_default()
}
