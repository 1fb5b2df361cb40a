//! Which loopback port leads to which member. Plain data, which follows the membership snapshot.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;

use tokio_util::sync::DropGuard;

use super::election::DefaultCluster;
use crate::etcd::{Member, MemberId};
use crate::membership::{Cluster, ClusterKey, Snapshot};

/// Below the ephemeral ports, so that no outgoing connection takes one during a restart.
pub const PORTS: Range<u16> = 15400..15900;

#[derive(Default)]
pub struct AliasTable {
    pub aliases: Vec<Alias>,
    /// The cluster that `--endpoints` last led to. It is kept here because it is saved with the aliases, and because a
    /// change withdraws the previous cluster's aliases.
    pub default_cluster: Option<DefaultCluster>,
    /// The cluster that `--endpoints` led to before that.
    pub former_default: Option<ClusterKey>,
}

pub struct Alias {
    pub port: u16,
    pub member: Member,
    /// `None` until the member is found in a cluster.
    pub cluster: Option<ClusterKey>,
    /// The version of the cluster's list when the alias was made. The member may have joined after that list was read.
    pub list_version: u64,
    /// Dropping it closes the listener. `None` while another program has the port.
    pub listener: Option<DropGuard>,
}

impl AliasTable {
    /// With no cluster, any member with that id will do.
    pub fn address_of(&self, cluster: Option<ClusterKey>, member: MemberId) -> Option<SocketAddr> {
        let is_its = |alias: &&Alias| {
            alias.member.id == member && cluster.zip(alias.cluster).is_none_or(|(one, other)| one == other)
        };
        self.open().find(is_its).map(|alias| address(alias.port))
    }

    pub fn at(&self, at: SocketAddr) -> Option<&Alias> {
        self.open().find(|alias| address(alias.port) == at)
    }

    /// Gives aliases their clusters and their members' new URLs, and withdraws those whose member or cluster is gone.
    pub fn follow(&mut self, snapshot: &Snapshot) {
        self.aliases.retain_mut(|alias| alias.follow(snapshot));
        // If the default cluster has been forgotten, the next election has no incumbent.
        if let Some(DefaultCluster::WithIds(key)) = self.default_cluster
            && snapshot.get(key).is_none()
        {
            self.default_cluster = None;
        }
    }

    /// An app that kept the last cluster's aliases would go on writing there, so they are withdrawn.
    pub fn set_default_cluster(&mut self, default: DefaultCluster) {
        if let Some(DefaultCluster::WithIds(last)) = self.default_cluster
            && default.key() != Some(last)
        {
            self.aliases.retain(|alias| alias.cluster != Some(last));
            self.former_default = Some(last);
        }
        if self.former_default == default.key() {
            self.former_default = None;
        }
        self.default_cluster = Some(default);
    }

    fn open(&self) -> impl Iterator<Item = &Alias> {
        self.aliases.iter().filter(|alias| alias.listener.is_some())
    }
}

impl Alias {
    /// Returns whether the alias is to be kept.
    fn follow(&mut self, snapshot: &Snapshot) -> bool {
        let id = self.member.id;
        if self.cluster.is_none() {
            let has_member =
                |cluster: &&Cluster| cluster.member(id).is_some() || !cluster.observed_addresses_of(id).is_empty();
            self.cluster = snapshot.clusters().find(has_member).map(|cluster| cluster.key);
        }
        let Some(key) = self.cluster else { return true };
        let Some(cluster) = snapshot.get(key) else { return false };
        if !cluster.has_current_list() {
            return true;
        }
        match cluster.member(id) {
            Some(member) => {
                self.member.clone_from(member);
                true
            }
            None => cluster.list_version == self.list_version,
        }
    }
}

pub fn address(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// Whether an alias is, or once was, or could be at this address.
pub fn may_be_alias(at: SocketAddr) -> bool {
    PORTS.contains(&at.port()) && at == address(at.port())
}
