//! The rules that implement the capture policy, for IPv4 and IPv6 and for every backend.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::policy::{Clause, Hosts};
use super::{Policy, Verdict, app_path, canary};
use crate::config::{InitSettings, Mark};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chain {
    /// Sees the first packet of each outgoing TCP connection.
    Redirect,
    /// NAT is consulted once for each tracked connection. An app that draws the source port of one
    /// of the sidecar's unanswered dials inherits its exemption, and would leave in plaintext.
    /// This chain refuses every connection that should have been redirected and was not.
    ///
    /// It sees only SYNs: what a closed socket still sends has no owner, and may be the sidecar's.
    Guard,
    /// While the sidecar is down, any process could listen on the capture port and be handed the app's plaintext.
    /// This chain lets only the sidecar's uid accept a captured connection.
    ///
    /// It sees the replies to SYNs, which belong to the listening socket.
    Owner,
}

/// The action is taken if all conditions hold.
pub struct Rule {
    pub conditions: Vec<Condition>,
    pub action: Action,
}

#[derive(Clone, Copy)]
pub enum Condition {
    To(IpNet),
    ToPort(u16),
    /// Loopback, or one of the pod's own addresses.
    ToLocal,
    FromPort(u16),
    Uid(u32),
    Mark(Mark),
    Redirected,
    /// Redirected on its way to this network and port.
    RedirectedFrom(Option<IpNet>, Option<u16>),
    RedirectedFromOtherPort(u16),
}

#[derive(Clone, Copy)]
pub enum Action {
    Return,
    /// Leaves a canary uncaptured, and keeps it from a mesh's rules, which would bring it back under another uid.
    Bypass,
    Redirect(u16),
    Reset,
    Drop,
}

impl Chain {
    /// In the order in which they are installed, so that no connection is redirected before its receiver is checked.
    pub const ALL: [Self; 3] = [Self::Owner, Self::Redirect, Self::Guard];

    pub fn rules(self, settings: &InitSettings) -> Vec<Rule> {
        let builder = Builder { settings, policy: Policy::new(&settings.capture) };
        match self {
            Self::Redirect => builder.redirect(),
            Self::Guard => builder.guard(),
            Self::Owner => builder.owner(),
        }
    }
}

impl Rule {
    /// The network that it names, if any. The rule is then for that network's family alone.
    pub fn network(&self) -> Option<IpNet> {
        self.conditions.iter().find_map(|condition| match condition {
            Condition::To(network) => Some(*network),
            Condition::RedirectedFrom(network, _) => *network,
            _ => None,
        })
    }
}

/// Turns a clause's network and port into conditions.
type Matcher = fn(Option<IpNet>, Option<u16>) -> Vec<Condition>;

struct Builder<'a> {
    settings: &'a InitSettings,
    policy: Policy,
}

impl Builder<'_> {
    fn redirect(&self) -> Vec<Rule> {
        let InitSettings { capture, capture_uids, exempt_uids, .. } = self.settings;
        let redirect = Action::Redirect(capture.capture_port);
        let canary = |ip: IpAddr| by_destination(Some(ip.into()), Some(capture.canary_port()));
        let mut always = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), capture.fingerprint().into()];
        always.push(canary::NOWHERE_IS_CAPTURED.into());
        let listed = if capture_uids.is_empty() { exempt_uids } else { capture_uids };
        always.extend(listed.iter().map(|uid| IpAddr::from(canary::of_listed_uid(*uid))));
        always.extend((!capture_uids.is_empty()).then_some(IpAddr::from(canary::ONLY_LISTED_UIDS)));
        let mut rules: Vec<_> = always.into_iter().map(|ip| rule(&canary(ip), redirect)).collect();
        rules.extend(self.for_nowhere(redirect));
        let if_exempt = if capture_uids.is_empty() && exempt_uids.is_empty() { Action::Bypass } else { redirect };
        rules.push(rule(&canary(canary::SOME_UIDS_ARE_EXEMPT.into()), if_exempt));
        let by_uid = canary(canary::UID_IS_CAPTURED.into());
        rules.extend(self.exemptions(&by_uid, Action::Bypass));
        rules.extend(self.for_captured_uids(&by_uid, redirect));
        rules.extend(self.exemptions(&[], Action::Return));
        rules.extend(self.policy.clauses().iter().flat_map(|clause| self.clause(clause, by_destination, redirect)));
        rules
    }

    fn guard(&self) -> Vec<Rule> {
        let (clauses, mut rules) = (self.policy.clauses(), Vec::new());
        // A mesh whose rule came first would take the app's plaintext, and pass it on under its exempt uid.
        if !self.settings.exempt_uids.is_empty() || !self.settings.exempt_marks.is_empty() {
            let captured = [Condition::ToPort(self.settings.capture.capture_port), Condition::Redirected];
            rules.push(rule(&captured, Action::Return));
            rules.extend(self.exemptions(&[], Action::Return));
            let remote = clauses.iter().filter(|clause| !matches!(clause.hosts, Hosts::Local));
            rules.extend(remote.flat_map(|clause| self.clause(clause, by_original_destination, Action::Reset)));
        }
        rules.push(rule(&[Condition::Redirected], Action::Return));
        rules.extend(self.for_nowhere(Action::Reset));
        rules.extend(self.exemptions(&[], Action::Return));
        rules.extend(clauses.iter().flat_map(|clause| self.clause(clause, by_destination, Action::Reset)));
        rules
    }

    fn owner(&self) -> Vec<Rule> {
        let InitSettings { capture, proxy_uid, .. } = self.settings;
        // Canaries carry nothing, and must still show a sidecar that it runs under the wrong uid.
        let captured =
            [Condition::FromPort(capture.capture_port), Condition::RedirectedFromOtherPort(capture.canary_port())];
        vec![rule(&[Condition::Uid(*proxy_uid)], Action::Return), rule(&captured, Action::Drop)]
    }

    /// For every uid, so that the sidecar can send this canary too.
    fn for_nowhere(&self, action: Action) -> [Rule; 2] {
        let port = app_path::port(&self.settings.capture);
        app_path::NOWHERE.map(|ip| rule(&by_destination(Some(ip.into()), port), action))
    }

    fn exemptions(&self, conditions: &[Condition], action: Action) -> Vec<Rule> {
        let InitSettings { proxy_uid, exempt_uids, exempt_marks, .. } = self.settings;
        let uids = [proxy_uid].into_iter().chain(exempt_uids).copied().map(Condition::Uid);
        let senders = uids.chain(exempt_marks.iter().copied().map(Condition::Mark));
        senders.map(|sender| rule(&[conditions, &[sender]].concat(), action)).collect()
    }

    fn clause(&self, clause: &Clause, matcher: Matcher, action: Action) -> Vec<Rule> {
        let conditions = match clause.hosts {
            Hosts::Any => matcher(None, clause.port),
            Hosts::Local => vec![Condition::ToLocal],
            Hosts::In(network) => matcher(Some(network), clause.port),
        };
        match clause.verdict {
            Verdict::Etcd | Verdict::HttpProxy => self.for_captured_uids(&conditions, action),
            Verdict::Exempt(_) => vec![rule(&conditions, Action::Return)],
        }
    }

    fn for_captured_uids(&self, conditions: &[Condition], action: Action) -> Vec<Rule> {
        match self.settings.capture_uids.as_slice() {
            [] => vec![rule(conditions, action)],
            uids => uids.iter().map(|uid| rule(&[conditions, &[Condition::Uid(*uid)]].concat(), action)).collect(),
        }
    }
}

fn rule(conditions: &[Condition], action: Action) -> Rule {
    Rule { conditions: conditions.to_vec(), action }
}

fn by_destination(network: Option<IpNet>, port: Option<u16>) -> Vec<Condition> {
    network.map(Condition::To).into_iter().chain(port.map(Condition::ToPort)).collect()
}

fn by_original_destination(network: Option<IpNet>, port: Option<u16>) -> Vec<Condition> {
    vec![Condition::RedirectedFrom(network, port)]
}
