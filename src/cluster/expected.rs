//! Whom a listener's or an alias's connection must reach, and the proof that it has.
//!
//! The probe that chose the address used another connection, and an address can change hands in between.

use std::net::SocketAddr;
use std::sync::Arc;

use super::connector::Target;
use super::discovery::Discovery;
use crate::etcd::{ClusterId, MemberId, Responder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected {
    /// [`ClusterId::NONE`] for any.
    pub cluster: ClusterId,
    pub member: Option<MemberId>,
}

impl Expected {
    pub fn is(self, responder: Responder) -> bool {
        (self.cluster == ClusterId::NONE || self.cluster == responder.cluster)
            && self.member.is_none_or(|member| member == responder.member)
    }

    /// Whether the server that has just shown a certificate at `target` is the expected one. If the
    /// certificate alone does not tell, a new connection asks.
    pub async fn confirm(self, discovery: &Arc<Discovery>, target: &Target, fingerprint: u64) -> Result<(), String> {
        let clusters = discovery.registry.all();
        let is_known = clusters.iter().any(|cluster| cluster.id == self.cluster)
            && clusters.iter().all(|cluster| {
                let is_own = cluster.id == self.cluster;
                cluster.members.lock().has_shown(fingerprint, self.member.filter(|_| is_own)) == is_own
            });
        if is_known || self == (Self { cluster: ClusterId::NONE, member: None }) {
            return Ok(());
        }
        match discovery.probe_anew(target).await.map_err(|error| format!("{}: {error}", target.address))?.responder {
            Some(responder) if self.is(responder) => Ok(()),
            other => Err(self.complaint(target.address, other)),
        }
    }

    pub fn complaint(self, address: SocketAddr, found: Option<Responder>) -> String {
        match (found, self.member) {
            (Some(found), Some(member)) if found.member != member => {
                format!("{address} answers as member {}, not {member}", found.member)
            }
            _ => mismatch(address, found.map_or(ClusterId::NONE, |found| found.cluster), self.cluster),
        }
    }
}

pub fn mismatch(address: SocketAddr, found: ClusterId, expected: ClusterId) -> String {
    format!("{address} answers as cluster {found}, not {expected}")
}
