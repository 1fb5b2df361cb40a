//! All clusters at one moment, and the lookups across them. Does no I/O.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::cluster::{Cluster, Sighting};
use super::keys::{ClusterKey, MemberKey};
use crate::client::Claim;
use crate::etcd::{Member, Responder};
use crate::pki::Certificate;
use crate::telemetry::{MemberLabel, printable};

const MAX_NAME: usize = 128;

#[derive(Clone, Default)]
pub struct Snapshot {
    pub(super) clusters: BTreeMap<ClusterKey, Cluster>,
}

/// A member, and all that is known about it.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Listing {
    /// The `member` label, if it has one yet.
    pub label: Option<String>,
    pub cluster: ClusterKey,
    pub identity: String,
    pub member: Member,
    pub addresses: Vec<SocketAddr>,
    /// Where it has answered, such as at a load balancer.
    pub observed: Vec<SocketAddr>,
    pub alias: Option<SocketAddr>,
}

impl Snapshot {
    pub fn clusters(&self) -> impl Iterator<Item = &Cluster> {
        self.clusters.values()
    }

    pub fn get(&self, key: ClusterKey) -> Option<&Cluster> {
        self.clusters.get(&key)
    }

    /// Empty until the cluster's list has been read.
    pub fn members(&self, key: ClusterKey) -> &[Member] {
        self.get(key).map_or(&[], Cluster::members)
    }

    /// The member that has answered with these ids. It is of a new cluster if it is a twin of all that have its id.
    pub fn identify(&self, Responder { cluster: id, member }: Responder, server: Sighting<'_>) -> MemberKey {
        let same_id = || self.clusters().filter(|cluster| cluster.key.id == id);
        let fitting = same_id().filter(|cluster| !cluster.is_twin(member, server));
        let best = fitting.min_by_key(|cluster| cluster.observed_at(server.address).is_none());
        let twin = same_id().last().map_or(0, |last| last.key.twin.wrapping_add(1));
        MemberKey { cluster: best.map_or(ClusterKey { id, twin }, |best| best.key), member }
    }

    /// The members that have shown this certificate to the sidecar's own calls.
    pub fn members_with(&self, certificate: &Certificate) -> Vec<MemberKey> {
        let in_cluster = |cluster: &Cluster| {
            let same = cluster.certificates().filter(|(shown, _)| shown.fingerprint == certificate.fingerprint);
            same.map(|(_, member)| MemberKey { cluster: cluster.key, member }).collect::<Vec<_>>()
        };
        self.clusters().flat_map(in_cluster).collect()
    }

    /// The member that an address belongs to.
    pub fn member_at(&self, address: SocketAddr) -> Option<MemberKey> {
        self.clusters()
            .find_map(|cluster| Some(MemberKey { cluster: cluster.key, member: cluster.member_at(address)? }))
    }

    /// What the lists of some clusters say. Once a member has answered at the address, only its own cluster's counts.
    pub fn claims_at(&self, address: SocketAddr, counts: impl Fn(&Cluster) -> bool) -> Vec<Claim> {
        let clusters: Vec<_> = self.clusters().filter(|cluster| counts(cluster)).collect();
        match clusters.iter().find(|cluster| cluster.observed_at(address).is_some()) {
            Some(owner) => owner.claims(),
            None => clusters.into_iter().flat_map(Cluster::claims).collect(),
        }
    }

    /// The member's label: its etcd name, with the id added if the name is not unique. There is none until the member
    /// has started. Nor is there one while an older cluster has a member of that name, and may turn out to be gone.
    pub fn name_of(&self, MemberKey { cluster, member }: MemberKey) -> Option<String> {
        let own = self.get(cluster)?;
        let name = Some(&own.member(member)?.name).filter(|name| !name.is_empty())?;
        let mut is_shared = false;
        for other in self.clusters() {
            if other.members().iter().any(|known| known.name == *name && (other.key, known.id) != (cluster, member)) {
                if !own.is_compared {
                    return None;
                }
                is_shared |= other.is_compared;
            }
        }
        // A name that had to be escaped or cut might now be another's, so it gets the id too.
        let short: String = printable(name).chars().take(MAX_NAME).collect();
        Some(match cluster.twin {
            _ if !is_shared && short == *name => short,
            0 => format!("{short}-{member}"),
            twin => format!("{short}-{member}-{twin}"),
        })
    }

    pub fn label_at(&self, address: SocketAddr) -> MemberLabel {
        let name = self.member_at(address).and_then(|member| self.name_of(member));
        name.map_or_else(|| MemberLabel::Address(address.to_string()), MemberLabel::Name)
    }

    pub fn listings(&self, alias_of: impl Fn(MemberKey) -> Option<SocketAddr>) -> Vec<Listing> {
        let listing = |(cluster, member): (&Cluster, &Member)| {
            let key = MemberKey { cluster: cluster.key, member: member.id };
            Listing {
                label: self.name_of(key),
                cluster: cluster.key,
                identity: cluster.identity().unwrap_or_default().to_string(),
                member: member.clone(),
                addresses: cluster.addresses_of(member.id),
                observed: cluster.observed_addresses_of(member.id),
                alias: alias_of(key),
            }
        };
        let members = self.clusters().flat_map(|cluster| cluster.members().iter().map(move |member| (cluster, member)));
        members.map(listing).collect()
    }
}
