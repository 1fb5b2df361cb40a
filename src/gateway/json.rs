//! Serves the JSON gateway's paths.

use std::time::Instant;

use bytes::Bytes;
use futures_util::future::{BoxFuture, Fuse};
use futures_util::{FutureExt, StreamExt, stream};
use http::{HeaderMap, HeaderName, Request, StatusCode, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Frame, Incoming};

use super::MAX_REPLY;
use super::reply::{self, Reply, convert};
use super::status::{Error, Status};
use crate::client::{CallError, Channel, Replies, Requests};
use crate::etcd::Method;
use crate::etcd::json::{BadRequest, MAX_REQUEST, Objects, Signature};
use crate::protocol::{Code, grpc};

const TIMEOUT: &str = "grpc-timeout";
/// These belong to HTTP/2, and cannot be metadata.
const RESERVED: [&str; 7] =
    ["connection", "content-length", "host", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"];

#[derive(Clone, Copy)]
pub struct Route {
    method: Method,
    signature: &'static Signature,
}

/// A call that has been sent.
struct Call {
    signature: &'static Signature,
    deadline: Option<Instant>,
    replies: Replies,
    /// Sends a stream's further requests, as they come.
    feeding: Fuse<BoxFuture<'static, Result<(), Error>>>,
}

/// The requests in a body.
struct RequestBody {
    signature: &'static Signature,
    body: Incoming,
    objects: Objects,
}

impl Route {
    pub fn of(request: &Request<Incoming>) -> Option<Self> {
        let path = request.uri().path();
        let rest = path.strip_prefix("/v3/").or(path.strip_prefix("/v3beta/"))?;
        let method = Method::at_gateway_path(rest.as_bytes()).filter(|_| request.method() == http::Method::POST)?;
        Some(Self { method, signature: Signature::of(method)? })
    }

    pub async fn answer(self, request: Request<Incoming>, channel: &Channel) -> Result<Reply, CallError> {
        let answered = match self.start(request, channel).await {
            Ok(call) if self.signature.streams_replies() => return call.stream().await,
            Ok(call) => call.unary().await,
            Err(error) => Err(error),
        };
        answered.or_else(|error| match error {
            Error::Status(status) => Ok(status.reply()),
            Error::Lost(error) => Err(error),
        })
    }

    async fn start(self, request: Request<Incoming>, channel: &Channel) -> Result<Call, Error> {
        let (Self { method, signature }, (head, body)) = (self, request.into_parts());
        let mut body = RequestBody { signature, body, objects: Objects::default() };
        let is_stream = signature.streams_requests();
        let first = if is_stream { body.next().await? } else { Some(body.only().await?) };
        let deadline = deadline(&head.headers)?;
        let (mut requests, replies) = channel.start(method, metadata(&head.headers), MAX_REPLY).await?;
        first.inspect(|first| requests.send_first(first, !is_stream));
        let feeding = if is_stream { body.feed(requests).boxed().fuse() } else { Fuse::terminated() };
        Ok(Call { signature, deadline, replies, feeding })
    }
}

impl Call {
    async fn unary(self) -> Result<Reply, Error> {
        let reply = self.replies.only().await.map_err(|error| judge(error, self.deadline))?;
        Ok(reply::json(StatusCode::OK, to_json(self.signature, reply, "", "").await?))
    }

    /// The first message decides the status, so the head waits for it.
    async fn stream(mut self) -> Result<Reply, CallError> {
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
            Err(error) = &mut self.feeding => return Err(error),
            reply = self.replies.next() => reply.map_err(|error| judge(error, self.deadline))?,
        };
        let Some(reply) = reply else { return Ok(None) };
        Ok(Some(to_json(self.signature, reply, "{\"result\":", "}\n").await?))
    }
}

impl RequestBody {
    async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        loop {
            if let Some(object) = self.objects.next()? {
                let signature = self.signature;
                return Ok(Some(convert(object.len(), move || signature.request(&object)).await??));
            }
            let Some(data) = self.read().await? else { return Ok(self.objects.finish().map(|()| None)?) };
            self.objects.push(&data);
        }
    }

    /// As for the gateway, an empty body is an empty request, and what follows the first is ignored.
    async fn only(&mut self) -> Result<Vec<u8>, Error> {
        if self.body.size_hint().lower() > MAX_REQUEST as u64 {
            return Err(BadRequest::too_long().into());
        }
        let request = self.next().await;
        // A call whose body is cut short must not be made, and a body that is left unread ends the connection.
        while self.read().await?.is_some() {}
        Ok(request?.unwrap_or_default())
    }

    async fn feed(mut self, mut requests: Requests) -> Result<(), Error> {
        while let Some(request) = self.next().await? {
            requests.send(&request).await;
        }
        requests.end();
        Ok(())
    }

    async fn read(&mut self) -> Result<Option<Bytes>, BadRequest> {
        let frame = self.body.frame().await.transpose();
        let frame = frame.map_err(|error| BadRequest::Malformed(error.to_string()))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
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

/// etcd has several ways of saying that the app's deadline has passed, and its gateway has one.
fn judge(error: CallError, deadline: Option<Instant>) -> Error {
    match error {
        CallError::Status { .. } if deadline.is_some_and(|deadline| deadline <= Instant::now()) => {
            Error::Status(Status::new(Code::DEADLINE_EXCEEDED, "context deadline exceeded".to_owned()))
        }
        error => error.into(),
    }
}
