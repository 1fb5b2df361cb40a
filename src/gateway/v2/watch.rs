//! A v3 watch, as a series of v2 events with an index each.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;

use super::answer::{Error, ErrorCode};
use super::index::{Index, MAX_NUMBERED};
use super::keys::{is_hidden, names_beneath};
use super::query::{Extent, Query};
use super::tree::Leaf;
use crate::client::{CallError, Replies};
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::{RangeRequest, ResponseHeader, WatchCreateRequest, WatchEvent, WatchReply, WatchRequest};
use crate::gateway::budget::{Charge, Charged};
use crate::gateway::call::Backend;
use crate::gateway::memory::Memory;
use crate::protocol::Code;

pub struct Watch {
    /// Its `wait_index` is the lowest index still to be told.
    pub query: Query,
    /// Of the last reply that had a revision.
    pub header: ResponseHeader,
    /// The first key and the first revision that etcd was asked for.
    start: (Vec<u8>, i64),
    replies: Replies,
    unread: VecDeque<WatchEvent>,
    /// The last reply may have ended inside a revision.
    is_fragment: bool,
    /// The revision of the last change that was counted, and how many it has had so far.
    counted: (i64, u64),
    memory: Arc<Memory>,
    /// For the last reply, and for the JSON that is made of it.
    charge: Option<Arc<Charge>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Event<'a> {
    action: &'static str,
    node: Leaf<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prev_node: Option<Leaf<'a>>,
}

impl Watch {
    /// Watches the widest range that the user's role allows: the key and what is beneath it, or only one of the two.
    pub async fn create(query: Query, backend: &Backend) -> Result<Self, Error> {
        let (key, beneath) = ((query.key.clone(), Vec::new()), query.beneath());
        let ranges = match query.extent {
            Extent::Both => vec![(query.key.clone(), beneath.1.clone()), beneath, key],
            Extent::Beneath => vec![beneath],
            Extent::Key => vec![key],
        };
        // Some releases drop a deletion at the very revision that was compacted, and say nothing. Starting one early
        // makes that an error. A client that has a revision's last index has seen that revision, and needs no such care.
        let revision = query.wait_index.revision();
        let start_revision =
            if revision > 1 && query.wait_index != Index::end_of(revision) { revision - 1 } else { revision };
        let mut refused = WatchReply::default();
        for (key, range_end) in ranges {
            let start = (key.clone(), start_revision);
            let create = WatchCreateRequest {
                key,
                range_end,
                start_revision,
                prev_kv: true,
                fragment: true,
                ..Default::default()
            };
            let mut replies = backend.send(&WatchRequest::create(create)).await?;
            let created: WatchReply = replies.expect().await?;
            if created.canceled {
                refused = created;
            } else if query.wait_index.is_past_numbered() {
                let cause = format!("revision {revision} changed more than {MAX_NUMBERED} keys: read again");
                return Err(ErrorCode::IndexCleared.at(created.header, cause));
            } else {
                let (header, unread, memory) = (created.header, VecDeque::new(), backend.memory.clone());
                return Ok(Self {
                    query,
                    header,
                    start,
                    replies,
                    unread,
                    is_fragment: false,
                    counted: (0, 0),
                    memory,
                    charge: None,
                });
            }
        }
        Err(refusal(&refused))
    }

    /// Whether it starts in the past, so that its first change may have happened already.
    pub fn is_behind(&self) -> bool {
        self.query.wait_index != Index(0) && self.query.wait_index <= Index::end_of(self.header.revision)
    }

    /// Whether etcd has sent changes that have not been told yet.
    pub fn has_more(&self) -> bool {
        !self.unread.is_empty() || self.is_fragment
    }

    /// Asks at once what the watch itself would tell only after a while.
    pub async fn is_compacted(&self, backend: &Backend) -> bool {
        let (key, revision) = self.start.clone();
        let counted = backend.unary(&RangeRequest { revision, ..RangeRequest::count(key, Vec::new()) }).await;
        counted.is_err_and(|error| error.etcd_error() == Some(EtcdError::Compacted))
    }

    /// The next change's index, and its line of JSON. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<(Index, Bytes), Error> {
        loop {
            // A change's index depends on whether another follows in the same revision.
            let is_known = self.unread.len() > 1 || !self.is_fragment;
            let Some(event) = is_known.then(|| self.unread.pop_front()).flatten() else {
                self.read().await?;
                continue;
            };
            let revision = event.kv.mod_revision;
            self.counted = (revision, if self.counted.0 == revision { self.counted.1 + 1 } else { 1 });
            let index = match self.unread.front() {
                Some(next) if next.kv.mod_revision == revision => Index::inside(revision, self.counted.1),
                _ => Some(Index::end_of(revision)),
            };
            if let Some(index) = index.filter(|index| *index >= self.query.wait_index) {
                self.query.wait_index = index.next();
                return Ok((index, Bytes::from_owner(Charged(to_json(&event, index), self.charge.clone()))));
            }
            if self.query.wait_index.is_past_numbered() {
                return Err(ErrorCode::IndexCleared.at(self.header, "too many keys were changed: read again"));
            }
        }
    }

    async fn read(&mut self) -> Result<(), Error> {
        self.charge = None;
        let mut charge = self.memory.for_call();
        self.memory.grow(&mut charge, 3 * self.replies.next_length().await?.unwrap_or(0)).await;
        let reply: WatchReply = self.replies.expect().await?;
        if reply.compact_revision != 0 {
            let header = ResponseHeader { revision: self.header.revision.max(reply.compact_revision), ..self.header };
            let (Index(oldest), Index(asked)) = (Index::end_of(reply.compact_revision), self.query.wait_index);
            return Err(ErrorCode::IndexCleared
                .at(header, format!("the requested history has been cleared [{oldest}/{asked}]")));
        }
        if reply.canceled {
            return Err(refusal(&reply));
        }
        self.unread.extend(reply.events.into_iter().filter(|event| concerns(&self.query, event)));
        (self.header, self.is_fragment) = (reply.header, reply.fragment);
        self.charge = self.has_more().then(|| charge.into());
        Ok(())
    }
}

fn refusal(reply: &WatchReply) -> Error {
    match EtcdError::of_watch(&reply.cancel_reason) {
        Some(EtcdError::PermissionDenied | EtcdError::NoUser) => {
            ErrorCode::Unauthorized.at(reply.header, &reply.cancel_reason)
        }
        Some(EtcdError::InvalidAuthToken) => {
            CallError::Status { code: Code::Grpc(16), message: "etcdserver: invalid auth token".to_owned() }.into()
        }
        _ => CallError::Unreadable(format!("the watch was cancelled: {}", reply.cancel_reason)).into(),
    }
}

fn concerns(query: &Query, event: &WatchEvent) -> bool {
    let is_beneath = || names_beneath(&query.key, &event.kv.key).is_some_and(|mut names| !names.any(is_hidden));
    event.kv.key == query.key || query.recursive && is_beneath()
}

fn to_json(event: &WatchEvent, index: Index) -> Vec<u8> {
    let (mut node, prev_node) = (Leaf::of(&event.kv), event.prev_kv.as_ref().map(Leaf::of));
    (node.modified_index, node.created_index) = (index, node.created_index.min(index));
    if event.is_delete() {
        (node.value, node.created_index) = (None, prev_node.as_ref().map_or(index, |before| before.created_index));
    }
    let action = if event.is_delete() { "delete" } else { "set" };
    let mut json = serde_json::to_vec(&Event { action, node, prev_node }).expect("an event is only text and numbers");
    json.push(b'\n');
    json
}
