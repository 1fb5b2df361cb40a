//! Finds out who the members are, and at which addresses to look for them.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::sidecar::{KnownMember, Snapshot};
use crate::members::roster::{self, Roster};
use crate::net::HostPort;
use crate::protocol::Member;
use crate::upstream::rpc::{Leader, MemberListRequest};
use crate::upstream::{Age, Upstream};

const LIST_TIMEOUT: Duration = Duration::from_secs(2);
/// Once one list has come, how long the other leads have to show another cluster.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(300);
const DNS_TIMEOUT: Duration = Duration::from_secs(2);
/// With these, a strange member list cannot set off an unbounded number of connections.
const MAX_PLACES: usize = 128;
const MAX_ADDRESSES_OF_A_NAME: usize = 8;

/// A place to start from.
pub struct Lead {
    pub place: HostPort,
    /// Otherwise the sidecar has failed there, perhaps before a member moved.
    pub is_endpoint: bool,
}

#[derive(Default)]
pub struct Search {
    pub leads: Vec<Lead>,
    pub roster: Roster,
    /// `None` where DNS did not answer in time.
    resolved: HashMap<HostPort, Option<Vec<SocketAddr>>>,
}

impl Search {
    /// Takes 4 s at most.
    pub async fn run(upstream: &Upstream, sidecar: Option<&Snapshot>) -> Self {
        let mut search = Self::default();
        upstream.settings.endpoints.iter().for_each(|place| search.add_lead(place.clone(), true));
        // Endpoints of doctor's own may be another cluster's.
        let sidecar = sidecar.filter(|sidecar| sidecar.settings.has_endpoints_of(&upstream.settings));
        sidecar.inspect(|sidecar| search.learn_from(sidecar));
        search.read_lists(upstream).await;
        search.resolve(upstream).await;
        search
    }

    /// Each member, by name, with the list that it is in.
    pub fn members(&self) -> Vec<(&Member, &[Member])> {
        let lists = self.roster.cluster_ids().into_iter().map(|cluster| self.roster.members(cluster));
        let mut members: Vec<_> = lists.flat_map(|list| list.iter().map(move |member| (member, list))).collect();
        members.sort_by_key(|(member, _)| &member.name);
        members
    }

    pub fn addresses(&self, place: &HostPort) -> &[SocketAddr] {
        self.resolved.get(place).and_then(Option::as_deref).unwrap_or_default()
    }

    /// Says why a place has no address, if it has none.
    pub fn dns_problem(&self, place: &HostPort) -> Option<&'static str> {
        match self.resolved.get(place) {
            Some(Some(addresses)) => addresses.is_empty().then_some("does not resolve"),
            Some(None) => Some("gets no answer from DNS"),
            None => Some("is past the number of names that are looked up"),
        }
    }

    /// The addresses of a place that can be `member`'s: another host's `localhost` is not this one's.
    pub fn addresses_of(&self, member: &Member, place: &HostPort) -> Vec<SocketAddr> {
        let fits = |address: &SocketAddr| {
            let local = address.ip().is_loopback() || address.ip().is_unspecified();
            !local || self.roster.seen_at(*address) == Some(member.id)
        };
        self.addresses(place).iter().copied().filter(fits).collect()
    }

    fn add_lead(&mut self, place: HostPort, is_endpoint: bool) {
        if self.leads.iter().all(|lead| lead.place != place) {
            self.leads.push(Lead { place, is_endpoint });
        }
    }

    fn learn_from(&mut self, sidecar: &Snapshot) {
        for cluster in sidecar.members.chunk_by(|one, other| one.cluster_id == other.cluster_id) {
            let members = cluster.iter().map(KnownMember::member).collect();
            self.roster.learn(cluster[0].cluster_id, members, std::time::Instant::now());
        }
        for known in &sidecar.members {
            known.addresses.iter().for_each(|address| self.roster.saw(*address, known.member().id));
        }
        let aliases = sidecar.members.iter().filter_map(|member| member.alias);
        let listeners: Vec<_> = aliases.chain(sidecar.settings.listen.iter().copied()).map(HostPort::from).collect();
        for place in sidecar.counters.failed_places().filter(|place| !listeners.contains(place)) {
            self.add_lead(place, false);
        }
    }

    /// The leads first, since they are what the user asked about.
    fn places(&self) -> Vec<HostPort> {
        let advertised = self.members().into_iter().flat_map(|(member, _)| roster::places(member));
        let mut places = Vec::new();
        for place in self.leads.iter().map(|lead| lead.place.clone()).chain(advertised) {
            if places.len() < MAX_PLACES && !places.contains(&place) {
                places.push(place);
            }
        }
        places
    }

    async fn read_lists(&mut self, upstream: &Upstream) {
        let mut deadline = Instant::now() + LIST_TIMEOUT;
        let is_lead = |place: &HostPort| self.leads.iter().any(|lead| lead.place == *place);
        let mut starts: Vec<_> =
            self.places().into_iter().filter(|place| is_lead(place) || !place.is_local()).collect();
        let seen = self.members().into_iter().flat_map(|(member, _)| self.roster.sightings_of(member.id));
        starts.extend(seen.map(HostPort::from).filter(|place| !starts.contains(place)).collect::<Vec<_>>());

        let mut replies = Vec::new();
        let lookups = starts.iter().map(|place| Box::pin(addresses(upstream, place)));
        let roster = &self.roster;
        let ask = |address| async move {
            (address, upstream.call(address, &roster.claims(address), &MemberListRequest {}, Leader::Optional).await)
        };
        let mut answers = lookups
            .collect::<FuturesUnordered<_>>()
            .flat_map(futures_util::stream::iter)
            .map(ask)
            .buffer_unordered(MAX_PLACES);
        while let Ok(Some((address, reply))) = timeout_at(deadline, answers.next()).await {
            if let Ok(reply) = reply {
                deadline = deadline.min(Instant::now() + STRAGGLER_TIMEOUT);
                replies.push((address, reply));
            }
        }
        drop(answers);
        self.forget_replaced(&replies.iter().flat_map(|(_, reply)| &reply.members).collect::<Vec<_>>());
        for (address, reply) in replies {
            self.roster.saw(address, reply.header.member_id);
            self.roster.learn(reply.header.cluster_id, reply.members, std::time::Instant::now());
        }
    }

    /// The sidecar goes on knowing a cluster after another has been built at its URLs.
    fn forget_replaced(&mut self, current: &[&Member]) {
        let taken: Vec<_> = current.iter().flat_map(|member| roster::places(member)).collect();
        for cluster in self.roster.cluster_ids() {
            let mut places = self.roster.members(cluster).iter().flat_map(roster::places);
            if places.any(|place| !place.is_local() && taken.contains(&place)) {
                self.roster.learn(cluster, Vec::new(), std::time::Instant::now());
            }
        }
    }

    async fn resolve(&mut self, upstream: &Upstream) {
        let (places, deadline) = (self.places(), Instant::now() + DNS_TIMEOUT);
        let answers = join_all(places.iter().map(|place| timeout_at(deadline, addresses(upstream, place)))).await;
        self.resolved = places.into_iter().zip(answers.into_iter().map(Result::ok)).collect();
    }
}

async fn addresses(upstream: &Upstream, place: &HostPort) -> Vec<SocketAddr> {
    let mut addresses = upstream.dns.addresses(place, Age::Recent).await;
    addresses.sort();
    addresses.dedup();
    addresses.truncate(MAX_ADDRESSES_OF_A_NAME);
    addresses
}
