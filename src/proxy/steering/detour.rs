//! Finds out whether a connection that may lead to an avoided member could lead to another instead.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::Steering;
use crate::client::Channel;
use crate::client::probe::State;
use crate::membership::{ClusterKey, InFlight};
use crate::net::NamedAddress;

const DNS_TIMEOUT: Duration = Duration::from_millis(300);
/// With one member of three sick, this many dials all reach it once in 6,000 times.
pub const MAX_DIALS: usize = 8;
/// How long one dial may take before the next is made as well.
const DIAL_STAGGER: Duration = Duration::from_millis(60);
const SEARCH_TIMEOUT: Duration = Duration::from_millis(1500);
const MIN_PATIENCE: Duration = Duration::from_millis(100);
/// How long a search's result stands. One that found nothing starts at the first and doubles.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_secs(60);
const MAX_ADDRESSES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detour {
    /// The app's name has another address.
    OtherAddress,
    /// The address is shared, as a Service's is. A handshake that takes longer than this is given up for another.
    SameAddress(Duration),
}

#[derive(Default)]
pub struct SharedAddresses {
    results: Mutex<HashMap<SocketAddr, Search>>,
    searching: InFlight<SocketAddr, Option<Duration>>,
}

#[derive(Clone, Copy)]
struct Search {
    /// How long it took to connect to a healthy member, if there was one.
    found: Option<Duration>,
    ended: Instant,
    stands_for: Duration,
}

impl Steering {
    /// For an app that dialled this address by one of these names. `None` at once if no member there is avoided.
    pub async fn detour(self: &Arc<Self>, at: &NamedAddress, names: &[String]) -> Option<Detour> {
        let avoided = self.health.avoided_at(at.address)?;
        let membership = &self.membership;
        if membership.snapshot().member_at(at.address).is_some() {
            let addresses = timeout(DNS_TIMEOUT, self.router.addresses_beside(at.address, names)).await.ok()?;
            let has_other = addresses.into_iter().any(|address| !self.health.avoids_address(address));
            return has_other.then_some(Detour::OtherAddress);
        }
        // Behind a router, it is the name that picks the member.
        if membership.names_at(at.address).is_ambiguous() {
            return None;
        }
        let last = self.shared_addresses.results.lock().get(&at.address).copied();
        // The healthy member that it found may be the one that has fallen sick since.
        let is_outdated = |search: &Search| {
            search.found.is_some() && self.health.avoided().iter().any(|now| now.since > search.ended)
        };
        let found = match last {
            Some(search) if search.ended.elapsed() < search.stands_for && !is_outdated(&search) => search.found,
            _ => {
                let search = || self.clone().search(at.clone(), avoided.member.cluster, last);
                self.shared_addresses.searching.join_or_start(at.address, search).await
            }
        };
        Some(Detour::SameAddress(MIN_PATIENCE.max(found? * 3)))
    }

    async fn search(self: Arc<Self>, at: NamedAddress, cluster: ClusterKey, last: Option<Search>) -> Option<Duration> {
        let found = timeout(SEARCH_TIMEOUT, self.dial_until_healthy(&at, cluster)).await.unwrap_or(None);
        let stands_for = match (found, last) {
            (Some(_), _) => MAX_PAUSE,
            (None, Some(last)) if last.found.is_none() && last.ended.elapsed() < MAX_PAUSE * 2 => {
                MAX_PAUSE.min(last.stands_for * 2)
            }
            (None, _) => FIRST_PAUSE,
        };
        let mut results = self.shared_addresses.results.lock();
        if results.len() >= MAX_ADDRESSES {
            results.clear();
        }
        results.insert(at.address, Search { found, ended: Instant::now(), stands_for });
        found
    }

    async fn dial_until_healthy(&self, at: &NamedAddress, cluster: ClusterKey) -> Option<Duration> {
        let mut dials = FuturesUnordered::new();
        for _ in 0..MAX_DIALS {
            dials.push(self.dial(at, cluster));
            if let Ok(Some(Some(took))) = timeout(DIAL_STAGGER, dials.next()).await {
                return Some(took);
            }
        }
        while let Some(took) = dials.next().await {
            if took.is_some() {
                return took;
            }
        }
        None
    }

    /// How long the handshake took, if it was with a member that can serve.
    async fn dial(&self, at: &NamedAddress, cluster: ClusterKey) -> Option<Duration> {
        let membership = &self.membership;
        let started = Instant::now();
        let channel = Channel::open(&membership.connector, &membership.target(at.clone())).await.ok()?;
        let took = started.elapsed();
        let answer = membership.ask_on(&channel).await.ok()?;
        let member = answer.responder?;
        (member.cluster == cluster && answer.state == State::Serving && !self.health.avoids(member)).then_some(took)
    }
}
