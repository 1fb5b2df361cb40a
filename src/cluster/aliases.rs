//! One cluster's aliases: loopback addresses that each lead to one member.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;

use tokio_util::sync::DropGuard;

use crate::etcd::{Member, MemberId};

/// Below the ephemeral ports, so that no outgoing connection takes one during a restart.
pub const PORTS: Range<u16> = 15400..15900;

#[derive(Default)]
pub struct Aliases(BTreeMap<MemberId, Alias>);

pub struct Alias {
    pub port: u16,
    pub member: Member,
    /// Dropping it closes the listener. `None` while another program has the port.
    pub listener: Option<DropGuard>,
}

impl Aliases {
    pub fn iter(&self) -> impl Iterator<Item = &Alias> {
        self.0.values()
    }

    pub fn address_of(&self, member: MemberId) -> Option<SocketAddr> {
        self.0.get(&member).filter(|alias| alias.listener.is_some()).map(|alias| address(alias.port))
    }

    pub fn member_at(&self, at: SocketAddr) -> Option<&Member> {
        self.iter().find(|alias| alias.listener.is_some() && address(alias.port) == at).map(|alias| &alias.member)
    }

    pub fn insert(&mut self, alias: Alias) {
        self.0.insert(alias.member.id, alias);
    }

    pub fn remove(&mut self, member: MemberId) -> Option<Alias> {
        self.0.remove(&member)
    }

    /// Takes up the members' new URLs, and withdraws the aliases of those that are not in `list`.
    /// Returns whether any was withdrawn.
    pub fn follow(&mut self, list: &[Member]) -> bool {
        let before = self.0.len();
        self.0.retain(|id, alias| {
            list.iter().find(|member| member.id == *id).map(|member| alias.member.clone_from(member)).is_some()
        });
        self.0.len() != before
    }
}

pub fn address(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// Whether an alias is, or once was, or could be at this address.
pub fn may_be_alias(at: SocketAddr) -> bool {
    PORTS.contains(&at.port()) && at == address(at.port())
}
