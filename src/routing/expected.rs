//! Whom a listener's or an alias's connection must reach.

use std::net::SocketAddr;

use crate::cluster::{ClusterKey, MemberKey};
use crate::etcd::MemberId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected {
    /// [`ClusterKey::NONE`] for any.
    pub cluster: ClusterKey,
    pub member: Option<MemberId>,
}

impl Expected {
    /// Behind a listener whose servers have no ids.
    pub const ANY: Self = Self { cluster: ClusterKey::NONE, member: None };

    pub fn is(self, responder: MemberKey) -> bool {
        (self.cluster == ClusterKey::NONE || self.cluster == responder.cluster)
            && self.member.is_none_or(|member| member == responder.member)
    }

    pub fn complaint(self, address: SocketAddr, found: Option<MemberKey>) -> String {
        match (found, self.member) {
            (Some(found), Some(member)) if found.member != member => {
                format!("{address} answers as member {}, not {member}", found.member)
            }
            _ => mismatch(address, found.map_or(ClusterKey::NONE, |found| found.cluster), self.cluster),
        }
    }
}

pub fn mismatch(address: SocketAddr, found: ClusterKey, expected: ClusterKey) -> String {
    format!("{address} answers as cluster {found}, not {expected}")
}
