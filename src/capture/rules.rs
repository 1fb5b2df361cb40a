//! The text of the rules, spelled as `iptables-save` prints it so that the two can be compared.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::policy::{Clause, Hosts};
use super::{Policy, Verdict, canary};
use crate::config::InitSettings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    fn holds(self, ip: IpAddr) -> bool {
        ip.is_ipv4() == (self == Self::V4)
    }

    fn loopback(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::LOCALHOST.into(),
            Self::V6 => Ipv6Addr::LOCALHOST.into(),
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
    /// While the sidecar is down, any process could listen on the capture port and be handed the app's plaintext.
    /// This chain lets only the sidecar's uid accept a captured connection.
    Owner,
}

impl Chain {
    fn name(self) -> &'static str {
        match self {
            Self::Redirect => "ETCD_SIDECAR",
            Self::Guard => "ETCD_SIDECAR_GUARD",
            Self::Owner => "ETCD_SIDECAR_OWNER",
        }
    }

    fn table(self) -> &'static str {
        match self {
            Self::Redirect => "nat",
            Self::Guard | Self::Owner => "filter",
        }
    }

    fn jump(self) -> &'static str {
        match self {
            Self::Redirect => "OUTPUT -p tcp -j ETCD_SIDECAR",
            // SYNs alone: what a closed socket still sends has no owner, and may be the sidecar's.
            Self::Guard => "OUTPUT -p tcp -m tcp --tcp-flags FIN,SYN,RST,ACK SYN -j ETCD_SIDECAR_GUARD",
            // The reply to a SYN belongs to the listening socket.
            Self::Owner => "OUTPUT -p tcp -m tcp --tcp-flags FIN,SYN,RST,ACK SYN,ACK -j ETCD_SIDECAR_OWNER",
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
        let builder = Builder { settings, family, policy: Policy::new(&settings.capture) };
        let rules = match chain {
            Chain::Redirect => builder.redirect(),
            Chain::Guard => builder.guard(),
            Chain::Owner => builder.owner(),
        };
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

    /// The `--capture-port` that the rules lead to.
    pub fn capture_port(&self) -> Option<u16> {
        self.rules.as_ref()?.iter().find_map(|rule| rule.split_once("--to-ports ")?.1.parse().ok())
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

struct Builder<'a> {
    settings: &'a InitSettings,
    family: Family,
    policy: Policy,
}

impl Builder<'_> {
    fn redirect(&self) -> Vec<String> {
        let InitSettings { capture, capture_uids, exempt_uids, .. } = self.settings;
        let target = format!("REDIRECT --to-ports {}", capture.capture_port);
        let canary =
            |ip: IpAddr| self.family.holds(ip).then(|| by_destination(Some(ip.into()), Some(capture.canary_port())));
        let mut always = vec![self.family.loopback(), capture.fingerprint().into()];
        let listed = if capture_uids.is_empty() { exempt_uids } else { capture_uids };
        always.extend(listed.iter().map(|uid| IpAddr::from(canary::of_listed_uid(*uid))));
        always.extend((!capture_uids.is_empty()).then_some(IpAddr::from(canary::ONLY_LISTED_UIDS)));
        let mut rules: Vec<_> = always.into_iter().filter_map(canary).map(|to| format!("{to}-j {target}")).collect();
        // ACCEPT, not RETURN: a mesh's rules would take these, and bring them back under another uid.
        let if_exempt = if capture_uids.is_empty() && exempt_uids.is_empty() { "ACCEPT" } else { &target };
        rules.extend(canary(canary::SOME_UIDS_ARE_EXEMPT.into()).map(|to| format!("{to}-j {if_exempt}")));
        if let Some(to) = canary(canary::UID_IS_CAPTURED.into()) {
            rules.extend(self.exemptions().map(|exemption| to.clone() + &exemption.replace("RETURN", "ACCEPT")));
            rules.extend(self.for_captured_uids(&to, &target));
        }
        rules.extend(self.exemptions());
        rules.extend(self.policy.clauses().iter().flat_map(|clause| self.clause(clause, by_destination, &target)));
        rules
    }

    fn guard(&self) -> Vec<String> {
        const TARGET: &str = "REJECT --reject-with tcp-reset";
        const REDIRECTED: &str = "-m conntrack --ctstate DNAT -j RETURN";
        let mut rules = Vec::new();
        // A mesh whose rule came first would take the app's plaintext, and pass it on under its exempt uid.
        if !self.settings.exempt_uids.is_empty() || !self.settings.exempt_marks.is_empty() {
            rules.push(by_destination(None, Some(self.settings.capture.capture_port)) + REDIRECTED);
            rules.extend(self.exemptions());
            let remote = self.policy.clauses().iter().filter(|clause| !matches!(clause.hosts, Hosts::Local));
            rules.extend(remote.flat_map(|clause| self.clause(clause, by_original_destination, TARGET)));
        }
        rules.push(REDIRECTED.to_owned());
        rules.extend(self.exemptions());
        rules.extend(self.policy.clauses().iter().flat_map(|clause| self.clause(clause, by_destination, TARGET)));
        rules
    }

    fn owner(&self) -> Vec<String> {
        let InitSettings { capture, proxy_uid, .. } = self.settings;
        // Canaries carry nothing, and must still show a sidecar that it runs under the wrong uid.
        let captured = format!("-m conntrack --ctstate DNAT ! --ctorigdstport {}", capture.canary_port());
        vec![format!(
            "-p tcp -m tcp --sport {} {captured} -m owner ! --uid-owner {proxy_uid} -j DROP",
            capture.capture_port
        )]
    }

    fn exemptions(&self) -> impl Iterator<Item = String> {
        let uids = [&self.settings.proxy_uid].into_iter().chain(&self.settings.exempt_uids);
        let marks = self.settings.exempt_marks.iter().map(|mark| match mark.mask {
            u32::MAX => format!("-m mark --mark {:#x} -j RETURN", mark.value),
            mask => format!("-m mark --mark {:#x}/{mask:#x} -j RETURN", mark.value),
        });
        uids.map(|uid| format!("-m owner --uid-owner {uid} -j RETURN")).chain(marks)
    }

    fn clause(&self, clause: &Clause, matcher: fn(Option<IpNet>, Option<u16>) -> String, target: &str) -> Vec<String> {
        let matches = match clause.hosts {
            Hosts::Any => matcher(None, clause.port),
            Hosts::Local => "-m addrtype --dst-type LOCAL ".to_owned(),
            Hosts::In(net) if self.family.holds(net.addr()) => {
                matcher(Some(net).filter(|net| net.prefix_len() > 0), clause.port)
            }
            Hosts::In(_) => return Vec::new(),
        };
        match clause.verdict {
            Verdict::Etcd | Verdict::HttpProxy => self.for_captured_uids(&matches, target),
            Verdict::Exempt(_) => vec![format!("{matches}-j RETURN")],
        }
    }

    fn for_captured_uids(&self, matches: &str, target: &str) -> Vec<String> {
        match self.settings.capture_uids.as_slice() {
            [] => vec![format!("{matches}-j {target}")],
            uids => uids.iter().map(|uid| format!("{matches}-m owner --uid-owner {uid} -j {target}")).collect(),
        }
    }
}

fn by_destination(net: Option<IpNet>, port: Option<u16>) -> String {
    let net = net.map(|net| format!("-d {net} ")).unwrap_or_default();
    net + &port.map(|port| format!("-p tcp -m tcp --dport {port} ")).unwrap_or_default()
}

/// Matches a connection that has been redirected, by where it was going.
fn by_original_destination(net: Option<IpNet>, port: Option<u16>) -> String {
    let net = match net {
        Some(net) if net.prefix_len() == net.max_prefix_len() => format!("--ctorigdst {} ", net.addr()),
        net => net.map(|net| format!("--ctorigdst {net} ")).unwrap_or_default(),
    };
    let port = port.map(|port| format!("--ctorigdstport {port} ")).unwrap_or_default();
    format!("-p tcp -m conntrack --ctstate DNAT {net}{port}")
}
