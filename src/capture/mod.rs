//! The rules that hand connections to the sidecar, and where those were going.

mod install;
mod iptables;
mod rules;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time;

use crate::config::CaptureSettings;
use crate::net::canonical;
pub use install::{dry_run, install, remove};

/// What the sidecar says to a connection that came through the canary rule.
pub const CANARY_REPLY: &[u8] = b"etcd-sidecar\n";
const CANARY_TIMEOUT: Duration = Duration::from_secs(1);

/// The address that the app dialled, or the socket's own if nothing redirected it.
pub fn original_destination(socket: &TcpStream) -> io::Result<SocketAddr> {
    let local = canonical(socket.local_addr()?);
    let socket = SockRef::from(socket);
    let original = if local.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
    Ok(original.ok().and_then(|address| address.as_socket()).map_or(local, canonical))
}

/// The loopback address of each family that the pod has, which is where REDIRECT delivers.
pub fn loopbacks() -> Vec<IpAddr> {
    let has_ipv6 = own_addresses().contains(&Ipv6Addr::LOCALHOST.into());
    [Ipv4Addr::LOCALHOST.into()].into_iter().chain(has_ipv6.then_some(Ipv6Addr::LOCALHOST.into())).collect()
}

pub fn own_addresses() -> Vec<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    interfaces
        .filter_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
            v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
        })
        .collect()
}

/// Shows, with no privilege, that the rules are in place and lead to a sidecar.
pub async fn probe_canary(settings: &CaptureSettings) -> Result<(), String> {
    for ip in loopbacks() {
        probe(SocketAddr::new(ip, settings.canary_port())).await?;
    }
    Ok(())
}

/// Whether the rules that lead to the sidecar were made from these flags.
pub async fn rules_match(settings: &CaptureSettings) -> bool {
    probe((settings.fingerprint(), settings.canary_port()).into()).await.is_ok()
}

/// Whether the rules are in place while no sidecar listens. Both that and having no rules make the
/// canary refuse, so this listens there itself: only a rule can then keep a connection away.
pub async fn rules_lead_nowhere(settings: &CaptureSettings) -> bool {
    let canary = (Ipv4Addr::LOCALHOST, settings.canary_port());
    let Ok(_listener) = TcpListener::bind(canary).await else { return false };
    let connected = time::timeout(CANARY_TIMEOUT, TcpStream::connect(canary)).await;
    matches!(connected, Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Why the rules leave a destination alone, if they do.
pub fn why_not_captured(settings: &CaptureSettings, address: SocketAddr) -> Option<&'static str> {
    let ip = address.ip();
    if !settings.etcd_ports.contains(&address.port()) {
        return Some("its port is not in --etcd-ports");
    }
    if !settings.covers(ip) {
        return Some("--include-cidrs or --exclude-cidrs leaves it out");
    }
    let local = ip.is_loopback() || own_addresses().contains(&ip);
    (local && !settings.capture_local).then_some("it is the pod's own, and --capture-local is not set")
}

async fn probe(canary: SocketAddr) -> Result<(), String> {
    let probe = async {
        let mut reply = [0; CANARY_REPLY.len()];
        TcpStream::connect(canary).await?.read_exact(&mut reply).await?;
        io::Result::Ok(reply == CANARY_REPLY)
    };
    let problem = match time::timeout(CANARY_TIMEOUT, probe).await {
        Ok(Ok(true)) => return Ok(()),
        Ok(Ok(false)) => "another program answered".to_owned(),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "no answer".to_owned(),
    };
    Err(format!("the canary at {canary} did not reach the sidecar ({problem})"))
}
