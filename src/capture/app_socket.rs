//! What the kernel knows of the app's end of a connection. Both ends are in one network namespace.

use tokio::net::TcpStream;

use super::original_destination;
use crate::net::sys::tcp_info;
use crate::net::{Owner, canonical, socket_owner};

pub fn owner(accepted: &TcpStream) -> Option<Owner> {
    socket_owner(canonical(accepted.peer_addr().ok()?), original_destination(accepted).ok()?)
}

/// Whether the app has closed its socket. A FIN does not tell: a half-close sends one too, and a close sends
/// none while part of a large request is still unsent.
pub fn has_left(accepted: &TcpStream) -> bool {
    match owner(accepted) {
        Some(owner) => owner == Owner::Closed,
        // The app has reset the connection, or REDIRECT has changed its source port.
        None => !tcp_info(accepted).is_ok_and(|info| info.is_established),
    }
}
