//! Runs the gateway for a connection.

use std::time::Duration;

use super::connection::Outcome;
use super::recorder::Recorder;
use super::setback::Setback;
use super::supervisor::Supervisor;
use super::upstream::ReachedMember;
use crate::capture::app_socket;
use crate::client::Connected;
use crate::gateway::{Gateway, Opening, Shared};
use crate::protocol::Protocol;
use crate::relay::Link;
use crate::telemetry::Refusal;
use crate::tls::classify;

/// How long an app may go on sending after the gateway has closed its side.
const LINGER: Duration = Duration::from_secs(5);

/// `unused` is an HTTP/2 connection to the member on which nothing has been sent. Without one, the same address is
/// dialled again.
pub async fn serve(
    supervisor: &mut Supervisor<'_>,
    recorder: &mut Recorder,
    app: &mut Link,
    opening: Opening,
    member: ReachedMember,
    unused: Option<Connected>,
) -> Result<Outcome, Setback> {
    let proxy = supervisor.proxy;
    let ReachedMember { dialer, server, .. } = member;
    let address = dialer.target.at.address;
    let (connected, server) = match unused {
        Some(connected) => (connected, server),
        None => {
            let dialled = Box::pin(dialer.connect(Protocol::Http2)).await;
            let secured = dialled.map_err(|failure| Setback::failed(address, failure))?;
            if app_socket::has_left(app.socket()) {
                return Err(Setback::refused(Refusal::AppLeft, address));
            }
            secured
        }
    };
    let judge = supervisor.move_to_gateway(&server);
    let shared =
        Shared { settings: &proxy.settings, budget: proxy.budget.clone(), json_check: &proxy.json_check, judge };
    let ending = {
        let starting =
            Box::pin(Gateway::start(shared, (&mut *app, opening), (connected, server), dialer, &mut *recorder));
        // It fails only if the HTTP/2 preface cannot be written.
        let mut gateway = starting.await.map_err(|_| Setback::failed(address, classify::closed_after_handshake()))?;
        supervisor.run_to_end(&mut gateway).await
    };
    let outcome = supervisor.conclude(ending, recorder)?;
    if matches!(outcome, Outcome::Close) {
        app.close(LINGER).await;
    }
    Ok(outcome)
}
