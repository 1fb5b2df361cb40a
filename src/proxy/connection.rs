//! A connection's life: sniff its protocol, route it, connect, then run the relay or the gateway.

use std::sync::Arc;
use std::time::Duration;

use super::destination::{Route, Upstream};
use super::exchange::{Outcome, exchange};
use super::first_bytes::read_until;
use super::{Proxy, app_tls};
use crate::config::Mode;
use crate::net::{HostPort, Work};
use crate::protocol::{Observer, Protocol, hello_random, request_host};
use crate::relay::Link;
use crate::telemetry::Finding;
use crate::tls::ClientHello;

const TLS_HANDSHAKE: u8 = 0x16;
/// For a hello that passes through. Its SNI serves only to find other addresses, so only the bytes that have come are read.
const SNI_TIMEOUT: Duration = Duration::ZERO;

/// Takes the app to a member. `first_bytes` are those that were read from it already.
pub async fn serve(proxy: &Arc<Proxy>, app: &mut Link, route: Route<'_>, mut first_bytes: Vec<u8>) -> Outcome {
    // Where TLS is ended here, a hello that is wrong from its second byte on is still refused as one.
    let ends_tls = |bytes: &[u8]| proxy.app_server.is_some() && bytes.first() == Some(&TLS_HANDSHAKE);
    let sniff = |bytes: &[u8]| if ends_tls(bytes) { Some(Protocol::Tls) } else { Protocol::sniff(bytes) };
    let timeout = proxy.settings.first_byte_timeout;
    let protocol = match read_until(proxy, app, &mut first_bytes, timeout, sniff).await {
        Ok(protocol) => protocol,
        Err(outcome) if first_bytes.is_empty() => return outcome,
        Err(_) => Protocol::Other,
    };
    // Boxed, so that an open connection does not keep the handshake's memory.
    let connecting = Box::pin(Work::Handshakes.in_turns(connect(proxy, app, route, protocol, &mut first_bytes)));
    let Some(upstream) = connecting.await else { return Outcome::Reset };
    let observer = match (upstream.protocol, proxy.settings.mode) {
        (Protocol::Tls, _) => {
            proxy.telemetry.finding(Finding::AppUsesOwnTls, "");
            Observer::new(Protocol::Tls, false)
        }
        (_, Mode::L4) => Observer::Blind,
        (Protocol::Other, Mode::L7) => {
            proxy.telemetry.finding(Finding::UnparsedTraffic, "a connection starts with neither HTTP nor TLS");
            Observer::Blind
        }
        (protocol, Mode::L7) => Observer::new(protocol, !proxy.settings.no_rewrite),
    };
    exchange(proxy, app, upstream, first_bytes, observer).await
}

/// Reads the name that the app dialled, if it gives one this early, and connects. `None` for a failure, which has been counted.
async fn connect(
    proxy: &Proxy,
    app: &mut Link,
    route: Route<'_>,
    protocol: Protocol,
    first_bytes: &mut Vec<u8>,
) -> Option<Upstream> {
    match (protocol, &proxy.app_server) {
        (Protocol::Tls, Some(server)) => {
            Box::pin(app_tls::terminate(proxy, server, app, route, std::mem::take(first_bytes))).await
        }
        (Protocol::Tls, None) => {
            let hello = read_until(proxy, app, first_bytes, SNI_TIMEOUT, ClientHello::parse).await;
            let name = hello.ok().and_then(|hello| hello.ok()?.server_name);
            Box::pin(route.pass_through(name, hello_random(first_bytes))).await
        }
        (Protocol::Http1, _) => {
            let host = read_until(proxy, app, first_bytes, proxy.settings.first_byte_timeout, request_host)
                .await
                .unwrap_or_default();
            Box::pin(route.connect(protocol, host.as_ref().and_then(HostPort::server_name))).await
        }
        _ => Box::pin(route.connect(protocol, None)).await,
    }
}
