//! Opens TCP connections, and recognises them if they come back to the sidecar.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpStream;

use crate::relay::probe_when_silent;
use crate::telemetry::{ConnectReason, Failure};

/// For each open connection, by its source and destination: whether it has come back.
type Own = Arc<Mutex<HashMap<(SocketAddr, SocketAddr), bool>>>;

#[derive(Default)]
pub struct Dialer {
    own: Own,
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
        match tokio::time::timeout(timeout, connected).await {
            Ok(Ok(())) => Ok(Dialled { socket, address, mark }),
            Ok(Err(error)) => Err(mark.explain(connect_failure(&error))),
            Err(_) => Err(Failure::connect(ConnectReason::Timeout, format!("no answer in {timeout:?}"))),
        }
    }

    /// Whether an accepted connection is one that this dialer opened.
    pub fn came_back(&self, source: SocketAddr, destination: SocketAddr) -> bool {
        self.own.lock().get_mut(&(source, destination)).map(|looped| *looped = true).is_some()
    }

    fn start(&self, address: SocketAddr) -> io::Result<(TcpStream, OwnConnection)> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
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
        self.own.lock().remove(&self.ends);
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
