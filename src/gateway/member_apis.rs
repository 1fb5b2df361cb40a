//! `--translate auto`: asks a member whether it would serve a JSON or a v2 request itself.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use http::StatusCode;
use tokio::time::timeout;

use super::Dialer;
use crate::client::{CallError, Channel, Leader, Target};
use crate::etcd::errors::{EtcdError, HttpError};
use crate::etcd::messages::{MemberListRequest, RangeRequest};
use crate::etcd::{Api, Member};
use crate::membership::Membership;
use crate::net::http::{Reply, fetch};
use crate::net::{Cache, NamedAddress};
use crate::protocol::Protocol;
use crate::relay::LinkStream;

const MAX_AGE: Duration = Duration::from_secs(30);
/// For an answer that a member has no v2 store. It is short, since a stale one would hide a real store.
const MAX_V2_AGE: Duration = Duration::from_secs(2);
/// For a refusal that contradicts the last answer. It bounds how often an app can make the sidecar ask.
const MIN_AGE: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The app's request waits for the answer, so a slow member is taken to serve everything itself.
const TIMEOUT: Duration = Duration::from_secs(2);
/// For another member's answer about v2.
const PEER_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_REPLY: usize = 64 * 1024;
/// Only ever read, and it need not exist.
const V2_PATH: &str = "/v2/keys/etcd-sidecar";

pub struct MemberApis {
    membership: Arc<Membership>,
    /// Whether the API must be translated. `None` if the member did not say.
    answers: Cache<(NamedAddress, Api), Option<bool>>,
}

impl MemberApis {
    pub fn new(membership: Arc<Membership>) -> Self {
        Self { membership, answers: Cache::default() }
    }

    /// Whether a connection that starts with a request of this API needs the gateway. One that starts with another
    /// path, such as `/version`, may go on to JSON, or to v2 if an app has used that.
    pub async fn needs_gateway(&self, first: Api, dialer: &Dialer) -> bool {
        match first {
            Api::Grpc => false,
            Api::Json | Api::V2 => self.is_missing(first, dialer).await,
            Api::Http => {
                self.is_missing(Api::Json, dialer).await
                    || self.was_missing(Api::V2, &dialer.target) && self.is_missing(Api::V2, dialer).await
            }
        }
    }

    /// Whether the member would refuse or could not serve this API, and the gateway could.
    pub async fn is_missing(&self, api: Api, dialer: &Dialer) -> bool {
        let key = (dialer.target.at.clone(), api);
        let ask = || self.ask(api, dialer);
        let answer = match self.answers.last(&key) {
            Some(None) => self.answers.fresh(key, RETRY_INTERVAL, ask),
            Some(Some(true)) if api == Api::V2 => self.answers.fresh(key, MAX_V2_AGE, ask),
            _ => self.answers.recent(key, MAX_AGE, ask),
        };
        answer.await == Some(true)
    }

    /// The last answer, without asking.
    pub fn was_missing(&self, api: Api, target: &Target) -> bool {
        self.answers.last_ever(&(target.at.clone(), api)) == Some(Some(true))
    }

    /// For when the member has refused an app's request, as it starts to do when auth is turned on.
    pub fn ask_again(&self, api: Api, dialer: &Dialer) -> BoxFuture<'static, Option<bool>> {
        self.answers.fresh((dialer.target.at.clone(), api), MIN_AGE, || self.ask(api, dialer))
    }

    fn ask(&self, api: Api, dialer: &Dialer) -> impl Future<Output = Option<bool>> + use<> {
        let (membership, dialer) = (self.membership.clone(), dialer.clone());
        async move {
            let answer = match api {
                Api::V2 => timeout(TIMEOUT, lacks_v2(&membership, &dialer)).await,
                _ => timeout(TIMEOUT, refuses_json(&dialer)).await,
            };
            answer.ok()?.ok()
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

pub fn v2_is_served(reply: &Reply) -> bool {
    HttpError::of(reply.body.as_bytes()) != Some(HttpError::NotServed)
}

async fn refuses_json(dialer: &Dialer) -> Result<bool, CallError> {
    // A working gateway refuses a range with no key at once, with neither a quorum nor a right.
    Ok(json_is_refused(&request(dialer, "/v3/kv/range", "{}").await?) && grpc_channel(dialer).await?.is_some())
}

/// The v2 store is the whole cluster's, so it is real if any member serves it.
async fn lacks_v2(membership: &Membership, dialer: &Dialer) -> Result<bool, CallError> {
    if v2_is_served(&request(dialer, V2_PATH, "").await?) {
        return Ok(false);
    }
    let Some(channel) = grpc_channel(dialer).await? else { return Ok(false) };
    let serves = async |target: &Target| {
        target.at.address != dialer.target.at.address
            && dialer.connector.request(target, V2_PATH, "", MAX_REPLY).await.is_ok_and(|reply| v2_is_served(&reply))
    };
    // If etcd keeps its list from this identity, this member's answer must do.
    let list = channel.call(&MemberListRequest::default(), Leader::Optional).await.unwrap_or_default();
    let asked = list.members.into_iter().map(|member| {
        let (member, serves) = (Member { client_urls: member.client_urls, ..Member::default() }, &serves);
        timeout(PEER_TIMEOUT, async move {
            let targets = membership.targets_of(None, &member).await;
            join_all(targets.iter().map(serves).collect::<Vec<_>>()).await.contains(&true)
        })
    });
    Ok(!join_all(asked.collect::<Vec<_>>()).await.contains(&Ok(true)))
}

/// `None` if the port serves no gRPC, as one of `--listen-client-http-urls` does not.
async fn grpc_channel(dialer: &Dialer) -> Result<Option<Channel>, CallError> {
    let channel = Channel::over(&dialer.connector, dialer.connect(Protocol::Http2).await?).await?;
    match channel.call(&RangeRequest::count(Vec::new(), Vec::new()), Leader::Optional).await {
        Ok(_) | Err(CallError::Status { .. }) => Ok(Some(channel)),
        Err(CallError::Unreadable(_)) => Ok(None),
        Err(error) => Err(error),
    }
}

async fn request(dialer: &Dialer, path: &str, body: &str) -> Result<Reply, CallError> {
    let (connected, _) = dialer.connect(Protocol::Http1).await?;
    fetch(LinkStream::new(connected.link).0, connected.address, path, body, MAX_REPLY).await.map_err(CallError::broken)
}
