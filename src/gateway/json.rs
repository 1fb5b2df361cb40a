//! The JSON front end: the paths under `/v3/` that etcd's own gateway serves.

use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderName, Request, StatusCode, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};

use super::body::{Abort, Body, Sending};
use super::call::{Backend, Call, Message};
use super::events::CallEvents;
use super::reply::{self, Reply, convert};
use super::status::{Error, Status};
use crate::client::{CallError, Replies};
use crate::etcd::Method;
use crate::etcd::json::{BadRequest, MAX_REQUEST, Objects, Signature};
use crate::protocol::{Code, Side, grpc};

const TIMEOUT: &str = "grpc-timeout";
/// These belong to HTTP/2 or to gRPC, so the app cannot set them as metadata.
const RESERVED: &[&str] = &[
    "connection",
    "content-length",
    "content-type",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
    "user-agent",
];

#[derive(Clone, Copy)]
pub struct Route {
    method: Method,
    signature: &'static Signature,
}

/// A call that has been sent.
struct Started {
    signature: &'static Signature,
    deadline: Option<Instant>,
    replies: Replies,
    sending: Sending,
    events: CallEvents,
}

/// The requests in a body.
struct RequestBody {
    signature: &'static Signature,
    body: Body,
    events: CallEvents,
    objects: Objects,
}

impl Route {
    pub fn of(method: Method, request: &Request<Body>) -> Option<Self> {
        if request.method() != http::Method::POST || request.uri().path().starts_with("/v3alpha/") {
            return None;
        }
        Some(Self { method, signature: Signature::of(method)? })
    }

    pub async fn answer(self, request: Request<Body>, backend: &Backend, events: CallEvents) -> Result<Reply, Abort> {
        let answered = match self.start(request, backend, events).await {
            Ok(call) if self.signature.streams_replies() => return call.stream().await,
            Ok(call) => call.unary().await,
            Err(error) => Err(error),
        };
        answered.or_else(|error| match error {
            Error::Status(status) => Ok(status.reply()),
            Error::Lost(error) => Err(error),
        })
    }

    async fn start(self, request: Request<Body>, backend: &Backend, events: CallEvents) -> Result<Started, Error> {
        let (Self { method, signature }, (head, body)) = (self, request.into_parts());
        let mut body = RequestBody { signature, body, events: events.clone(), objects: Objects::default() };
        let (first, rest) = match signature.streams_requests() {
            true => (body.next().await?, Some(body)),
            false => (Some(body.only().await?), None),
        };
        let rest = rest.map(|body| {
            stream::try_unfold(body, |mut body| async move { Ok(body.next().await?.map(|message| (message, body))) })
                .boxed()
        });
        let deadline = deadline(&head.headers)?;
        let (replies, sending) = backend.start(Call { method, metadata: metadata(&head.headers), first, rest }).await?;
        Ok(Started { signature, deadline, replies, sending, events })
    }
}

impl Started {
    async fn unary(self) -> Result<Reply, Error> {
        let reply = self.replies.only().await.map_err(|error| failed(error, self.deadline, &self.events))?;
        self.events.message(Side::Member, &reply);
        Ok(reply::json(StatusCode::OK, to_json(self.signature, reply, "", "").await?))
    }

    /// The first message decides the status, so the head waits for it.
    async fn stream(mut self) -> Result<Reply, Abort> {
        let first = match self.next_line().await {
            Ok(Some(line)) => line,
            Ok(None) => return Ok(reply::json(StatusCode::OK, "")),
            Err(Error::Status(status)) => return Ok(status.stream_reply()),
            Err(Error::Lost(error)) => return Err(error),
        };
        let rest = stream::unfold(Some(self), async |call| {
            let mut call = call?;
            Some(match call.next_line().await.transpose()? {
                Ok(line) => (Ok(line), Some(call)),
                Err(Error::Status(status)) => (Ok(status.line().into()), None),
                Err(Error::Lost(error)) => (Err(error), None),
            })
        });
        let frames = stream::iter([Ok(first)]).chain(rest).map(|line| line.map(Frame::data));
        Ok(reply::with_body(StatusCode::OK, "application/json", StreamBody::new(frames).boxed_unsync()))
    }

    async fn next_line(&mut self) -> Result<Option<Bytes>, Error> {
        let reply = tokio::select! {
            biased;
            Err(abort) = &mut self.sending => return Err(abort.into()),
            reply = self.replies.next() => reply.map_err(|error| failed(error, self.deadline, &self.events))?,
        };
        let Some(reply) = reply else { return Ok(None) };
        self.events.message(Side::Member, &reply);
        Ok(Some(to_json(self.signature, reply, "{\"result\":", "}\n").await?))
    }
}

impl RequestBody {
    async fn next(&mut self) -> Result<Option<Message>, Abort> {
        loop {
            if let Some(object) = self.objects.next()? {
                let signature = self.signature;
                let message = convert(object.len(), move || signature.request(&object)).await??;
                self.events.message(Side::App, &message);
                return Ok(Some(message.into()));
            }
            let Some(data) = self.read().await? else { return Ok(self.objects.finish().map(|()| None)?) };
            self.objects.push(&data);
        }
    }

    /// As in etcd's gateway, an empty body is an empty request, and what follows the first is ignored.
    async fn only(&mut self) -> Result<Message, Abort> {
        if self.body.size_hint().lower() > MAX_REQUEST as u64 {
            return Err(BadRequest::too_long().into());
        }
        let request = self.next().await;
        // A call whose body is cut short must not be made, and a body that is left unread ends the connection.
        while self.read().await?.is_some() {}
        Ok(request?.unwrap_or(Vec::new().into()))
    }

    async fn read(&mut self) -> Result<Option<Bytes>, Abort> {
        Ok(self.body.frame().await.transpose()?.map(|frame| frame.into_data().unwrap_or_default()))
    }
}

async fn to_json(
    signature: &'static Signature,
    reply: Bytes,
    before: &'static str,
    after: &'static str,
) -> Result<Bytes, CallError> {
    convert(reply.len(), move || {
        let mut json = Vec::with_capacity(reply.len() / 2 * 3 + 256);
        json.extend_from_slice(before.as_bytes());
        let written = signature.reply(&reply, &mut json);
        written.map_err(|error| CallError::Unreadable(format!("the reply is not etcd's: {error}")))?;
        json.extend_from_slice(after.as_bytes());
        Ok(json.into())
    })
    .await?
}

fn metadata(headers: &HeaderMap) -> HeaderMap {
    let name_in_grpc = |name: &HeaderName| match name.as_str().strip_prefix("grpc-metadata-") {
        Some(own) if own.starts_with("grpc-") || RESERVED.contains(&own) => None,
        Some(own) => HeaderName::try_from(own).ok(),
        None => (name == header::AUTHORIZATION || name == TIMEOUT).then(|| name.clone()),
    };
    headers.iter().filter_map(|(name, value)| Some((name_in_grpc(name)?, value.clone()))).collect()
}

fn deadline(headers: &HeaderMap) -> Result<Option<Instant>, BadRequest> {
    let Some(value) = headers.get(TIMEOUT) else { return Ok(None) };
    let timeout = grpc::timeout(value.as_bytes()).filter(|_| value.len() <= 9);
    let problem = "header Grpc-Timeout: expected up to eight digits and a unit, such as 5S";
    Ok(Instant::now().checked_add(timeout.ok_or_else(|| BadRequest::Malformed(problem.to_owned()))?))
}

/// etcd reports an expired deadline in several ways. Its gateway always says "context deadline exceeded".
fn failed(error: CallError, deadline: Option<Instant>, events: &CallEvents) -> Error {
    match error {
        CallError::Status { .. } if deadline.is_some_and(|deadline| deadline <= Instant::now()) => {
            Error::Status(Status::new(Code::DEADLINE_EXCEEDED, "context deadline exceeded".to_owned()))
        }
        error => {
            events.error(error.etcd_error());
            error.into()
        }
    }
}
