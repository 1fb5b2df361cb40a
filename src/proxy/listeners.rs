//! Accepts connections, and tells where each is going.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::net::TcpStream;
use tokio::sync::mpsc;

use super::capacity::Slot;
use super::connection::Outcome;
use super::destination::{Destination, Route};
use super::setback::Setback;
use super::{Proxy, alias_access, connection, http_proxy, memory};
use crate::capture::{Verdict, app_path, app_socket, canary, original_destination};
use crate::config::RunSettings;
use crate::net::{Accepted, BoundSocket, Ends, Listener, Served, canonical, loopbacks, own_addresses, reset_on_close};
use crate::relay::Link;
use crate::routing::NewAlias;
use crate::telemetry::{Finding, Refusal, Setting};

pub struct Listeners(Vec<(BoundSocket, Kind)>);

#[derive(Clone, Copy)]
enum Kind {
    /// At this loopback address.
    Capture(SocketAddr),
    /// `--listen` or an alias, at this address.
    Own(SocketAddr),
}

struct Admitted {
    destination: Destination,
    slot: Slot,
    served: Served,
}

impl Listeners {
    pub fn bind(settings: &RunSettings) -> Result<Self, Box<dyn Error>> {
        let mut listeners = Vec::new();
        if !settings.no_capture {
            // With no listener, apps are refused at once. With one, they would hang.
            app_path::check_syn_cookies()?;
            for ip in loopbacks(&own_addresses()?) {
                let address = SocketAddr::new(ip, settings.capture.capture_port);
                let socket = BoundSocket::bind(address, Setting::CapturePort.name())?;
                socket.save_syns();
                listeners.push((socket, Kind::Capture(address)));
            }
        }
        for address in &settings.listen {
            listeners.push((BoundSocket::bind(*address, Setting::Listen.name())?, Kind::Own(*address)));
        }
        Ok(Self(listeners))
    }

    /// Accepts connections in the background, on these listeners and on each alias as it is made.
    pub fn start(self, proxy: &Arc<Proxy>, aliases: mpsc::UnboundedReceiver<NewAlias>) -> io::Result<()> {
        let health = &proxy.telemetry.health;
        for (socket, kind) in self.0 {
            health.spawn("listener", accept(proxy.clone(), socket.into_listener()?, kind));
        }
        health.spawn("aliases", serve_aliases(proxy.clone(), aliases));
        health.spawn("memory", memory::shrink_after_bursts(proxy.clone()));
        Ok(())
    }
}

async fn serve_aliases(proxy: Arc<Proxy>, mut aliases: mpsc::UnboundedReceiver<NewAlias>) {
    while let Some(NewAlias { listener, address, withdrawn }) = aliases.recv().await {
        let accepting = withdrawn.run_until_cancelled_owned(accept(proxy.clone(), listener, Kind::Own(address)));
        proxy.telemetry.health.spawn("alias", async { _ = accepting.await });
    }
}

async fn accept(proxy: Arc<Proxy>, mut listener: Listener, kind: Kind) {
    loop {
        let accepted = listener.accept().await;
        match admit(&proxy, &accepted, kind) {
            Ok(Some(admitted)) => _ = tokio::spawn(serve(proxy.clone(), accepted.socket, admitted)),
            // A new socket's buffer always has room for this.
            Ok(None) => _ = socket2::SockRef::from(&accepted.socket).send(canary::REPLY),
            Err(refusal) => {
                proxy.telemetry.refused(refusal, None);
                reset_on_close(&accepted.socket);
            }
        }
    }
}

/// `None` for a canary.
fn admit(proxy: &Proxy, accepted: &Accepted, kind: Kind) -> Result<Option<Admitted>, Refusal> {
    let capture = &proxy.settings.capture;
    let local = match kind {
        Kind::Capture(address) => address,
        Kind::Own(_) => canonical(accepted.socket.local_addr().map_err(|_| Refusal::NotRedirected)?),
    };
    let dialled = original_destination(&accepted.socket).map_err(|_| Refusal::NotRedirected)?;
    if proxy.membership.connector.dialer.is_loop(&accepted.socket, accepted.peer, dialled) {
        return Err(Refusal::Loop);
    }
    let on_loopback = |port| dialled.ip().is_loopback() && dialled.port() == port;
    let destination = match kind {
        Kind::Own(address) => Destination::Listener(address),
        Kind::Capture(_) if on_loopback(capture.canary_port()) => return Ok(None),
        Kind::Capture(_) if app_path::NOWHERE.contains(&dialled.ip()) => return Ok(None),
        Kind::Capture(_) if on_loopback(capture.capture_port) => return Err(Refusal::NotRedirected),
        Kind::Capture(_) if proxy.capture_policy.classify(dialled) == Verdict::HttpProxy => {
            Destination::HttpProxy(dialled)
        }
        Kind::Capture(_) if dialled.ip().is_loopback() && proxy.listens_at(dialled) => Destination::Listener(dialled),
        Kind::Capture(_) => Destination::Address(dialled),
    };
    if accepted.on_spare {
        return Err(Refusal::FileDescriptors);
    }
    let slot = proxy.capacity.take()?;
    let source_port = app_socket::take_source_port(&accepted.socket);
    let served = Ends { local, peer: accepted.peer, dialled, source_port }.serve();
    Ok(Some(Admitted { destination, slot, served }))
}

async fn serve(proxy: Arc<Proxy>, socket: TcpStream, admitted: Admitted) {
    let Admitted { destination, slot, served } = admitted;
    if proxy.membership.connector.dialer.source_ports.note_connection(Instant::now()) {
        proxy.telemetry.finding(Finding::ConnectionChurn, "");
    }
    let mut app = Link::plain(socket);
    let is_closed = match dispatch(&proxy, &mut app, destination).await {
        Ok(outcome) => matches!(outcome, Outcome::Close),
        Err(setback) => {
            proxy.count(&setback);
            matches!(setback, Setback::AppClosed)
        }
    };
    if !is_closed {
        reset_on_close(app.socket());
    }
    drop((served, app, slot));
}

async fn dispatch(proxy: &Arc<Proxy>, app: &mut Link, destination: Destination) -> Result<Outcome, Setback> {
    match destination {
        Destination::HttpProxy(address) => return Box::pin(http_proxy::serve(proxy, app, address)).await,
        Destination::Listener(_) => Box::pin(alias_access::check(proxy, app.socket())).await?,
        Destination::Address(_) | Destination::Host(..) => {}
    }
    connection::serve(proxy, app, Route::new(proxy, destination), Vec::new()).await
}
