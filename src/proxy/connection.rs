//! A connection's life: sniff, route, connect, relay.

use std::io;
use std::sync::Arc;

use tokio::time;

use super::Proxy;
use super::destination::Route;
use super::exchange::{Outcome, exchange};
use crate::config::Mode;
use crate::protocol::{Observer, Protocol, hello_random};
use crate::relay::Link;
use crate::telemetry::{Finding, Refusal};

/// Enough for most first requests, and little enough that a large payload is still spliced.
const FIRST_READ: usize = 2048;

/// Takes the app to a member. `first_bytes` are those that were read from it already.
pub async fn serve(proxy: &Arc<Proxy>, app: &mut Link, route: Route<'_>, mut first_bytes: Vec<u8>) -> Outcome {
    let protocol = match read_until(proxy, app, &mut first_bytes, Protocol::sniff).await {
        Ok(protocol) => protocol,
        Err(outcome) if first_bytes.is_empty() => return outcome,
        Err(_) => Protocol::Other,
    };
    // Boxed, so that an open connection does not keep the handshake's memory.
    let upstream = match protocol {
        Protocol::Tls => Box::pin(route.pass_through(hello_random(&first_bytes))).await,
        _ => Box::pin(route.connect(protocol)).await,
    };
    let Some(upstream) = upstream else { return Outcome::Reset };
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
    exchange(proxy, app, upstream, first_bytes, observer).await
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
