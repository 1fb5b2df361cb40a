//! Asks a member whether its JSON calls must be translated, and whether they can be.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::StatusCode;
use tokio::time::timeout;

use super::Dialer;
use crate::client::{CallError, Channel, Leader, Target};
use crate::etcd::errors::{EtcdError, HttpError};
use crate::etcd::messages::RangeRequest;
use crate::net::http::{Reply, fetch};
use crate::net::{Cache, NamedAddress};
use crate::protocol::{Code, Protocol};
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
    /// `None` until the member has said.
    answers: Cache<(NamedAddress, Question), Option<bool>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Question {
    /// Would the member refuse or fail a JSON call that the gateway could serve?
    RefusesJson,
    ServesGrpc,
}

impl JsonCheck {
    /// False if the member has never said.
    pub async fn answer(&self, question: Question, dialer: &Dialer) -> bool {
        let key = (dialer.target.at.clone(), question);
        let answer = match self.answers.last(&key) {
            Some(None) => self.answers.fresh(key, RETRY_INTERVAL, || self.ask(question, dialer)),
            _ => self.answers.recent(key, MAX_AGE, || self.ask(question, dialer)),
        };
        let answer = timeout(WAIT, answer).await.unwrap_or_else(|_| self.last_answer(question, &dialer.target));
        answer == Some(true)
    }

    /// It does not ask.
    pub fn last_answer(&self, question: Question, target: &Target) -> Option<bool> {
        self.answers.last_ever(&(target.at.clone(), question)).flatten()
    }

    /// For when the member has refused an app's request, as it starts to do when auth is turned on.
    pub fn ask_again(&self, dialer: &Dialer) -> BoxFuture<'static, Option<bool>> {
        let question = Question::RefusesJson;
        self.answers.fresh((dialer.target.at.clone(), question), MIN_AGE, || self.ask(question, dialer))
    }

    /// A test that fails or runs out of time says nothing, so the last real answer stands.
    fn ask(&self, question: Question, dialer: &Dialer) -> impl Future<Output = Option<bool>> + use<> {
        let dialer = dialer.clone();
        let answers = self.answers.clone();
        async move {
            let answer = match question {
                Question::RefusesJson => timeout(TIMEOUT, refuses_json(&dialer)).await,
                Question::ServesGrpc => timeout(TIMEOUT, serves_grpc(&dialer)).await,
            };
            match answer {
                Ok(Ok(answer)) => Some(answer),
                Ok(Err(_)) | Err(_) => answers.last_ever(&(dialer.target.at, question)).flatten(),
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
        Err(CallError::Unreadable(_) | CallError::Status { code: Code::UNIMPLEMENTED, .. }) => Ok(false),
        Ok(_) | Err(CallError::Status { .. }) => Ok(true),
        Err(error) => Err(error),
    }
}
