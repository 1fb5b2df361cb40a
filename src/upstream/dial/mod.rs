//! Opens TCP connections, and recognises them if they come back to the sidecar.

mod source_ports;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::TcpStream;
use tokio::time;

use crate::relay::probe_when_silent;
use crate::telemetry::{ConnectReason, Failure};
use source_ports::SourcePorts;

/// After this many taken ports, the kernel picks one.
const PORT_ATTEMPTS: usize = 8;
/// Marks the sidecar's own SYNs. No system has it as its default.
const OWN_HOP_LIMIT: u32 = 237;

/// For each open connection, by its source and destination: whether it has come back.
type Own = Arc<Mutex<HashMap<(SocketAddr, SocketAddr), bool>>>;

#[derive(Default)]
pub struct Dialer {
    own: Own,
    source_ports: SourcePorts,
}

pub struct Dialled {
    pub socket: TcpStream,
    pub address: SocketAddr,
    pub mark: OwnConnection,
}

/// Keeps a connection known as the sidecar's own for as long as it is held.
pub struct OwnConnection {
    own: Own,
    ends: (SocketAddr, SocketAddr),
}

impl Dialer {
    pub async fn dial(&self, address: SocketAddr, timeout: Duration) -> Result<Dialled, Failure> {
        let (socket, mark) = self.start(address).map_err(|error| connect_failure(&error))?;
        let connected = async {
            socket.writable().await?;
            socket.take_error()?.map_or(Ok(()), Err)?;
            probe_when_silent(&socket)
        };
        match time::timeout(timeout, connected).await {
            Ok(Ok(())) => Ok(Dialled { socket, address, mark }),
            Ok(Err(error)) => Err(mark.explain(connect_failure(&error))),
            Err(_) => Err(Failure::connect(ConnectReason::Timeout, format!("no answer in {timeout:?}"))),
        }
    }

    /// Whether an accepted connection is one that this dialer opened.
    /// Its addresses alone do not prove that, since REDIRECT may have changed an app's source port.
    pub fn came_back(&self, accepted: &TcpStream, source: SocketAddr, destination: SocketAddr) -> bool {
        let mut own = self.own.lock();
        let Some(looped) = own.get_mut(&(source, destination)) else { return false };
        // On an accepted socket, Linux keeps the SYN's hop limit in this option.
        let accepted = SockRef::from(accepted);
        let hop_limit = if source.is_ipv4() { accepted.multicast_ttl_v4() } else { accepted.multicast_hops_v6() };
        let is_own = hop_limit.is_err() || hop_limit.is_ok_and(|limit| limit == OWN_HOP_LIMIT);
        *looped |= is_own;
        is_own
    }

    fn start(&self, address: SocketAddr) -> io::Result<(TcpStream, OwnConnection)> {
        let is_taken = |error: &io::Error| matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable);
        let ports = (0..PORT_ATTEMPTS).map_while(|_| self.source_ports.next());
        let mut attempts = ports.map(|port| self.start_from(Some(port), address));
        attempts
            .find(|started| !started.as_ref().is_err_and(is_taken))
            .unwrap_or_else(|| self.start_from(None, address))
    }

    fn start_from(&self, port: Option<u16>, address: SocketAddr) -> io::Result<(TcpStream, OwnConnection)> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        if address.is_ipv4() { socket.set_ttl_v4(OWN_HOP_LIMIT) } else { socket.set_unicast_hops_v6(OWN_HOP_LIMIT) }?;
        if let Some(port) = port {
            let any: IpAddr =
                if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            // Lets one port serve towards several members.
            socket.set_reuse_address(true)?;
            socket.bind(&SocketAddr::new(any, port).into())?;
        }
        // Held across `connect`, or another thread could accept the connection before it is known.
        let mut own = self.own.lock();
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let socket = std::net::TcpStream::from(socket);
        let ends = (socket.local_addr()?, address);
        own.insert(ends, false);
        drop(own);
        let mark = OwnConnection { own: self.own.clone(), ends };
        Ok((TcpStream::from_std(socket)?, mark))
    }
}

impl OwnConnection {
    /// A connection that came back was reset by the sidecar, whatever that looked like.
    pub fn explain(&self, failure: Failure) -> Failure {
        match self.own.lock().get(&self.ends) {
            Some(true) => {
                Failure::connect(ConnectReason::Loop, format!("the sidecar runs as uid {}", nix::unistd::geteuid()))
            }
            _ => failure,
        }
    }
}

impl Drop for OwnConnection {
    fn drop(&mut self) {
        let mut own = self.own.lock();
        own.remove(&self.ends);
        if own.capacity() > 1024.max(own.len() * 8) {
            own.shrink_to_fit();
        }
    }
}

fn connect_failure(error: &io::Error) -> Failure {
    let reason = match error.raw_os_error() {
        Some(libc::ECONNREFUSED | libc::ECONNRESET | libc::EPIPE) => ConnectReason::Refused,
        Some(libc::ETIMEDOUT) => ConnectReason::Timeout,
        Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM | libc::EADDRNOTAVAIL) => ConnectReason::Local,
        _ => ConnectReason::Unreachable,
    };
    Failure::connect(reason, error)
}
