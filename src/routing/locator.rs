//! Finds an address for the member behind an alias.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time;

use super::balancer::STAGGER;
use crate::client::CallError;
use crate::etcd::Member;
use crate::membership::{Cluster, ClusterKey, MemberKey, Membership};
use crate::net::{Age, HostPort, NamedAddress};
use crate::telemetry::{ConnectReason, Failure, MemberLabel, Telemetry, printable};

pub struct Locator {
    membership: Arc<Membership>,
    telemetry: Arc<Telemetry>,
}

/// An endpoint where the member may be.
struct Lead {
    endpoint: HostPort,
    kind: LeadKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LeadKind {
    /// The member list shows that no other member advertises it.
    Own,
    /// The member advertises it, but there is no list.
    Advertised,
    /// Any other, which is tried only after a moment.
    Elsewhere,
}

/// An address of the member's own that was out of reach.
struct Unreached {
    address: SocketAddr,
    failure: Failure,
}

impl Locator {
    pub fn new(membership: Arc<Membership>, telemetry: Arc<Telemetry>) -> Self {
        Self { membership, telemetry }
    }

    /// An address that answers as `member`: by its own URLs, or else among the other addresses known.
    /// A failure has been counted.
    pub async fn locate(
        &self,
        alias: SocketAddr,
        cluster: Option<ClusterKey>,
        member: &Member,
    ) -> Option<NamedAddress> {
        let mut searches = FuturesUnordered::new();
        for lead in self.leads(cluster, member) {
            searches.push(self.search(cluster, member, lead));
        }
        let mut last = None;
        while let Some(found) = searches.next().await {
            match found {
                Ok(address) => return Some(address),
                Err(unreached) => last = unreached.or(last),
            }
        }
        let Unreached { address, failure } = last.unwrap_or_else(|| {
            let detail = format!("it advertises {}", member.client_urls.join(", "));
            Unreached { address: alias, failure: Failure::connect(ConnectReason::MemberNotFound, detail) }
        });
        let snapshot = self.membership.snapshot();
        let name = cluster.and_then(|cluster| snapshot.name_of(MemberKey { cluster, member: member.id }));
        let label = MemberLabel::Name(name.unwrap_or_else(|| printable(&member.name)));
        self.telemetry.failure(&label, &address.to_string(), &failure);
        None
    }

    fn leads(&self, cluster: Option<ClusterKey>, member: &Member) -> Vec<Lead> {
        let snapshot = self.membership.snapshot();
        let known = cluster.and_then(|key| snapshot.get(key));
        let list = known.map_or(&[][..], Cluster::members);
        let own = member.own_endpoints(list);

        let mut elsewhere = self.membership.connector.settings.endpoints.clone();
        if let Some(known) = known {
            elsewhere.extend(known.observed_addresses_of(member.id).into_iter().map(HostPort::from));
        }
        elsewhere.extend(member.endpoints());
        elsewhere.retain(|endpoint| !own.contains(endpoint));

        let kind = if list.is_empty() { LeadKind::Advertised } else { LeadKind::Own };
        let mut leads: Vec<_> = own.into_iter().map(|endpoint| Lead { endpoint, kind }).collect();
        leads.extend(elsewhere.into_iter().map(|endpoint| Lead { endpoint, kind: LeadKind::Elsewhere }));
        leads
    }

    /// An endpoint that is not the member's own may be a Service, where one answer proves nothing.
    async fn search(
        &self,
        cluster: Option<ClusterKey>,
        member: &Member,
        lead: Lead,
    ) -> Result<NamedAddress, Option<Unreached>> {
        if lead.kind == LeadKind::Elsewhere {
            time::sleep(STAGGER).await;
        }
        let is_own = lead.kind == LeadKind::Own;
        let mut unreached = None;
        for address in self.membership.connector.dns.addresses_to_dial(&lead.endpoint).await {
            let at = self.membership.names_at(address).by(&lead.endpoint);
            let is_there = match self.membership.probe_member(cluster, member, &at, Age::Fresh).await {
                Ok(answer) => answer.is_from(cluster, member.id),
                Err(CallError::Unreachable(failure)) if is_own && !lead.endpoint.is_local() => {
                    unreached = Some(Unreached { address, failure });
                    false
                }
                Err(_) => false,
            };
            if is_there && (is_own || self.membership.is_steady(cluster, member, &at).await) {
                return Ok(at);
            }
        }
        Err(unreached)
    }
}
