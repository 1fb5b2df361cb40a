//! A connection's life: sniff, route, connect, relay, close.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::time;

use super::capacity::Slot;
use super::meter::Meter;
use super::route::{Connected, Destination, Route};
use super::{Proxy, http_proxy};
use crate::config::Mode;
use crate::net::reset_on_close;
use crate::protocol::{Observer, Protocol, Side};
use crate::relay::{Ending, Link, relay};
use crate::telemetry::{Finding, Refusal};
use crate::upstream::dismissed;

/// Enough for most first requests, and little enough that a large payload is still spliced.
const FIRST_READ: usize = 2048;

/// How the app's connection goes on after an upstream is done with it.
pub enum Outcome {
    Close,
    /// The sidecar never answers for a member: a reset is what makes an app fail over.
    Reset,
    /// These bytes start a proxy request for another upstream.
    Divert(Vec<u8>),
}

pub async fn serve(proxy: Arc<Proxy>, socket: TcpStream, destination: Destination, slot: Slot) {
    let mut app = Link::plain(socket);
    let outcome = match destination {
        Destination::HttpProxy(address) => Box::pin(http_proxy::serve(&proxy, &mut app, address)).await,
        destination => serve_member(&proxy, &mut app, Route::new(&proxy, destination), Vec::new()).await,
    };
    if !matches!(outcome, Outcome::Close) {
        reset_on_close(app.socket());
    }
    drop((app, slot));
}

/// Takes the app to a member. `first_bytes` are those that were read from it already.
pub async fn serve_member(proxy: &Arc<Proxy>, app: &mut Link, route: Route<'_>, mut first_bytes: Vec<u8>) -> Outcome {
    let protocol = match read_until(proxy, app, &mut first_bytes, Protocol::sniff).await {
        Ok(protocol) => protocol,
        Err(outcome) if first_bytes.is_empty() => return outcome,
        Err(_) => Protocol::Other,
    };
    // Boxed, so that an open connection does not keep the handshake's memory.
    let Some(member) = Box::pin(route.connect(protocol)).await else { return Outcome::Reset };
    let observer = match (protocol, proxy.settings.mode) {
        (Protocol::Tls, _) => {
            proxy.telemetry.finding(Finding::AppUsesOwnTls, "");
            Observer::Blind
        }
        (_, Mode::L4) => Observer::Blind,
        (Protocol::Other, Mode::L7) => {
            proxy.telemetry.finding(Finding::UnparsedTraffic, "a connection starts with neither HTTP nor TLS");
            Observer::Blind
        }
        (_, Mode::L7) => Observer::new(protocol, !proxy.settings.no_rewrite),
    };
    let meter = Meter::for_member(proxy, &member, protocol);
    exchange(proxy, app, member, first_bytes, observer, meter).await
}

/// Relays, and counts whatever ended it.
pub async fn exchange(
    proxy: &Proxy,
    app: &mut Link,
    mut member: Connected,
    first_bytes: Vec<u8>,
    observer: Observer,
    mut meter: Meter,
) -> Outcome {
    let ending = relay(app, &mut member.link, first_bytes, observer, &mut meter).await;
    meter.finish();
    let failure = match ending {
        Ending::Closed => return Outcome::Close,
        Ending::Diverted(bytes) => return Outcome::Divert(bytes),
        Ending::Dismissed => Some(dismissed()),
        Ending::Failed(Side::Member, fault) => proxy.upstream.explain(&fault),
        Ending::Failed(Side::App, _) => None,
        Ending::Malformed(problem) => {
            proxy.telemetry.finding(Finding::UnparsedTraffic, problem.0);
            None
        }
    };
    if let Some(failure) = failure {
        proxy.telemetry.failure(&proxy.directory.label_at(member.address), &member.address.to_string(), &failure);
    }
    reset_on_close(member.link.socket());
    Outcome::Reset
}

/// Reads from the app until `decide` can, for `--first-byte-timeout` at most.
pub async fn read_until<T>(
    proxy: &Proxy,
    app: &Link,
    bytes: &mut Vec<u8>,
    decide: impl Fn(&[u8]) -> Option<T>,
) -> Result<T, Outcome> {
    let reading = async {
        loop {
            if let Some(decision) = decide(bytes) {
                return Ok(decision);
            }
            app.socket().readable().await.map_err(|_| Outcome::Reset)?;
            bytes.reserve(FIRST_READ);
            match app.socket().try_read_buf(bytes) {
                Ok(0) => return Err(Outcome::Close),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(Outcome::Reset),
                _ => {}
            }
        }
    };
    let read = time::timeout(proxy.settings.first_byte_timeout, reading).await;
    read.unwrap_or_else(|_| {
        if bytes.is_empty() {
            proxy.telemetry.refused(Refusal::FirstByteTimeout);
        }
        Err(Outcome::Reset)
    })
}
