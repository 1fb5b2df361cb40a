//! Whether an app's connection gets through to the sidecar. The other canaries go from loopback to loopback, so they miss
//! most of what a firewall does. This one starts as an app's does: from the pod's address, towards etcd's port elsewhere.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::num::NonZeroU32;

use socket2::{Domain, Socket, Type};
use tokio::net::TcpSocket;

use super::canary;
use crate::config::CaptureSettings;
use crate::net::interface_indexes;
use crate::telemetry::Setting;

/// No host has these addresses: they are IPv4's dummy address, and one of IPv6's discard prefix. The rules redirect or
/// refuse what is sent to them, so it never leaves the pod.
pub const NOWHERE: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 0, 8)), IpAddr::V6(Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 1))];

#[derive(Debug, thiserror::Error)]
pub enum Blocked {
    /// The reply that carries a cookie belongs to no socket, so the rules cannot tell that it is the sidecar's.
    #[error(
        "net.ipv4.tcp_syncookies is 2, so the rules cannot check who accepts a captured connection: set it to 1, or use {}",
        Setting::NoCapture
    )]
    SynCookies,
    #[error(
        "a connection for port {etcd_port} did not reach the sidecar ({problem}); the rules send it from the pod's address to {redirected}"
    )]
    Firewall { etcd_port: u16, redirected: SocketAddr, problem: String },
}

/// The port at which [`NOWHERE`] is captured.
pub fn port(settings: &CaptureSettings) -> Option<u16> {
    settings.etcd_ports.iter().copied().min()
}

pub fn check_syn_cookies() -> Result<(), Blocked> {
    match std::fs::read_to_string("/proc/sys/net/ipv4/tcp_syncookies") {
        Ok(setting) if setting.trim() == "2" => Err(Blocked::SynCookies),
        _ => Ok(()),
    }
}

/// `settings` must be those of the rules. It also passes if there is no way to tell.
pub async fn check(settings: &CaptureSettings) -> Result<(), Blocked> {
    check_syn_cookies()?;
    let Some(etcd_port) = port(settings) else { return Ok(()) };
    if canary::probe(canary::NOWHERE_IS_CAPTURED, settings.canary_port()).await != Ok(true) {
        return Ok(());
    }
    let Ok(Some((socket, ip))) = tokio::task::spawn_blocking(move || socket_with_route(etcd_port)).await else {
        return Ok(());
    };
    let socket = TcpSocket::from_std_stream(socket.into());
    let destination = SocketAddr::new(ip, etcd_port);
    let problem = match canary::hear(destination, socket.connect(destination)).await {
        Ok(true) => return Ok(()),
        Ok(false) => "it was refused".to_owned(),
        Err(missed) => missed.problem,
    };
    let loopback: IpAddr = if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    Err(Blocked::Firewall { etcd_port, redirected: SocketAddr::new(loopback, settings.capture_port), problem })
}

/// A socket, and the address in [`NOWHERE`] that it can dial. Only one family is tried, since a firewall may well shut
/// out one that the app does not use.
fn socket_with_route(port: u16) -> Option<(Socket, IpAddr)> {
    let [v4, v6] = NOWHERE;
    let open = |domain, interface| open(domain, Type::STREAM.nonblocking(), interface).ok();
    if source_towards(SocketAddr::new(v4, port), None).is_ok() {
        return Some((open(Domain::IPV4, None)?, v4));
    }
    if source_towards(SocketAddr::new(v6, port), None).is_ok() {
        return Some((open(Domain::IPV6, None)?, v6));
    }
    // There is no default route. An IPv4 socket that is bound to an interface needs none, only `init`'s to loopback.
    for interface in interface_indexes().ok()?.into_iter().map(NonZeroU32::new) {
        let source = |ip| source_towards(SocketAddr::new(ip, port), interface);
        let has_address = source(v4).is_ok_and(|source| !source.is_loopback() && !source.is_unspecified());
        if has_address && source(Ipv4Addr::LOCALHOST.into()).is_ok_and(|source| source.is_loopback()) {
            return Some((open(Domain::IPV4, interface)?, v4));
        }
    }
    None
}

/// Looks up a route. Connecting a UDP socket sends nothing.
fn source_towards(destination: SocketAddr, interface: Option<NonZeroU32>) -> io::Result<IpAddr> {
    let socket = UdpSocket::from(open(Domain::for_address(destination), Type::DGRAM, interface)?);
    socket.connect(destination)?;
    Ok(socket.local_addr()?.ip())
}

fn open(domain: Domain, kind: Type, interface: Option<NonZeroU32>) -> io::Result<Socket> {
    let socket = Socket::new(domain, kind, None)?;
    if interface.is_some() {
        socket.bind_device_by_index_v4(interface)?;
    }
    Ok(socket)
}
