//! What the first bytes of a reply say.

use prost::Message;

use super::errors::EtcdError;
use super::fields::{Json, Proto, Value};
use super::messages::ResponseHeader;
use super::{Method, Responder};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ReplyStart {
    pub responder: Option<Responder>,
    /// These two are 0 where the header has none.
    pub revision: i64,
    pub term: u64,
    pub content: Content,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum Content {
    #[default]
    Other,
    /// A refused watch is both created and canceled. One that is canceled with no error was cancelled by the app.
    Watch { id: i64, created: bool, canceled: bool, error: Option<EtcdError> },
    /// A lease was granted or renewed. One that has expired has no TTL.
    Lease { id: i64, ttl: i64 },
    /// The gateway's form of a status. `None` is an error that is not etcd's own.
    Error(Option<EtcdError>),
}

/// The fields of a watch's reply that come before its reason and its events.
pub struct WatchStart {
    pub header: ResponseHeader,
    pub id: i64,
    pub created: bool,
    pub canceled: bool,
}

impl WatchStart {
    /// They are within this many bytes.
    pub const SIZE: usize = 72;

    pub fn of(start: &[u8]) -> Self {
        let message = Proto(start);
        let header = message.bytes(1).and_then(|header| ResponseHeader::decode(header).ok()).unwrap_or_default();
        Self { header, id: message.number(2) as i64, created: message.number(3) != 0, canceled: message.number(4) != 0 }
    }
}

impl ReplyStart {
    pub fn of_proto(method: Option<Method>, start: &[u8]) -> Self {
        // A streamed range wraps an ordinary reply.
        let start = if method == Some(Method::RangeStream) { Proto(start).bytes(1).unwrap_or_default() } else { start };
        let (message, mut header) = (Proto(start), [0; 4]);
        for field in start.first().filter(|first| **first == 0x0a).and(message.message(1)).into_iter().flatten() {
            if let (number @ 1..=4, Value::Number(value)) = field {
                header[number as usize - 1] = value;
            }
        }
        let [cluster, member, revision, term] = header;
        let content = match method {
            Some(Method::Watch) => match (message.number(3) != 0, message.number(4) != 0) {
                (false, false) => Content::Other,
                (created, canceled) => {
                    let reason = message.bytes(6).and_then(|reason| str::from_utf8(reason).ok());
                    Content::Watch {
                        id: message.number(2) as i64,
                        created,
                        canceled,
                        error: watch_error(message.number(5) != 0, reason),
                    }
                }
            },
            Some(Method::LeaseGrant | Method::LeaseKeepAlive) => {
                Content::Lease { id: message.number(2) as i64, ttl: message.number(3) as i64 }
            }
            _ => Content::Other,
        };
        Self { responder: Responder::new(cluster, member), revision: revision as i64, term, content }
    }

    pub fn of_json(method: Option<Method>, start: &[u8]) -> Self {
        let message = Json(start);
        let responder = Responder::new(message.number("\"cluster_id\""), message.number("\"member_id\""));
        let is_set = |name| message.text(name) == Some("true");
        let content = match method {
            _ if responder.is_none() && message.text("\"message\"").is_some() => {
                Content::Error(message.text("\"message\"").and_then(EtcdError::of))
            }
            Some(Method::Watch) => match (is_set("\"created\""), is_set("\"canceled\"")) {
                (false, false) => Content::Other,
                (created, canceled) => {
                    let error =
                        watch_error(message.text("\"compact_revision\"").is_some(), message.text("\"cancel_reason\""));
                    Content::Watch { id: message.number("\"watch_id\""), created, canceled, error }
                }
            },
            Some(Method::LeaseGrant | Method::LeaseKeepAlive) if message.text("\"ID\"").is_some() => {
                Content::Lease { id: message.number("\"ID\""), ttl: message.number("\"TTL\"") }
            }
            _ => Content::Other,
        };
        Self { responder, revision: message.number("\"revision\""), term: message.number("\"raft_term\""), content }
    }
}

fn watch_error(is_compacted: bool, reason: Option<&str>) -> Option<EtcdError> {
    match reason {
        _ if is_compacted => Some(EtcdError::Compacted),
        // The policy's refusal is not etcd's error.
        Some(reason) if reason.starts_with("etcd-sidecar:") => None,
        Some(reason) => Some(EtcdError::of_watch(reason).unwrap_or(EtcdError::Other)),
        None => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streamed_ranges_count_is_not_taken_for_its_term() {
        let range = [0x0a, 4, 0x18, 9, 0x20, 3, 0x20, 77];
        let read = |reply: &[u8]| {
            ReplyStart::of_proto(Some(Method::RangeStream), &[&[0x0a, reply.len() as u8], reply].concat())
        };
        assert_eq!((read(&range).revision, read(&range).term), (9, 3));
        assert_eq!(read(&range[6..]), ReplyStart::default());
    }
}
