//! Picks a member for `--listen`, and never one outside the cluster that `--endpoints` lead to.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::election::{self, DefaultCluster, Vote};
use super::expected::mismatch;
use super::rules::AcceptedAs;
use super::survey::Surveyor;
use super::{Aliases, Candidate, Intent, Router};
use crate::client::probe::State;
use crate::client::{CallError, Target, Verified};
use crate::config::Prefer;
use crate::etcd::Member;
use crate::membership::{ANSWER_TTL, ClusterKey, Event, HealthWatch, InFlight, Membership, Probe};
use crate::net::{Age, HostPort, NamedAddress};
use crate::telemetry::{ConnectReason, Failure, Finding, MemberLabel, Setting, Telemetry};

/// How long one server may keep a connection waiting before the next is tried as well, as in RFC 8305.
pub const STAGGER: Duration = Duration::from_millis(250);

pub struct Balancer {
    membership: Arc<Membership>,
    router: Arc<Router>,
    health: Arc<HealthWatch>,
    /// Has the result of the last election, since that is saved with the aliases.
    aliases: Arc<Aliases>,
    telemetry: Arc<Telemetry>,
    election: InFlight<(), Option<DefaultCluster>>,
    election_times: Mutex<ElectionTimes>,
    surveyor: Arc<Surveyor>,
    turn: AtomicUsize,
}

/// When an election last began, and when one last ended.
#[derive(Clone, Copy)]
struct ElectionTimes {
    began: Instant,
    ended: Option<Instant>,
}

/// A server that has a vote, since an app that dialled the endpoint would be let through to it.
struct Voter {
    vote: Vote,
    accepted: AcceptedAs,
    target: Target,
    server: Arc<Verified>,
}

impl Balancer {
    pub fn new(
        router: Arc<Router>,
        health: Arc<HealthWatch>,
        aliases: Arc<Aliases>,
        telemetry: Arc<Telemetry>,
        prefer: Prefer,
    ) -> Arc<Self> {
        Arc::new(Self {
            membership: router.membership.clone(),
            surveyor: Surveyor::new(prefer, router.membership.clone()),
            router,
            health,
            aliases,
            telemetry,
            election: InFlight::default(),
            election_times: Mutex::new(ElectionTimes { began: Instant::now(), ended: None }),
            // Each pod starts elsewhere, or all would load the same member.
            turn: fastrand::usize(..).into(),
        })
    }

    /// What `--endpoints` lead to now. `None` if none of them has answered yet.
    pub async fn default_cluster(self: &Arc<Self>) -> Option<DefaultCluster> {
        let ended = self.election_times.lock().ended;
        if ended.is_some_and(|ended| ended.elapsed() < ANSWER_TTL)
            && let Some(current) = self.aliases.default_cluster()
        {
            return Some(current);
        }
        let election = self.election.join_or_start((), || {
            self.election_times.lock().began = Instant::now();
            self.clone().elect()
        });
        if !self.knows_members() {
            return election.await;
        }
        // With a cluster to stay with, slow endpoints must not hold the app up. The election goes on.
        let deadline = self.election_times.lock().began + STAGGER;
        timeout_at(deadline, election).await.unwrap_or_else(|_| self.aliases.default_cluster())
    }

    /// A voting member of `cluster` that has a leader. Failing that, any that answers, so that the app hears etcd's
    /// own error. Failures have been counted.
    pub async fn pick(
        self: &Arc<Self>,
        cluster: Option<DefaultCluster>,
        excluded: &[NamedAddress],
    ) -> Option<NamedAddress> {
        let mut queue = self.candidates(cluster, excluded).await.into_iter();
        let mut racing = FuturesUnordered::new();
        let mut fallback = None;
        let mut silent = None;
        loop {
            match queue.next() {
                Some(address) => racing.push(self.check(&address).map(move |probe| (address, probe))),
                None if racing.is_empty() => break,
                None => {}
            }
            let Ok(Some((address, probe))) = timeout(STAGGER, racing.next()).await else { continue };
            match probe {
                Ok(answer) if Some(DefaultCluster::of(&answer)) != cluster => {}
                Ok(answer) if answer.responder.is_some_and(|member| self.health.avoids(member)) => {
                    fallback = fallback.or(Some(address));
                }
                Ok(answer) if answer.state == State::Serving => return Some(address),
                Err(CallError::Unreachable(_)) => {}
                Err(error) if cluster.is_some() => silent = Some((address, error)),
                // With no gRPC at any endpoint, as on etcd's HTTP-only port, there is no cluster to tell apart.
                _ => fallback = fallback.or(Some(address)),
            }
        }
        if fallback.is_none()
            && let Some((at, error)) = silent
        {
            self.count(at.address, &Failure::connect(ConnectReason::MemberNotFound, error));
        }
        fallback
    }

    fn knows_members(&self) -> bool {
        let key = self.aliases.default_cluster().and_then(DefaultCluster::key);
        key.is_some_and(|key| !self.membership.snapshot().members(key).is_empty())
    }

    async fn elect(self: Arc<Self>) -> Option<DefaultCluster> {
        let endpoints = &self.membership.connector.settings.endpoints;
        let voting = endpoints.iter().map(|endpoint| self.vote(endpoint)).collect();
        let votes = collect(voting, endpoints.len(), |vote| *vote).await;
        let elected = election::elect(self.aliases.default_cluster(), &votes, endpoints.len());
        if let Some(elected) = elected {
            self.aliases.set_default_cluster(elected);
        }
        self.election_times.lock().ended = Some(Instant::now());
        elected
    }

    /// An endpoint's addresses hold an election of their own. The look-up is fresh, since an old answer may lead to
    /// whoever has inherited a member's address.
    async fn vote(self: &Arc<Self>, endpoint: &HostPort) -> Option<Vote> {
        let connector = &self.membership.connector;
        let addresses = timeout(connector.timeout, connector.dns.addresses(endpoint, Age::Fresh)).await.ok()?;
        let voting = FuturesUnordered::new();
        for address in &addresses {
            let at = self.membership.names_at(*address).by(endpoint);
            let has_failed = matches!(self.membership.last_probe(&at), Some(Err(_)));
            let check = self.check(&at);
            if !(has_failed && self.knows_members()) {
                voting.push(self.voter(endpoint, at, check));
            }
        }
        let voters = collect(voting, addresses.len(), |voter| voter.vote).await;
        let votes: Vec<_> = voters.iter().map(|voter| voter.vote).collect();
        // Only a majority ties the endpoint to a cluster, since the first to answer may be a stranger.
        let majority = election::majority(&votes, addresses.len());
        if let Some(winner) = voters.into_iter().find(|voter| Some(voter.vote.cluster) == majority) {
            self.router.remember(winner.accepted, Candidate { target: &winner.target, server: &winner.server });
        }
        let current = self.aliases.default_cluster();
        let is_stale = connector.dns.is_stale(&endpoint.host);
        let elected = if is_stale { current } else { election::elect(current, &votes, addresses.len()) };
        votes.into_iter().find(|vote| Some(vote.cluster) == elected)
    }

    async fn voter(&self, endpoint: &HostPort, at: NamedAddress, check: BoxFuture<'static, Probe>) -> Option<Voter> {
        let answer = check.await.ok()?;
        let target = self.membership.target(at);
        let candidate = Candidate { target: &target, server: &answer.server };
        let accepted = match self.router.decide(&Intent::of_host(Some(&endpoint.host)), candidate).await {
            Ok(accepted) => accepted,
            Err(failure) => {
                self.count(target.at.address, &failure);
                return None;
            }
        };
        let cluster = DefaultCluster::of(&answer);
        let snapshot = self.membership.snapshot();
        let members = cluster.key().map_or(&[][..], |key| snapshot.members(key));
        let is_advertised = members.iter().flat_map(Member::endpoints).any(|own| own == *endpoint);
        let vote = Vote { cluster, by_name: is_advertised && endpoint.server_name().is_some() };
        Some(Voter { vote, accepted, target, server: answer.server })
    }

    /// The candidates in the order of `--prefer`. Those that are avoided, or could not serve last time, come last.
    async fn candidates(
        self: &Arc<Self>,
        cluster: Option<DefaultCluster>,
        excluded: &[NamedAddress],
    ) -> Vec<NamedAddress> {
        let key = cluster.and_then(DefaultCluster::key);
        if let Some(key) = key
            && self.surveyor.prefer != Prefer::Any
        {
            // An app keeps its first connection, so all members must be known by then.
            self.membership.settled(key).await;
        }
        let mut addresses = self.addresses(key).await;
        addresses.retain(|address| !excluded.contains(address));
        let turn = self.turn.fetch_add(1, Ordering::Relaxed);
        let first = turn.checked_rem(addresses.len()).unwrap_or(0);
        addresses.rotate_left(first);
        let mut good = Vec::new();
        let mut bad = Vec::new();
        for at in addresses {
            if self.health.avoids_address(at.address) {
                bad.push(at);
                continue;
            }
            let last = self.membership.last_probe(&at);
            if last.as_ref().is_none_or(|probe| serves(probe, cluster)) {
                good.push(at);
                continue;
            }
            if let Some(Ok(answer)) = last
                && let Some(key) = key
                && answer.cluster() != Some(key)
            {
                self.telemetry.finding(Finding::ClusterMismatch, &mismatch(at.address, answer.cluster(), Some(key)));
                self.membership.send(Event::Moved(key));
            }
            // Asked again in the background, so that one that has recovered comes back.
            drop(self.check(&at));
            bad.push(at);
        }
        if let Some(key) = key
            && self.surveyor.prefer != Prefer::Any
        {
            // Any other address may be a Service, where the app would not meet the member that was surveyed.
            let mut members = self.members_addresses(key);
            members.retain(|at| good.contains(at));
            self.surveyor.refresh(members).await;
            self.surveyor.arrange(&mut good, turn);
        }
        good.extend(bad);
        good
    }

    /// The addresses of the cluster's voting members, and those of `--endpoints`.
    async fn addresses(&self, cluster: Option<ClusterKey>) -> Vec<NamedAddress> {
        let connector = &self.membership.connector;
        let endpoints = &connector.settings.endpoints;
        let mut addresses = cluster.map(|key| self.members_addresses(key)).unwrap_or_default();
        let resolve = |endpoint| timeout(STAGGER, connector.dns.addresses(endpoint, Age::Recent));
        let answers = join_all(endpoints.iter().map(resolve)).await;
        for (endpoint, answer) in endpoints.iter().zip(answers) {
            for address in answer.unwrap_or_default() {
                addresses.push(self.membership.names_at(address).by(endpoint));
            }
        }
        if addresses.is_empty() {
            for endpoint in endpoints.iter().map(HostPort::to_string) {
                let failure = Failure::connect(ConnectReason::Dns, format!("it is in {}", Setting::Endpoints));
                self.telemetry.failure(&MemberLabel::Address(endpoint.clone()), &endpoint, &failure);
            }
        }
        addresses.sort();
        addresses.dedup();
        addresses
    }

    fn members_addresses(&self, key: ClusterKey) -> Vec<NamedAddress> {
        let snapshot = self.membership.snapshot();
        let Some(cluster) = snapshot.get(key) else { return Vec::new() };
        let mut addresses = Vec::new();
        for (address, id) in cluster.voters_addresses() {
            addresses.extend(self.membership.names_at(address).by_members(|member| member.member == id));
        }
        // Members behind a router are not meant to be reached at their peer URLs' hosts.
        if addresses.iter().any(|at| at.name.is_some()) {
            addresses.retain(|at| at.name.is_some() || self.membership.names_at(at.address).first().is_some());
        }
        addresses
    }

    /// A probe whose failure counts, since an app's connection would have gone there.
    fn check(self: &Arc<Self>, at: &NamedAddress) -> BoxFuture<'static, Probe> {
        let balancer = self.clone();
        let address = at.address;
        self.membership.probe_for_app(at, move |failure| balancer.count(address, failure))
    }

    fn count(&self, address: SocketAddr, failure: &Failure) {
        self.telemetry.failure(&self.membership.snapshot().label_at(address), &address.to_string(), failure);
    }
}

fn serves(probe: &Probe, cluster: Option<DefaultCluster>) -> bool {
    probe.as_ref().is_ok_and(|answer| answer.state == State::Serving && Some(DefaultCluster::of(answer)) == cluster)
}

/// Collects ballots until a majority of the `voters` agree, or the rest are much slower than the first.
async fn collect<Ballot>(
    mut voting: FuturesUnordered<impl Future<Output = Option<Ballot>>>,
    voters: usize,
    vote_of: fn(&Ballot) -> Vote,
) -> Vec<Ballot> {
    let mut ballots = Vec::new();
    let mut votes = Vec::new();
    let mut deadline = None;
    while election::majority(&votes, voters).is_none() {
        let next = match deadline {
            Some(deadline) => timeout_at(deadline, voting.next()).await.unwrap_or(None),
            None => voting.next().await,
        };
        let Some(ballot) = next else { break };
        let Some(ballot) = ballot else { continue };
        deadline = deadline.or(Some(Instant::now() + STAGGER));
        votes.push(vote_of(&ballot));
        ballots.push(ballot);
    }
    ballots
}
