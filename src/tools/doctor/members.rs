//! Checks the identity and every member. This part of doctor can also run inside the sidecar.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::address::{CaptureEffects, CheckContext, Probed};
use super::apis;
use super::identity::{self, Verdict};
use super::seeds::{Discovered, Seed};
use crate::admin;
use crate::client::Connector;
use crate::config::ClusterSettings;
use crate::etcd::Member;
use crate::membership::{Cluster, MemberKey, Membership, claim};
use crate::net::{HostPort, NamedAddress};
use crate::pki::Identity;
use crate::telemetry::{ConnectReason, Diagnosis, Finding, Problem, ProblemCount, Reason, TlsReason};
use crate::tls::Handover;
use crate::tools::report::{Check, Status, Topic};

pub const BUDGET: Duration = Duration::from_secs(7);
/// For each of TCP, TLS and a call. One fits in the budget even after the slowest discovery.
const STEP_TIMEOUT: Duration = Duration::from_millis(2500);
const MAX_PROBES: usize = 64;

#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Checkup {
    pub checks: Vec<Check>,
    /// The hosts that an app may dial to reach etcd.
    pub hosts: Vec<HostPort>,
    /// Where etcd answered.
    pub addresses: Vec<SocketAddr>,
}

/// The results of probing the members, before they are turned into checks.
pub struct ProbeResults<'a> {
    discovered: Discovered,
    sidecar: Option<&'a admin::Status>,
    members: Vec<MemberTarget>,
    probes: BTreeMap<NamedAddress, Probed>,
}

/// A member, and where to look for it.
struct MemberTarget {
    cluster: Cluster,
    member: Member,
    addresses: Vec<NamedAddress>,
    /// Whether `addresses` come from its client URLs. If not, they are guessed, as the sidecar does for an alias.
    advertised: bool,
}

impl<'a> ProbeResults<'a> {
    /// Probes every address concurrently. If the identity cannot be loaded, the error is the finished report.
    pub async fn gather(settings: &ClusterSettings, sidecar: Option<&'a admin::Status>) -> Result<Self, Checkup> {
        let deadline = Instant::now() + BUDGET;
        let identities = identity::load(settings).await.map_err(|check| {
            let members = Check::new(Topic::Members, "", "they cannot be checked without an identity").not_checked();
            Checkup { checks: vec![*check, members], hosts: settings.endpoints.clone(), addresses: Vec::new() }
        })?;
        let connector = Connector::new(settings.clone(), watch::channel(identities).1, STEP_TIMEOUT, Handover::Never);
        let (membership, driver) = Membership::new(connector, Vec::new());
        // Inside a sidecar the runtime outlives this check, so the task must be stopped.
        let _driver = AbortOnDropHandle::new(tokio::spawn(driver));
        let discovered = Discovered::run(membership, sidecar).await;
        let mut members = Vec::new();
        for cluster in discovered.membership.snapshot().clusters() {
            members
                .extend(cluster.members().iter().map(|member| MemberTarget::new(cluster, member.clone(), &discovered)));
        }
        members.sort_by(|one, other| one.member.name.cmp(&other.member.name));

        let of_members = members.iter().flat_map(|candidate| candidate.addresses.clone());
        let mut addresses = Vec::new();
        for address in of_members.chain(discovered.seeds.iter().flat_map(|seed| discovered.addresses(&seed.endpoint))) {
            if addresses.len() < MAX_PROBES && !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        let probe = async |at: NamedAddress| {
            let mut target = discovered.membership.target(at.clone());
            let guessed = members.iter().filter(|candidate| !candidate.advertised && candidate.addresses.contains(&at));
            target.claims.extend(guessed.map(|candidate| claim(&candidate.member, at.address.ip().to_string())));
            (at, Probed::run(&discovered.membership, &target, deadline).await)
        };
        let probes = join_all(addresses.into_iter().map(probe)).await.into_iter().collect();
        Ok(Self { discovered, sidecar, members, probes })
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.probes.keys().map(|at| at.address).collect()
    }

    pub fn judge(&self, capture_effects: &CaptureEffects) -> Checkup {
        let trust = self.discovered.membership.connector.trust();
        let mut checks: Vec<_> =
            trust.identities.iter().flat_map(|own| identity::checks(own, self.verdict(own))).collect();
        if self.members.is_empty() && self.discovered.seeds.is_empty() {
            checks.push(match self.sidecar {
                Some(sidecar) if sidecar.has_served => {
                    Check::new(Topic::Members, "", "the sidecar knows none").warning(Diagnosis::NoEndpoints.cause())
                }
                Some(_) => Check::new(Topic::Members, "", "the app has dialled none yet: give doctor --endpoints")
                    .not_checked(),
                None => Check::new(Topic::Members, "", "no endpoint is given").failing(Diagnosis::NoEndpoints.cause()),
            });
        }
        let mut shown = Vec::new();
        for candidate in &self.members {
            let own = self.member_checks(candidate, capture_effects, &mut shown);
            let is_spare = self.is_spare(candidate);
            let harms_only_its_users = |check: &Check| check.topic != Topic::Database;
            checks.extend(
                own.into_iter().map(|check| {
                    if is_spare && harms_only_its_users(&check) { check.of_spare_member() } else { check }
                }),
            );
        }
        for seed in &self.discovered.seeds {
            checks.extend(self.seed_checks(seed, capture_effects, &mut shown));
        }
        checks.extend(apis::checks(&self.answers(), self.sidecar));
        if capture_effects.under_other_uid && !capture_effects.captured.is_empty() {
            let detail = "with settings of its own under this uid, doctor's connections are captured and count as app_uses_own_tls";
            checks.push(Check::new(Topic::Capture, "doctor", detail).not_checked());
        }
        let addresses = self.probes.keys().filter(|at| self.was_reached(at)).map(|at| at.address).collect();
        Checkup { checks, hosts: self.hosts(), addresses }
    }

    fn member_checks(
        &self,
        candidate: &MemberTarget,
        capture_effects: &CaptureEffects,
        shown: &mut Vec<NamedAddress>,
    ) -> Vec<Check> {
        let (MemberTarget { member, addresses, advertised, .. }, id) = (candidate, candidate.id());
        let name = self.name_of(id);
        if member.client_urls.is_empty() {
            let detail = format!("its peer URLs are {}", member.peer_urls.join(", "));
            return vec![Check::new(Topic::Status, &name, detail).warning(Diagnosis::MemberNotStarted.cause())];
        }
        let mut checks: Vec<_> =
            member.client_endpoints().iter().map(|endpoint| self.dns_check(candidate, endpoint)).collect();
        let found = self.probes.values().any(|probed| probed.responder() == Some(id));
        let mut own = addresses.clone();
        own.retain(|address| self.responder_at(address).map_or(*advertised || !found, |responder| responder == id));
        if own.is_empty() && !found {
            let detail = format!("it advertises {}", member.client_urls.join(", "));
            checks.push(Check::new(Topic::Tcp, &name, detail).failing(ConnectReason::MemberNotFound.cause()));
        }
        // Clients try a member's other addresses, as with IPv4 and IPv6.
        let has_another = own.iter().any(|address| self.was_reached(address));
        for address in own {
            checks.extend(self.address_checks(&address, &name, has_another, capture_effects));
            shown.push(address);
        }
        checks
    }

    /// Whether the app is seen to do without this member, while another of its cluster serves. The member's faults are
    /// then only a risk.
    fn is_spare(&self, candidate: &MemberTarget) -> bool {
        let name = self.name_of(candidate.id());
        let is_its = |counted: &ProblemCount| {
            counted.member == name || candidate.addresses.iter().any(|at| at.address.to_string() == counted.address)
        };
        let is_apps =
            |counted: &ProblemCount| counted.is_active() && counted.problem != Problem::Seen(Diagnosis::MemberGone);
        let is_unused = self.sidecar.is_some_and(|sidecar| {
            !sidecar.members_in_use.contains(&name)
                && !sidecar.counted.iter().any(|counted| is_apps(counted) && is_its(counted))
        });
        let is_other = |id: MemberKey| id.cluster == candidate.cluster.key && id != candidate.id();
        is_unused && self.probes.values().any(|probed| probed.serves() && probed.responder().is_some_and(is_other))
    }

    /// A URL that is wrong only warns, because the sidecar gives apps an alias in its place.
    fn dns_check(&self, candidate: &MemberTarget, endpoint: &HostPort) -> Check {
        let addresses = candidate.addresses_at(endpoint, &self.discovered);
        let other = addresses.iter().filter_map(|address| self.responder_at(address)).find(|id| *id != candidate.id());
        let is_shared = self.members.iter().filter(|any| any.member.client_endpoints().contains(endpoint)).count() > 1;
        let problem = match self.discovered.dns_problem(endpoint) {
            Some(problem) if !endpoint.is_local() => Some(problem.to_owned()),
            _ if addresses.is_empty() => Some("is this machine, not the member".to_owned()),
            _ => other.filter(|_| !is_shared).map(|id| format!("leads to {}", self.name_of(id))),
        };
        let name = self.name_of(candidate.id());
        let check = |detail: String| Check::new(Topic::Dns, &name, format!("advertises {endpoint}, {detail}"));
        match problem {
            Some(problem) => check(format!("which {problem}")).warning(Finding::UnresolvableMember.cause()),
            None if endpoint.ip().is_some() => check("which needs no DNS".to_owned()),
            None => check(format!("which is {}", list_ips(&addresses))),
        }
    }

    /// The checks for a seed's addresses that belong to no single member, such as a Service's.
    fn seed_checks(&self, seed: &Seed, capture_effects: &CaptureEffects, shown: &mut Vec<NamedAddress>) -> Vec<Check> {
        let (subject, addresses) = (seed.endpoint.to_string(), self.discovered.addresses(&seed.endpoint));
        let may_be_stale = !seed.is_given && self.probes.values().any(|probed| probed.outcome.is_ok());
        if let Some(problem) = self.discovered.dns_problem(&seed.endpoint) {
            let status = if may_be_stale { Status::Warn } else { Status::Fail };
            let check = Check::new(Topic::Dns, &subject, format!("{} {problem}", seed.endpoint.host));
            return vec![check.because(status, ConnectReason::Dns.cause())];
        }
        let has_another = addresses.iter().any(|address| self.was_reached(address));
        let mut checks = Vec::new();
        for address in addresses {
            if !shown.contains(&address) {
                checks.extend(self.address_checks(&address, &subject, may_be_stale || has_another, capture_effects));
                shown.push(address);
            }
        }
        checks
    }

    fn address_checks(
        &self,
        at: &NamedAddress,
        subject: &str,
        is_optional: bool,
        capture_effects: &CaptureEffects,
    ) -> Vec<Check> {
        match self.probes.get(at) {
            Some(probed) => {
                probed.checks(&CheckContext { subject, is_optional, capture_effects, name_of: &|id| self.name_of(id) })
            }
            None => {
                vec![
                    Check::new(Topic::Tcp, subject, format!("{} is past the first {MAX_PROBES}", at.address))
                        .not_checked(),
                ]
            }
        }
    }

    /// Each member's API replies, once. Learners are left out, since they refuse most calls.
    fn answers(&self) -> Vec<(String, &apis::Apis)> {
        let named = self.probes.iter().filter_map(|(at, probed)| {
            let reached = probed.outcome.as_ref().ok().filter(|reached| !reached.is_learner())?;
            Some((probed.responder().map_or_else(|| at.address.to_string(), |id| self.name_of(id)), &reached.apis))
        });
        named.collect::<BTreeMap<_, _>>().into_iter().collect()
    }

    fn verdict(&self, identity: &Identity) -> Verdict {
        use TlsReason::{ClientCertExpired, ClientCertRejected, ClientCertUntrusted};
        let is_refusal =
            |reason| matches!(reason, Reason::Tls(ClientCertRejected | ClientCertUntrusted | ClientCertExpired));
        let met = || self.probes.values().filter(|probed| probed.identity == identity.name);
        if met().any(|probed| probed.outcome.is_ok()) {
            Verdict::Accepted
        } else if met().filter_map(Probed::failure).any(is_refusal) {
            Verdict::Refused
        } else {
            Verdict::Unknown
        }
    }

    fn hosts(&self) -> Vec<HostPort> {
        let given = self.discovered.seeds.iter().filter(|seed| seed.is_given).map(|seed| seed.endpoint.clone());
        let mut hosts: Vec<_> =
            given.chain(self.members.iter().flat_map(|candidate| candidate.member.client_endpoints())).collect();
        hosts.sort_by_key(HostPort::to_string);
        hosts.dedup();
        hosts
    }

    fn was_reached(&self, address: &NamedAddress) -> bool {
        self.probes.get(address).is_some_and(|probed| probed.outcome.is_ok())
    }

    fn responder_at(&self, address: &NamedAddress) -> Option<MemberKey> {
        self.probes.get(address)?.responder()
    }

    fn name_of(&self, id: MemberKey) -> String {
        self.discovered.membership.snapshot().name_of(id).unwrap_or_else(|| id.member.to_string())
    }
}

impl MemberTarget {
    fn new(cluster: &Cluster, member: Member, discovered: &Discovered) -> Self {
        let (own, advertised) = (member.own_endpoints(cluster.members()), member.client_endpoints());
        let observed = cluster.observed_addresses_of(member.id);
        let candidate = Self { cluster: cluster.clone(), member, addresses: Vec::new(), advertised: true };
        let at = |wanted: bool| {
            let endpoints = own.iter().filter(|endpoint| advertised.contains(endpoint) == wanted);
            endpoints.flat_map(|endpoint| candidate.addresses_at(endpoint, discovered)).collect::<Vec<_>>()
        };
        let (mut addresses, advertised) = match at(true) {
            addresses if addresses.is_empty() => {
                (at(false).into_iter().chain(observed.into_iter().map(Into::into)).collect(), false)
            }
            addresses => (addresses, true),
        };
        addresses.sort();
        addresses.dedup();
        Self { addresses, advertised, ..candidate }
    }

    fn id(&self) -> MemberKey {
        MemberKey { cluster: self.cluster.key, member: self.member.id }
    }

    fn addresses_at(&self, endpoint: &HostPort, discovered: &Discovered) -> Vec<NamedAddress> {
        let addresses = discovered.addresses(endpoint).into_iter();
        addresses.filter(|at| self.cluster.may_be_at(self.member.id, at.address)).collect()
    }
}

fn list_ips(addresses: &[NamedAddress]) -> String {
    addresses.iter().map(|at| at.address.ip().to_string()).collect::<Vec<_>>().join(", ")
}
