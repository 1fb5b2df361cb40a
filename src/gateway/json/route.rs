//! One JSON call, from its request to its reply's head.

use http::{Request, Version};
use tokio::time::Instant;

use super::metadata::{metadata, timeout};
use super::replies::JsonReplies;
use super::requests::JsonRequests;
use super::status::Error;
use crate::etcd::Method;
use crate::etcd::json::Signature;
use crate::gateway::body::{Abort, Body};
use crate::gateway::call::{Backend, Call};
use crate::gateway::events::CallEvents;
use crate::gateway::reply::Reply;
use crate::gateway::review::Review;

#[derive(Clone, Copy)]
pub struct Route {
    method: Method,
    signature: &'static Signature,
}

impl Route {
    pub fn of(method: Method, path: &str) -> Option<Self> {
        Some(Self { method, signature: Signature::of(method).filter(|_| !path.starts_with("/v3alpha/"))? })
    }

    pub fn streams_requests(self) -> bool {
        self.method.streams_requests()
    }

    pub async fn answer(
        self,
        request: Request<Body>,
        backend: &Backend,
        events: CallEvents,
        review: Option<&Review>,
    ) -> Result<Reply, Abort> {
        let is_chunked = request.version() == Version::HTTP_11;
        let answered = match self.start(request, backend, events, review).await {
            Ok(replies) if self.signature.streams_replies() => return replies.stream(is_chunked).await,
            Ok(replies) => replies.unary().await,
            Err(error) => Err(error),
        };
        answered.or_else(|error| match error {
            Error::Status(status) => Ok(status.reply()),
            Error::Lost(error) => Err(error),
        })
    }

    async fn start(
        self,
        request: Request<Body>,
        backend: &Backend,
        events: CallEvents,
        review: Option<&Review>,
    ) -> Result<JsonReplies, Error> {
        let Self { method, signature } = self;
        let (head, body) = request.into_parts();
        let mut requests = JsonRequests::new(signature, body, backend.memory.clone(), events.clone());
        let first;
        let mut rest = None;
        let mut renewals = None;
        if method.streams_requests() {
            first = requests.next().await?;
            let (further, answered) = requests.rest(method, first.is_some());
            rest = Some(further);
            renewals = answered;
        } else {
            first = Some(requests.only().await?);
        }
        let timeout = timeout(&head.headers)?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let metadata = metadata(&head.headers, timeout, backend.channel.server.trusted.identity.user().is_some());
        let (answers, sending) = backend.start(Call { method, metadata, first, rest }, review).await?;
        Ok(JsonReplies::new(signature, answers, sending, deadline, renewals, backend.memory.clone(), events))
    }
}
