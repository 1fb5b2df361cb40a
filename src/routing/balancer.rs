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
use super::{Aliases, Candidate, Intent, Router};
use crate::client::CallError;
use crate::client::probe::State;
use crate::etcd::Member;
use crate::membership::{ANSWER_TTL, Cluster, ClusterKey, Event, Membership, Probe};
use crate::net::{Age, Cache, HostPort, NamedAddress};
use crate::telemetry::{ConnectReason, Failure, Finding, MemberLabel, Telemetry};

/// How long one server may keep a connection waiting before the next is tried as well, as in RFC 8305.
pub const STAGGER: Duration = Duration::from_millis(250);

pub struct Balancer {
    membership: Arc<Membership>,
    router: Arc<Router>,
    aliases: Arc<Aliases>,
    telemetry: Arc<Telemetry>,
    elections: Cache<(), Option<DefaultCluster>>,
    election_began: Mutex<Instant>,
    checks: Cache<NamedAddress, Probe>,
    turn: AtomicUsize,
}

impl Balancer {
    pub fn new(router: Arc<Router>, aliases: Arc<Aliases>, telemetry: Arc<Telemetry>) -> Arc<Self> {
        Arc::new(Self {
            membership: router.membership.clone(),
            router,
            aliases,
            telemetry,
            elections: Cache::default(),
            election_began: Instant::now().into(),
            checks: Cache::default(),
            // Each pod starts elsewhere, or all would load the same member.
            turn: fastrand::usize(..).into(),
        })
    }

    /// What `--endpoints` lead to now. `None` if none of them has answered yet.
    pub async fn default_cluster(self: &Arc<Self>) -> Option<DefaultCluster> {
        let elect = || {
            *self.election_began.lock() = Instant::now();
            self.clone().elect()
        };
        let max_age = if self.aliases.default_cluster().is_some() { ANSWER_TTL } else { Duration::ZERO };
        let election = self.elections.fresh((), max_age, elect);
        if !self.knows_members() {
            return election.await;
        }
        // With a cluster to stay with, slow endpoints must not hold the app up. The election goes on.
        let deadline = *self.election_began.lock() + STAGGER;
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
        let (mut racing, mut fallback, mut silent) = (FuturesUnordered::new(), None, None);
        loop {
            match queue.next() {
                Some(address) => racing.push(self.check(&address).map(move |probe| (address, probe))),
                None if racing.is_empty() => break,
                None => {}
            }
            let Ok(Some((address, probe))) = timeout(STAGGER, racing.next()).await else { continue };
            match probe {
                Ok(answer) if Some(DefaultCluster::of(&answer)) != cluster => {}
                Ok(answer) if answer.state == State::Serving => return Some(address),
                Err(CallError::Unreachable(_)) => {}
                Err(error) if cluster.is_some() => silent = Some((address, error)),
                // With no gRPC at any endpoint, as on etcd's HTTP-only port, there is no cluster to tell apart.
                _ => _ = fallback.get_or_insert(address),
            }
        }
        if let (None, Some((address, error))) = (&fallback, silent) {
            self.count(address.address, &Failure::connect(ConnectReason::MemberNotFound, error));
        }
        fallback
    }

    fn knows_members(&self) -> bool {
        let key = self.aliases.default_cluster().and_then(DefaultCluster::key);
        key.is_some_and(|key| !self.membership.snapshot().members(key).is_empty())
    }

    async fn elect(self: Arc<Self>) -> Option<DefaultCluster> {
        let endpoints = &self.membership.connector.settings.endpoints;
        let votes = collect(endpoints.iter().map(|endpoint| self.vote(endpoint)).collect(), endpoints.len()).await;
        let elected = election::elect(self.aliases.default_cluster(), &votes, endpoints.len());
        elected.inspect(|elected| self.aliases.set_default_cluster(*elected))
    }

    /// An endpoint's addresses hold an election of their own. The look-up is fresh, since an old answer may lead to
    /// whoever has inherited a member's address.
    async fn vote(self: &Arc<Self>, endpoint: &HostPort) -> Option<Vote> {
        let (membership, connector) = (&self.membership, &self.membership.connector);
        let addresses = timeout(connector.timeout, connector.dns.addresses(endpoint, Age::Fresh)).await.ok()?;
        let admitted = Mutex::new(Vec::new());
        let vote_of = async |at: NamedAddress, probe: BoxFuture<'static, Probe>| {
            let (answer, target) = (probe.await.ok()?, membership.target(at));
            // A server has a vote only if an app that dialled this endpoint would be let through to it.
            let candidate = Candidate { target: &target, server: &answer.server };
            let verdict = self.router.decide(&Intent::of_host(Some(&endpoint.host)), candidate).await;
            let accepted = verdict.inspect_err(|failure| self.count(target.at.address, failure)).ok()?;
            let (cluster, snapshot) = (DefaultCluster::of(&answer), membership.snapshot());
            admitted.lock().push((cluster, accepted, target, answer.server));
            let members = cluster.key().map_or(&[][..], |key| snapshot.members(key));
            let is_advertised = members.iter().flat_map(Member::endpoints).any(|own| own == *endpoint);
            Some(Vote { cluster, by_name: is_advertised && endpoint.server_name().is_some() })
        };
        let voting = FuturesUnordered::new();
        for address in &addresses {
            let at = membership.names_at(*address).by(endpoint);
            let has_failed = matches!(self.checks.last(&at), Some(Err(_)));
            let check = self.check(&at);
            if !(has_failed && self.knows_members()) {
                voting.push(vote_of(at, check));
            }
        }
        let votes = collect(voting, addresses.len()).await;
        // Only a majority ties the endpoint to a cluster, since the first to answer may be a stranger.
        let majority = election::majority(&votes, addresses.len());
        let winner = admitted.into_inner().into_iter().find(|(cluster, ..)| Some(*cluster) == majority);
        if let Some((_, accepted, target, server)) = winner {
            self.router.remember(accepted, Candidate { target: &target, server: &server });
        }
        let current = self.aliases.default_cluster();
        let is_stale = connector.dns.is_stale(&endpoint.host);
        let elected = if is_stale { current } else { election::elect(current, &votes, addresses.len()) };
        votes.into_iter().find(|vote| Some(vote.cluster) == elected)
    }

    /// The candidates in round-robin order. Those that could not serve last time come last.
    async fn candidates(
        self: &Arc<Self>,
        cluster: Option<DefaultCluster>,
        excluded: &[NamedAddress],
    ) -> Vec<NamedAddress> {
        let key = cluster.and_then(DefaultCluster::key);
        let mut addresses = self.addresses(key).await;
        addresses.retain(|address| !excluded.contains(address));
        let first = self.turn.fetch_add(1, Ordering::Relaxed).checked_rem(addresses.len()).unwrap_or(0);
        addresses.rotate_left(first);
        let serves = |probe: Probe| {
            probe.is_ok_and(|answer| answer.state == State::Serving && Some(DefaultCluster::of(&answer)) == cluster)
        };
        let (mut good, bad): (Vec<_>, Vec<_>) =
            addresses.into_iter().partition(|address| self.checks.last(address).is_none_or(serves));
        for address in &bad {
            if let (Some(Ok(answer)), Some(key)) = (self.checks.last(address), key)
                && answer.cluster() != Some(key)
            {
                self.telemetry
                    .finding(Finding::ClusterMismatch, &mismatch(address.address, answer.cluster(), Some(key)));
                self.membership.send(Event::Moved(key));
            }
            // Asked again in the background, so that one that has recovered comes back.
            drop(self.check(address));
        }
        good.extend(bad);
        good
    }

    /// The addresses of the cluster's voting members, and those of `--endpoints`.
    async fn addresses(&self, cluster: Option<ClusterKey>) -> Vec<NamedAddress> {
        let (membership, connector) = (&self.membership, &self.membership.connector);
        let voters = cluster.and_then(|key| membership.snapshot().get(key).map(Cluster::voters_addresses));
        let named = |(address, id)| membership.names_at(address).by_members(|member| member.member == id);
        let mut addresses: Vec<_> = voters.into_iter().flatten().flat_map(named).collect();
        // Members behind a router are not meant to be reached at their peer URLs' hosts.
        if addresses.iter().any(|at| at.name.is_some()) {
            addresses.retain(|at| at.name.is_some() || membership.names_at(at.address).first().is_some());
        }
        let resolve = |endpoint| timeout(STAGGER, connector.dns.addresses(endpoint, Age::Recent));
        let endpoints = &connector.settings.endpoints;
        for (endpoint, resolved) in endpoints.iter().zip(join_all(endpoints.iter().map(resolve)).await) {
            addresses.extend(resolved.into_iter().flatten().map(|address| membership.names_at(address).by(endpoint)));
        }
        if addresses.is_empty() {
            for endpoint in endpoints.iter().map(HostPort::to_string) {
                let failure = Failure::connect(ConnectReason::Dns, "it is in --endpoints");
                self.telemetry.failure(&MemberLabel::Address(endpoint.clone()), &endpoint, &failure);
            }
        }
        addresses.sort();
        addresses.dedup();
        addresses
    }

    /// A probe whose failure counts, since an app's connection would have gone there.
    fn check(self: &Arc<Self>, at: &NamedAddress) -> BoxFuture<'static, Probe> {
        let (balancer, at) = (self.clone(), at.clone());
        self.checks.fresh(at.clone(), ANSWER_TTL, move || async move {
            let probe = balancer.membership.probe(&at, Duration::ZERO).await;
            if let Err(CallError::Unreachable(failure)) = &probe {
                balancer.count(at.address, failure);
            }
            probe
        })
    }

    fn count(&self, address: SocketAddr, failure: &Failure) {
        self.telemetry.failure(&self.membership.snapshot().label_at(address), &address.to_string(), failure);
    }
}

/// Collects votes until a majority of the `voters` agree, or the rest are much slower than the first.
async fn collect(mut voting: FuturesUnordered<impl Future<Output = Option<Vote>>>, voters: usize) -> Vec<Vote> {
    let (mut votes, mut deadline) = (Vec::new(), None);
    while election::majority(&votes, voters).is_none() {
        let next = match deadline {
            Some(deadline) => timeout_at(deadline, voting.next()).await.unwrap_or(None),
            None => voting.next().await,
        };
        let Some(vote) = next else { break };
        deadline = deadline.or(vote.map(|_| Instant::now() + STAGGER));
        votes.extend(vote);
    }
    votes
}
