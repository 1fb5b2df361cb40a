//! Judges a plaintext HTTP/2 connection at its first call, which is when the app says whom it meant.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, sink};
use tokio::time::timeout;

use super::Proxy;
use crate::client::{Target, Verified};
use crate::protocol::go_away;
use crate::relay::Link;
use crate::routing::{Candidate, Intent};
use crate::telemetry::{Cause, Refusal};

/// How long a client has to read the GOAWAY. A reset could make it fail its calls instead.
const GO_AWAY_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_DISCARDED: u64 = 16 * 1024 * 1024;

/// A server that has not been checked against the app's `:authority` yet. It has been sent no request.
pub struct Unjudged {
    /// The address that the app dialled. The target has another if that one failed.
    pub dialled: SocketAddr,
    pub target: Target,
    pub server: Verified,
}

impl Unjudged {
    /// Whether the server may have the call. A refusal is counted here.
    pub async fn judge(&self, proxy: &Proxy, intent: &Intent) -> Result<(), Cause> {
        let Self { dialled, target, server } = self;
        if *dialled != target.at.address && !proxy.router.may_move(*dialled, target.at.address, intent.names()).await {
            proxy.telemetry.refused(Refusal::MemberDown, Some(&dialled.to_string()));
            return Err(Refusal::MemberDown.cause());
        }
        let verdict = proxy.router.admit_first_call(intent, Candidate { target, server }).await;
        verdict
            .inspect_err(|failure| proxy.count_failure(target.at.address, failure))
            .map_err(|failure| failure.cause())
    }
}

/// Ends the connection so that the client knows that its calls were not sent.
pub async fn turn_away(app: &mut Link, cause: Cause) {
    send_go_away(app, &format!("etcd-sidecar: {}: {}", cause.label, cause.cause)).await;
}

/// The same, for a connection that the gateway cannot take over.
pub async fn ask_to_reconnect(app: &mut Link) {
    send_go_away(app, "etcd-sidecar: too many frames came before the first request").await;
}

async fn send_go_away(app: &mut Link, reason: &str) {
    let telling = async {
        app.write(&go_away(reason)).await.ok()?;
        tokio::io::copy(&mut app.socket_mut().take(MAX_DISCARDED), &mut sink()).await.ok()
    };
    _ = timeout(GO_AWAY_TIMEOUT, telling).await;
}
