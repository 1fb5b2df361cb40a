//! Remembers which server each name and address has led to. Does no I/O and reads no clock.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::net::{HostPort, NamedAddress};
use crate::pki::{Certificate, Trusted};
use crate::telemetry::Failure;

const MAX_VISITS: usize = 512;

#[derive(Default)]
pub struct History {
    /// By the name or address that the app dialled, newest first.
    visits: VecDeque<(HostPort, Visit)>,
    refusals: HashMap<SocketAddr, (LateRefusal, Instant)>,
}

/// A server that an app was let through to.
#[derive(Clone)]
pub struct Visit {
    pub at: NamedAddress,
    pub server: Arc<Trusted>,
    /// The name or address that the server was accepted under.
    pub accepted_as: String,
}

/// A gRPC connection that was refused at its first call, which is when it gave its name.
#[derive(Clone)]
pub enum LateRefusal {
    WrongServer {
        name: Option<String>,
        fingerprint: u64,
        failure: Failure,
    },
    /// The connection had gone on to another address, and its call was for the member at the first.
    WrongAddress,
}

impl History {
    pub fn visit(&self, dialled: &HostPort) -> Option<&Visit> {
        self.visits.iter().find(|(known, _)| known == dialled).map(|(_, visit)| visit)
    }

    pub fn add_visit(&mut self, dialled: HostPort, visit: Visit) {
        // The search usually ends at one of the first entries.
        if let Some(position) = self.visits.iter().position(|(known, _)| *known == dialled) {
            self.visits.remove(position);
        }
        self.visits.truncate(MAX_VISITS - 1);
        self.visits.push_front((dialled, visit));
    }

    pub fn has_accepted(&self, fingerprint: u64) -> bool {
        self.visits.iter().any(|(_, visit)| visit.server.chain.leaf().fingerprint == fingerprint)
    }

    /// The same, for a certificate that may have been renewed since.
    pub fn has_accepted_one_like(&self, certificate: &Certificate) -> bool {
        self.visits.iter().any(|(_, visit)| visit.server.chain.leaf().is_like(certificate))
    }

    /// Newest first.
    pub fn dialled(&self) -> impl Iterator<Item = &HostPort> {
        self.visits.iter().map(|(dialled, _)| dialled)
    }

    pub fn refusal(&self, address: SocketAddr, now: Instant) -> Option<&LateRefusal> {
        self.refusals.get(&address).filter(|(_, until)| now < *until).map(|(refusal, _)| refusal)
    }

    pub fn add_refusal(&mut self, address: SocketAddr, refusal: LateRefusal, now: Instant) {
        let until = now + refusal.lifetime();
        self.refusals.retain(|_, (_, until)| now < *until);
        self.refusals.insert(address, (refusal, until));
    }
}

impl LateRefusal {
    /// How long this refusal affects the next connections to its address.
    fn lifetime(&self) -> Duration {
        match self {
            Self::WrongServer { .. } => Duration::from_secs(5),
            // Only until the client has backed off. Meanwhile, other apps cannot fail over from that address.
            Self::WrongAddress => Duration::from_millis(500),
        }
    }
}
