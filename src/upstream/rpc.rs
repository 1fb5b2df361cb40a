//! The sidecar's own gRPC calls to etcd. All of them only read.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time;
use tokio_rustls::client::TlsStream;

use super::{Claim, Upstream, classify};
use crate::protocol::{Member, Protocol, grpc_frame, grpc_unframe};
use crate::telemetry::Failure;

const MAX_REPLY: usize = 1024 * 1024;
/// After a failed call, how long an alert that explains it may take to be read.
const ALERT_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, thiserror::Error)]
pub enum RpcError {
    #[error(transparent)]
    Unreachable(#[from] Failure),
    /// etcd's own answer.
    #[error("{message}")]
    Status { code: u8, message: String },
    #[error("{0}")]
    Broken(String),
}

pub trait Rpc: Message {
    const PATH: &str;
    type Reply: Message + Default;
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct ResponseHeader {
    #[prost(uint64, tag = "1")]
    pub cluster_id: u64,
    #[prost(uint64, tag = "2")]
    pub member_id: u64,
}

#[derive(Clone, Message)]
pub struct MemberListRequest {}

#[derive(Clone, Message)]
pub struct MemberListReply {
    #[prost(message, required, tag = "1")]
    pub header: ResponseHeader,
    #[prost(message, repeated, tag = "2")]
    pub members: Vec<Member>,
}

impl Rpc for MemberListRequest {
    const PATH: &str = "/etcdserverpb.Cluster/MemberList";
    type Reply = MemberListReply;
}

#[derive(Clone, Message)]
pub struct StatusRequest {}

#[derive(Clone, Message)]
pub struct StatusReply {
    #[prost(message, required, tag = "1")]
    pub header: ResponseHeader,
    #[prost(string, tag = "2")]
    pub version: String,
    /// 0 if there is none.
    #[prost(uint64, tag = "4")]
    pub leader: u64,
    /// Alarms, and the lack of a leader.
    #[prost(string, repeated, tag = "8")]
    pub errors: Vec<String>,
    #[prost(bool, tag = "10")]
    pub is_learner: bool,
}

impl Rpc for StatusRequest {
    const PATH: &str = "/etcdserverpb.Maintenance/Status";
    type Reply = StatusReply;
}

#[derive(Clone, Message)]
pub struct RangeRequest {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub range_end: Vec<u8>,
    #[prost(bool, tag = "7")]
    pub serializable: bool,
    #[prost(bool, tag = "9")]
    pub count_only: bool,
}

#[derive(Clone, Message)]
pub struct RangeReply {
    #[prost(int64, tag = "4")]
    pub count: i64,
}

impl RangeRequest {
    /// Asks one member how many keys there are, so that no key or value comes back.
    pub fn count(key: Vec<u8>, range_end: Vec<u8>) -> Self {
        Self { key, range_end, serializable: true, count_only: true }
    }
}

impl Rpc for RangeRequest {
    const PATH: &str = "/etcdserverpb.KV/Range";
    type Reply = RangeReply;
}

/// Whether a member without a leader should refuse the call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leader {
    Required,
    Optional,
}

impl Upstream {
    /// Makes one call on a connection of its own.
    pub async fn call<R: Rpc>(
        &self,
        address: SocketAddr,
        claims: &[Claim],
        request: &R,
        leader: Leader,
    ) -> Result<R::Reply, RpcError> {
        let (mut stream, _mark) = self.open_stream(address, claims, Protocol::Http2).await?;
        self.call_on(&mut stream, address, request, leader).await
    }

    /// Makes one call on a new connection, and closes it.
    pub async fn call_on<R: Rpc>(
        &self,
        stream: &mut TlsStream<TcpStream>,
        address: SocketAddr,
        request: &R,
        leader: Leader,
    ) -> Result<R::Reply, RpcError> {
        let exchange = exchange(&mut *stream, address, R::PATH, grpc_frame(false, &request.encode_to_vec()), leader);
        let body = match time::timeout(self.timeout, exchange).await {
            Ok(Ok(outcome)) => outcome?,
            Err(_) => return Err(RpcError::Broken(format!("no reply in {:?}", self.timeout))),
            Ok(Err(error)) => {
                // h2 keeps only an error's text, so ask TLS itself what went wrong.
                let read = time::timeout(ALERT_WAIT, stream.read(&mut [0])).await;
                let fault = match (stream.get_mut().1.process_new_packets(), read) {
                    (Err(error), _) => Some(crate::tls::Fault::Tls(error)),
                    (Ok(_), Ok(Err(error))) => Some(classify::unwrap_io(error)),
                    (Ok(state), _) if state.peer_has_closed() && error.is_io() => {
                        return Err(classify::dismissed().into());
                    }
                    _ => None,
                };
                let failure = fault.and_then(|fault| self.explain(&fault));
                return Err(failure.map_or_else(|| RpcError::Broken(error.to_string()), RpcError::Unreachable));
            }
        };
        _ = time::timeout(ALERT_WAIT, stream.shutdown()).await;
        let reply = grpc_unframe(&body).and_then(|(_, message)| R::Reply::decode(message).ok());
        reply.ok_or_else(|| RpcError::Broken("the reply is not etcd's".to_owned()))
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    address: SocketAddr,
    path: &str,
    body: Vec<u8>,
    leader: Leader,
) -> Result<Result<Vec<u8>, RpcError>, h2::Error> {
    let mut request = http::Request::post(format!("https://{}{path}", crate::net::HostPort::from(address)))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .header("user-agent", concat!("etcd-sidecar/", env!("CARGO_PKG_VERSION")));
    if leader == Leader::Required {
        request = request.header("hasleader", "true");
    }
    let request = match request.body(()) {
        Ok(request) => request,
        Err(error) => return Ok(Err(RpcError::Broken(error.to_string()))),
    };
    let (mut client, connection) = h2::client::handshake(stream).await?;
    let (response, mut sender) = client.send_request(request, false)?;
    sender.send_data(Bytes::from(body), true)?;
    let mut reply = std::pin::pin!(read_reply(response));
    tokio::select! {
        biased;
        reply = &mut reply => reply,
        // When the connection ends, the reply is complete or has failed.
        _ = connection => reply.await,
    }
}

async fn read_reply(response: h2::client::ResponseFuture) -> Result<Result<Vec<u8>, RpcError>, h2::Error> {
    let (head, mut stream) = response.await?.into_parts();
    let mut body = Vec::new();
    while let Some(data) = stream.data().await.transpose()? {
        body.extend_from_slice(&data);
        if body.len() > MAX_REPLY {
            return Ok(Err(RpcError::Broken("the reply is larger than 1 MiB".to_owned())));
        }
        stream.flow_control().release_capacity(data.len())?;
    }
    let trailers = stream.trailers().await?.unwrap_or(head.headers);
    let text = |name| trailers.get(name).and_then(|value| value.to_str().ok());
    Ok(match text("grpc-status").and_then(|code| code.parse().ok()) {
        Some(0) => Ok(body),
        Some(code) => {
            let message = percent_encoding::percent_decode_str(text("grpc-message").unwrap_or_default());
            Err(RpcError::Status { code, message: message.decode_utf8_lossy().into_owned() })
        }
        None => Err(RpcError::Broken(format!("the reply is HTTP {} and not gRPC", head.status))),
    })
}
