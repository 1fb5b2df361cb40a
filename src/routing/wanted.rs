//! Which members would do, where the certificate alone does not settle it. Does no I/O.

use std::sync::Arc;

use super::Expected;
use super::proof::proves;
use crate::etcd::{Member, MemberId};
use crate::membership::{Cluster, MemberKey, Snapshot};
use crate::net::HostPort;
use crate::pki::{Certificate, Trusted};

#[derive(Clone)]
pub enum Wanted {
    /// The one that a listener or an alias stands for.
    Ids(Expected),
    /// The member that advertises this name.
    Advertising(String),
    /// Any member of a cluster in which some member advertises or proves this name.
    InClusterNamed(String),
    /// Any member of this server's cluster.
    InClusterOf(Arc<Trusted>),
}

impl Wanted {
    /// `certificate` is the one that the server in question has shown.
    pub fn includes(&self, key: MemberKey, certificate: &Certificate, snapshot: &Snapshot) -> bool {
        match (self, snapshot.get(key.cluster)) {
            (Self::Ids(expected), _) => expected.is(key),
            (_, None) => false,
            (Self::Advertising(name), Some(cluster)) => {
                cluster.member(key.member).is_some_and(|member| has_host(&member.client_endpoints(), name))
            }
            (Self::InClusterNamed(name), Some(cluster)) => {
                // Twins have the same peer URLs, so those count only where certificates are made for them.
                let counts_peer_urls = proves_peer_host(certificate, cluster, key.member);
                is_advertised(name, cluster, counts_peer_urls)
                    || cluster.certificates().any(|(shown, _)| proves(shown, name))
            }
            (Self::InClusterOf(server), Some(cluster)) => belongs_to(server.chain.leaf(), cluster),
        }
    }
}

impl PartialEq for Wanted {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Ids(one), Self::Ids(other)) => one == other,
            (Self::Advertising(one), Self::Advertising(other)) => one == other,
            (Self::InClusterNamed(one), Self::InClusterNamed(other)) => one == other,
            (Self::InClusterOf(one), Self::InClusterOf(other)) => {
                one.chain.leaf().fingerprint == other.chain.leaf().fingerprint
            }
            _ => false,
        }
    }
}

fn proves_peer_host(certificate: &Certificate, cluster: &Cluster, member: MemberId) -> bool {
    let Some(member) = cluster.member(member) else { return false };
    let mut peers = member.peer_urls.iter().filter_map(|url| HostPort::from_url(url));
    peers.any(|peer| certificate.is_valid_for(&peer.host))
}

fn is_advertised(name: &str, cluster: &Cluster, counts_peer_urls: bool) -> bool {
    cluster.members().iter().any(|member| {
        let endpoints = if counts_peer_urls { member.endpoints() } else { member.client_endpoints() };
        has_host(&endpoints, name)
    })
}

fn belongs_to(certificate: &Certificate, cluster: &Cluster) -> bool {
    if cluster.certificates().any(|(shown, _)| shown.is_like(certificate)) {
        return true;
    }
    let mut endpoints = cluster.members().iter().flat_map(Member::client_endpoints);
    endpoints.any(|endpoint| !endpoint.is_local() && certificate.is_valid_for(&endpoint.host))
}

fn has_host(endpoints: &[HostPort], name: &str) -> bool {
    endpoints.iter().any(|endpoint| endpoint.host == name)
}
