//! A client of etcd's JSON gateway, over HTTP/1.1.

use std::future::poll_fn;
use std::pin::Pin;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{CONTENT_TYPE, HOST};
use http::{Request, StatusCode};
use hyper::body::Body;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use super::dial::Dialer;
use super::messages;
use crate::lab::ETCD;

/// Reads one key again and again, on one connection.
pub struct JsonReader {
    sender: SendRequest<String>,
    request: String,
    expected: String,
}

impl JsonReader {
    pub async fn open(dialer: &Dialer, key: &str, size: usize) -> Result<Self> {
        let (sender, connection) = handshake(TokioIo::new(dialer.dial().await?)).await?;
        tokio::spawn(connection);
        let request = json!({ "key": BASE64_STANDARD.encode(key) }).to_string();
        Ok(Self { sender, request, expected: BASE64_STANDARD.encode(messages::value(size)) })
    }

    pub async fn read(&mut self) -> Result<()> {
        let request = Request::post("/v3/kv/range")
            .header(HOST, ETCD.to_string())
            .header(CONTENT_TYPE, "application/json")
            .body(self.request.clone())?;
        self.sender.ready().await?;
        let (head, mut body) = self.sender.send_request(request).await?.into_parts();
        let mut text = Vec::new();
        while let Some(frame) = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await {
            text.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
        ensure!(head.status == StatusCode::OK, "HTTP status {}: {}", head.status, String::from_utf8_lossy(&text));
        let reply: Value = serde_json::from_slice(&text)?;
        ensure!(reply["kvs"][0]["value"] == self.expected, "the value is not in {reply}");
        Ok(())
    }
}
