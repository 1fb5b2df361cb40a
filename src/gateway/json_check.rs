//! `--translate auto`: asks a member whether it would serve a JSON request itself.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::StatusCode;
use tokio::time::timeout;

use super::Dialer;
use crate::client::{CallError, Channel, Leader, Target};
use crate::etcd::Api;
use crate::etcd::errors::{EtcdError, HttpError};
use crate::etcd::messages::RangeRequest;
use crate::net::http::{Reply, fetch};
use crate::net::{Cache, NamedAddress};
use crate::protocol::Protocol;
use crate::relay::LinkStream;

const MAX_AGE: Duration = Duration::from_secs(30);
/// For a refusal that contradicts the last answer. It bounds how often an app can make the sidecar ask.
const MIN_AGE: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long the app's request waits for an answer. The test goes on, for the next request.
const WAIT: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_REPLY: usize = 64 * 1024;

#[derive(Default)]
pub struct JsonCheck {
    /// Whether JSON must be translated. `None` until the member has said.
    answers: Cache<NamedAddress, Option<bool>>,
}

impl JsonCheck {
    /// Whether a connection that starts with a request of this API needs the gateway. One that starts with another
    /// path, such as `/version`, may go on to JSON.
    pub async fn needs_gateway(&self, first: Api, dialer: &Dialer) -> bool {
        match first {
            Api::Grpc | Api::V2 => false,
            Api::Json | Api::Http => self.is_refused(dialer).await,
        }
    }

    /// Whether the member would refuse or could not serve JSON, and the gateway could.
    pub async fn is_refused(&self, dialer: &Dialer) -> bool {
        let at = dialer.target.at.clone();
        let answer = match self.answers.last(&at) {
            Some(None) => self.answers.fresh(at, RETRY_INTERVAL, || self.ask(dialer)),
            _ => self.answers.recent(at, MAX_AGE, || self.ask(dialer)),
        };
        match timeout(WAIT, answer).await {
            Ok(answer) => answer == Some(true),
            Err(_) => self.was_refused(&dialer.target),
        }
    }

    /// The last answer, without asking.
    pub fn was_refused(&self, target: &Target) -> bool {
        self.answers.last_ever(&target.at) == Some(Some(true))
    }

    /// For when the member has refused an app's request, as it starts to do when auth is turned on.
    pub fn ask_again(&self, dialer: &Dialer) -> BoxFuture<'static, Option<bool>> {
        self.answers.fresh(dialer.target.at.clone(), MIN_AGE, || self.ask(dialer))
    }

    /// A test that fails or runs out of time says nothing, so the last real answer stands.
    fn ask(&self, dialer: &Dialer) -> impl Future<Output = Option<bool>> + use<> {
        let dialer = dialer.clone();
        let answers = self.answers.clone();
        async move {
            match timeout(TIMEOUT, refuses_json(&dialer)).await {
                Ok(Ok(is_refused)) => Some(is_refused),
                Ok(Err(_)) | Err(_) => answers.last_ever(&dialer.target.at).flatten(),
            }
        }
    }
}

/// Whether this reply to a JSON call shows that the member would refuse every such call.
pub fn json_is_refused(reply: &Reply) -> bool {
    let message = || Some(serde_json::from_str::<serde_json::Value>(&reply.body).ok()?["message"].as_str()?.to_owned());
    match HttpError::of(reply.body.as_bytes()) {
        Some(HttpError::GatewayCommonName | HttpError::NotServed) => true,
        // A gateway that cannot reach its own member. A learner has the same status, in etcd's own words.
        _ => {
            reply.status == StatusCode::SERVICE_UNAVAILABLE
                && message().is_some_and(|text| EtcdError::of(&text).is_none())
        }
    }
}

async fn refuses_json(dialer: &Dialer) -> Result<bool, CallError> {
    let (connected, _) = dialer.connect(Protocol::Http1).await?;
    let (stream, _) = LinkStream::new(connected.link);
    // A working gateway refuses a range with no key at once, with neither a quorum nor a right.
    let reply = fetch(stream, connected.address, "/v3/kv/range", "{}", MAX_REPLY).await.map_err(CallError::broken)?;
    Ok(json_is_refused(&reply) && serves_grpc(dialer).await?)
}

/// A port of `--listen-client-http-urls` does not.
async fn serves_grpc(dialer: &Dialer) -> Result<bool, CallError> {
    let channel = Channel::over(&dialer.connector, dialer.connect(Protocol::Http2).await?).await?;
    match channel.call(&RangeRequest::count(Vec::new(), Vec::new()), Leader::Optional).await {
        Ok(_) | Err(CallError::Status { .. }) => Ok(true),
        Err(CallError::Unreadable(_)) => Ok(false),
        Err(error) => Err(error),
    }
}
