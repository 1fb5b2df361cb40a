//! Single HTTP/1 requests.

use std::net::SocketAddr;
use std::pin::pin;

use http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::HostPort;

pub struct Reply {
    pub status: StatusCode,
    pub body: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Request(#[from] http::Error),
    #[error(transparent)]
    Protocol(#[from] hyper::Error),
    #[error(transparent)]
    Body(Box<dyn std::error::Error + Send + Sync>),
    #[error("the reply is larger than {0} bytes")]
    TooLarge(usize),
}

/// Makes one request on `stream`, and refuses a reply of more than `limit` bytes.
pub async fn fetch(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    address: SocketAddr,
    path: &str,
    body: &str,
    limit: usize,
) -> Result<Reply, Error> {
    let request = Request::builder()
        .method(if body.is_empty() { Method::GET } else { Method::POST })
        .uri(path)
        .header(header::HOST, HostPort::from(address).to_string())
        // Without it, etcd's gateway can act as the user that its own certificate names.
        .header(header::ACCEPT, "*/*")
        .header(header::USER_AGENT, concat!("etcd-sidecar/", env!("CARGO_PKG_VERSION")))
        .body(body.to_owned())?;
    send(stream, request, limit).await
}

/// The same, for any request.
pub async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<String>,
    limit: usize,
) -> Result<Reply, Error> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut client, connection) = handshake.await?;
    let mut reply = pin!(async {
        let (head, incoming) = client.send_request(request).await?.into_parts();
        let body = match Limited::new(incoming, limit).collect().await {
            Ok(collected) => collected.to_bytes(),
            Err(error) if error.is::<LengthLimitError>() => {
                return Err(Error::TooLarge(limit));
            }
            Err(error) => return Err(Error::Body(error)),
        };
        Ok(Reply { status: head.status, body: String::from_utf8_lossy(&body).into_owned() })
    });
    // The connection must be dropped when it ends, which completes or fails the reply.
    let ended = async move { _ = connection.await };
    tokio::select! {
        biased;
        reply = &mut reply => return reply,
        () = ended => {}
    }
    reply.await
}
