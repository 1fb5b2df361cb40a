//! Reads a key or a folder, at one revision.

use bytes::Bytes;
use futures_util::stream;
use http::StatusCode;
use prost::Message;

use super::answer::{Error, ErrorCode, with_headers};
use super::keys::{past_folder, past_key};
use super::query::{Extent, Query};
use super::tree::Tree;
use crate::client::CallError;
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::{KeyValue, RangeReply, RangeRequest, ResponseHeader};
use crate::gateway::MAX_REPLY;
use crate::gateway::budget::Charge;
use crate::gateway::call::Backend;
use crate::gateway::events::CallEvents;
use crate::gateway::reply::{self, CHUNK, Reply, convert};
use crate::gateway::review::Review;
use crate::protocol::Notice;

/// A listing reads in pages, so that it can skip subfolders. etcd counts all remaining keys for each page, so the pages
/// grow quickly, and there are never many.
const FIRST_PAGE: i64 = 1000;
const PAGE_GROWTH: i64 = 4;
/// A page whose own keys lie in more runs than this has their values read in one range, with the subfolders between them.
const MAX_RUNS: usize = 32;

struct Reader<'a> {
    query: &'a Query,
    backend: &'a Backend,
    /// The first reply's header. Every later read uses its revision.
    header: ResponseHeader,
    /// The memory that the replies so far have taken.
    size: usize,
    charge: Charge,
}

pub async fn read(
    query: &Query,
    backend: &Backend,
    events: &CallEvents,
    review: Option<&Review>,
) -> Result<Reply, Error> {
    let mut reader =
        Reader { query, backend, header: ResponseHeader::default(), size: 0, charge: backend.memory.for_call() };
    let kvs = reader.keys().await?;
    let Reader { header, size, charge, .. } = reader;
    events.header(header);
    // An audit must tell of the keys that the policy would hide.
    let is_hidden = |kv: &KeyValue| query.allowed == if kv.key == query.key { Extent::Beneath } else { Extent::Key };
    if let Some(review) = review.filter(|_| kvs.iter().any(is_hidden)) {
        review.judge(query.needs(query.extent)).map_err(CallError::from)?;
    }
    if kvs.is_empty() && !query.key.is_empty() {
        return Err(ErrorCode::KeyNotFound.at(header, query.shown_key()));
    }
    let (root, depth) = (query.key.clone().into(), if query.recursive { usize::MAX } else { 1 });
    let mut tree = convert(size, move || Tree::new(root, kvs, depth)).await?;
    if tree.hides_data {
        events.notice(Notice::V2HidesData);
    }
    let (first, is_whole) = next_chunk(&mut tree, br#"{"action":"get","node":"#.into());
    let body = match is_whole && charge.is_empty() {
        true => reply::full(first),
        false => reply::streamed(stream::unfold(
            (Some(first), is_whole, tree, charge),
            async |(first, is_whole, mut tree, charge)| {
                let (chunk, is_whole) = match first {
                    Some(first) => (first, is_whole),
                    None if is_whole => return None,
                    None => {
                        // Other connections get their turn between chunks.
                        tokio::task::yield_now().await;
                        next_chunk(&mut tree, Vec::new())
                    }
                };
                Some((Ok(chunk), (None, is_whole, tree, charge)))
            },
        )),
    };
    Ok(with_headers(reply::with_body(StatusCode::OK, "application/json", body), header))
}

/// Also tells whether it is the last.
fn next_chunk(tree: &mut Tree, mut json: Vec<u8>) -> (Bytes, bool) {
    let is_whole = tree.write(&mut json, CHUNK);
    json.extend_from_slice(if is_whole { b"}\n" } else { b"" });
    (json.into(), is_whole)
}

impl Reader<'_> {
    /// The keys beneath the one that is asked for, and that one itself. A role may allow only one of the two.
    async fn keys(&mut self) -> Result<Vec<KeyValue>, CallError> {
        let is_denied = |error: &CallError| error.etcd_error() == Some(EtcdError::PermissionDenied);
        let (key, range_end) = self.query.beneath();
        let beneath = match self.query.recursive {
            _ if self.query.extent == Extent::Key => Ok(Vec::new()),
            true => self.range(RangeRequest { key, range_end, ..RangeRequest::default() }).await.map(|reply| reply.kvs),
            false => self.listing(key, range_end).await,
        };
        if self.query.extent == Extent::Beneath || beneath.as_ref().is_err_and(|error| !is_denied(error)) {
            return beneath;
        }
        match self.range(RangeRequest { key: self.query.key.clone(), ..RangeRequest::default() }).await {
            Ok(own) => {
                let mut kvs = beneath.unwrap_or_default();
                kvs.splice(..0, own.kvs);
                Ok(kvs)
            }
            Err(error) if is_denied(&error) && self.query.extent == Extent::Both => beneath,
            Err(error) => Err(error),
        }
    }

    /// The folder's own keys, and one key of each subfolder.
    async fn listing(&mut self, mut key: Vec<u8>, range_end: Vec<u8>) -> Result<Vec<KeyValue>, CallError> {
        let (mut listing, mut limit, mut keys_only) = (Vec::new(), FIRST_PAGE, true);
        loop {
            let page = RangeRequest { key, range_end: range_end.clone(), limit, keys_only, ..RangeRequest::default() };
            let RangeReply { mut kvs, more, .. } = self.range(page).await?;
            let next = kvs
                .last()
                .filter(|_| more)
                .map(|last| self.subfolder_of(last).map_or(past_key(&last.key), past_folder));
            kvs.dedup_by(|next, kept| {
                self.subfolder_of(kept).is_some_and(|kept| self.subfolder_of(next) == Some(kept))
            });
            let has_subfolders = kvs.iter().any(|kv| self.subfolder_of(kv).is_some());
            listing.extend(if keys_only { self.with_values(kvs).await? } else { kvs });
            let Some(next) = next else { return Ok(listing) };
            (key, limit, keys_only) = (next, limit.saturating_mul(PAGE_GROWTH), has_subfolders);
        }
    }

    /// Reads the folder's own keys again, with their values.
    async fn with_values(&mut self, mut kvs: Vec<KeyValue>) -> Result<Vec<KeyValue>, CallError> {
        let is_own = |kv: &KeyValue| self.subfolder_of(kv).is_none();
        let runs = kvs.chunk_by(|one, other| is_own(one) && is_own(other)).filter(|run| is_own(&run[0]));
        let mut ranges: Vec<_> = runs.map(|run| (run[0].key.to_vec(), past_key(&run[run.len() - 1].key))).collect();
        if ranges.len() > MAX_RUNS {
            ranges = vec![(ranges[0].0.clone(), ranges[ranges.len() - 1].1.clone())];
        }
        kvs.retain(|kv| !is_own(kv));
        for (key, range_end) in ranges {
            let reply = self.range(RangeRequest { key, range_end, ..RangeRequest::default() }).await?;
            kvs.extend(reply.kvs.into_iter().filter(|kv| self.subfolder_of(kv).is_none()));
        }
        Ok(kvs)
    }

    fn subfolder_of<'k>(&self, kv: &'k KeyValue) -> Option<&'k [u8]> {
        let start = self.query.key.len() + 1;
        Some(&kv.key[..start + memchr::memchr(b'/', kv.key.get(start..)?)?])
    }

    /// Once the revision is fixed, the member has it, and need not ask a quorum again.
    async fn range(&mut self, request: RangeRequest) -> Result<RangeReply, CallError> {
        let (revision, (start, end)) = (self.header.revision, (request.key.clone(), request.range_end.clone()));
        let request = RangeRequest { revision, serializable: !self.query.quorum || revision != 0, ..request };
        let mut replies = self.backend.send(&request).await?;
        self.hold(replies.next_length().await?.unwrap_or(0)).await?;
        let message = replies.only().await?;
        let mut reply =
            convert(message.len(), || RangeReply::decode(message)).await?.map_err(|_| CallError::not_etcds())?;
        // The tree relies on its keys being those that were asked for.
        reply.kvs.retain(|kv| kv.key == start || kv.key > start && kv.key < end);
        self.hold(reply.kvs.capacity() * size_of::<KeyValue>()).await?;
        if revision == 0 {
            self.header = reply.header;
        }
        Ok(reply)
    }

    async fn hold(&mut self, more: usize) -> Result<(), CallError> {
        self.size += more;
        if self.size > MAX_REPLY {
            return Err(CallError::too_large(MAX_REPLY));
        }
        self.backend.memory.grow(&mut self.charge, self.size).await;
        Ok(())
    }
}
