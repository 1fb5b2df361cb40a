//! The text of the rules, spelled as `iptables-save` prints it so that the two can be compared.

use std::fmt::Write;

use super::Family;
use crate::capture::rules::{Action, Chain, Condition, Rule};
use crate::config::{InitSettings, Mark};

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
        let is_for_family =
            |rule: &&Rule| rule.network().is_none_or(|network| network.addr().is_ipv4() == (family == Family::V4));
        Self { chain, rules: Some(chain.rules(settings).iter().filter(is_for_family).map(spell).collect()), jumps: 1 }
    }

    /// Finds the chain in the output of `iptables-save`.
    pub fn found_in(saved: &str, chain: Chain) -> Self {
        let all = || saved.lines().filter_map(|line| line.trim_end().strip_prefix("-A "));
        let own = all().filter_map(|rule| rule.strip_prefix(name(chain))?.strip_prefix(' ').map(str::to_owned));
        Self {
            chain,
            rules: saved.contains(&format!("\n:{} ", name(chain))).then(|| own.collect()),
            jumps: all().filter(|rule| *rule == jump(chain)).count(),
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
        let (name, jump) = (name(self.chain), jump(self.chain));
        let table = if self.chain == Chain::Redirect { "nat" } else { "filter" };
        // Declaring a chain empties it.
        let mut script = format!("*{table}\n:{name} - [0:0]\n");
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

fn name(chain: Chain) -> &'static str {
    match chain {
        Chain::Redirect => "ETCD_SIDECAR",
        Chain::Guard => "ETCD_SIDECAR_GUARD",
        Chain::Owner => "ETCD_SIDECAR_OWNER",
    }
}

fn jump(chain: Chain) -> &'static str {
    match chain {
        Chain::Redirect => "OUTPUT -p tcp -j ETCD_SIDECAR",
        Chain::Guard => "OUTPUT -p tcp -m tcp --tcp-flags FIN,SYN,RST,ACK SYN -j ETCD_SIDECAR_GUARD",
        Chain::Owner => "OUTPUT -p tcp -m tcp --tcp-flags FIN,SYN,RST,ACK SYN,ACK -j ETCD_SIDECAR_OWNER",
    }
}

fn spell(rule: &Rule) -> String {
    let conditions: String = rule.conditions.iter().copied().map(spell_condition).collect();
    match rule.action {
        Action::Return => format!("{conditions}-j RETURN"),
        Action::Bypass => format!("{conditions}-j ACCEPT"),
        Action::Redirect(port) => format!("{conditions}-j REDIRECT --to-ports {port}"),
        Action::Reset => format!("{conditions}-j REJECT --reject-with tcp-reset"),
        Action::Drop => format!("{conditions}-j DROP"),
    }
}

fn spell_condition(condition: Condition) -> String {
    const REDIRECTED: &str = "-m conntrack --ctstate DNAT";
    match condition {
        Condition::To(network) if network.prefix_len() == 0 => String::new(),
        Condition::To(network) => format!("-d {network} "),
        Condition::ToPort(port) => format!("-p tcp -m tcp --dport {port} "),
        Condition::ToLocal => "-m addrtype --dst-type LOCAL ".to_owned(),
        Condition::FromPort(port) => format!("-p tcp -m tcp --sport {port} "),
        Condition::Uid(uid) => format!("-m owner --uid-owner {uid} "),
        Condition::Mark(Mark { value, mask: u32::MAX }) => format!("-m mark --mark {value:#x} "),
        Condition::Mark(Mark { value, mask }) => format!("-m mark --mark {value:#x}/{mask:#x} "),
        Condition::Redirected => format!("{REDIRECTED} "),
        Condition::RedirectedFrom(network, port) => {
            let network = match network.filter(|network| network.prefix_len() > 0) {
                Some(host) if host.prefix_len() == host.max_prefix_len() => format!("--ctorigdst {} ", host.addr()),
                network => network.map(|network| format!("--ctorigdst {network} ")).unwrap_or_default(),
            };
            let port = port.map(|port| format!("--ctorigdstport {port} ")).unwrap_or_default();
            format!("-p tcp {REDIRECTED} {network}{port}")
        }
        Condition::RedirectedFromOtherPort(port) => format!("{REDIRECTED} ! --ctorigdstport {port} "),
    }
}
