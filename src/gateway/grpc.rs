//! The gRPC front end. Metadata, replies and trailers pass unchanged, unless the policy has something to say.

use std::io::Read;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use flate2::read::MultiGzDecoder;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as _, Frame};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::body::{self, Abort, Body, Sending};
use super::budget::FREE;
use super::call::{Answers, Backend, Call, Message};
use super::guard::Review;
use super::memory::Memory;
use super::reply::{self, Reply, convert};
use crate::client::CallError;
use crate::etcd::Method;
use crate::etcd::json::{BadRequest, MAX_REQUEST};
use crate::protocol::{Code, grpc};

const ENCODING: &str = "grpc-encoding";
const ESCAPED_IN_STATUS: &AsciiSet = &CONTROLS.add(b'%');

/// The messages in a request's body.
struct Requests {
    body: Body,
    buffer: BytesMut,
    memory: Arc<Memory>,
    /// Set if gzipped messages are to be unpacked.
    unzips: bool,
}

pub async fn answer(
    method: Method,
    request: Request<Body>,
    backend: &Backend,
    review: Option<&Review>,
) -> Result<Reply, Abort> {
    let (head, body) = request.into_parts();
    let mut metadata = head.headers;
    // What is judged must be readable. The member then compresses no reply either.
    let unzips = review.is_some()
        && metadata.get(ENCODING).is_some_and(|name| name == "gzip")
        && metadata.remove(ENCODING).is_some();
    let mut requests = Requests { body, buffer: BytesMut::new(), memory: backend.memory.clone(), unzips };
    // A stream's headers do not wait for a message, since an app may open it long before it sends on it.
    let first = if method.streams_requests() { None } else { requests.next().await? };
    let rest = first.is_none().then(|| {
        stream::try_unfold(requests, async |mut requests| Ok(requests.next().await?.map(|message| (message, requests))))
            .boxed()
    });
    let replied = match backend.start(Call { method, metadata, first, rest }, review).await {
        Ok((Answers { replies, filter: None }, sending)) => body::member_reply(replies.into_response(), sending).await,
        Ok((answers, sending)) => return Ok(filtered_reply(answers, sending)),
        Err(error) => Err(error.into()),
    };
    match replied {
        Ok(reply) if review.is_none() || !method.is_long_lived() || reply.body().is_end_stream() => Ok(reply),
        Ok(reply) => Ok(reply.map(|body| {
            StreamBody::new(BodyStream::new(body).map(|frame| frame.or_else(trailers_for))).boxed_unsync()
        })),
        Err(Abort::Member(CallError::Status { code, message })) => Ok(status_reply(code, &message)),
        Err(abort) => Err(abort),
    }
}

/// A reply that has only a status of the sidecar's.
pub fn status_reply(code: Code, message: &str) -> Reply {
    let mut reply = reply::with_body(StatusCode::OK, "application/grpc", reply::full(Bytes::new()));
    reply.headers_mut().extend(status(code, message));
    reply
}

/// Whether the content type says that the messages are protobuf.
pub fn is_protobuf(headers: &HeaderMap) -> bool {
    headers.get_all(CONTENT_TYPE).iter().all(|kind| kind == "application/grpc" || kind == "application/grpc+proto")
}

fn filtered_reply(answers: Answers, sending: Sending) -> Reply {
    let frames = stream::unfold(Some((answers, sending)), async |call| {
        let (mut answers, mut sending) = call?;
        let piece = tokio::select! {
            biased;
            Err(abort) = &mut sending => Err(abort),
            piece = answers.next_piece() => piece.map_err(Abort::from),
        };
        Some(match piece {
            Ok(Some(piece)) => {
                let data = if piece.is_first() {
                    [&grpc::prefix(false, piece.length)[..], &piece.data].concat().into()
                } else {
                    piece.data
                };
                (Ok(Frame::data(data)), Some((answers, sending)))
            }
            Ok(None) => (Ok(Frame::trailers(status(Code::OK, ""))), None),
            Err(abort) => (trailers_for(abort), None),
        })
    });
    reply::with_body(StatusCode::OK, "application/grpc", StreamBody::new(frames).boxed_unsync())
}

/// A call that ends with a status gets trailers. Any other end is a reset.
fn trailers_for(abort: Abort) -> Result<Frame<Bytes>, Abort> {
    match abort {
        Abort::Member(CallError::Status { code, message }) => Ok(Frame::trailers(status(code, &message))),
        abort => Err(abort),
    }
}

fn status(code: Code, message: &str) -> HeaderMap {
    let mut fields = HeaderMap::new();
    fields.insert("grpc-status", code.number().into());
    if let Ok(message) = HeaderValue::try_from(utf8_percent_encode(message, ESCAPED_IN_STATUS).to_string()) {
        fields.insert("grpc-message", message);
    }
    fields
}

impl Requests {
    async fn next(&mut self) -> Result<Option<Message>, Abort> {
        let Self { body, buffer, memory, unzips } = self;
        let mut charge = memory.for_call();
        let (is_compressed, length) = loop {
            if let Some((is_compressed, message, _)) = grpc::split_message(buffer) {
                break (is_compressed, message.len());
            }
            if grpc::message_length(buffer).is_some_and(|length| length > MAX_REQUEST) {
                return Err(BadRequest::too_long().into());
            }
            if buffer.first().is_some_and(|flag| *flag > 1) {
                return Err(BadRequest::Malformed("the request is not a gRPC message".to_owned()).into());
            }
            memory.grow(&mut charge, buffer.len()).await;
            match body.frame().await.transpose()? {
                Some(frame) => buffer.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None if buffer.is_empty() => return Ok(None),
                None => return Err(Abort::cut_short("the request ends inside a message")),
            }
        };
        buffer.advance(grpc::MESSAGE_PREFIX);
        // An idle stream must not keep the memory of its largest message.
        let mut bytes = if buffer.len() == length { std::mem::take(buffer) } else { buffer.split_to(length) }.freeze();
        if is_compressed && *unzips {
            // A small message, such as a lease's renewal, must not wait for the budget.
            bytes = match unzip(&bytes, FREE)? {
                Some(small) => small,
                None => {
                    memory.grow(&mut charge, MAX_REQUEST).await;
                    let large = Box::pin(convert(MAX_REQUEST, move || unzip(&bytes, MAX_REQUEST))).await??;
                    large.ok_or_else(BadRequest::too_long)?
                }
            };
            charge.shrink_to(bytes.len());
        }
        Ok(Some(Message { bytes, is_compressed: is_compressed && !*unzips, charge: Some(charge) }))
    }
}

/// `None` if it is longer than `limit`.
fn unzip(message: &[u8], limit: usize) -> Result<Option<Bytes>, BadRequest> {
    let mut plain = Vec::new();
    let read = MultiGzDecoder::new(message).take(limit as u64 + 1).read_to_end(&mut plain);
    Ok((read.map_err(|error| BadRequest::Malformed(error.to_string()))? <= limit).then(|| plain.into()))
}
