//! Whom a listener's or an alias's connection must reach, and the proof that it has.
//!
//! The probe that chose the address used another connection, and an address can change hands in between.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::cluster::{ClusterKey, Discovery, MemberKey, Target};
use crate::etcd::MemberId;

/// Enough to meet each of five members behind a Service, but once in a thousand times.
const MAX_PROBES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected {
    /// [`ClusterKey::NONE`] for any.
    pub cluster: ClusterKey,
    pub member: Option<MemberId>,
}

impl Expected {
    pub fn is(self, responder: MemberKey) -> bool {
        (self.cluster == ClusterKey::NONE || self.cluster == responder.cluster)
            && self.member.is_none_or(|member| member == responder.member)
    }

    /// Whether the server that has just shown a certificate at `target` is the expected one. Unless only
    /// that one has shown it before, new connections ask until they meet it again.
    pub async fn confirm(self, discovery: &Arc<Discovery>, target: &Target, fingerprint: u64) -> Result<(), String> {
        if self == (Self { cluster: ClusterKey::NONE, member: None }) {
            return Ok(());
        }
        for attempt in 0..=MAX_PROBES {
            let (mut by_own, mut by_other) = (false, false);
            for cluster in discovery.registry.all() {
                let is_own = self.cluster == cluster.key || self.cluster == ClusterKey::NONE;
                let has_shown = cluster.members.lock().has_shown(fingerprint, self.member.filter(|_| is_own));
                *(if is_own { &mut by_own } else { &mut by_other }) |= has_shown;
            }
            // With one certificate for both, the last answer at the address is all there is to go by.
            if by_own && (!by_other || attempt > 0) {
                return Ok(());
            }
            match discovery
                .probe_anew(target)
                .await
                .map_err(|error| format!("{}: {error}", target.at.address))?
                .responder
            {
                Some(responder) if self.is(responder) => {}
                other => return Err(self.complaint(target.at.address, other)),
            }
        }
        Err(format!("{} showed a certificate that no member of cluster {} has", target.at.address, self.cluster))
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
