//! What the kernel knows of the app's end of a connection. Both ends are in one network namespace.

use tokio::net::TcpStream;

use super::original_destination;
use crate::net::sys::tcp_info;
use crate::net::{Ends, Owner, canonical};

/// So few bytes fit any window, so no FIN is stuck behind them.
const SMALL_REQUEST: u64 = 2048;

/// `None` if it is not known.
pub fn owner(accepted: &TcpStream) -> Option<Owner> {
    ends(accepted)?.owner()
}

/// Whether the app has closed its socket. A FIN does not tell: a half-close sends one too, and a close sends
/// none while part of a large request is still unsent.
pub fn has_left(accepted: &TcpStream) -> bool {
    let Ok(info) = tcp_info(accepted) else { return true };
    if info.is_established && info.bytes_received <= SMALL_REQUEST {
        return false;
    }
    let owners = ends(accepted).map(Ends::possible_owners).unwrap_or_default();
    if owners.is_empty() {
        // The app has reset the connection, or the kernel does not say.
        return !info.is_established;
    }
    owners.iter().all(|owner| *owner == Owner::Closed)
}

fn ends(accepted: &TcpStream) -> Option<Ends> {
    Some(Ends {
        local: canonical(accepted.local_addr().ok()?),
        peer: canonical(accepted.peer_addr().ok()?),
        dialled: original_destination(accepted).ok()?,
    })
}
