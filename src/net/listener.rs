//! Listening sockets that stay usable when descriptors run out.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time;

use super::buffers::bound_listener;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
const RETRY: Duration = Duration::from_millis(50);

pub struct Listener {
    socket: TcpListener,
    /// Closed to make room for one more connection when no descriptor is left.
    spare: Option<File>,
}

/// It listens already, and needs no runtime yet.
pub struct BoundSocket(std::net::TcpListener);

pub struct Accepted {
    pub socket: TcpStream,
    pub peer: SocketAddr,
    /// It took the spare descriptor, so it must be dealt with quickly.
    pub on_spare: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address} for {flag}: {}", describe(.source))]
pub struct BindError {
    address: SocketAddr,
    flag: &'static str,
    source: io::Error,
}

impl BoundSocket {
    /// `[::]` means every address, also where there is no IPv6.
    pub fn bind(address: SocketAddr, flag: &'static str) -> Result<Self, BindError> {
        let everywhere = address.ip() == Ipv6Addr::UNSPECIFIED;
        let socket = match open(address) {
            Err(error) if everywhere && error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                open((Ipv4Addr::UNSPECIFIED, address.port()).into())
            }
            opened => opened,
        };
        socket.map(Self).map_err(|source| BindError { address, flag, source })
    }

    /// A kernel that cannot do this is no reason not to listen.
    pub fn save_syns(&self) {
        _ = super::sys::save_syns(&self.0);
    }

    pub fn into_listener(self) -> io::Result<Listener> {
        Ok(Listener { socket: TcpListener::from_std(self.0)?, spare: spare() })
    }
}

impl Listener {
    pub fn bind(address: SocketAddr, flag: &'static str) -> Result<Self, BindError> {
        BoundSocket::bind(address, flag)?.into_listener().map_err(|source| BindError { address, flag, source })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub async fn accept(&mut self) -> Accepted {
        loop {
            if self.spare.is_none() {
                self.spare = spare();
            }
            let mut accepted = self.socket.accept().await.map(|accepted| (accepted, false));
            if accepted.as_ref().is_err_and(is_out_of_descriptors) && self.spare.take().is_some() {
                // The kernel reports EMFILE even when nobody waits, so this may find no one.
                match futures_util::poll!(std::pin::pin!(self.socket.accept())) {
                    std::task::Poll::Ready(retried) => accepted = retried.map(|accepted| (accepted, true)),
                    std::task::Poll::Pending => continue,
                }
            }
            match accepted {
                Ok(((socket, peer), on_spare)) => return Accepted { socket, peer: canonical(peer), on_spare },
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(_) => time::sleep(RETRY).await,
            }
        }
    }

    /// Serves each connection for `lifetime` at most. Past `limit` of them, the oldest is closed.
    pub async fn serve_newest<F>(mut self, limit: usize, lifetime: Duration, serve: impl Fn(Accepted) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut open = VecDeque::<JoinHandle<_>>::new();
        loop {
            let accepted = self.accept().await;
            open.retain(|connection| !connection.is_finished());
            if open.len() == limit
                && let Some(oldest) = open.pop_front()
            {
                oldest.abort();
            }
            open.push_back(tokio::spawn(time::timeout(lifetime, serve(accepted))));
            // Gives the newcomer a chance to be answered before a flood of others can push it out.
            tokio::task::yield_now().await;
        }
    }
}

/// Makes closing the socket send a reset, which no peer can take for a complete answer.
pub fn reset_on_close(socket: &TcpStream) {
    _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
}

pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Unmaps an IPv4 address that a dual-stack socket reported.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}

fn open(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit this.
    socket.set_tcp_nodelay(true)?;
    bound_listener(&socket)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

fn spare() -> Option<File> {
    File::open("/").ok()
}

fn describe(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::AddrInUse => "the port is in use".to_owned(),
        _ => error.to_string(),
    }
}
