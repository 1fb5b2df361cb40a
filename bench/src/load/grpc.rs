//! A gRPC client that checks every reply's status and size.

use anyhow::{Context, Result, bail, ensure};
use bytes::{Bytes, BytesMut};
use h2::client::{Builder, ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::header::{CONTENT_TYPE, TE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri};
use prost::Message;

use super::dial::{Dialer, Stream};
use super::messages::{self, PREFIX, WatchResponse};
use crate::lab::ETCD;

/// Wide enough never to hold a reply back.
const WINDOW: u32 = 1 << 30;
/// The most that a reply adds to its value: prefix, header, key and revisions.
const MAX_ENVELOPE: usize = 96;

/// A unary call.
#[derive(Clone)]
pub struct Call {
    uri: Uri,
    request: Bytes,
    /// The size of the value in the reply.
    returns: usize,
}

impl Call {
    pub fn range(dialer: &Dialer, key: &str, size: usize) -> Self {
        Self { uri: uri(dialer, "KV/Range"), request: messages::range(key), returns: size }
    }

    pub fn put(dialer: &Dialer, key: &str, size: usize) -> Self {
        Self { uri: uri(dialer, "KV/Put"), request: messages::put(key, size), returns: 0 }
    }
}

/// A connection, which closes when its last clone and stream are dropped.
#[derive(Clone)]
pub struct Channel(SendRequest<Bytes>);

impl Channel {
    pub async fn open(dialer: &Dialer) -> Result<Self> {
        Self::over(dialer.dial().await?).await
    }

    pub async fn over(stream: impl Stream + 'static) -> Result<Self> {
        let mut builder = Builder::new();
        builder.initial_window_size(WINDOW).initial_connection_window_size(WINDOW).enable_push(false);
        let (sender, connection) = builder.handshake(stream).await?;
        // Its errors reach the calls.
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn call(&mut self, call: &Call) -> Result<()> {
        let (_, mut body) = self.start(call.uri.clone(), call.request.clone(), true).await?;
        let (mut prefix, mut size) = (Vec::with_capacity(PREFIX), 0);
        while let Some(data) = next_data(&mut body).await? {
            prefix.extend(data.iter().take(PREFIX - prefix.len()));
            size += data.len();
        }
        ensure_ok(&body.trailers().await?.context("the reply has no trailers")?)?;
        check_size(&prefix, size, call.returns)
    }

    /// Returns once etcd has confirmed the watch.
    pub async fn watch(&mut self, dialer: &Dialer, key: &str) -> Result<Watch> {
        let (requests, replies) = self.start(uri(dialer, "Watch/Watch"), messages::watch(key), false).await?;
        let mut watch = Watch { _requests: requests, replies, unread: BytesMut::new() };
        ensure!(watch.next().await?.created, "the watch was not created");
        Ok(watch)
    }

    /// Does not wait for the reply.
    pub async fn send(&mut self, call: &Call) -> Result<ResponseFuture> {
        Ok(self.request(call.uri.clone(), call.request.clone(), true).await?.1)
    }

    async fn request(&mut self, uri: Uri, message: Bytes, last: bool) -> Result<(SendStream<Bytes>, ResponseFuture)> {
        let request = Request::post(uri)
            .header(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") })
            .header(USER_AGENT, const { HeaderValue::from_static("etcd-sidecar-bench") })
            .header(TE, const { HeaderValue::from_static("trailers") })
            .body(())?;
        std::future::poll_fn(|cx| self.0.poll_ready(cx)).await?;
        let (response, mut requests) = self.0.send_request(request, false)?;
        requests.send_data(message, last)?;
        Ok((requests, response))
    }

    async fn start(&mut self, uri: Uri, message: Bytes, last: bool) -> Result<(SendStream<Bytes>, RecvStream)> {
        let (requests, response) = self.request(uri, message, last).await?;
        let (head, replies) = response.await?.into_parts();
        ensure!(head.status == StatusCode::OK, "HTTP status {}", head.status);
        // A call that fails at once has its status here.
        if replies.is_end_stream() && head.headers.contains_key("grpc-status") {
            ensure_ok(&head.headers)?;
        }
        Ok((requests, replies))
    }
}

pub struct Watch {
    /// Dropping it would cancel the watch.
    _requests: SendStream<Bytes>,
    replies: RecvStream,
    unread: BytesMut,
}

impl Watch {
    pub async fn expect_event(&mut self, size: usize) -> Result<()> {
        let events = self.next().await?.events;
        let mut sizes = events.iter().map(|event| event.pair.as_ref().map_or(0, |pair| pair.value.len()));
        ensure!(events.len() == 1 && sizes.next() == Some(size), "expected one event of {size} B, got {events:?}");
        Ok(())
    }

    async fn next(&mut self) -> Result<WatchResponse> {
        loop {
            if let Some(length) = messages::framed_length(&self.unread).filter(|length| *length <= self.unread.len()) {
                let reply = WatchResponse::decode(self.unread.split_to(length).freeze().slice(PREFIX..))?;
                ensure!(!reply.canceled, "the watch was canceled");
                return Ok(reply);
            }
            match next_data(&mut self.replies).await? {
                Some(data) => self.unread.extend_from_slice(&data),
                None => bail!("the watch ended with {:?}", self.replies.trailers().await?),
            }
        }
    }
}

fn uri(dialer: &Dialer, method: &str) -> Uri {
    format!("{}://{ETCD}/etcdserverpb.{method}", dialer.scheme()).parse().expect("every part is a constant")
}

async fn next_data(body: &mut RecvStream) -> Result<Option<Bytes>> {
    let Some(data) = body.data().await.transpose()? else { return Ok(None) };
    body.flow_control().release_capacity(data.len())?;
    Ok(Some(data))
}

fn ensure_ok(headers: &HeaderMap) -> Result<()> {
    ensure!(headers.get("grpc-status").is_some_and(|status| status == "0"), "the call ended with {headers:?}");
    Ok(())
}

fn check_size(prefix: &[u8], size: usize, value: usize) -> Result<()> {
    let announced = messages::framed_length(prefix);
    ensure!(announced == Some(size), "a reply of {size} B announced {announced:?}");
    ensure!(
        (value + PREFIX + 1..=value + MAX_ENVELOPE).contains(&size),
        "a reply of {size} B for a value of {value} B"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_reply_with_its_value_passes() {
        let (whole, keyless) = (messages::put("key", 256), messages::range("key"));
        assert!(check_size(&whole, whole.len(), 256).is_ok());
        assert!(check_size(&whole, whole.len() - 1, 256).is_err());
        assert!(check_size(&keyless, keyless.len(), 256).is_err());
        assert!(check_size(&[], 0, 0).is_err());
    }
}
