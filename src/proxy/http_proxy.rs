//! A connection that the app made to its HTTP proxy. Requests for etcd go straight to the member;
//! the proxy is dialled only when a request for something else comes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time;

use super::connection::{Outcome, exchange};
use super::destination::{Destination, Route};
use super::first_bytes::{await_next_request, read_until};
use super::setback::Setback;
use super::{Proxy, connection};
use crate::capture::Verdict;
use crate::net::{Age, HostPort, ProxyAddress};
use crate::protocol::{Protocol, ProxyLeg, ProxyRequest};
use crate::relay::Link;
use crate::routing::may_be_alias;
use crate::telemetry::{ConnectReason, Failure, Finding, MemberLabel};

/// If DNS does not answer in this time, a connection is classified by its first bytes.
const DNS_TIMEOUT: Duration = Duration::from_millis(500);
const TUNNEL_OPEN: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

pub async fn serve(proxy: &Arc<Proxy>, app: &mut Link, address: SocketAddr) -> Result<Outcome, Setback> {
    let mut bytes = Vec::new();
    if !is_known_proxy(proxy, address).await
        && let Some(outcome) = serve_other_host(proxy, app, address, &mut bytes).await?
    {
        return Ok(outcome);
    }
    loop {
        match serve_leg(proxy, app, address, bytes).await? {
            Outcome::Divert(rest) if app.flush().await.is_ok() => {
                bytes = Box::pin(await_next_request(app, rest)).await?
            }
            outcome => return Ok(outcome),
        }
    }
}

/// A proxy that has a name is captured by its port on every address, since it may move.
async fn is_known_proxy(proxy: &Proxy, address: SocketAddr) -> bool {
    let resolve = async |ProxyAddress(named): &ProxyAddress| {
        time::timeout(DNS_TIMEOUT, proxy.membership.connector.dns.addresses(named, Age::Recent))
            .await
            .unwrap_or_default()
    };
    join_all(proxy.settings.capture.http_proxy.iter().map(resolve).collect::<Vec<_>>())
        .await
        .concat()
        .contains(&address)
}

/// Relays a connection to another host on that port as it is, whoever speaks first. `None` if it starts with a
/// proxy request after all: the app's DNS answer may be older or newer than the sidecar's.
async fn serve_other_host(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    address: SocketAddr,
    bytes: &mut Vec<u8>,
) -> Result<Option<Outcome>, Setback> {
    let mut route = Route::new(proxy, Destination::HttpProxy(address));
    route.dial().await?;
    let is_proxy_request = tokio::select! {
        biased;
        read = read_until(app, bytes, Duration::MAX, ProxyRequest::starts) => matches!(read, Ok(true)),
        () = route.server_speaks() => false,
    };
    if is_proxy_request {
        return Ok(None);
    }
    let upstream = route.connect(Protocol::Other, None).await?;
    exchange(proxy, app, upstream, std::mem::take(bytes), None).await.map(Some)
}

/// Serves requests for as long as they belong to the same upstream as the first.
async fn serve_leg(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    address: SocketAddr,
    mut bytes: Vec<u8>,
) -> Result<Outcome, Setback> {
    let request =
        read_until(app, &mut bytes, proxy.settings.first_byte_timeout, |bytes| ProxyRequest::parse(bytes).transpose())
            .await?;
    let request = request.map_err(Setback::Unparsed)?;
    let etcd_ports = proxy.settings.capture.etcd_ports.clone();
    let target = request.target.filter(|target| ProxyLeg::may_be_etcd(target, &etcd_ports));
    let etcd = match &target {
        Some(target) => etcd_destination(proxy, target).await?,
        None => None,
    };
    let direct = etcd.is_some();
    let mut route = Route::new(proxy, etcd.unwrap_or(Destination::HttpProxy(address)));
    if direct {
        proxy.telemetry.finding(Finding::EtcdViaHttpProxy, "");
    }
    if direct && request.connect {
        route.dial().await?;
        app.write(TUNNEL_OPEN).await.map_err(|_| Setback::Harmless)?;
        return connection::serve(proxy, app, route, bytes.split_off(request.head_length)).await;
    }
    let upstream = Box::pin(route.connect(Protocol::Http1, None)).await?;
    exchange(proxy, app, upstream, bytes, Some(ProxyLeg { etcd_ports, target, direct })).await
}

/// `None` if the target is not etcd after all. One on an etcd port that does not resolve is reset:
/// the proxy might know the name, and would be sent the request in plaintext.
async fn etcd_destination(proxy: &Proxy, target: &HostPort) -> Result<Option<Destination>, Setback> {
    let capture = &proxy.settings.capture;
    let resolving = proxy.membership.connector.dns.addresses_to_dial(target);
    let mut addresses = time::timeout(proxy.settings.connect_timeout, resolving).await.unwrap_or_default();
    if let Some(own) = addresses.iter().find(|address| proxy.listens_at(**address)) {
        return Ok(Some(Destination::Listener(*own)));
    }
    // An alias that has been withdrawn was handed out for etcd's requests all the same.
    if addresses.iter().copied().any(may_be_alias) {
        return Err(Setback::Harmless);
    }
    if !capture.etcd_ports.contains(&target.port) {
        return Ok(None);
    }
    if addresses.is_empty() {
        let failure = Failure::connect(ConnectReason::Dns, "the app asked its HTTP proxy for it");
        return Err(Setback::FailedAs(MemberLabel::Address(target.to_string()), target.to_string(), failure.into()));
    }
    addresses.retain(|address| proxy.capture_policy.classify(*address) == Verdict::Etcd);
    Ok((!addresses.is_empty()).then(|| Destination::Host(target.host.clone(), addresses)))
}
