//! One gRPC connection for the sidecar's own calls. It closes when its last clone is dropped.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use h2::client::SendRequest;
use http::HeaderMap;
use prost::Message;
use tokio::time;

use super::connector::{Connected, Connector, Target, Verified};
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::Request;
use crate::net::HostPort;
use crate::protocol::{Code, Protocol, grpc};
use crate::relay::{LinkStream, Receipt};
use crate::telemetry::Failure;
use crate::tls::classify;

const MAX_REPLY: usize = 1024 * 1024;

#[derive(Clone)]
pub struct Channel {
    pub server: Arc<Verified>,
    address: SocketAddr,
    sender: SendRequest<Bytes>,
    receipt: Arc<Receipt>,
    connector: Arc<Connector>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Unreachable(#[from] Failure),
    /// The server's own answer.
    #[error("{message}")]
    Status { code: Code, message: String },
    #[error("{0}")]
    Broken(String),
}

/// Whether a member without a leader should refuse the call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leader {
    Required,
    Optional,
}

impl Channel {
    pub async fn open(connector: &Arc<Connector>, target: &Target) -> Result<Self, CallError> {
        Self::over(connector, connector.connect(target, Protocol::Http2).await?).await
    }

    pub async fn over(
        connector: &Arc<Connector>,
        (connected, server): (Connected, Verified),
    ) -> Result<Self, CallError> {
        let Connected { link, address, mark } = connected;
        let (stream, receipt) = LinkStream::new(link);
        let (sender, connection) = h2::client::handshake(stream).await.map_err(broken)?;
        tokio::spawn(async move {
            _ = connection.await;
            drop(mark);
        });
        Ok(Self { server: server.into(), address, sender, receipt, connector: connector.clone() })
    }

    pub fn is_open(&self) -> bool {
        !self.receipt.has_ended()
    }

    /// The first reply. A stream is cancelled after it.
    pub async fn call<R: Request>(&self, request: &R, leader: Leader) -> Result<R::Reply, CallError> {
        let timeout = self.connector.timeout;
        let exchange = time::timeout(timeout, self.exchange(request, leader)).await;
        exchange.unwrap_or_else(|_| Err(broken(format!("no reply in {timeout:?}"))))
    }

    async fn exchange<R: Request>(&self, request: &R, leader: Leader) -> Result<R::Reply, CallError> {
        let mut head =
            http::Request::post(format!("https://{}{}", HostPort::from(self.address), R::METHOD.grpc_path()))
                .header("content-type", "application/grpc")
                .header("te", "trailers")
                .header("user-agent", concat!("etcd-sidecar/", env!("CARGO_PKG_VERSION")));
        if leader == Leader::Required {
            head = head.header("hasleader", "true");
        }
        let (is_stream, failed) = (R::METHOD.is_long_lived(), |error| self.explain(&error));
        let mut sender = self.sender.clone().ready().await.map_err(failed)?;
        let (response, mut body) = sender.send_request(head.body(()).map_err(broken)?, false).map_err(failed)?;
        // A server may have answered already, and its answer says more than this error.
        _ = body.send_data(grpc::frame(false, &request.encode_to_vec()).into(), !is_stream);

        let (head, mut stream) = response.await.map_err(failed)?.into_parts();
        let mut reply = Vec::new();
        while !(is_stream && grpc::split_message(&reply).is_some()) {
            let Some(data) = stream.data().await.transpose().map_err(failed)? else {
                let trailers = stream.trailers().await.map_err(failed)?;
                check_status(trailers.as_ref().unwrap_or(&head.headers), head.status)?;
                break;
            };
            reply.extend_from_slice(&data);
            if reply.len() > MAX_REPLY {
                return Err(broken("the reply is larger than 1 MiB"));
            }
            stream.flow_control().release_capacity(data.len()).map_err(failed)?;
        }
        let reply = grpc::split_message(&reply).and_then(|(_, message, _)| R::Reply::decode(message).ok());
        reply.ok_or_else(|| broken("the reply is not etcd's"))
    }

    fn explain(&self, error: &h2::Error) -> CallError {
        let failure = self.receipt.fault().and_then(|fault| self.connector.explain(fault));
        let failure = failure.or_else(|| self.receipt.ended_without_data().then(classify::closed_after_handshake));
        failure.map_or_else(|| broken(error), CallError::Unreachable)
    }
}

impl CallError {
    pub fn etcd_error(&self) -> Option<EtcdError> {
        match self {
            Self::Status { message, .. } => EtcdError::of(message),
            _ => None,
        }
    }
}

fn check_status(trailers: &HeaderMap, http_status: http::StatusCode) -> Result<(), CallError> {
    let text = |name| trailers.get(name).and_then(|value| value.to_str().ok());
    match text("grpc-status").and_then(|code| code.parse().ok()) {
        Some(0) => Ok(()),
        Some(code) => {
            let message = percent_encoding::percent_decode_str(text("grpc-message").unwrap_or_default());
            Err(CallError::Status { code: Code::Grpc(code), message: message.decode_utf8_lossy().into_owned() })
        }
        None => Err(broken(format!("the reply is HTTP {http_status} and not gRPC"))),
    }
}

fn broken(problem: impl ToString) -> CallError {
    CallError::Broken(problem.to_string())
}
