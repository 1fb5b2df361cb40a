//! Opens TCP connections, marked so that they are recognised if they come back to the sidecar.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time;

use super::buffers::connect_bounded;
use super::source_ports::SourcePorts;
use super::{LoopMark, Loops, Signature};

/// Marks the sidecar's own SYNs. No system has it as its default.
const OWN_HOP_LIMIT: u32 = 237;

#[derive(Default)]
pub struct Dialer {
    pub loops: Loops,
    pub source_ports: SourcePorts,
}

pub struct Dialled {
    pub socket: TcpStream,
    pub address: SocketAddr,
    pub mark: LoopMark,
}

pub enum DialError {
    Io(io::Error),
    Timeout,
    /// The rules redirected the connection back to the sidecar, which reset it.
    Loop,
}

impl Dialer {
    pub async fn dial(&self, address: SocketAddr, timeout: Duration) -> Result<Dialled, DialError> {
        let (socket, mark) = self.start(address).map_err(DialError::Io)?;
        let connected = async {
            let ready = socket.ready(Interest::WRITABLE).await?;
            // A connect that has failed leaves the socket closed, so only then is there an error to ask for.
            if !ready.is_write_closed() && !mark.has_returned() {
                return Ok(());
            }
            socket.take_error()?.map_or(Ok(()), Err)
        };
        match time::timeout(timeout, connected).await {
            Ok(Ok(())) => Ok(Dialled { socket, address, mark }),
            Ok(Err(_)) if mark.has_returned() => Err(DialError::Loop),
            Ok(Err(error)) => Err(DialError::Io(error)),
            Err(_) => Err(DialError::Timeout),
        }
    }

    /// Whether an accepted connection is one that this dialer opened.
    /// Its addresses alone do not prove that, since REDIRECT may have changed an app's source port.
    pub fn is_loop(&self, accepted: &TcpStream, source: SocketAddr, destination: SocketAddr) -> bool {
        self.loops.is_loop(Signature::Ends { source, destination }, || {
            // On an accepted socket, Linux keeps the SYN's hop limit in this option.
            let accepted = SockRef::from(accepted);
            let hop_limit = if source.is_ipv4() { accepted.multicast_ttl_v4() } else { accepted.multicast_hops_v6() };
            hop_limit.ok().is_none_or(|limit| limit == OWN_HOP_LIMIT)
        })
    }

    fn start(&self, address: SocketAddr) -> io::Result<(TcpStream, LoopMark)> {
        let is_taken = |error: &io::Error| matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable);
        let mut attempts = self.source_ports.candidates().map(|port| self.start_from(Some(port), address));
        // If they are all taken, the kernel picks one.
        attempts
            .find(|started| !started.as_ref().is_err_and(is_taken))
            .unwrap_or_else(|| self.start_from(None, address))
    }

    fn start_from(&self, port: Option<u16>, address: SocketAddr) -> io::Result<(TcpStream, LoopMark)> {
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
        let (socket, mark) = self.loops.mark_with(|| {
            match connect_bounded(&socket, address) {
                Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
                _ => {}
            }
            let socket = std::net::TcpStream::from(socket);
            let source = socket.local_addr()?;
            Ok((socket, Signature::Ends { source, destination: address }))
        })?;
        Ok((TcpStream::from_std(socket)?, mark))
    }
}
