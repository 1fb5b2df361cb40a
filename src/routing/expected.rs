//! Whom a listener's or an alias's connection must reach.

use std::net::SocketAddr;

use crate::etcd::MemberId;
use crate::membership::{ClusterKey, MemberKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected {
    /// `None` where the servers have no ids, or an alias's cluster is not known yet.
    pub cluster: Option<ClusterKey>,
    pub member: Option<MemberId>,
}

impl Expected {
    /// Behind a listener whose servers have no ids.
    pub const ANY: Self = Self { cluster: None, member: None };

    pub fn is(self, responder: MemberKey) -> bool {
        self.cluster.is_none_or(|cluster| cluster == responder.cluster)
            && self.member.is_none_or(|member| member == responder.member)
    }

    pub fn complaint(self, address: SocketAddr, found: Option<MemberKey>) -> String {
        match (found, self.member) {
            (Some(found), Some(member)) if found.member != member => {
                format!("{address} answers as member {}, not {member}", found.member)
            }
            _ => mismatch(address, found.map(|found| found.cluster), self.cluster),
        }
    }
}

pub fn mismatch(address: SocketAddr, found: Option<ClusterKey>, expected: Option<ClusterKey>) -> String {
    format!("{address} answers as {}, not as {}", describe(found), describe(expected))
}

fn describe(cluster: Option<ClusterKey>) -> String {
    match cluster {
        Some(key) => format!("cluster {key}"),
        None => "a server with no ids".to_owned(),
    }
}
