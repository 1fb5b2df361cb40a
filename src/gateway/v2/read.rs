//! Reads a key, or a folder in pages at one revision.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::answer::{Error, ErrorCode, Event};
use super::node::{MAX_DEPTH, Node, TooDeep};
use super::query::{Query, past_folder};
use crate::client::CallError;
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::{KeyValue, RangeReply, RangeRequest, ResponseHeader};
use crate::gateway::MAX_REPLY;
use crate::gateway::call::Backend;
use crate::gateway::reply::{Reply, convert};

const PAGE: i64 = 1000;
/// How many range reads may fetch a listing's values at once.
const CONCURRENT_READS: usize = 8;

struct Reader<'a> {
    query: &'a Query,
    backend: &'a Backend,
    /// The first reply's header. Every later read uses its revision.
    header: ResponseHeader,
    size: usize,
}

pub async fn read(query: &Query, backend: &Backend) -> Result<Reply, Error> {
    let mut reader = Reader { query, backend, header: ResponseHeader::default(), size: 0 };
    let node = reader.node().await?;
    let Reader { header, size, .. } = reader;
    let node = node.ok_or_else(|| ErrorCode::KeyNotFound.at(header, query.shown_key()))?;
    Ok(convert(size, move || Event { action: "get", node, prev_node: None }.reply(header)).await?)
}

impl Reader<'_> {
    /// A role may allow the key and not what is beneath it, or the reverse.
    async fn node(&mut self) -> Result<Option<Node>, Error> {
        let is_denied = |error: &CallError| error.etcd_error() == Some(EtcdError::PermissionDenied);
        let is_root = self.query.key.is_empty();
        let may_list = match self.page(self.query.beneath().0).await {
            Ok(page) if is_root || !page.kvs.is_empty() => return self.folder(page).await.map(Some),
            Ok(_) => true,
            Err(error) if is_denied(&error) && !is_root => false,
            Err(error) => return Err(error.into()),
        };
        match self.range(RangeRequest { key: self.query.key.clone(), ..RangeRequest::default() }).await {
            Ok(mut reply) => {
                self.note(&reply);
                Ok(reply.kvs.pop().inspect(|kv| self.size = kv.value.len()).map(Node::leaf))
            }
            Err(error) if is_denied(&error) && may_list => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    async fn folder(&mut self, mut page: RangeReply) -> Result<Node, Error> {
        let created = page.kvs.first().map_or(0, |first| first.create_revision);
        let mut folder = Node::folder(self.query.key.clone().into(), created);
        loop {
            let next = page.kvs.last().filter(|_| page.more).map(|last| match self.subfolder_of(last) {
                Some(subfolder) if !self.query.recursive => past_folder(subfolder),
                _ => past_key(last),
            });
            let (kvs, depth) =
                if self.query.recursive { (page.kvs, usize::MAX) } else { (self.with_values(page.kvs).await?, 1) };
            for kv in kvs {
                self.size += folder.insert(kv, depth).map_err(|TooDeep| {
                    ErrorCode::Internal.at(self.header, format!("a key is more than {MAX_DEPTH} folders deep"))
                })?;
                if self.size > MAX_REPLY {
                    return Err(CallError::too_large(MAX_REPLY).into());
                }
            }
            let Some(next) = next else { return Ok(folder) };
            page = self.page(next).await?;
        }
    }

    /// Reads each run of the folder's own keys again, with their values. One key stands for each subfolder.
    async fn with_values(&self, kvs: Vec<KeyValue>) -> Result<Vec<KeyValue>, CallError> {
        let runs = kvs.chunk_by(|one, other| self.subfolder_of(one) == self.subfolder_of(other));
        let ends: Vec<_> = runs.map(|run| (run[0].clone(), past_key(&run[run.len() - 1]))).collect();
        let reads = stream::iter(ends).map(|(first, range_end)| async move {
            if self.subfolder_of(&first).is_some() {
                return Ok(vec![first]);
            }
            let request = RangeRequest { key: first.key.into(), range_end, ..RangeRequest::default() };
            self.range(request).await.map(|reply| reply.kvs)
        });
        reads.buffered(CONCURRENT_READS).try_concat().await
    }

    fn subfolder_of<'k>(&self, kv: &'k KeyValue) -> Option<&'k [u8]> {
        let start = self.query.key.len() + 1;
        Some(&kv.key[..start + memchr::memchr(b'/', kv.key.get(start..)?)?])
    }

    async fn page(&mut self, key: Vec<u8>) -> Result<RangeReply, CallError> {
        let (range_end, keys_only) = (self.query.beneath().1, !self.query.recursive);
        let page =
            self.range(RangeRequest { key, range_end, keys_only, limit: PAGE, ..RangeRequest::default() }).await?;
        self.note(&page);
        Ok(page)
    }

    fn note(&mut self, reply: &RangeReply) {
        if self.header.revision == 0 {
            self.header = reply.header;
        }
    }

    /// Once the revision is fixed, the member has it, and need not ask a quorum again.
    async fn range(&self, request: RangeRequest) -> Result<RangeReply, CallError> {
        let revision = self.header.revision;
        let request = RangeRequest { revision, serializable: !self.query.quorum || revision != 0, ..request };
        self.backend.unary(&request).await
    }
}

fn past_key(kv: &KeyValue) -> Vec<u8> {
    [&kv.key[..], &[0]].concat()
}
