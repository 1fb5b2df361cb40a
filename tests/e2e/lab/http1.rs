//! A plaintext HTTP/1.1 client, on one kept-alive connection.

use base64::Engine;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::patience;

pub struct Http1 {
    sender: SendRequest<String>,
    /// Sent with every request.
    pub headers: HeaderMap,
}

/// A reply whose body is read as it comes.
pub struct Lines {
    pub status: u16,
    pub headers: HeaderMap,
    body: Incoming,
    buffer: Vec<u8>,
}

impl Http1 {
    pub async fn connect(address: &str) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (sender, connection) = handshake(TokioIo::new(socket)).await.unwrap();
        tokio::spawn(connection);
        let headers =
            [("host", "etcd"), ("accept", "*/*")].map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        Self { sender, headers: HeaderMap::from_iter(headers) }
    }

    pub async fn send(&mut self, verb: &str, target: &str, body: impl ToString) -> hyper::Result<Lines> {
        let mut request = Request::builder().method(verb).uri(target).body(body.to_string()).unwrap();
        request.headers_mut().clone_from(&self.headers);
        self.sender.ready().await?;
        let reply: Response<_> = timeout(patience(), self.sender.send_request(request)).await.expect(target)?;
        let (head, body) = reply.into_parts();
        Ok(Lines { status: head.status.as_u16(), headers: head.headers, body, buffer: Vec::new() })
    }

    /// Calls a path under `/v3/`.
    pub async fn post(&mut self, path: &str, body: impl ToString) -> (u16, Value) {
        self.send("POST", &format!("/v3/{path}"), body).await.expect(path).whole().await
    }

    pub async fn get(&mut self, target: &str) -> (u16, Value) {
        self.send("GET", target, "").await.expect(target).whole().await
    }
}

impl Lines {
    /// As JSON, or as a string if it is none.
    pub async fn next(&mut self) -> hyper::Result<Option<Value>> {
        let mut end = memchr::memchr(b'\n', &self.buffer);
        while end.is_none() {
            let Some(frame) = timeout(patience(), self.body.frame()).await.unwrap().transpose()? else { break };
            let data = frame.into_data().unwrap_or_default();
            end = memchr::memchr(b'\n', &data).map(|end| self.buffer.len() + end);
            self.buffer.extend_from_slice(&data);
        }
        let line: Vec<_> = self.buffer.drain(..end.map_or(self.buffer.len(), |end| end + 1)).collect();
        let mut parser = serde_json::Deserializer::from_slice(&line);
        parser.disable_recursion_limit();
        let json = serde::Deserialize::deserialize(&mut parser);
        Ok((!line.is_empty()).then(|| json.unwrap_or_else(|_| String::from_utf8_lossy(&line).trim().into())))
    }

    /// The status and the body: its one line, or a list of them.
    pub async fn whole(mut self) -> (u16, Value) {
        let mut lines = Vec::new();
        while let Some(line) = self.next().await.unwrap() {
            lines.push(line);
        }
        (self.status, if lines.len() == 1 { lines.remove(0) } else { lines.into() })
    }
}

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    base64::engine::general_purpose::STANDARD.encode(bytes)
}
