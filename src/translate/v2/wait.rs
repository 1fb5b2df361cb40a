//! Waits for one change.

use super::answer::{Error, ErrorCode, Event};
use super::node::{Node, is_hidden, names_beneath};
use super::query::Query;
use crate::cluster::{CallError, Channel, Leader, Replies};
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::{ResponseHeader, WatchCreateRequest, WatchEvent, WatchReply, WatchRequest};
use crate::translate::MAX_REPLY;
use crate::translate::reply::{Reply, convert};

/// Even the reply's head waits, since the outcome may be an error.
pub async fn wait(query: &Query, channel: &Channel) -> Result<Reply, Error> {
    let (mut replies, created) = watch(query, channel).await?;
    loop {
        let reply: WatchReply = replies.expect().await?;
        if reply.compact_revision != 0 {
            let header = ResponseHeader { revision: created.revision.max(reply.compact_revision), ..created };
            let (oldest, asked) = (reply.compact_revision + 1, query.wait_index);
            return Err(ErrorCode::IndexCleared
                .at(header, format!("the requested history has been cleared [{oldest}/{asked}]")));
        }
        if reply.canceled {
            return Err(refusal(&reply));
        }
        let mut events = reply.events.into_iter().filter(|event| concerns(query, event));
        let Some(event) = events.next() else { continue };
        // Not the member's newest, so that a client that goes on from the header misses nothing either.
        let header = ResponseHeader { revision: event.kv.mod_revision, ..reply.header };
        // An index has room for one event. etcd sends all of a revision's in one message.
        if events.next().is_some_and(|next| next.kv.mod_revision == header.revision) {
            return Err(ErrorCode::IndexCleared
                .at(header, format!("index {} changed several keys: read again", header.revision)));
        }
        let size = event.kv.value.len() + event.prev_kv.as_ref().map_or(0, |kv| kv.value.len());
        return Ok(convert(size, move || in_v2(event).reply(header)).await?);
    }
}

/// The widest range that the user's role allows: the key and what is beneath it, or only one of the two.
async fn watch(query: &Query, channel: &Channel) -> Result<(Replies, ResponseHeader), Error> {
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
        let request = WatchRequest { create: WatchCreateRequest { key, range_end, start_revision, prev_kv: true } };
        let mut replies = channel.send(&request, Leader::Optional, MAX_REPLY).await?;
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
        _ => CallError::Unreadable(format!("the watch was cancelled: {}", reply.cancel_reason)).into(),
    }
}

fn concerns(query: &Query, event: &WatchEvent) -> bool {
    let is_beneath = || names_beneath(&query.key, &event.kv.key).is_some_and(|mut names| !names.any(is_hidden));
    event.kv.mod_revision >= query.wait_index && (event.kv.key == query.key || query.recursive && is_beneath())
}

fn in_v2(WatchEvent { is_delete, kv, prev_kv }: WatchEvent) -> Event {
    let created = prev_kv.as_ref().map_or(0, |before| before.create_revision);
    let (action, node) = match is_delete {
        true => ("delete", Node::deleted(kv.key, created, kv.mod_revision)),
        false => ("set", Node::leaf(kv)),
    };
    Event { action, node, prev_node: prev_kv.map(Node::leaf) }
}
