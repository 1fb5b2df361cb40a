//! The server that a connection has reached, and what is known about it.

use std::net::SocketAddr;

use crate::client::{Connected, Verified};
use crate::gateway::Dialer;
use crate::net::LoopMark;
use crate::protocol::Protocol;
use crate::routing::{Expected, UnnamedClient};

pub struct Upstream {
    pub connected: Connected,
    /// What the app speaks.
    pub protocol: Protocol,
    /// The listener that the app dialled, and whom that stands for.
    pub listener: Option<(SocketAddr, Expected)>,
    pub peer: Peer,
}

pub enum Peer {
    /// Reached over the sidecar's mTLS.
    Member(Box<ReachedMember>),
    /// A member that gets the app's own TLS. The mark shows if its hello comes back to the sidecar.
    PassedThrough(Option<Box<LoopMark>>),
    HttpProxy,
}

pub struct ReachedMember {
    pub server: Verified,
    /// Opens another connection to the same address.
    pub dialer: Dialer,
    /// The name that was asked for, if the address alone would not have led to it.
    pub name: Option<String>,
    /// Set if the app gave only an address, and the sidecar chose the SNI.
    pub is_nameless: bool,
    /// Set for an HTTP/1 app that is known to need the gateway.
    pub speaks_http2_for_gateway: bool,
    /// Set if the app has shown the user's certificate itself. It would be refused if it came back with that after the
    /// user has changed.
    pub app_insists_on_user: bool,
    /// Set if the app says whom it meant only with its first call. The server has not been
    /// checked against that name yet.
    pub awaits_name: Option<UnnamedClient>,
}

impl Peer {
    pub fn member(&self) -> Option<&ReachedMember> {
        match self {
            Self::Member(member) => Some(member),
            Self::PassedThrough(_) | Self::HttpProxy => None,
        }
    }

    /// All that a relay must keep.
    pub fn into_hello_mark(self) -> Option<Box<LoopMark>> {
        match self {
            Self::PassedThrough(mark) => mark,
            Self::Member(_) | Self::HttpProxy => None,
        }
    }
}
