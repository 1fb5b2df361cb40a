//! A connection that the app made to its HTTP proxy. Requests for etcd go straight to the member;
//! the proxy is dialled only when a request for something else comes.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::time;

use super::Proxy;
use super::connection;
use super::destination::{Destination, Route};
use super::exchange::{Outcome, exchange};
use super::first_bytes::read_until;
use crate::capture::Verdict;
use crate::cluster::may_be_alias;
use crate::config::Mode;
use crate::net::HostPort;
use crate::protocol::{Http1, Observer, Protocol, ProxyLeg, ProxyRequest};
use crate::relay::Link;
use crate::telemetry::{ConnectReason, Failure, Finding, MemberLabel};

const TUNNEL_OPEN: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

pub async fn serve(proxy: &Arc<Proxy>, app: &mut Link, address: SocketAddr) -> Outcome {
    let mut bytes = Vec::new();
    loop {
        match serve_leg(proxy, app, address, bytes).await {
            Ok(Outcome::Divert(rest)) if app.flush().await.is_ok() => bytes = rest,
            Ok(outcome) | Err(outcome) => return outcome,
        }
    }
}

/// Serves requests for as long as they belong to the same upstream as the first.
async fn serve_leg(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    address: SocketAddr,
    mut bytes: Vec<u8>,
) -> Result<Outcome, Outcome> {
    let request = read_until(proxy, app, &mut bytes, proxy.settings.first_byte_timeout, |bytes| {
        ProxyRequest::parse(bytes).transpose()
    })
    .await?;
    let request = request.map_err(|problem| {
        proxy.telemetry.finding(Finding::UnparsedTraffic, problem.0);
        Outcome::Reset
    })?;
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
        route.dial().await.ok_or(Outcome::Reset)?;
        app.write(TUNNEL_OPEN).await.map_err(|_| Outcome::Reset)?;
        return Ok(connection::serve(proxy, app, route, bytes.split_off(request.head_length)).await);
    }
    let upstream = Box::pin(route.connect(Protocol::Http1, None)).await.ok_or(Outcome::Reset)?;
    let rewrite = direct && proxy.settings.mode == Mode::L7 && !proxy.settings.no_rewrite;
    let observer = Observer::Http1(Box::new(Http1::new(rewrite, Some(ProxyLeg { etcd_ports, target, direct }))));
    Ok(exchange(proxy, app, upstream, bytes, observer).await)
}

/// `None` if the target is not etcd after all. One on an etcd port that does not resolve is reset:
/// the proxy might know the name, and would be sent the request in plaintext.
async fn etcd_destination(proxy: &Proxy, target: &HostPort) -> Result<Option<Destination>, Outcome> {
    let capture = &proxy.settings.capture;
    let resolving = proxy.discovery.connector.dns.addresses_to_dial(target);
    let mut addresses = time::timeout(proxy.settings.connect_timeout, resolving).await.unwrap_or_default();
    if let Some(own) = addresses.iter().find(|address| proxy.listens_at(**address)) {
        return Ok(Some(Destination::Listener(*own)));
    }
    // An alias that has been withdrawn was handed out for etcd's requests all the same.
    if addresses.iter().copied().any(may_be_alias) {
        return Err(Outcome::Reset);
    }
    if !capture.etcd_ports.contains(&target.port) {
        return Ok(None);
    }
    if addresses.is_empty() {
        let failure = Failure::connect(ConnectReason::Dns, "the app asked its HTTP proxy for it");
        proxy.telemetry.failure(&MemberLabel::Address(target.to_string()), &target.to_string(), &failure);
        return Err(Outcome::Reset);
    }
    addresses.retain(|address| proxy.policy.classify(*address) == Verdict::Etcd);
    Ok((!addresses.is_empty()).then(|| Destination::Host(target.host.clone(), addresses)))
}
