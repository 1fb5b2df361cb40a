//! How the sidecar tells clusters and members apart. etcd's ids are not enough: they are hashes of the peer URLs
//! and a token, so a clone, or a second install of one chart, has the same ones. Such clusters are twins.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::etcd::{ClusterId, MemberId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClusterKey {
    pub id: ClusterId,
    /// Counts the clusters with this id, from 0, in the order in which they were met.
    pub twin: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemberKey {
    pub cluster: ClusterKey,
    pub member: MemberId,
}

impl fmt::Display for ClusterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.twin {
            0 => write!(f, "{}", self.id),
            twin => write!(f, "{} (twin {twin}: the same id, with other URLs or certificates)", self.id),
        }
    }
}

#[cfg(test)]
impl MemberKey {
    pub fn of(cluster: u64, member: u64) -> Self {
        Self { cluster: ClusterKey { id: ClusterId(cluster), twin: 0 }, member: MemberId(member) }
    }
}
