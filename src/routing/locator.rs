//! Finds an address for the member behind an alias.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time;

use super::balancer::STAGGER;
use super::expected::Expected;
use crate::client::CallError;
use crate::etcd::{Member, MemberId};
use crate::membership::{ANSWER_TTL, Cluster, ClusterKey, MemberKey, Membership, Probe};
use crate::net::{Age, Cache, HostPort, NamedAddress};
use crate::telemetry::{ConnectReason, Failure, MemberLabel, Telemetry, printable};

/// How often an address must give the same member. A Service with three members does so once in 6,561 tries.
const STEADY_ANSWERS: usize = 8;
const STEADY_TTL: Duration = Duration::from_secs(300);

pub struct Locator {
    membership: Arc<Membership>,
    telemetry: Arc<Telemetry>,
    /// Whether an address has led to the same member many times over.
    steadiness: Cache<(NamedAddress, MemberId), bool>,
}

/// Why an endpoint did not lead to the member, if it is to blame.
type Miss = Option<(SocketAddr, Failure)>;

impl Locator {
    pub fn new(membership: Arc<Membership>, telemetry: Arc<Telemetry>) -> Self {
        Self { membership, telemetry, steadiness: Cache::default() }
    }

    /// An address that answers as `member`: by its own URLs, or else among the other addresses known.
    /// A failure has been counted.
    pub async fn locate(
        &self,
        alias: SocketAddr,
        cluster: Option<ClusterKey>,
        member: &Member,
    ) -> Option<NamedAddress> {
        let snapshot = self.membership.snapshot();
        let known = cluster.and_then(|key| snapshot.get(key));
        let list = known.map_or(&[][..], Cluster::members);
        let own = member.own_endpoints(list);
        let observed = known.map(|known| known.observed_addresses_of(member.id)).unwrap_or_default();
        let elsewhere = (self.membership.connector.settings.endpoints.iter().cloned())
            .chain(observed.into_iter().map(HostPort::from))
            .chain(member.endpoints());
        let elsewhere: Vec<_> = elsewhere.filter(|endpoint| !own.contains(endpoint)).collect();

        // Without the list, nothing shows that a URL is this member's alone.
        let first = own.iter().map(|endpoint| (endpoint, !list.is_empty(), Duration::ZERO));
        let search = async |(endpoint, is_own, delay): (&HostPort, bool, Duration)| {
            if !delay.is_zero() {
                time::sleep(delay).await;
            }
            self.search(cluster, member, endpoint, is_own).await
        };
        let mut searches = FuturesUnordered::new();
        for plan in first.chain(elsewhere.iter().map(|endpoint| (endpoint, false, STAGGER))).collect::<Vec<_>>() {
            searches.push(search(plan));
        }
        let mut miss = None;
        while let Some(found) = searches.next().await {
            match found {
                Ok(address) => return Some(address),
                Err(found) => miss = found.or(miss),
            }
        }
        let (address, failure) = miss.unwrap_or_else(|| {
            let detail = format!("it advertises {}", member.client_urls.join(", "));
            (alias, Failure::connect(ConnectReason::MemberNotFound, detail))
        });
        let name =
            cluster.and_then(|cluster| self.membership.snapshot().name_of(MemberKey { cluster, member: member.id }));
        let label = MemberLabel::Name(name.unwrap_or_else(|| printable(&member.name)));
        self.telemetry.failure(&label, &address.to_string(), &failure);
        None
    }

    /// An endpoint that is not the member's own may be a Service, where one answer proves nothing.
    async fn search(
        &self,
        cluster: Option<ClusterKey>,
        member: &Member,
        endpoint: &HostPort,
        is_own: bool,
    ) -> Result<NamedAddress, Miss> {
        let mut miss = None;
        for address in self.membership.connector.dns.addresses_to_dial(endpoint).await {
            let at = self.membership.names_at(address).by(endpoint);
            match self.membership.probe_member(cluster, member, &at, Age::Fresh).await {
                Err(CallError::Unreachable(failure)) if is_own && !endpoint.is_local() => {
                    miss = Some((address, failure))
                }
                probe if !is_from(&probe, expected(cluster, member)) => {}
                _ if is_own || self.is_steady(cluster, member, &at).await => return Ok(at),
                _ => {}
            }
        }
        Err(miss)
    }

    async fn is_steady(&self, cluster: Option<ClusterKey>, member: &Member, at: &NamedAddress) -> bool {
        let (membership, expected) = (self.membership.clone(), expected(cluster, member));
        let (key, target) = ((at.clone(), member.id), membership.target_in(cluster, at.clone(), Some(member)));
        let was_steady = self.steadiness.last_ever(&key) == Some(true);
        let ask = move || async move {
            for _ in 0..STEADY_ANSWERS {
                match membership.probe_anew(&target).await {
                    Err(error) if !error.is_answer() => return was_steady,
                    probe if !is_from(&probe, expected) => return false,
                    _ => {}
                }
            }
            true
        };
        let max_age = if self.steadiness.last(&key) == Some(true) { STEADY_TTL } else { ANSWER_TTL };
        self.steadiness.fresh(key, max_age, ask).await
    }
}

fn expected(cluster: Option<ClusterKey>, member: &Member) -> Expected {
    Expected { cluster, member: Some(member.id) }
}

fn is_from(probe: &Probe, expected: Expected) -> bool {
    probe.as_ref().is_ok_and(|answer| answer.responder.is_some_and(|responder| expected.is(responder)))
}
