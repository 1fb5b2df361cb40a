//! Checks the identity and every member. This part of doctor can also run inside the sidecar.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::Instant;

use super::identity::{self, Verdict};
use super::report::{Check, Status};
use super::search::{Lead, Search};
use super::visit::Visit;
use super::{Snapshot, apis};
use crate::config::ClusterSettings;
use crate::members::roster;
use crate::net::HostPort;
use crate::protocol::Member;
use crate::telemetry::{ConnectReason, Diagnosis, Finding, TlsReason};
use crate::upstream::Upstream;

pub const BUDGET: Duration = Duration::from_secs(7);
/// For each of TCP, TLS and a call. One fits in the budget even after the slowest search.
const STEP_TIMEOUT: Duration = Duration::from_millis(2500);
const MAX_VISITS: usize = 64;

#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Examination {
    pub(super) checks: Vec<Check>,
    /// The hosts that an app may dial to reach etcd.
    pub(super) hosts: Vec<HostPort>,
    /// Where etcd answered.
    pub(super) addresses: Vec<SocketAddr>,
}

/// A member, and where to look for it.
struct Patient<'a> {
    member: &'a Member,
    addresses: Vec<SocketAddr>,
    /// Otherwise they are guesses, as the sidecar makes them for an alias.
    advertised: bool,
}

struct Round<'a> {
    search: &'a Search,
    patients: Vec<Patient<'a>>,
    visits: BTreeMap<SocketAddr, Visit>,
}

pub async fn examine(settings: &ClusterSettings, sidecar: Option<&Snapshot>) -> Examination {
    let deadline = Instant::now() + BUDGET;
    let identity = match identity::load(&settings.files).await {
        Ok(identity) => Arc::new(identity),
        Err(check) => {
            let members = Check::new("members", "", "they cannot be checked without an identity").not_checked();
            return Examination {
                checks: vec![*check, members],
                hosts: settings.endpoints.clone(),
                addresses: Vec::new(),
            };
        }
    };
    let upstream = Upstream::new(settings.clone(), watch::channel(identity.clone()).1, STEP_TIMEOUT, false);
    let search = Search::run(&upstream, sidecar).await;
    let round = Round::make(&upstream, &search, deadline).await;

    let mut checks = identity::checks(&identity, &settings.files, round.verdict());
    if round.patients.is_empty() && search.leads.is_empty() {
        checks.push(match sidecar {
            Some(_) => {
                let detail = "the app has dialled none yet, or none that is captured: give --endpoints";
                Check::new("members", "", detail).not_checked()
            }
            None => Check::new("members", "", "there are no --endpoints").failing(Diagnosis::NoEndpoints.cause()),
        });
    }
    checks.extend(round.checks());
    checks.extend(apis::checks(&round.answers(), sidecar.map(|sidecar| &sidecar.counters)));
    let answered = round.visits.iter().filter(|(_, visit)| visit.apis.is_some());
    Examination { checks, hosts: round.hosts(), addresses: answered.map(|(address, _)| *address).collect() }
}

impl<'a> Patient<'a> {
    fn new(member: &'a Member, list: &[Member], search: &Search) -> Self {
        let (own, advertised) = (roster::own_places(member, list), client_places(member));
        let at = |wanted: bool| {
            let places = own.iter().filter(|place| advertised.contains(place) == wanted);
            places.flat_map(|place| search.addresses_of(member, place)).collect::<Vec<_>>()
        };
        let (mut addresses, advertised) = match at(true) {
            addresses if addresses.is_empty() => ([at(false), search.roster.sightings_of(member.id)].concat(), false),
            addresses => (addresses, true),
        };
        addresses.sort();
        addresses.dedup();
        Self { member, addresses, advertised }
    }
}

impl<'a> Round<'a> {
    /// Visits every address at once.
    async fn make(upstream: &Upstream, search: &'a Search, deadline: Instant) -> Self {
        let patients: Vec<_> =
            search.members().into_iter().map(|(member, list)| Patient::new(member, list, search)).collect();
        let of_members = patients.iter().flat_map(|patient| &patient.addresses);
        let mut addresses = Vec::new();
        for address in of_members.chain(search.leads.iter().flat_map(|lead| search.addresses(&lead.place))) {
            if addresses.len() < MAX_VISITS && !addresses.contains(address) {
                addresses.push(*address);
            }
        }
        let visits = addresses.into_iter().map(|address| {
            let mut claims = search.roster.claims(address);
            let guessed = patients.iter().filter(|patient| !patient.advertised && patient.addresses.contains(&address));
            claims.extend(guessed.map(|patient| roster::claim(patient.member, address.ip().to_string())));
            async move { (address, Visit::pay(upstream, &search.roster, address, &claims, deadline).await) }
        });
        let visits = join_all(visits.collect::<Vec<_>>()).await.into_iter().collect();
        Self { search, patients, visits }
    }

    fn checks(&self) -> Vec<Check> {
        let (mut checks, mut shown) = (Vec::new(), Vec::new());
        for patient in &self.patients {
            checks.extend(self.member_checks(patient, &mut shown));
        }
        for lead in &self.search.leads {
            checks.extend(self.lead_checks(lead, &mut shown));
        }
        checks
    }

    fn member_checks(&self, patient: &Patient<'_>, shown: &mut Vec<SocketAddr>) -> Vec<Check> {
        let Patient { member, addresses, advertised } = patient;
        let name = self.name_of(member.id);
        if member.client_urls.is_empty() {
            let detail = format!("its peer URLs are {}", member.peer_urls.join(", "));
            return vec![Check::new("status", &name, detail).warning(Diagnosis::MemberNotStarted.cause())];
        }
        let mut checks: Vec<_> = client_places(member).iter().map(|place| self.dns_check(member, place)).collect();
        let answers_at = |address: &SocketAddr| self.visits.get(address).and_then(|visit| visit.member);
        let found = self.visits.values().any(|visit| visit.member == Some(member.id));
        let mut own = addresses.clone();
        own.retain(|address| answers_at(address).map_or(*advertised || !found, |id| id == member.id));
        if own.is_empty() && !found {
            let detail = format!("it advertises {}", member.client_urls.join(", "));
            checks.push(Check::new("tcp", &name, detail).failing(ConnectReason::MemberNotFound.cause()));
        }
        // Clients try a member's other addresses, as with IPv4 and IPv6.
        let has_another = own.iter().any(|address| answers_at(address).is_some());
        for address in own {
            checks.extend(self.visit_checks(address, &name, has_another));
            shown.push(address);
        }
        checks
    }

    /// A URL that is wrong only warns, because the sidecar gives apps an alias in its place.
    fn dns_check(&self, member: &Member, place: &HostPort) -> Check {
        let addresses = self.search.addresses_of(member, place);
        let others =
            addresses.iter().filter_map(|address| self.visits.get(address)?.member).find(|id| *id != member.id);
        let is_shared =
            self.patients.iter().filter(|patient| client_places(patient.member).contains(place)).count() > 1;
        let problem = match self.search.dns_problem(place) {
            _ if addresses.is_empty() && place.is_local() => Some("is this machine, not the member".to_owned()),
            Some(problem) => Some(problem.to_owned()),
            None if addresses.is_empty() => Some("is this machine, not the member".to_owned()),
            None => others.filter(|_| !is_shared).map(|id| format!("leads to {}", self.name_of(id))),
        };
        let check =
            |detail: String| Check::new("dns", &self.name_of(member.id), format!("advertises {place}, {detail}"));
        match problem {
            Some(problem) => check(format!("which {problem}")).warning(Finding::UnresolvableMember.cause()),
            None if place.ip().is_some() => check("which needs no DNS".to_owned()),
            None => check(format!("which is {}", list_ips(&addresses))),
        }
    }

    /// What is left to say of an endpoint or a failed address that is no member's own, such as a Service.
    fn lead_checks(&self, lead: &Lead, shown: &mut Vec<SocketAddr>) -> Vec<Check> {
        let (subject, addresses) = (lead.place.to_string(), self.search.addresses(&lead.place));
        let may_be_stale = !lead.is_endpoint && self.visits.values().any(|visit| visit.apis.is_some());
        if let Some(problem) = self.search.dns_problem(&lead.place) {
            let status = if may_be_stale { Status::Warn } else { Status::Fail };
            let check = Check::new("dns", &subject, format!("{} {problem}", lead.place.host));
            return vec![check.because(status, ConnectReason::Dns.cause())];
        }
        let has_another =
            addresses.iter().any(|address| self.visits.get(address).is_some_and(|visit| visit.apis.is_some()));
        let mut checks = Vec::new();
        for address in addresses {
            if !shown.contains(address) {
                checks.extend(self.visit_checks(*address, &subject, may_be_stale || has_another));
                shown.push(*address);
            }
        }
        checks
    }

    /// `dispensable` says that not reaching etcd at this address is no failure.
    fn visit_checks(&self, address: SocketAddr, subject: &str, dispensable: bool) -> Vec<Check> {
        let Some(visit) = self.visits.get(&address) else {
            return vec![Check::new("tcp", subject, format!("{address} is past the first {MAX_VISITS}")).not_checked()];
        };
        let mut checks = visit.checks.clone();
        for check in &mut checks {
            check.subject = subject.to_owned();
            if dispensable && check.check == "tcp" && check.status == Status::Fail {
                check.status = Status::Warn;
            }
            let answerer = visit.member.map(|id| self.name_of(id)).filter(|name| name != subject);
            match (check.check.as_str(), answerer) {
                ("tcp", _) if subject != address.to_string() => check.detail = format!("{address}: {}", check.detail),
                ("status", Some(name)) => check.detail = format!("answers as {name}; {}", check.detail),
                _ => {}
            }
        }
        checks
    }

    /// Each member's answers, once. A learner serves too little to show anything.
    fn answers(&self) -> Vec<(String, &apis::Apis)> {
        let is_learner = |id| self.search.roster.member(id).is_some_and(|(_, member)| member.is_learner);
        let voters = self.visits.iter().filter(|(_, visit)| !visit.member.is_some_and(is_learner));
        let named = voters.filter_map(|(address, visit)| {
            Some((visit.member.map_or_else(|| address.to_string(), |id| self.name_of(id)), visit.apis.as_ref()?))
        });
        named.collect::<BTreeMap<_, _>>().into_iter().collect()
    }

    fn verdict(&self) -> Verdict {
        let refusals = [TlsReason::ClientCertRejected, TlsReason::ClientCertUntrusted];
        let mut checks = self.visits.values().flat_map(|visit| &visit.checks);
        if self.visits.values().any(|visit| visit.apis.is_some()) {
            Verdict::Accepted
        } else if checks.any(|check| refusals.iter().any(|reason| check.is(reason.cause()))) {
            Verdict::Refused
        } else {
            Verdict::Unknown
        }
    }

    fn hosts(&self) -> Vec<HostPort> {
        let endpoints = self.search.leads.iter().filter(|lead| lead.is_endpoint).map(|lead| lead.place.clone());
        let mut hosts: Vec<_> =
            endpoints.chain(self.patients.iter().flat_map(|patient| client_places(patient.member))).collect();
        hosts.sort_by_key(HostPort::to_string);
        hosts.dedup();
        hosts
    }

    fn name_of(&self, id: u64) -> String {
        self.search.roster.name_of(id).unwrap_or_else(|| format!("{id:x}"))
    }
}

fn client_places(member: &Member) -> Vec<HostPort> {
    member.client_urls.iter().take(16).filter_map(|url| HostPort::from_url(url)).collect()
}

fn list_ips(addresses: &[SocketAddr]) -> String {
    addresses.iter().map(|address| address.ip().to_string()).collect::<Vec<_>>().join(", ")
}
