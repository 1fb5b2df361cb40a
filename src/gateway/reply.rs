//! Helpers with which the JSON and v2 front ends build their replies.

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::{HeaderValue, StatusCode, header};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;

use super::body::{Abort, Body};
use crate::client::CallError;

/// Converting more than this would delay the other connections on this thread.
const MAX_INLINE: usize = 16 * 1024;

/// A larger reply is sent in parts of about this size.
pub const CHUNK: usize = 32 * 1024;

pub type Reply = http::Response<Body>;

pub fn json(status: StatusCode, body: impl Into<Bytes>) -> Reply {
    with_body(status, "application/json", full(body.into()))
}

pub fn full(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

pub fn streamed(chunks: impl Stream<Item = Result<Bytes, Abort>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

pub fn with_body(status: StatusCode, content_type: &'static str, body: Body) -> Reply {
    let mut reply = Reply::new(body);
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

/// Converts `size` bytes, on another thread if they are many.
pub async fn convert<T: Send + 'static>(
    size: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, CallError> {
    if size <= MAX_INLINE { Ok(work()) } else { tokio::task::spawn_blocking(work).await.map_err(CallError::broken) }
}
