//! The listeners, and what every connection shares.

mod capacity;
mod connection;
mod http_proxy;
mod meter;
mod route;
mod v2_check;

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::mpsc;

use crate::capture::{CANARY_REPLY, loopbacks, original_destination};
use crate::config::RunSettings;
use crate::members::{Directory, NewAlias};
use crate::net::{Accepted, BindError, Listener, reset_on_close};
use crate::telemetry::{Refusal, Telemetry};
use crate::upstream::Upstream;
use capacity::Capacity;
use route::Destination;
use v2_check::V2Check;

pub struct Proxy {
    pub settings: Arc<RunSettings>,
    pub telemetry: Arc<Telemetry>,
    pub directory: Arc<Directory>,
    upstream: Arc<Upstream>,
    capacity: Capacity,
    v2_check: V2Check,
}

pub struct Listeners(Vec<(Listener, Entrance)>);

/// Which listener a connection came in by.
#[derive(Clone, Copy)]
enum Entrance {
    Capture,
    Listen,
    Alias(u64),
}

impl Proxy {
    pub fn bind(settings: &RunSettings) -> Result<Listeners, BindError> {
        let mut listeners = Vec::new();
        for ip in loopbacks().into_iter().filter(|_| !settings.no_capture) {
            let address = SocketAddr::new(ip, settings.capture.capture_port);
            listeners.push((Listener::bind(address, "--capture-port")?, Entrance::Capture));
        }
        for address in &settings.listen {
            listeners.push((Listener::bind(*address, "--listen")?, Entrance::Listen));
        }
        Ok(Listeners(listeners))
    }

    /// Serves the listeners, and each alias as it is made, in the background.
    pub fn start(
        settings: Arc<RunSettings>,
        telemetry: Arc<Telemetry>,
        upstream: Arc<Upstream>,
        directory: Arc<Directory>,
        Listeners(listeners): Listeners,
        aliases: mpsc::UnboundedReceiver<NewAlias>,
    ) -> Arc<Self> {
        let capacity = Capacity::new(settings.max_connections);
        let proxy = Arc::new(Self { settings, telemetry, directory, upstream, capacity, v2_check: V2Check::default() });
        for (listener, entrance) in listeners {
            tokio::spawn(proxy.clone().accept(listener, entrance));
        }
        tokio::spawn(proxy.clone().serve_aliases(aliases));
        let shrinking = proxy.clone();
        tokio::spawn(async move { shrinking.capacity.shrink_after_bursts().await });
        proxy
    }

    pub fn open_connections(&self) -> usize {
        self.capacity.in_use()
    }

    /// Resolves when no connection is open.
    pub async fn idle(&self) {
        self.capacity.idle().await;
    }

    async fn serve_aliases(self: Arc<Self>, mut aliases: mpsc::UnboundedReceiver<NewAlias>) {
        while let Some(NewAlias { listener, member, withdrawn }) = aliases.recv().await {
            let accepting = self.clone().accept(listener, Entrance::Alias(member));
            tokio::spawn(async move {
                tokio::select! { () = accepting => {}, _ = withdrawn => {} }
            });
        }
    }

    async fn accept(self: Arc<Self>, mut listener: Listener, entrance: Entrance) {
        loop {
            let accepted = listener.accept().await;
            let admitted = self.destination(&accepted, entrance).and_then(|destination| match destination {
                Some(_) if accepted.on_spare => Err(Refusal::FileDescriptors),
                Some(destination) => Ok(Some((destination, self.capacity.take()?))),
                None => Ok(None),
            });
            match admitted {
                Ok(Some((destination, slot))) => {
                    tokio::spawn(connection::serve(self.clone(), accepted.socket, destination, slot));
                }
                // A new socket's buffer always has room for this.
                Ok(None) => _ = socket2::SockRef::from(&accepted.socket).send(CANARY_REPLY),
                Err(refusal) => {
                    self.telemetry.refused(refusal);
                    reset_on_close(&accepted.socket);
                }
            }
        }
    }

    /// `None` for the canary.
    fn destination(&self, accepted: &Accepted, entrance: Entrance) -> Result<Option<Destination>, Refusal> {
        let capture = &self.settings.capture;
        let dialled = original_destination(&accepted.socket).map_err(|_| Refusal::NotRedirected)?;
        if self.upstream.came_back(&accepted.socket, accepted.peer, dialled) {
            return Err(Refusal::Loop);
        }
        let on_loopback = |port| dialled.ip().is_loopback() && dialled.port() == port;
        Ok(Some(match entrance {
            Entrance::Listen => Destination::AnyMember,
            Entrance::Alias(member) => Destination::Member(member),
            Entrance::Capture if on_loopback(capture.canary_port()) => return Ok(None),
            Entrance::Capture if on_loopback(capture.capture_port) => return Err(Refusal::NotRedirected),
            Entrance::Capture if capture.is_http_proxy(dialled) => Destination::HttpProxy(dialled),
            Entrance::Capture => self.own_listener(dialled).unwrap_or(Destination::Address(dialled)),
        }))
    }

    /// The sidecar's own listeners can be dialled through capture and through an HTTP proxy too.
    fn own_listener(&self, address: SocketAddr) -> Option<Destination> {
        if self.settings.listen.contains(&address) {
            return Some(Destination::AnyMember);
        }
        self.directory.aliases.member_at(address).map(Destination::Member)
    }
}
