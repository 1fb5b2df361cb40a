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

use super::expected::mismatch;
use super::home::{self, Vote};
use super::{Candidate, Intent, Router};
use crate::client::CallError;
use crate::cluster::probe::{Probe, State};
use crate::cluster::{ANSWER_TTL, ClusterKey, Discovery};
use crate::etcd::Member;
use crate::net::{Age, Cache, HostPort, NamedAddress};
use crate::telemetry::{ConnectReason, Failure, Finding, MemberLabel, Telemetry};

/// How long one member may keep a connection waiting before the next is asked as well.
pub(super) const STAGGER: Duration = Duration::from_millis(250);

pub struct Balancer {
    discovery: Arc<Discovery>,
    router: Arc<Router>,
    telemetry: Arc<Telemetry>,
    elections: Cache<(), Option<ClusterKey>>,
    election_began: Mutex<Instant>,
    checks: Cache<NamedAddress, Probe>,
    turn: AtomicUsize,
}

impl Balancer {
    pub fn new(router: Arc<Router>, telemetry: Arc<Telemetry>) -> Arc<Self> {
        // Each pod starts elsewhere, or all would load the same member.
        let turn = fastrand::usize(..).into();
        Arc::new(Self {
            discovery: router.discovery.clone(),
            router,
            telemetry,
            elections: Cache::default(),
            election_began: Instant::now().into(),
            checks: Cache::default(),
            turn,
        })
    }

    /// The cluster that `--endpoints` lead to now. [`ClusterKey::NONE`] is a server that has no ids.
    pub async fn home(self: &Arc<Self>) -> Option<ClusterKey> {
        let registry = &self.discovery.registry;
        let elect = || {
            *self.election_began.lock() = Instant::now();
            self.clone().elect()
        };
        let election =
            self.elections.fresh((), if registry.home().is_some() { ANSWER_TTL } else { Duration::ZERO }, elect);
        if !self.knows_members() {
            return election.await;
        }
        // With a cluster to stay with, slow endpoints must not hold the app up. The election goes on.
        let deadline = *self.election_began.lock() + STAGGER;
        timeout_at(deadline, election).await.unwrap_or_else(|_| registry.home())
    }

    /// A voting member of `home` that has a leader, or failing that one that answers at all, so that
    /// the app hears etcd's own error. Failures have been counted.
    pub async fn pick(self: &Arc<Self>, home: Option<ClusterKey>, excluded: &[NamedAddress]) -> Option<NamedAddress> {
        let mut queue = self.candidates(home, excluded).await.into_iter();
        let (mut racing, mut fallback, mut silent) = (FuturesUnordered::new(), None, None);
        loop {
            match queue.next() {
                Some(address) => racing.push(self.check(&address).map(move |probe| (address, probe))),
                None if racing.is_empty() => break,
                None => {}
            }
            let Ok(Some((address, probe))) = timeout(STAGGER, racing.next()).await else { continue };
            match probe {
                Ok(answer) if Some(answer.cluster()) != home => {}
                Ok(answer) if answer.state == State::Serving => return Some(address),
                Err(CallError::Unreachable(_)) => {}
                Err(error) if home.is_some() => silent = Some((address, error)),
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
        let registry = &self.discovery.registry;
        registry.home().and_then(|home| registry.get(home)).is_some_and(|home| !home.list().is_empty())
    }

    async fn elect(self: Arc<Self>) -> Option<ClusterKey> {
        let Discovery { connector, registry, .. } = &*self.discovery;
        let endpoints = &connector.settings.endpoints;
        let votes = collect(endpoints.iter().map(|endpoint| self.vote(endpoint)).collect(), endpoints.len()).await;
        home::elect(registry.home(), &votes, endpoints.len()).inspect(|home| registry.set_home(*home))
    }

    /// An endpoint's addresses elect in the same way. The look-up is fresh, since an old one may lead to
    /// whoever has inherited a member's address.
    async fn vote(self: &Arc<Self>, endpoint: &HostPort) -> Option<Vote> {
        let Discovery { connector, registry, .. } = &*self.discovery;
        let addresses = timeout(connector.timeout, connector.dns.addresses(endpoint, Age::Fresh)).await.ok()?;
        let admitted = Mutex::new(Vec::new());
        let vote_of = async |at: NamedAddress, probe: BoxFuture<'static, Probe>| {
            let (answer, target) = (probe.await.ok()?, registry.target(at));
            // Only a server that an app which dialled this endpoint would be let through to has a vote.
            let candidate = Candidate { target: &target, server: &answer.server };
            let verdict = self.router.decide(&Intent::of_host(Some(&endpoint.host)), candidate).await;
            let accepted = verdict.inspect_err(|failure| self.count(target.at.address, failure)).ok()?;
            let cluster = answer.cluster();
            admitted.lock().push((accepted, target, answer));
            let list = registry.get(cluster).map(|cluster| cluster.list()).unwrap_or_default();
            let is_named = endpoint.ip().is_none() && !endpoint.is_local();
            Some(Vote {
                cluster,
                by_name: is_named && list.iter().flat_map(Member::endpoints).any(|own| own == *endpoint),
            })
        };
        let voting = FuturesUnordered::new();
        for address in &addresses {
            let at = registry.names_at(*address).by(endpoint);
            let failed = matches!(self.checks.last(&at), Some(Err(_)));
            let check = self.check(&at);
            if !(failed && self.knows_members()) {
                voting.push(vote_of(at, check));
            }
        }
        let votes = collect(voting, addresses.len()).await;
        let majority = home::majority(&votes, addresses.len());
        let mut admitted = admitted.into_inner().into_iter();
        if let Some((accepted, target, answer)) = admitted.find(|(.., answer)| Some(answer.cluster()) == majority) {
            self.router.remember(accepted, Candidate { target: &target, server: &answer.server });
        }
        let current = registry.home();
        let elected = if connector.dns.is_stale(&endpoint.host) {
            current
        } else {
            home::elect(current, &votes, addresses.len())
        };
        votes.into_iter().find(|vote| Some(vote.cluster) == elected)
    }

    /// In turn, with those that could not serve last time at the end.
    async fn candidates(self: &Arc<Self>, home: Option<ClusterKey>, excluded: &[NamedAddress]) -> Vec<NamedAddress> {
        let Discovery { connector, registry, .. } = &*self.discovery;
        let cluster = home.and_then(|home| registry.get(home));
        let voters = cluster.map(|cluster| cluster.members.lock().voters_addresses()).unwrap_or_default();
        let named = |(address, id)| registry.names_at(address).by_members(|member| member.member == id);
        let mut addresses: Vec<_> = voters.into_iter().flat_map(named).collect();
        // Members behind a router are not meant to be reached at their peer URLs' hosts.
        if addresses.iter().any(|at| at.name.is_some()) {
            addresses.retain(|at| at.name.is_some() || registry.names_at(at.address).first().is_some());
        }
        let resolve = |endpoint| timeout(STAGGER, connector.dns.addresses(endpoint, Age::Recent));
        let endpoints = &connector.settings.endpoints;
        for (endpoint, resolved) in endpoints.iter().zip(join_all(endpoints.iter().map(resolve)).await) {
            addresses.extend(resolved.into_iter().flatten().map(|address| registry.names_at(address).by(endpoint)));
        }
        if addresses.is_empty() {
            for endpoint in endpoints.iter().map(HostPort::to_string) {
                let failure = Failure::connect(ConnectReason::Dns, "it is in --endpoints");
                self.telemetry.failure(&MemberLabel::Address(endpoint.clone()), &endpoint, &failure);
            }
        }
        addresses.sort();
        addresses.dedup();
        addresses.retain(|address| !excluded.contains(address));
        let first = self.turn.fetch_add(1, Ordering::Relaxed).checked_rem(addresses.len()).unwrap_or(0);
        addresses.rotate_left(first);
        let serves =
            |probe: Probe| probe.is_ok_and(|answer| answer.state == State::Serving && Some(answer.cluster()) == home);
        let (mut good, bad): (Vec<_>, Vec<_>) =
            addresses.into_iter().partition(|address| self.checks.last(address).is_none_or(serves));
        for address in &bad {
            if let (Some(Ok(answer)), Some(home)) =
                (self.checks.last(address), home.and_then(|home| registry.get(home)))
                && answer.cluster() != home.key
            {
                self.telemetry
                    .finding(Finding::ClusterMismatch, &mismatch(address.address, answer.cluster(), home.key));
                // Its member has probably moved.
                drop(self.discovery.settle(home, ANSWER_TTL));
            }
            // Asked again in the background, so that one that has recovered comes back.
            drop(self.check(address));
        }
        good.extend(bad);
        good
    }

    /// A probe whose failure counts, since an app's connection would have gone there.
    fn check(self: &Arc<Self>, at: &NamedAddress) -> BoxFuture<'static, Probe> {
        let (balancer, at) = (self.clone(), at.clone());
        self.checks.fresh(at.clone(), ANSWER_TTL, move || async move {
            let probe = balancer.discovery.probe(&at, Duration::ZERO).await;
            if let Err(CallError::Unreachable(failure)) = &probe {
                balancer.count(at.address, failure);
            }
            probe
        })
    }

    fn count(&self, address: SocketAddr, failure: &Failure) {
        self.telemetry.failure(&self.discovery.registry.label_at(address), &address.to_string(), failure);
    }
}

/// Until there is a majority of the `voters`, or the rest lag behind the first.
async fn collect(mut voting: FuturesUnordered<impl Future<Output = Option<Vote>>>, voters: usize) -> Vec<Vote> {
    let (mut votes, mut deadline) = (Vec::new(), None);
    while home::majority(&votes, voters).is_none() {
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
