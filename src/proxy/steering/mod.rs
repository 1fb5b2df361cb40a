//! Moves apps off a member that `membership` avoids, by nothing but what their clients understand already.
//!
//! `supervisor/steering.rs` sends a stuck gRPC connection a GOAWAY, if its client has somewhere else to go. The
//! connection that replaces it then takes a detour to another member, or is parked so that the client's balancer skips it.

mod clients;
mod detour;
mod parking;

use std::sync::Arc;
use std::time::Duration;

use crate::membership::{HealthWatch, MemberKey, Membership};
use crate::net::NamedAddress;
use crate::routing::{Intent, Router, UnnamedClient};
use clients::Clients;
pub use clients::Presence;
use detour::SharedAddresses;
pub use detour::{Detour, MAX_DIALS};
use parking::Tickets;

/// A call or a handshake that has waited this long has its member checked.
pub const SUSPICIOUS_WAIT: Duration = Duration::from_millis(250);

pub struct Steering {
    membership: Arc<Membership>,
    health: Arc<HealthWatch>,
    router: Arc<Router>,
    clients: Clients,
    tickets: Tickets,
    shared_addresses: SharedAddresses,
}

/// A gRPC connection whose calls are stuck on an avoided member.
pub struct Stuck {
    pub client: UnnamedClient,
    pub member: MemberKey,
    pub at: NamedAddress,
    pub kind: Dialled,
    pub authority: String,
    /// The member still answers some of its calls, such as serializable reads.
    pub is_partly_served: bool,
}

/// What the client's address stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialled {
    Network,
    /// `--listen`, whose balancer picks a member.
    Listener,
    Alias,
}

/// Where a client would go after a GOAWAY.
#[derive(Clone, Copy)]
pub enum Way {
    /// Its next connection to the same address is taken to another member.
    Detour,
    /// It has connections to other members.
    OtherConnections,
}

impl Steering {
    pub fn new(membership: Arc<Membership>, health: Arc<HealthWatch>, router: Arc<Router>) -> Arc<Self> {
        Arc::new(Self {
            membership,
            health,
            router,
            clients: Clients::default(),
            tickets: Tickets::default(),
            shared_addresses: SharedAddresses::default(),
        })
    }

    /// `None` if there is no evidence that the client has anywhere else to go.
    pub async fn find_way(self: &Arc<Self>, stuck: &Stuck) -> Option<Way> {
        // A detour comes first: other connections to a Service or a shared name may belong to other clients.
        let has_detour = match stuck.kind {
            Dialled::Listener => true,
            Dialled::Alias => false,
            Dialled::Network => {
                let intent = Intent::of_authority(&stuck.authority);
                self.detour(&stuck.at, intent.names()).await.is_some()
            }
        };
        if has_detour {
            return Some(Way::Detour);
        }
        let others = self.other_connections(stuck.client, stuck.member, &stuck.authority)?;
        let is_credible = others.is_same_client || !stuck.is_partly_served && !self.tickets.was_futile(stuck, others);
        is_credible.then_some(Way::OtherConnections)
    }
}
