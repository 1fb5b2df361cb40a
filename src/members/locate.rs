//! Finds an address for one member, or for any that can serve.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::{self, timeout};

use super::probe::{BRIEFLY, Probe};
use super::{Directory, roster};
use crate::net::HostPort;
use crate::protocol::Member;
use crate::telemetry::{ConnectReason, Failure, MemberLabel};
use crate::upstream::Age;
use crate::upstream::rpc::RpcError;

/// How long one member may keep a connection waiting before the next is asked as well.
const STAGGER: Duration = Duration::from_millis(250);
/// A Service of three members passes for one of them once in 6,561 tries.
const STEADY_ANSWERS: usize = 8;
const STEADY_FOR: Duration = Duration::from_secs(300);

impl Directory {
    /// An address that answers as `member`: by its own URLs, or else among the other addresses known.
    /// A failure has been counted.
    pub async fn locate(self: &Arc<Self>, member: &Member) -> Option<SocketAddr> {
        let (own, sightings) = {
            let roster = self.roster.lock();
            let list = roster.member(member.id).map_or(&[][..], |(cluster, _)| roster.members(cluster));
            (roster::own_places(member, list), roster.sightings_of(member.id))
        };
        let list_known = self.roster.lock().member(member.id).is_some();
        let elsewhere = (self.settings.cluster.endpoints.iter().cloned())
            .chain(sightings.into_iter().map(HostPort::from))
            .chain(roster::places(member));
        let elsewhere: Vec<_> = elsewhere.filter(|place| !own.contains(place)).collect();

        // Without the list, nothing shows that a URL is this member's alone.
        let trusted = own.iter().map(|place| (place, list_known, Duration::ZERO));
        let searches = trusted.chain(elsewhere.iter().map(|place| (place, false, STAGGER)));
        let mut searches: FuturesUnordered<_> =
            searches.map(|(place, own, delay)| self.search(place, member, own, delay)).collect();
        let mut failure = None;
        while let Some((own, found)) = searches.next().await {
            match found {
                Ok(address) => return Some(address),
                Err(Some(found)) if own => failure = Some(found),
                Err(_) => {}
            }
        }
        let (address, failure) = failure.unwrap_or_else(|| {
            let failure = Failure::connect(
                ConnectReason::MemberNotFound,
                format!("it advertises {}", member.client_urls.join(", ")),
            );
            (self.aliases.address_of(member.id).map(|alias| alias.to_string()).unwrap_or_default(), failure)
        });
        let name = self.roster.lock().name_of(member.id).unwrap_or_else(|| member.name.clone());
        self.telemetry.failure(&MemberLabel::Name(name), &address, &failure);
        None
    }

    /// A voting member of the `--endpoints` cluster that has a leader, or failing that one that
    /// answers at all, so that the app hears etcd's own error. Failures have been counted.
    pub async fn pick(self: &Arc<Self>, excluded: &[SocketAddr]) -> Option<SocketAddr> {
        let mut queue = self.candidates(excluded).await.into_iter();
        let (mut racing, mut fallback) = (FuturesUnordered::new(), None);
        loop {
            match queue.next() {
                Some(address) => racing.push(async move { (address, self.check(address).await) }),
                None if racing.is_empty() => return fallback,
                None => {}
            }
            match timeout(STAGGER, racing.next()).await {
                Ok(Some((address, Ok(answer)))) if answer.serves => {
                    *self.home_cluster.lock() = Some(answer.responder.cluster);
                    return Some(address);
                }
                Ok(Some((_, Err(RpcError::Unreachable(_)))) | None) | Err(_) => {}
                Ok(Some((address, _))) => _ = fallback.get_or_insert(address),
            }
        }
    }

    /// In turn, with those that could not serve last time at the end.
    async fn candidates(self: &Arc<Self>, excluded: &[SocketAddr]) -> Vec<SocketAddr> {
        let cluster = *self.home_cluster.lock();
        let mut addresses: Vec<_> = {
            let roster = self.roster.lock();
            let members = cluster.map_or(&[][..], |cluster| roster.members(cluster));
            members.iter().filter(|member| !member.is_learner).flat_map(|member| roster.homes_of(member.id)).collect()
        };
        let wait = if addresses.is_empty() { self.settings.connect_timeout } else { STAGGER };
        let endpoints = &self.settings.cluster.endpoints;
        let resolve = |endpoint| timeout(wait, self.resolve(endpoint));
        addresses.extend(join_all(endpoints.iter().map(resolve)).await.into_iter().flatten().flatten());
        if addresses.is_empty() {
            for endpoint in endpoints.iter().map(HostPort::to_string) {
                let failure = Failure::connect(ConnectReason::Dns, "it is in --endpoints");
                self.telemetry.failure(&MemberLabel::Address(endpoint.clone()), &endpoint, &failure);
            }
        }
        addresses.sort();
        addresses.dedup();
        addresses.retain(|address| !excluded.contains(address));
        // Each pod starts elsewhere, or all would load the same member.
        let turn = self.next_pick.get_or_init(|| AtomicUsize::new(random_start())).fetch_add(1, Ordering::Relaxed);
        let first = turn.checked_rem(addresses.len()).unwrap_or(0);
        addresses.rotate_left(first);
        let failed = |address: &SocketAddr| {
            self.probes.last(&(*address, None)).is_some_and(|probe| !probe.is_ok_and(|answer| answer.serves))
        };
        let (mut good, bad): (Vec<_>, Vec<_>) = addresses.into_iter().partition(|address| !failed(address));
        // Asked again in the background, so that one that has recovered comes back.
        bad.iter().for_each(|address| drop(self.check(*address)));
        good.extend(bad);
        good
    }

    /// A probe whose failure counts, since an app's connection would have gone there.
    fn check(self: &Arc<Self>, address: SocketAddr) -> futures_util::future::BoxFuture<'static, Probe> {
        let directory = self.clone();
        self.probes.fresh((address, None), BRIEFLY, move || async move {
            let probe = directory.clone().ask(address, None).await;
            if let Err(RpcError::Unreachable(failure)) = &probe {
                directory.telemetry.failure(&directory.label_at(address), &address.to_string(), failure);
            }
            probe
        })
    }

    /// Looks for `member` at one place. A place that is not its `own` may be a Service, where one
    /// answer proves nothing.
    async fn search(
        self: &Arc<Self>,
        place: &HostPort,
        member: &Member,
        own: bool,
        delay: Duration,
    ) -> (bool, Result<SocketAddr, Option<(String, Failure)>>) {
        if !delay.is_zero() {
            time::sleep(delay).await;
        }
        let mut failure = None;
        for address in self.resolve(place).await {
            match self.probe(address, Some(member), BRIEFLY).await {
                Ok(answer)
                    if answer.responder.member == member.id && (own || self.is_steady(address, member).await) =>
                {
                    return (own, Ok(address));
                }
                Err(RpcError::Unreachable(found)) if !place.is_local() => failure = Some((address.to_string(), found)),
                _ => {}
            }
        }
        (own, Err(failure))
    }

    async fn is_steady(self: &Arc<Self>, address: SocketAddr, member: &Member) -> bool {
        let (directory, member) = (self.clone(), member.clone());
        let key = (address, member.id);
        let ask = move || async move {
            for _ in 0..STEADY_ANSWERS {
                if !directory
                    .clone()
                    .ask(address, Some(member.clone()))
                    .await
                    .is_ok_and(|answer| answer.responder.member == member.id)
                {
                    return false;
                }
            }
            true
        };
        let max_age = if self.steadiness.last(&key) == Some(true) { STEADY_FOR } else { BRIEFLY };
        self.steadiness.fresh(key, max_age, ask).await
    }

    async fn resolve(&self, place: &HostPort) -> Vec<SocketAddr> {
        match self.upstream.dns.addresses(place, Age::Recent).await {
            addresses if addresses.is_empty() => self.upstream.dns.addresses(place, Age::Fresh).await,
            addresses => addresses,
        }
    }
}

fn random_start() -> usize {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one(()) as usize
}
