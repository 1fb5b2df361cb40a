//! A connection's life: sniff its protocol, connect to a member, plan, then run the relay or the gateway.

use std::sync::Arc;
use std::time::Duration;

use super::destination::Route;
use super::first_bytes::{await_next_request, read_until};
use super::plan::{Plan, Scrutiny};
use super::setback::Setback;
use super::supervisor::Supervisor;
use super::upstream::{Peer, Upstream};
use super::{Proxy, app_tls, http2, translated};
use crate::capture::app_socket;
use crate::config::Mode;
use crate::etcd::Api;
use crate::gateway::Opening;
use crate::net::{HostPort, Work};
use crate::protocol::{Greeting, Http1, Observer, Protocol, ProxyLeg, Sides, hello_random, request_host};
use crate::relay::{Link, Relay};
use crate::routing::UnnamedClient;
use crate::telemetry::{Finding, Refusal};
use crate::tls::ClientHello;

const TLS_HANDSHAKE: u8 = 0x16;
/// A client sends its SETTINGS with its preface, or in its next write.
const GREETING_TIMEOUT: Duration = Duration::from_millis(100);
/// For a hello that passes through. Its SNI serves only to find other addresses, so only the bytes that have come are read.
const SNI_TIMEOUT: Duration = Duration::ZERO;

/// How the app's connection goes on after an upstream is done with it.
pub enum Outcome {
    Close,
    /// The sidecar never answers for a member: a reset is what makes an app fail over.
    Reset,
    /// The next request needs another upstream. These bytes are what has come of it.
    Divert(Vec<u8>),
}

/// Takes the app to a member. `first_bytes` are those that were read from it already.
pub async fn serve(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    mut route: Route<'_>,
    mut first_bytes: Vec<u8>,
) -> Result<Outcome, Setback> {
    let destination = route.destination().clone();
    loop {
        match serve_on_one_upstream(proxy, app, route, first_bytes).await? {
            Outcome::Divert(rest) if app.flush().await.is_ok() => {
                first_bytes = Box::pin(await_next_request(app, rest)).await?
            }
            Outcome::Divert(_) => return Ok(Outcome::Reset),
            outcome => return Ok(outcome),
        }
        route = Route::new(proxy, destination.clone());
    }
}

async fn serve_on_one_upstream(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    route: Route<'_>,
    mut first_bytes: Vec<u8>,
) -> Result<Outcome, Setback> {
    // Where TLS is ended here, a hello that is wrong from its second byte on is still refused as one.
    let ends_tls = |bytes: &[u8]| proxy.app_server.is_some() && bytes.first() == Some(&TLS_HANDSHAKE);
    let sniff = |bytes: &[u8]| if ends_tls(bytes) { Some(Protocol::Tls) } else { Protocol::sniff(bytes) };
    let protocol = match read_until(app, &mut first_bytes, proxy.settings.first_byte_timeout, sniff).await {
        Ok(protocol) => protocol,
        Err(setback) if first_bytes.is_empty() => return Err(setback),
        Err(_) => Protocol::Other,
    };
    let mut client = UnnamedClient { greeting: Greeting::default(), dialled: route.first_address() };
    if protocol == Protocol::Http2 {
        client.greeting = read_until(app, &mut first_bytes, GREETING_TIMEOUT, Greeting::of).await.unwrap_or_default();
    }
    if protocol == Protocol::Http2 || ends_tls(&first_bytes) {
        proxy.steering.park(client, app, protocol).await?;
    }
    if protocol == Protocol::Http2 && route.captured_address().is_some() {
        return http2::serve_captured(proxy, app, route, client, first_bytes).await;
    }
    // Boxed, so that an open connection does not keep the handshake's memory.
    let upstream = Box::pin(Work::Handshakes.in_turns(connect(proxy, app, route, protocol, &mut first_bytes))).await?;
    match upstream.protocol {
        Protocol::Http2 => return http2::serve(proxy, app, upstream, client, first_bytes).await,
        Protocol::Tls => proxy.telemetry.finding(Finding::AppUsesOwnTls, ""),
        Protocol::Other if proxy.settings.mode == Mode::L7 => {
            proxy.telemetry.finding(Finding::UnparsedTraffic, "a connection starts with neither HTTP nor TLS");
        }
        Protocol::Http1 | Protocol::Other => {}
    }
    exchange(proxy, app, upstream, first_bytes, None).await
}

/// Plans and serves a connection that is not HTTP/2. With a `leg`, the app takes the sidecar for its HTTP proxy.
pub async fn exchange(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    upstream: Upstream,
    mut first_bytes: Vec<u8>,
    leg: Option<ProxyLeg>,
) -> Result<Outcome, Setback> {
    let plan = Box::pin(plan(proxy, app, &upstream, &mut first_bytes)).await;
    let protocol = upstream.protocol;
    let is_for_etcd = !matches!(upstream.peer, Peer::HttpProxy);
    // Drop the request of an app that has given up: it may since have written a newer value through another member.
    let starts_with_request = protocol == Protocol::Http1 || protocol == Protocol::Other && is_for_etcd;
    if starts_with_request && !first_bytes.is_empty() && app_socket::has_left(app.socket()) {
        return Err(Setback::refused(Refusal::AppLeft, upstream.connected.address));
    }
    let (mut supervisor, mut recorder) = Supervisor::start(proxy, app, &upstream, plan)?;
    let Upstream { mut connected, peer, .. } = upstream;
    let outcome = match (plan, peer) {
        (Plan::Gateway, Peer::Member(member)) => {
            let unused = member.speaks_http2_for_gateway.then_some(connected);
            let opening = Opening::Http1(first_bytes, leg);
            Box::pin(translated::serve(&mut supervisor, &mut recorder, app, opening, *member, unused)).await
        }
        (_, peer) => {
            let _hello_mark = peer.into_hello_mark();
            let observer = observer(proxy, protocol, leg);
            let links = Sides { app, member: &mut connected.link };
            let mut relay = Relay::new(links, first_bytes, observer, &mut recorder);
            supervisor.follow_plan(plan, &mut relay);
            let ending = supervisor.run_to_end(&mut relay).await;
            supervisor.conclude_relay(ending, &connected, &mut recorder)
        }
    };
    supervisor.finish(recorder);
    outcome
}

pub fn observer(proxy: &Proxy, protocol: Protocol, leg: Option<ProxyLeg>) -> Observer {
    let rewrites = proxy.settings.mode == Mode::L7 && !proxy.settings.no_rewrite;
    match (leg, protocol, proxy.settings.mode) {
        // Requests to a proxy are parsed in any mode, since each must be routed.
        (Some(leg), ..) => Observer::Http1(Box::new(Http1::new(rewrites && leg.direct, Some(leg)))),
        (None, Protocol::Tls, _) | (None, _, Mode::L7) => Observer::new(protocol, rewrites),
        (None, _, Mode::L4) => Observer::Blind,
    }
}

async fn plan(proxy: &Proxy, app: &mut Link, upstream: &Upstream, first_bytes: &mut Vec<u8>) -> Plan {
    match (&upstream.peer, upstream.protocol) {
        (Peer::HttpProxy, _) => Plan::Relay(Scrutiny::None),
        (Peer::Member(member), _) if member.speaks_http2_for_gateway => Plan::Gateway,
        (Peer::Member(member), Protocol::Http1) => {
            let (protocol, api) = proxy.first_http1_request(app, first_bytes).await;
            proxy.plan(protocol, api, Some(&member.dialer)).await
        }
        (_, protocol) => proxy.plan(protocol, Api::Http, None).await,
    }
}

/// Reads the name that the app dialled, if it gives one this early, and connects.
async fn connect(
    proxy: &Proxy,
    app: &mut Link,
    route: Route<'_>,
    protocol: Protocol,
    first_bytes: &mut Vec<u8>,
) -> Result<Upstream, Setback> {
    match (protocol, &proxy.app_server) {
        (Protocol::Tls, Some(server)) => {
            Box::pin(app_tls::terminate(proxy, server, app, route, std::mem::take(first_bytes))).await
        }
        (Protocol::Tls, None) => {
            let hello = read_until(app, first_bytes, SNI_TIMEOUT, ClientHello::parse).await;
            let name = hello.ok().and_then(|hello| hello.ok()?.server_name);
            Box::pin(route.pass_through(name, hello_random(first_bytes))).await
        }
        (Protocol::Http1, _) => {
            let timeout = proxy.settings.first_byte_timeout;
            let host = read_until(app, first_bytes, timeout, request_host).await.unwrap_or_default();
            Box::pin(route.connect(protocol, host.as_ref().and_then(HostPort::server_name))).await
        }
        (Protocol::Http2 | Protocol::Other, _) => Box::pin(route.connect(protocol, None)).await,
    }
}
