//! Turns an address into a target for the client: the name to send as SNI, and the names that its server may prove.

use std::net::SocketAddr;

use futures_util::future::join_all;

use super::cluster::{Cluster, claim};
use super::driver::Membership;
use super::keys::{ClusterKey, MemberKey};
use super::server_names::ServerNames;
use crate::client::{Claim, Target};
use crate::etcd::Member;
use crate::net::{Age, HostPort, NamedAddress};

impl Membership {
    /// Once a member has answered at the address, only its own cluster's list vouches for the server there.
    pub fn target(&self, at: NamedAddress) -> Target {
        let snapshot = self.snapshot();
        let owner = snapshot.clusters().find(|cluster| cluster.observed_at(at.address).is_some());
        // Behind a router, the last to answer says nothing about the next.
        match owner.filter(|_| at.name.is_none() || !self.names_at(at.address).is_ambiguous()) {
            Some(owner) => self.with_claims(at, owner.claims()),
            None => self.with_claims(at, snapshot.clusters().flat_map(Cluster::claims).collect()),
        }
    }

    /// Where the server is thought to be of `cluster`. If it is thought to be `member`, it may prove that one's names.
    pub fn target_in(&self, cluster: Option<ClusterKey>, at: NamedAddress, member: Option<&Member>) -> Target {
        let snapshot = self.snapshot();
        let cluster = cluster.and_then(|cluster| snapshot.get(cluster));
        let identity = cluster.and_then(Cluster::identity);
        let own = member.map(|member| Claim { identity, ..claim(member, at.address.ip().to_string()) });
        self.with_claims(at, cluster.into_iter().flat_map(Cluster::claims).chain(own).collect())
    }

    /// Wherever a member's URLs lead.
    pub async fn targets_of(&self, cluster: Option<ClusterKey>, member: &Member) -> Vec<Target> {
        let resolve = async |endpoint: HostPort| {
            let named = |address| NamedAddress { address, name: endpoint.server_name().map(str::to_owned) };
            let addresses = self.connector.dns.addresses(&endpoint, Age::Recent).await.into_iter();
            addresses.map(|address| self.target_in(cluster, named(address), Some(member))).collect::<Vec<_>>()
        };
        let remote = member.endpoints().into_iter().filter(|endpoint| !endpoint.is_local());
        join_all(remote.map(resolve).collect::<Vec<_>>()).await.concat()
    }

    /// By what DNS has said so far.
    pub fn names_at(&self, address: SocketAddr) -> ServerNames {
        let name_here = |endpoint: &HostPort| {
            endpoint.server_name().filter(|_| self.connector.dns.is_known_at(endpoint, address)).map(str::to_owned)
        };
        let mut of_members = Vec::new();
        for cluster in self.snapshot().clusters() {
            for member in cluster.known_members() {
                let key = MemberKey { cluster: cluster.key, member: member.id };
                of_members.extend(member.client_endpoints().iter().filter_map(name_here).map(|name| (key, name)));
            }
        }
        let of_endpoints = self.connector.settings.endpoints.iter().filter_map(name_here).collect();
        ServerNames { address, of_endpoints, of_members }
    }

    fn with_claims(&self, at: NamedAddress, mut claims: Vec<Claim>) -> Target {
        claims.extend(at.name.as_deref().map(Claim::own));
        let default_name = at.name.is_none().then(|| self.names_at(at.address).first().map(str::to_owned)).flatten();
        Target { at, default_name, claims }
    }
}
