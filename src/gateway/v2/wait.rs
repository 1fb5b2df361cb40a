//! Waits for one change.

use std::collections::VecDeque;

use http::HeaderValue;
use parking_lot::Mutex;

use super::answer::{Error, ErrorCode, Event};
use super::node::{Node, is_hidden, names_beneath};
use super::query::Query;
use crate::client::{CallError, Replies};
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::{ResponseHeader, WatchCreateRequest, WatchEvent, WatchReply, WatchRequest};
use crate::gateway::call::Backend;
use crate::gateway::reply::{Reply, convert};
use crate::protocol::Code;

/// Keeps one connection's last watch for the wait that follows on. A new one that starts in the past
/// takes etcd 100 ms, and brings a whole batch of history.
#[derive(Default)]
pub struct Waiter(Mutex<Option<Watch>>);

struct Watch {
    /// Its `wait_index` is the next index to deliver.
    query: Query,
    /// The token that created the watch. A request with another token must not reuse it.
    token: Option<HeaderValue>,
    replies: Replies,
    /// Of the last reply that had a revision.
    header: ResponseHeader,
    unread: VecDeque<WatchEvent>,
    /// The last reply may have ended inside a revision.
    is_fragment: bool,
}

impl Waiter {
    /// Even the reply's head waits, since the outcome may be an error.
    pub async fn wait(&self, query: Query, backend: &Backend) -> Result<Reply, Error> {
        let kept = self.0.lock().take().filter(|kept| kept.query == query && kept.token.as_ref() == backend.token());
        let mut watch = match kept {
            Some(watch) => watch,
            None => {
                let (replies, header) = create(&query, backend).await?;
                Watch {
                    query,
                    token: backend.token().cloned(),
                    replies,
                    header,
                    unread: VecDeque::new(),
                    is_fragment: false,
                }
            }
        };
        let event = watch.next().await?;
        // Report the event's revision and not the member's newest, for clients that resume from `X-Etcd-Index`.
        let header = ResponseHeader { revision: event.kv.mod_revision, ..watch.header };
        if watch.has_another_at(header.revision).await? {
            return Err(ErrorCode::IndexCleared
                .at(header, format!("index {} changed several keys: read again", header.revision)));
        }
        watch.query.wait_index = header.revision.saturating_add(1);
        *self.0.lock() = Some(watch);
        let size = event.kv.value.len() + event.prev_kv.as_ref().map_or(0, |kv| kv.value.len());
        Ok(convert(size, move || in_v2(event).reply(header)).await?)
    }
}

impl Watch {
    async fn next(&mut self) -> Result<WatchEvent, Error> {
        loop {
            match self.unread.pop_front() {
                Some(event) if concerns(&self.query, &event) => return Ok(event),
                Some(_) => {}
                None => self.read().await?,
            }
        }
    }

    /// Whether `revision` has a second matching event. v2 can report only one for each index.
    async fn has_another_at(&mut self, revision: i64) -> Result<bool, Error> {
        loop {
            match self.unread.front() {
                Some(event) if event.kv.mod_revision != revision => return Ok(false),
                Some(event) if concerns(&self.query, event) => return Ok(true),
                Some(_) => _ = self.unread.pop_front(),
                None if self.is_fragment => self.read().await?,
                None => return Ok(false),
            }
        }
    }

    async fn read(&mut self) -> Result<(), Error> {
        let reply: WatchReply = self.replies.expect().await?;
        if reply.compact_revision != 0 {
            let header = ResponseHeader { revision: self.header.revision.max(reply.compact_revision), ..self.header };
            let (oldest, asked) = (reply.compact_revision.saturating_add(1), self.query.wait_index);
            return Err(ErrorCode::IndexCleared
                .at(header, format!("the requested history has been cleared [{oldest}/{asked}]")));
        }
        if reply.canceled {
            return Err(refusal(&reply));
        }
        (self.header, self.unread, self.is_fragment) = (reply.header, reply.events.into(), reply.fragment);
        Ok(())
    }
}

/// The widest range that the user's role allows: the key and what is beneath it, or only one of the two.
async fn create(query: &Query, backend: &Backend) -> Result<(Replies, ResponseHeader), Error> {
    let (key, beneath) = ((query.key.clone(), Vec::new()), query.beneath());
    let ranges = match (query.key.is_empty(), query.recursive) {
        (true, _) => vec![beneath],
        (false, true) => vec![(query.key.clone(), beneath.1.clone()), beneath, key],
        (false, false) => vec![key],
    };
    // One early: some releases drop a deletion at the very revision that was compacted, and say nothing.
    let start_revision = if query.wait_index > 1 { query.wait_index - 1 } else { query.wait_index };
    let mut refused = WatchReply::default();
    for (key, range_end) in ranges {
        let request = WatchRequest::create(WatchCreateRequest {
            key,
            range_end,
            start_revision,
            prev_kv: true,
            fragment: true,
            ..Default::default()
        });
        let mut replies = backend.send(&request).await?;
        let created: WatchReply = replies.expect().await?;
        if !created.canceled {
            return Ok((replies, created.header));
        }
        refused = created;
    }
    Err(refusal(&refused))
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
    event.kv.mod_revision >= query.wait_index && (event.kv.key == query.key || query.recursive && is_beneath())
}

fn in_v2(event: WatchEvent) -> Event {
    let (is_delete, WatchEvent { kv, prev_kv, .. }) = (event.is_delete(), event);
    let created = prev_kv.as_ref().map_or(0, |before| before.create_revision);
    let (action, node) = match is_delete {
        true => ("delete", Node::deleted(kv.key, created, kv.mod_revision)),
        false => ("set", Node::leaf(kv)),
    };
    Event { action, node, prev_node: prev_kv.map(Node::leaf) }
}
