//! Canaries: connections that test the rules without privilege. Each goes to a loopback address at the port below
//! `--capture-port`, where nothing listens, so it reaches the sidecar only if a rule redirects it. `init` adds or omits
//! the rule for each address to signal one fact about its flags.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time;

use crate::config::loopback_for;

/// What the sidecar says to a connection that came through a canary's rule.
pub const REPLY: &[u8] = b"etcd-sidecar\n";
/// Captured only for the uids whose etcd traffic is.
pub const UID_IS_CAPTURED: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
/// Captured only if some uid besides the sidecar's is left out.
pub const SOME_UIDS_ARE_EXEMPT: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 3);

/// Captured only if `--capture-uids` is given.
pub const ONLY_LISTED_UIDS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 4);
/// Captured only if the rules also capture [`super::app_path::NOWHERE`]. Without that, it must not be dialled.
pub const NOWHERE_IS_CAPTURED: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 5);

const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the canary at {canary} did not reach the sidecar ({problem})")]
pub struct Missed {
    pub(super) canary: SocketAddr,
    pub(super) problem: String,
}

/// Captured only if the uid is in `--capture-uids`, or without that flag, in `--exempt-uids`.
pub fn of_listed_uid(uid: u32) -> Ipv4Addr {
    loopback_for([format!("uid {uid}")])
}

/// Whether the canary reaches the sidecar. An error means that the result is inconclusive.
pub async fn probe(ip: impl Into<IpAddr>, port: u16) -> Result<bool, Missed> {
    let canary = SocketAddr::new(ip.into(), port);
    hear(canary, TcpStream::connect(canary)).await
}

/// As [`probe`], for a connection that the caller makes.
pub(super) async fn hear(
    canary: SocketAddr,
    connect: impl Future<Output = io::Result<TcpStream>>,
) -> Result<bool, Missed> {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, UnexpectedEof};
    let probe = async {
        let mut reply = [0; REPLY.len()];
        connect.await?.read_exact(&mut reply).await?;
        io::Result::Ok(reply == REPLY)
    };
    let problem = match time::timeout(TIMEOUT, probe).await {
        Ok(Ok(true)) => return Ok(true),
        Ok(Ok(false)) => "another program answered".to_owned(),
        // A mesh's proxy accepts first, and closes when it is refused.
        Ok(Err(error)) if matches!(error.kind(), ConnectionRefused | ConnectionReset | UnexpectedEof) => {
            return Ok(false);
        }
        Ok(Err(error)) => error.to_string(),
        Err(_) => "no answer".to_owned(),
    };
    Err(Missed { canary, problem })
}

/// Whether the rules are in place while no sidecar listens. The canary is refused both then and when there are no
/// rules. To tell these apart, this listens on the canary's port: a connection is then refused only if a rule redirects
/// it.
pub async fn leads_nowhere(port: u16) -> bool {
    let canary = (Ipv4Addr::LOCALHOST, port);
    let Ok(_listener) = TcpListener::bind(canary).await else { return false };
    let connected = time::timeout(TIMEOUT, TcpStream::connect(canary)).await;
    matches!(connected, Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused)
}
