//! A plaintext etcd client on `h2`, for tests that need exact control of one connection.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use tokio::net::TcpStream;

pub type Error = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub struct Client {
    connection: h2::client::SendRequest<Bytes>,
    timeout: Duration,
}

/// One call's replies, as they come.
pub struct Replies {
    body: h2::RecvStream,
    status: http::HeaderMap,
    buffer: Vec<u8>,
    requests: h2::SendStream<Bytes>,
}

impl Client {
    pub async fn connect(address: &str) -> Result<Self, Error> {
        Self::connect_with(address, &h2::client::Builder::new()).await
    }

    pub async fn connect_with(address: &str, builder: &h2::client::Builder) -> Result<Self, Error> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (client, connection) = builder.clone().data_frame_budget(1 << 30).handshake(socket).await?;
        tokio::spawn(connection);
        Ok(Self::over(client))
    }

    pub fn over(connection: h2::client::SendRequest<Bytes>) -> Self {
        Self { connection, timeout: super::patience() }
    }

    /// Calls tell the server their deadline, and are reset when it passes.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    pub async fn put(&self, key: &str, value: &[u8]) -> Result<Reply, Error> {
        self.call("KV/Put", &Put { key: key.into(), value: value.into() }).await
    }

    /// Served by the member alone, whatever the state of the others.
    pub async fn get(&self, key: &str) -> Result<Vec<u8>, Error> {
        let reply: RangeReply = self.call("KV/Range", &Range { key: key.into(), serializable: true }).await?;
        Ok(reply.pairs.into_iter().next().unwrap_or_default().value)
    }

    pub async fn member_list(&self) -> Result<MemberList, Error> {
        self.call("Cluster/MemberList", &()).await
    }

    /// Returns once the watch is set up.
    pub async fn watch(&self, key: &str, start_revision: i64) -> Result<Replies, Error> {
        let request = WatchRequest { create: WatchCreate { key: key.into(), start_revision } };
        let mut replies = self.start("Watch/Watch", &request, false).await?;
        replies.next::<WatchReply>().await?;
        Ok(replies)
    }

    pub async fn call<R: Message + Default>(&self, method: &str, request: &impl Message) -> Result<R, Error> {
        let call = async {
            let mut replies = self.start(method, request, true).await?;
            let reply = replies.next().await?;
            while replies.fill().await? {}
            Ok(reply)
        };
        tokio::time::timeout(self.timeout, call).await?
    }

    /// For a message that is already encoded. It is sent as compressed if `headers` name an encoding.
    pub async fn call_bytes(&self, path: &str, headers: &[(&str, &str)], message: &[u8]) -> Result<Vec<u8>, Error> {
        self.open(path, headers, message, true).await?.next_bytes().await
    }

    /// Starts a call with its first message. `end` says that it is the last.
    pub async fn open(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        message: &[u8],
        end: bool,
    ) -> Result<Replies, Error> {
        let mut request = http::Request::post(format!("http://etcd{path}"));
        let has = |name: &str| headers.iter().any(|(given, _)| *given == name);
        let timeout = format!("{}m", self.timeout.as_millis());
        let defaults =
            [("content-type", "application/grpc")].into_iter().chain(end.then_some(("grpc-timeout", &*timeout)));
        for (name, value) in defaults.filter(|(name, _)| !has(name)).chain(headers.iter().copied()) {
            request = request.header(name, value);
        }
        let (response, mut requests) = self.connection.clone().ready().await?.send_request(request.body(())?, false)?;
        // This fails if the call was refused for its headers alone, and then the response says why.
        _ = requests.send_data(framed(has("grpc-encoding"), message), end);
        let (head, body) = response.await?.into_parts();
        Ok(Replies { body, status: head.headers, buffer: Vec::new(), requests })
    }

    async fn start(&self, method: &str, message: &impl Message, end: bool) -> Result<Replies, Error> {
        self.open(&format!("/etcdserverpb.{method}"), &[], &message.encode_to_vec(), end).await
    }
}

fn framed(is_compressed: bool, message: &[u8]) -> Bytes {
    [&[is_compressed.into()][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

impl Replies {
    /// Sends one more request on the stream.
    pub fn send(&mut self, message: &[u8]) {
        self.requests.send_data(framed(false, message), false).unwrap();
    }

    pub async fn next<R: Message + Default>(&mut self) -> Result<R, Error> {
        Ok(R::decode(&*self.next_bytes().await?)?)
    }

    pub async fn next_bytes(&mut self) -> Result<Vec<u8>, Error> {
        loop {
            if let [_, a, b, c, d, rest @ ..] = self.buffer.as_slice()
                && let Some(message) = rest.get(..u32::from_be_bytes([*a, *b, *c, *d]) as usize)
            {
                let reply = message.to_vec();
                self.buffer.drain(..5 + reply.len());
                return Ok(reply);
            }
            if !self.fill().await? {
                return Err("the stream ended".into());
            }
        }
    }

    /// False once the call has ended well.
    async fn fill(&mut self) -> Result<bool, Error> {
        if let Some(data) = self.body.data().await.transpose()? {
            self.buffer.extend_from_slice(&data);
            self.body.flow_control().release_capacity(data.len())?;
            return Ok(true);
        }
        self.status.extend(self.body.trailers().await?.unwrap_or_default());
        match self.status.get("grpc-status") {
            Some(code) if code == "0" => Ok(false),
            _ => Err(format!("{:?}", self.status).into()),
        }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Header {
    #[prost(uint64, tag = "2")]
    pub member_id: u64,
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

#[derive(Message)]
pub struct Reply {
    #[prost(message, required, tag = "1")]
    pub header: Header,
}

#[derive(Message)]
struct Put {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct Range {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bool, tag = "7")]
    serializable: bool,
}

#[derive(Message)]
struct RangeReply {
    #[prost(message, repeated, tag = "2")]
    pairs: Vec<Pair>,
}

#[derive(Message)]
pub struct Pair {
    #[prost(int64, tag = "3")]
    pub revision: i64,
    #[prost(bytes, tag = "5")]
    pub value: Vec<u8>,
}

#[derive(Message)]
struct WatchRequest {
    #[prost(message, required, tag = "1")]
    create: WatchCreate,
}

#[derive(Message)]
struct WatchCreate {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(int64, tag = "3")]
    start_revision: i64,
}

#[derive(Message)]
pub struct WatchReply {
    #[prost(int64, tag = "2")]
    pub id: i64,
    #[prost(bool, tag = "3")]
    pub created: bool,
    #[prost(bool, tag = "4")]
    pub canceled: bool,
    #[prost(string, tag = "6")]
    pub cancel_reason: String,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<WatchEvent>,
}

#[derive(Message)]
pub struct WatchEvent {
    #[prost(message, required, tag = "2")]
    pub pair: Pair,
}

#[derive(PartialEq, Message)]
pub struct MemberList {
    #[prost(message, repeated, tag = "2")]
    pub members: Vec<Member>,
}

#[derive(PartialEq, Message)]
pub struct Member {
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, repeated, tag = "3")]
    pub peer_urls: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    pub client_urls: Vec<String>,
}
