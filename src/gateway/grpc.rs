//! The gRPC front end. Metadata, replies and trailers pass unchanged.

use std::sync::Arc;

use bytes::{Buf, BytesMut};
use futures_util::{StreamExt, stream};
use http::Request;
use http_body_util::BodyExt;

use super::body::{self, Abort, Body};
use super::call::{Backend, Call, Message};
use super::memory::Memory;
use super::reply::Reply;
use crate::etcd::Method;
use crate::etcd::json::{BadRequest, MAX_REQUEST};
use crate::protocol::grpc;

pub async fn answer(method: Method, request: Request<Body>, backend: &Backend) -> Result<Reply, Abort> {
    let (head, body) = request.into_parts();
    // The headers do not wait for a message, since an app may open a stream long before it sends on it.
    let rest = stream::try_unfold((body, BytesMut::new(), backend.memory.clone()), next_message).boxed();
    let (replies, sending) =
        backend.start(Call { method, metadata: head.headers, first: None, rest: Some(rest) }).await?;
    body::member_reply(replies.into_response(), sending).await
}

type Reader = (Body, BytesMut, Arc<Memory>);

async fn next_message((mut body, mut buffer, memory): Reader) -> Result<Option<(Message, Reader)>, Abort> {
    let mut charge = memory.for_call();
    loop {
        if let Some((is_compressed, message, _)) = grpc::split_message(&buffer) {
            let length = message.len();
            buffer.advance(grpc::MESSAGE_PREFIX);
            let bytes = buffer.split_to(length).freeze();
            // An idle stream must not keep the memory of its largest message.
            let buffer = if buffer.is_empty() { BytesMut::new() } else { buffer };
            return Ok(Some((Message { bytes, is_compressed, charge: Some(charge) }, (body, buffer, memory))));
        }
        if grpc::message_length(&buffer).is_some_and(|length| length > MAX_REQUEST) {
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
    }
}
