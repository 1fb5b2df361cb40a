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
use crate::cluster::probe::Probe;
use crate::cluster::{ANSWER_TTL, Cluster, Discovery, MemberKey};
use crate::etcd::{Member, MemberId};
use crate::net::{Cache, HostPort, NamedAddress};
use crate::telemetry::{ConnectReason, Failure, MemberLabel, Telemetry, printable};

/// A Service of three members passes for one of them once in 6,561 tries.
const STEADY_ANSWERS: usize = 8;
const STEADY_TTL: Duration = Duration::from_secs(300);

pub struct Locator {
    discovery: Arc<Discovery>,
    telemetry: Arc<Telemetry>,
    /// Whether an address has led to the same member many times over.
    steadiness: Cache<(NamedAddress, MemberId), bool>,
}

/// Why an endpoint did not lead to the member, if it is to blame.
type Miss = Option<(SocketAddr, Failure)>;

impl Locator {
    pub fn new(discovery: Arc<Discovery>, telemetry: Arc<Telemetry>) -> Self {
        Self { discovery, telemetry, steadiness: Cache::default() }
    }

    /// An address that answers as `member`: by its own URLs, or else among the other addresses known.
    /// A failure has been counted.
    pub async fn locate(&self, cluster: &Cluster, member: &Member) -> Option<NamedAddress> {
        let list = cluster.list();
        let own = member.own_endpoints(&list);
        let observed = cluster.members.lock().observed_addresses_of(member.id);
        let elsewhere = (self.discovery.connector.settings.endpoints.iter().cloned())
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
        let (address, failure) = miss.map(|(address, failure)| (Some(address), failure)).unwrap_or_else(|| {
            let detail = format!("it advertises {}", member.client_urls.join(", "));
            (cluster.aliases.lock().address_of(member.id), Failure::connect(ConnectReason::MemberNotFound, detail))
        });
        let name = self.discovery.registry.name_of(MemberKey { cluster: cluster.key, member: member.id });
        let address = address.map(|address| address.to_string()).unwrap_or_default();
        self.telemetry.failure(&MemberLabel::Name(name.unwrap_or_else(|| printable(&member.name))), &address, &failure);
        None
    }

    /// An endpoint that is not the member's own may be a Service, where one answer proves nothing.
    async fn search(
        &self,
        cluster: &Cluster,
        member: &Member,
        endpoint: &HostPort,
        is_own: bool,
    ) -> Result<NamedAddress, Miss> {
        let mut miss = None;
        for address in self.discovery.connector.dns.addresses_to_dial(endpoint).await {
            let at = self.discovery.registry.names_at(address).by(endpoint);
            match self.discovery.probe_member(cluster, member, &at).await {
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

    async fn is_steady(&self, cluster: &Cluster, member: &Member, at: &NamedAddress) -> bool {
        let (discovery, expected) = (self.discovery.clone(), expected(cluster, member));
        let (key, target) = ((at.clone(), member.id), discovery.registry.target_in(cluster, at.clone(), Some(member)));
        let ask = move || async move {
            for _ in 0..STEADY_ANSWERS {
                if !is_from(&discovery.probe_anew(&target).await, expected) {
                    return false;
                }
            }
            true
        };
        let max_age = if self.steadiness.last(&key) == Some(true) { STEADY_TTL } else { ANSWER_TTL };
        self.steadiness.fresh(key, max_age, ask).await
    }
}

fn expected(cluster: &Cluster, member: &Member) -> Expected {
    Expected { cluster: cluster.key, member: Some(member.id) }
}

fn is_from(probe: &Probe, expected: Expected) -> bool {
    probe.as_ref().is_ok_and(|answer| answer.responder.is_some_and(|responder| expected.is(responder)))
}
