//! What the kernel knows of the app's end of a connection. Both ends are in one network namespace.

use tokio::net::TcpStream;

use super::original_destination;
use crate::net::sys::{take_saved_syn, tcp_info};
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

/// The source port that the rules have noted in the SYN of a captured connection. Only the first call finds it.
pub fn take_source_port(accepted: &TcpStream) -> Option<u16> {
    let headers = take_saved_syn(accepted).ok()?;
    let first = *headers.first()?;
    let tcp = match first >> 4 {
        4 => headers.get(usize::from(first & 0xf) * 4..)?,
        6 if i32::from(*headers.get(6)?) == libc::IPPROTO_TCP => headers.get(40..)?,
        _ => return None,
    };
    // It is at the start of the acknowledgement number, which Linux sends as 0 in a SYN.
    let port = u16::from_be_bytes(*tcp.get(8..)?.first_chunk()?);
    (port != 0).then_some(port)
}

fn ends(accepted: &TcpStream) -> Option<Ends> {
    let peer = canonical(accepted.peer_addr().ok()?);
    let dialled = original_destination(accepted).ok()?;
    match Ends::of_served(peer, dialled) {
        Some(ends) => Some(ends),
        None => Some(Ends { local: canonical(accepted.local_addr().ok()?), peer, dialled, source_port: None }),
    }
}
