//! Where a captured connection was going.

use std::io;
use std::net::SocketAddr;

use socket2::SockRef;
use tokio::net::TcpStream;

use crate::net::canonical;

/// The address that the app dialled, or the socket's own if nothing redirected it.
pub fn original_destination(socket: &TcpStream) -> io::Result<SocketAddr> {
    let local = canonical(socket.local_addr()?);
    let socket = SockRef::from(socket);
    let original = if local.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
    Ok(original.ok().and_then(|address| address.as_socket()).map_or(local, canonical))
}
