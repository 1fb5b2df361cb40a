//! Builds v2's tree of folders from v3's flat keys, by splitting them at `/`.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::etcd::messages::KeyValue;

/// Each folder repeats its parent's key, so the reply grows with the square of this.
pub const MAX_DEPTH: usize = 256;

pub struct Node {
    /// Empty for the root.
    key: Bytes,
    content: Content,
    created: i64,
    modified: i64,
}

enum Content {
    Value(Bytes),
    /// By key.
    Folder(BTreeMap<Bytes, Node>),
    Deleted,
}

pub struct TooDeep;

impl Node {
    pub fn leaf(KeyValue { key, value, create_revision, mod_revision, .. }: KeyValue) -> Self {
        Self { key, content: Content::Value(value), created: create_revision, modified: mod_revision }
    }

    pub fn deleted(key: Bytes, created: i64, revision: i64) -> Self {
        Self { key, content: Content::Deleted, created, modified: revision }
    }

    /// `index` is when the first key in it was created.
    pub fn folder(key: Bytes, index: i64) -> Self {
        Self { key, content: Content::Folder(BTreeMap::new()), created: index, modified: index }
    }

    /// Adds a key from beneath this folder, down to `depth` names. Returns the bytes that it adds to a reply.
    pub fn insert(&mut self, kv: KeyValue, depth: usize) -> Result<usize, TooDeep> {
        let (mut folder, mut added, key) = (self, 0, kv.key.clone());
        for (level, name) in names_beneath(&folder.key, &key).into_iter().flatten().take(depth).enumerate() {
            let Content::Folder(children) = &mut folder.content else { break };
            if is_hidden(name) {
                break;
            }
            if level == MAX_DEPTH {
                return Err(TooDeep);
            }
            let child = key.slice(..folder.key.len() + 1 + name.len());
            let is_taken = children.get(&child).is_some_and(|node| matches!(node.content, Content::Folder(_)));
            // A folder wins over a key of its name.
            if !is_taken {
                let is_leaf = child.len() == key.len();
                added += size_of::<Self>() + child.len() + if is_leaf { kv.value.len() } else { 0 };
                let node =
                    if is_leaf { Self::leaf(kv.clone()) } else { Self::folder(child.clone(), kv.create_revision) };
                children.insert(child.clone(), node);
            }
            let Some(next) = children.get_mut(&child) else { break };
            folder = next;
        }
        Ok(added)
    }
}

/// `None` if the key is not beneath the folder.
pub fn names_beneath<'a>(folder: &[u8], key: &'a [u8]) -> Option<impl Iterator<Item = &'a [u8]> + use<'a>> {
    Some(key.strip_prefix(folder)?.strip_prefix(b"/")?.split(|byte| *byte == b'/'))
}

/// v2 lists no name that starts with `_`, and has no way of asking for the others.
pub fn is_hidden(name: &[u8]) -> bool {
    matches!(name, b"" | b"." | b".." | [b'_', ..])
}

impl Serialize for Node {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut map, is_root) = (serializer.serialize_map(None)?, self.key.is_empty());
        if !is_root {
            map.serialize_entry("key", &String::from_utf8_lossy(&self.key))?;
        }
        match &self.content {
            Content::Value(value) => map.serialize_entry("value", &String::from_utf8_lossy(value))?,
            Content::Folder(children) => {
                map.serialize_entry("dir", &true)?;
                if !children.is_empty() {
                    map.serialize_entry("nodes", &children.values().collect::<Vec<_>>())?;
                }
            }
            Content::Deleted => {}
        }
        for (name, index) in [("modifiedIndex", self.modified), ("createdIndex", self.created)] {
            if index != 0 && !is_root {
                map.serialize_entry(name, &index)?;
            }
        }
        map.end()
    }
}
