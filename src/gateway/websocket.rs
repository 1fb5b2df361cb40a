//! JSON calls over a WebSocket. As in etcd, each message from the app is a request, and each reply is a text message.

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http::header::{
    AUTHORIZATION, CONNECTION, COOKIE, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, UPGRADE,
};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::app_stream::AppStream;
use super::body::Abort;
use super::reply::{self, Reply};
use super::session::Session;

/// Twice the JSON of the largest request that etcd takes by default.
const MAX_MESSAGE: usize = 4 * 1024 * 1024;
const READ_BUFFER: usize = 4096;

/// A request that has been upgraded, as the POST that it stands for.
pub struct Upgraded {
    head: Request<()>,
    /// Otherwise the call is made with the first message.
    streams_requests: bool,
}

/// The reply that switches protocols. `None` if the request does not ask for a WebSocket.
pub fn accept<B>(request: &Request<B>, streams_requests: bool) -> Option<(Reply, Upgraded)> {
    let headers = request.headers();
    let asks = headers.get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let key = headers
        .get(SEC_WEBSOCKET_KEY)
        .filter(|_| asks && request.method() == Method::GET && request.version() == Version::HTTP_11)?;
    let mut reply = http::Response::builder()
        .status(StatusCode::SWITCHING_PROTOCOLS)
        .header(CONNECTION, "Upgrade")
        .header(UPGRADE, "websocket")
        .header(SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()));
    if in_protocols(headers).is_some() {
        reply = reply.header(SEC_WEBSOCKET_PROTOCOL, "Bearer");
    }
    let mut head = Request::post(request.uri()).body(()).ok()?;
    head.headers_mut().clone_from(headers);
    // A browser cannot set `Authorization` on a WebSocket, so etcd also looks in these two places.
    if let Some(token) = in_cookies(headers).or(in_protocols(headers)) {
        head.headers_mut().insert(AUTHORIZATION, HeaderValue::try_from(token).ok()?);
    }
    Some((reply.body(reply::full(Bytes::new())).ok()?, Upgraded { head, streams_requests }))
}

/// Serves the call until either side ends it. `unread` came after the upgrade's request.
pub async fn serve(app: AppStream<'_>, unread: Vec<u8>, call: Upgraded, session: &Session<'_>) -> Result<(), Abort> {
    let config = WebSocketConfig::default().read_buffer_size(READ_BUFFER).write_buffer_size(0);
    let config = config.max_message_size(Some(MAX_MESSAGE)).max_frame_size(Some(MAX_MESSAGE));
    let (mut to_app, mut from_app) =
        WebSocketStream::from_partially_read(app, unread, Role::Server, Some(config)).await.split();
    let (sender, mut requests) = mpsc::channel(1);
    let reading = async {
        while let Some(Ok(message)) = from_app.next().await {
            if message.is_text() || message.is_binary() {
                _ = sender.send(Ok(message.into_data())).await;
            }
        }
    };
    let body =
        stream::poll_fn(move |cx| requests.poll_recv(cx)).take(if call.streams_requests { usize::MAX } else { 1 });
    let answering = async {
        let mut body = Box::pin(session.answer(call.head.map(|()| reply::streamed(body)))).await?.into_body();
        let mut kind = Data::Text;
        while let Some(chunk) = body.frame().await.transpose()?.and_then(|frame| frame.into_data().ok()) {
            // No chunk holds more than one message. A large message takes several.
            let (text, is_last) = match chunk.strip_suffix(b"\n") {
                Some(line) => (chunk.slice_ref(line), true),
                None => (chunk, body.is_end_stream()),
            };
            if to_app.send(Message::Frame(Frame::message(text, OpCode::Data(kind), is_last))).await.is_err() {
                return Ok(());
            }
            kind = if is_last { Data::Text } else { Data::Continue };
        }
        if kind == Data::Continue {
            _ = to_app.send(Message::Frame(Frame::message(Bytes::new(), OpCode::Data(kind), true))).await;
        }
        _ = to_app.close().await;
        Ok(())
    };
    tokio::select! {
        () = reading => Ok(()),
        answered = answering => answered,
    }
}

fn in_protocols(headers: &HeaderMap) -> Option<&str> {
    Some(headers.get(SEC_WEBSOCKET_PROTOCOL)?.to_str().ok()?.strip_prefix("Bearer,")?.trim())
}

fn in_cookies(headers: &HeaderMap) -> Option<&str> {
    let mut cookies =
        headers.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok()).flat_map(|line| line.split(';'));
    cookies.find_map(|cookie| cookie.trim().strip_prefix("token="))
}
