//! The fields of etcd's messages that the workloads use.

use bytes::{BufMut, Bytes};
use prost::Message;

/// Also a RangeRequest and a WatchCreateRequest, if it has no value.
#[derive(Message)]
struct PutRequest {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct WatchRequest {
    #[prost(message, tag = "1")]
    create: Option<PutRequest>,
}

#[derive(Message)]
pub struct WatchResponse {
    #[prost(bool, tag = "3")]
    pub created: bool,
    #[prost(bool, tag = "4")]
    pub canceled: bool,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<Event>,
}

#[derive(Message)]
pub struct Event {
    #[prost(message, tag = "2")]
    pub pair: Option<KeyValue>,
}

#[derive(Message)]
pub struct KeyValue {
    #[prost(bytes = "bytes", tag = "5")]
    pub value: Bytes,
}

/// A compression flag and a length come before each message.
pub const PREFIX: usize = 5;

pub fn range(key: &str) -> Bytes {
    put(key, 0)
}

pub fn put(key: &str, size: usize) -> Bytes {
    framed(&PutRequest { key: key.to_owned(), value: value(size) })
}

pub fn watch(key: &str) -> Bytes {
    framed(&WatchRequest { create: Some(PutRequest { key: key.to_owned(), value: Vec::new() }) })
}

pub fn value(size: usize) -> Vec<u8> {
    (0..=u8::MAX).cycle().take(size).collect()
}

/// The length, prefix included, of the message that starts here.
pub fn framed_length(start: &[u8]) -> Option<usize> {
    Some(PREFIX + u32::from_be_bytes(start.get(1..PREFIX)?.try_into().ok()?) as usize)
}

fn framed(message: &impl Message) -> Bytes {
    let mut frame = vec![0];
    frame.put_u32(message.encoded_len() as u32);
    frame.extend(message.encode_to_vec());
    frame.into()
}
