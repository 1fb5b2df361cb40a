//! One body type for requests and replies, and its conversion to and from HTTP/2 streams.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::{BoxFuture, Fuse, OptionFuture};
use futures_util::{FutureExt, stream};
use h2::client::ResponseFuture;
use h2::{Reason, RecvStream, SendStream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};

use super::memory::Memory;
use super::reply::Reply;
use crate::client::CallError;
use crate::etcd::json::BadRequest;

pub type Body = UnsyncBoxBody<Bytes, Abort>;

/// Sends the rest of a request to the member. It makes progress only while it is polled.
pub type Sending = Fuse<BoxFuture<'static, Result<(), Abort>>>;

/// Why a call ends with no reply, or with half of one. The app gets a reset of its stream or its connection.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Abort {
    #[error(transparent)]
    BadRequest(#[from] BadRequest),
    #[error("the member reset the stream: {0}")]
    Reset(Reason),
    #[error(transparent)]
    Member(#[from] CallError),
}

impl Abort {
    /// For a request body that cannot be read to its end.
    pub fn cut_short(error: impl ToString) -> Self {
        BadRequest::Malformed(error.to_string()).into()
    }

    pub fn from_member(error: h2::Error) -> Self {
        match error.reason() {
            // h2 gives a GOAWAY only to the streams that the member has not processed.
            Some(_) if error.is_remote() && error.is_go_away() => Self::Reset(Reason::REFUSED_STREAM),
            Some(reason) if error.is_remote() => Self::Reset(reason),
            _ => CallError::broken(error).into(),
        }
    }
}

/// The sender gets flow-control credit only for the data that has been taken from this body.
pub fn receive(stream: RecvStream, on_error: fn(h2::Error) -> Abort) -> Body {
    Received { stream, on_error }.boxed_unsync()
}

/// Sends `body` as fast as the peer's window allows. Stops early, with no error, if the peer resets the stream.
/// `memory` is for a reply, whose member goes on sending while the app does not read.
pub async fn send(mut body: Body, stream: &mut SendStream<Bytes>, memory: Option<&Memory>) -> Result<(), Abort> {
    loop {
        let frame = tokio::select! {
            biased;
            _ = poll_fn(|cx| stream.poll_reset(cx)) => return Ok(()),
            frame = body.frame() => frame.transpose()?,
        };
        let (mut data, is_last) = match frame.map(Frame::into_data) {
            Some(Ok(data)) => (data, body.is_end_stream()),
            Some(Err(trailers)) => {
                _ = stream.send_trailers(trailers.into_trailers().unwrap_or_default());
                return Ok(());
            }
            None => (Bytes::new(), true),
        };
        stream.reserve_capacity(data.len());
        while stream.capacity() < data.len() {
            match stream.capacity() {
                0 if !Box::pin(wait_for_window(stream, memory)).await => return Ok(()),
                0 => {}
                room if stream.send_data(data.split_to(room), false).is_err() => return Ok(()),
                _ => {}
            }
        }
        if stream.send_data(data, is_last).is_err() || is_last {
            return Ok(());
        }
    }
}

/// False if the stream has been reset.
async fn wait_for_window(stream: &mut SendStream<Bytes>, memory: Option<&Memory>) -> bool {
    tokio::select! {
        biased;
        capacity = poll_fn(|cx| stream.poll_capacity(cx)) => matches!(capacity, Some(Ok(_))),
        Some(never) = OptionFuture::from(memory.map(Memory::while_stalled)) => never,
    }
}

/// The member's reply, unchanged. `sending` goes on while the reply is awaited and read.
pub async fn member_reply(response: ResponseFuture, mut sending: Sending) -> Result<Reply, Abort> {
    let response = tokio::select! {
        biased;
        Err(abort) = &mut sending => return Err(abort),
        response = response => response.map_err(Abort::from_member)?,
    };
    Ok(response.map(|body| {
        let mut body = receive(body, Abort::from_member);
        // gRPC sends an early error as one HEADERS frame that ends the stream, and clients insist on that.
        if body.is_end_stream() {
            return body;
        }
        let frames = stream::poll_fn(move |cx| match sending.poll_unpin(cx) {
            Poll::Ready(Err(abort)) => Poll::Ready(Some(Err(abort))),
            _ => Pin::new(&mut body).poll_frame(cx),
        });
        StreamBody::new(frames).boxed_unsync()
    }))
}

struct Received {
    stream: RecvStream,
    on_error: fn(h2::Error) -> Abort,
}

impl hyper::body::Body for Received {
    type Data = Bytes;
    type Error = Abort;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Abort>>> {
        if self.stream.is_end_stream() {
            return Poll::Ready(None);
        }
        let frame = match ready!(self.stream.poll_data(cx)) {
            Some(data) => {
                Some(data.inspect(|data| _ = self.stream.flow_control().release_capacity(data.len())).map(Frame::data))
            }
            None => ready!(self.stream.poll_trailers(cx)).map(|trailers| trailers.map(Frame::trailers)).transpose(),
        };
        Poll::Ready(frame.map(|frame| frame.map_err(self.on_error)))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }
}
