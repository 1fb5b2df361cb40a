//! What the translators answer with.

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

use crate::client::CallError;

/// Converting more than this would hold up the relay's thread.
const MAX_INLINE: usize = 16 * 1024;

/// An error in its body resets the app's connection.
pub type Reply = http::Response<UnsyncBoxBody<Bytes, CallError>>;

pub fn json(status: StatusCode, body: impl Into<Bytes>) -> Reply {
    with_body(status, "application/json", Full::new(body.into()).map_err(|never| match never {}).boxed_unsync())
}

pub fn with_body(status: StatusCode, content_type: &'static str, body: UnsyncBoxBody<Bytes, CallError>) -> Reply {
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
