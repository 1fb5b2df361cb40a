//! Judges the requests that no front end serves. Few of them can be told to be harmless.

use std::task::Poll;

use futures_util::{StreamExt, stream};
use http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Body as _;
use serde_json::json;

use super::body::{Abort, Body};
use super::grpc;
use super::guard::Review;
use super::reply::{self, Reply};
use super::session::Session;
use crate::client::CallError;
use crate::etcd::access::{Need, Right};
use crate::etcd::{Api, Operation};
use crate::protocol::Code;

const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";

/// Sends the request on if the policy lets it through.
pub async fn forward(
    mut request: Request<Body>,
    operation: Operation,
    session: &Session<'_>,
    review: &Review,
) -> Result<Reply, Abort> {
    let needs: Vec<_> = right_for(operation, &request).map(Need::keyless).into_iter().collect();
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

/// `None` for a request that is always allowed.
fn right_for(operation: Operation, request: &Request<Body>) -> Option<Right> {
    let only_reads = matches!(*request.method(), Method::GET | Method::HEAD);
    let one_check = ["/livez/", "/readyz/"].iter().find_map(|folder| request.uri().path().strip_prefix(folder));
    let is_one_check = one_check.is_some_and(|name| name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_'));
    match operation {
        Operation::Http { .. } if only_reads && is_one_check => None,
        Operation::Http { path: "/health" | "/livez" | "/readyz" | "/version" } if only_reads => None,
        Operation::Http { path: "/metrics" } if only_reads => Some(Right::Metrics),
        Operation::V2 { list: Some(_), .. } if only_reads => None,
        Operation::HealthWatch => None,
        Operation::Grpc(None) if request.uri().path_and_query().is_some_and(|target| target == HEALTH_CHECK) => None,
        _ => Some(Right::Unknown),
    }
}

fn refusal(operation: Operation, message: String) -> Reply {
    match operation.api() {
        Api::Grpc => grpc::status_reply(Code::PERMISSION_DENIED, &message),
        Api::V2 => reply::json(StatusCode::FORBIDDEN, json!({"errorCode": 110, "message": message, "cause": "a real v2 store cannot be judged: use --translate v2"}).to_string()),
        Api::Json | Api::Http => reply::json(StatusCode::FORBIDDEN, json!({"error": message, "code": Code::PERMISSION_DENIED.number(), "message": message}).to_string()),
    }
}
