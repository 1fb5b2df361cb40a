//! Judges the requests that no front end serves. Few of them can be told to be harmless.

use std::task::Poll;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderValue, Request, StatusCode, header};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Body as _;
use serde_json::json;

use super::body::{Abort, Body};
use super::reply::{self, Reply};
use super::review::Review;
use super::session::Session;
use crate::client::CallError;
use crate::etcd::{Api, Operation, needs};
use crate::protocol::Code;

/// Sends the request on if the policy lets it through.
pub async fn forward(
    mut request: Request<Body>,
    operation: Operation,
    session: &Session<'_>,
    review: &Review,
) -> Result<Reply, Abort> {
    let target = request.uri().path_and_query().map_or("", |target| target.as_str());
    let needs = needs::of_path(operation, request.method().as_str().as_bytes(), target.as_bytes());
    let mut revoked = review.revoked(needs.clone());
    if let Err(denial) = review.judge(needs) {
        // hyper closes a connection whose request body is left unread.
        while operation.api() != Api::Grpc && matches!(request.frame().await, Some(Ok(_))) {}
        return Ok(refusal(operation, denial.to_string()));
    }
    // After an upgrade, nothing could be judged.
    if review.is_enforcing() {
        request.headers_mut().remove(header::UPGRADE);
    }
    let reply = tokio::select! {
        biased;
        denial = &mut revoked => return Ok(refusal(operation, denial.to_string())),
        reply = session.forwarder.forward(request, &session.backend) => reply?,
    };
    if reply.body().is_end_stream() || reply.headers().contains_key(header::CONTENT_LENGTH) {
        return Ok(reply);
    }
    // A reply of no known length may be a stream, which a later policy must be able to end.
    Ok(reply.map(|body| {
        let mut frames = BodyStream::new(body);
        let until_revoked = stream::poll_fn(move |cx| match revoked.as_mut().poll(cx) {
            Poll::Ready(denial) => Poll::Ready(Some(Err(CallError::from(denial).into()))),
            Poll::Pending => frames.poll_next_unpin(cx),
        });
        StreamBody::new(until_revoked).boxed_unsync()
    }))
}

fn refusal(operation: Operation, message: String) -> Reply {
    match operation.api() {
        Api::Grpc => {
            let mut reply = reply::with_body(StatusCode::OK, "application/grpc", reply::full(Bytes::new()));
            let message = "etcd-sidecar: the policy denies gRPC on a connection that began with another API";
            reply.headers_mut().insert("grpc-status", Code::PERMISSION_DENIED.number().into());
            reply.headers_mut().insert("grpc-message", HeaderValue::from_static(message));
            reply
        }
        Api::V2 => reply::json(StatusCode::FORBIDDEN, json!({"errorCode": 110, "message": message, "cause": "a real v2 store cannot be judged: use --translate v2"}).to_string()),
        Api::Json | Api::Http => reply::json(StatusCode::FORBIDDEN, json!({"error": message, "code": Code::PERMISSION_DENIED.number(), "message": message}).to_string()),
    }
}
