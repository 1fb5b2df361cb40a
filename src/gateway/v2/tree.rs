//! Writes keys as v2's tree of folders, a little at a time.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io::Write;

use bytes::Bytes;
use serde::Serialize;

use super::index::Index;
use super::keys::{compare, is_hidden, is_impossible, names_beneath};
use crate::etcd::messages::KeyValue;

/// A node that is no folder.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Leaf<'a> {
    pub key: Cow<'a, str>,
    /// `None` for a key that has been deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Cow<'a, str>>,
    pub modified_index: Index,
    pub created_index: Index,
}

/// The reply to one read.
pub struct Tree {
    /// The key that was asked for.
    root: Bytes,
    /// What is left to write, in order. A key that ends in `/` stands only for its folders.
    entries: VecDeque<KeyValue>,
    /// The folders that have begun and not ended, outermost first.
    open: Vec<Folder>,
    /// Whether v2 clients miss some of the data: a key is also a folder, or has a name that v2 cannot have.
    pub hides_data: bool,
}

struct Folder {
    key: Bytes,
    /// When the first key in it was created.
    index: Index,
    has_nodes: bool,
}

impl<'a> Leaf<'a> {
    /// As in v2, each sequence that is not UTF-8 becomes U+FFFD.
    pub fn of(kv: &'a KeyValue) -> Self {
        Self {
            key: String::from_utf8_lossy(&kv.key),
            value: Some(String::from_utf8_lossy(&kv.value)),
            modified_index: Index::end_of(kv.mod_revision),
            created_index: Index::end_of(kv.create_revision),
        }
    }
}

impl Tree {
    /// `kvs` are `root` itself and the keys beneath it. They are shown down to `depth` names.
    pub fn new(root: Bytes, mut kvs: Vec<KeyValue>, depth: usize) -> Self {
        let mut hides_data = false;
        for kv in &mut kvs {
            let mut end = root.len();
            for (level, name) in names_beneath(&root, &kv.key.clone()).into_iter().flatten().enumerate() {
                if level == depth || is_hidden(name) {
                    // An empty key that ends in `/` is the usual way to mark a folder.
                    hides_data |= level < depth && is_impossible(name) && !kv.value.is_empty();
                    kv.key.truncate(end + 1);
                    break;
                }
                end += 1 + name.len();
            }
        }
        kvs.sort_by(|one, other| compare(&one.key, &other.key));
        hides_data |= kvs.windows(2).any(|pair| !pair[0].key.ends_with(b"/") && is_beneath(&pair[0].key, &pair[1]));
        Self { root, entries: kvs.into(), open: Vec::new(), hides_data }
    }

    /// Appends at least `wanted` bytes, or else all that is left. True once the tree is whole.
    pub fn write(&mut self, json: &mut Vec<u8>, wanted: usize) -> bool {
        loop {
            self.step(json);
            if self.open.is_empty() || json.len() >= wanted {
                return self.open.is_empty();
            }
        }
    }

    /// Writes one leaf, or the start or the end of one folder.
    fn step(&mut self, json: &mut Vec<u8>) {
        let end = match (self.open.last(), self.entries.front()) {
            (None, _) => self.root.len(),
            (Some(folder), Some(entry)) if is_beneath(&folder.key, entry) => {
                let start = folder.key.len() + 1;
                if start == entry.key.len() {
                    return drop(self.entries.pop_front());
                }
                memchr::memchr(b'/', &entry.key[start..]).map_or(entry.key.len(), |length| start + length)
            }
            (Some(_), _) => return self.end_folder(json),
        };
        if let Some(parent) = self.open.last_mut() {
            json.extend_from_slice(if std::mem::replace(&mut parent.has_nodes, true) { b"," } else { b",\"nodes\":[" });
        }
        let first = self.entries.front().cloned().unwrap_or_default();
        let key = first.key.slice(..end);
        let own = if first.key.len() == end { self.entries.pop_front() } else { None };
        match own {
            Some(own) if !self.entries.front().is_some_and(|next| is_beneath(&key, next)) => {
                _ = serde_json::to_writer(json, &Leaf::of(&own));
            }
            own => self.start_folder(
                Folder { key, index: Index::end_of(first.create_revision), has_nodes: false },
                own,
                json,
            ),
        }
    }

    /// `own` is a key of the folder's name. v2 has no such thing, but its value is there for clients that look.
    fn start_folder(&mut self, folder: Folder, own: Option<KeyValue>, json: &mut Vec<u8>) {
        json.push(b'{');
        let key = Some(("key", &folder.key)).filter(|_| !folder.key.is_empty());
        for (name, text) in key.into_iter().chain(own.as_ref().map(|own| ("value", &own.value))) {
            _ = write!(json, "\"{name}\":{},", serde_json::Value::from(String::from_utf8_lossy(text)));
        }
        json.extend_from_slice(b"\"dir\":true");
        self.open.push(folder);
    }

    fn end_folder(&mut self, json: &mut Vec<u8>) {
        let Some(Folder { key, index: Index(index), has_nodes }) = self.open.pop() else { return };
        json.extend(has_nodes.then_some(b']'));
        if !key.is_empty() {
            _ = write!(json, ",\"modifiedIndex\":{index},\"createdIndex\":{index}");
        }
        json.push(b'}');
    }
}

fn is_beneath(folder: &[u8], kv: &KeyValue) -> bool {
    names_beneath(folder, &kv.key).is_some()
}
