//! The cluster and member ids in a reply's header.

use super::{ClusterId, MemberId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Responder {
    pub cluster: ClusterId,
    pub member: MemberId,
}

impl Responder {
    /// `None` for a server that has no ids.
    pub fn new(cluster: u64, member: u64) -> Option<Self> {
        (cluster != 0 && member != 0).then_some(Self { cluster: ClusterId(cluster), member: MemberId(member) })
    }
}
