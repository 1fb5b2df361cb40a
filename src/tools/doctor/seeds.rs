//! Starts the sidecar's own discovery from every address that is known, and notes what DNS says.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::counters;
use crate::admin::Status;
use crate::etcd::Member;
use crate::membership::{Cluster, Event, List, Listing, MemberKey, Membership};
use crate::net::{Age, HostPort, NamedAddress};

const LIST_TIMEOUT: Duration = Duration::from_secs(2);
/// Once one list has come, how long the other seeds have to show another cluster.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(300);
const DNS_TIMEOUT: Duration = Duration::from_secs(2);
/// These two limit the number of connections that a huge member list can cause.
const MAX_ENDPOINTS: usize = 128;
const MAX_ADDRESSES_OF_A_NAME: usize = 8;

/// An endpoint to start from.
pub struct Seed {
    pub endpoint: HostPort,
    /// Whether it is from `--endpoints`. If not, it is an address where the sidecar has failed, which may be out of
    /// date.
    pub is_given: bool,
}

pub struct Discovered {
    pub membership: Arc<Membership>,
    pub seeds: Vec<Seed>,
    /// `None` where DNS did not answer in time.
    resolved: HashMap<HostPort, Option<Vec<SocketAddr>>>,
}

impl Discovered {
    /// Takes 4 s at most.
    pub async fn run(membership: Arc<Membership>, sidecar: Option<&Status>) -> Self {
        let settings = membership.connector.settings.clone();
        let mut discovered = Self { membership, seeds: Vec::new(), resolved: HashMap::new() };
        settings.endpoints.iter().for_each(|endpoint| discovered.add(endpoint.clone(), true));
        // Endpoints of doctor's own may be another cluster's.
        if let Some(sidecar) = sidecar.filter(|sidecar| sidecar.settings.has_endpoints_of(&settings)) {
            discovered.learn_from(sidecar).await;
        }
        discovered.probe().await;

        let (endpoints, deadline) = (discovered.endpoints(), Instant::now() + DNS_TIMEOUT);
        let lookups = join_all(endpoints.iter().map(|endpoint| timeout_at(deadline, discovered.resolve(endpoint))));
        let clusters: Vec<_> = discovered.membership.snapshot().clusters().map(|cluster| cluster.key).collect();
        let settling = join_all(clusters.into_iter().map(|cluster| discovered.membership.settled(cluster)));
        let answers = tokio::join!(lookups, timeout_at(deadline, settling)).0;
        discovered.resolved = endpoints.into_iter().zip(answers.into_iter().map(Result::ok)).collect();
        discovered
    }

    pub fn addresses(&self, endpoint: &HostPort) -> Vec<NamedAddress> {
        self.named(endpoint, self.resolved.get(endpoint).and_then(Option::as_deref).unwrap_or_default())
    }

    /// Says why an endpoint has no address, if it has none.
    pub fn dns_problem(&self, endpoint: &HostPort) -> Option<&'static str> {
        match self.resolved.get(endpoint) {
            Some(Some(addresses)) => addresses.is_empty().then_some("does not resolve"),
            Some(None) => Some("gets no answer from DNS"),
            None => Some("is past the number of names that are looked up"),
        }
    }

    fn named(&self, endpoint: &HostPort, addresses: &[SocketAddr]) -> Vec<NamedAddress> {
        addresses.iter().map(|address| self.membership.names_at(*address).by(endpoint)).collect()
    }

    fn add(&mut self, endpoint: HostPort, is_given: bool) {
        if self.seeds.iter().all(|seed| seed.endpoint != endpoint) {
            self.seeds.push(Seed { endpoint, is_given });
        }
    }

    async fn learn_from(&mut self, sidecar: &Status) {
        for listings in sidecar.members.chunk_by(|one, other| one.cluster == other.cluster) {
            let members = listings.iter().map(|listing| listing.member.clone()).collect();
            let list = List { members, identity: listings[0].identity.as_str().into(), is_current: true };
            self.membership.apply(Event::Listed(listings[0].cluster, list)).await;
        }
        for Listing { cluster, member, addresses, observed, .. } in &sidecar.members {
            let member = MemberKey { cluster: *cluster, member: member.id };
            for address in [addresses, observed].into_iter().flatten().copied().collect::<Vec<_>>() {
                self.membership.apply(Event::Replied { member, address }).await;
            }
        }
        let aliases = sidecar.members.iter().filter_map(|member| member.alias);
        let listeners: Vec<_> = aliases.chain(sidecar.settings.listen.iter().copied()).map(HostPort::from).collect();
        for endpoint in counters::failed_endpoints(&sidecar.counted, !sidecar.members.is_empty())
            .filter(|endpoint| !listeners.contains(endpoint))
        {
            self.add(endpoint, false);
        }
    }

    /// The seeds first, since they are what the user asked about.
    fn endpoints(&self) -> Vec<HostPort> {
        let members: Vec<_> = self.membership.snapshot().clusters().flat_map(Cluster::members).cloned().collect();
        let mut endpoints = Vec::new();
        for endpoint in
            self.seeds.iter().map(|seed| seed.endpoint.clone()).chain(members.iter().flat_map(Member::endpoints))
        {
            if endpoints.len() < MAX_ENDPOINTS && !endpoints.contains(&endpoint) {
                endpoints.push(endpoint);
            }
        }
        endpoints
    }

    async fn probe(&self) {
        let is_seed = |endpoint: &HostPort| self.seeds.iter().any(|seed| seed.endpoint == *endpoint);
        let mut starts: Vec<_> =
            self.endpoints().into_iter().filter(|start| is_seed(start) || !start.is_local()).collect();
        starts.extend(self.membership.snapshot().clusters().flat_map(Cluster::addresses).map(HostPort::from));
        let named = async |endpoint: &HostPort| self.named(endpoint, &self.resolve(endpoint).await);
        let lookups: FuturesUnordered<_> = starts.iter().map(named).collect();
        let probe = |at| self.membership.probe(&at, LIST_TIMEOUT);
        let mut probes = lookups.flat_map(futures_util::stream::iter).map(probe).buffer_unordered(MAX_ENDPOINTS);
        let mut deadline = Instant::now() + LIST_TIMEOUT;
        while let Ok(Some(probe)) = timeout_at(deadline, probes.next()).await {
            if probe.is_ok_and(|answer| answer.refusal.is_none()) {
                deadline = deadline.min(Instant::now() + STRAGGLER_TIMEOUT);
            }
        }
    }

    async fn resolve(&self, endpoint: &HostPort) -> Vec<SocketAddr> {
        let mut addresses = self.membership.connector.dns.addresses(endpoint, Age::Recent).await;
        addresses.sort();
        addresses.dedup();
        addresses.truncate(MAX_ADDRESSES_OF_A_NAME);
        addresses
    }
}
