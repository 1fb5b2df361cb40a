//! The file that keeps aliases across restarts. Its format is in docs/members.md.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::etcd::{ClusterId, Member, MemberId};
use crate::membership::ClusterKey;
use crate::state::{self, Loaded, StateError};

const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Entry {
    pub port: u16,
    pub member: Member,
    /// `None` until the member is found in a cluster.
    pub cluster: Option<ClusterKey>,
    /// Whether that is the cluster that `--endpoints` led to.
    pub is_default: bool,
}

/// An entry in the file. Release 0.1.0 wrote only the first two fields, and 0.2.0 all but the last.
#[derive(Serialize, Deserialize)]
struct Stored {
    port: u16,
    member: Member,
    /// 0 if it is not known.
    #[serde(default)]
    cluster_id: u64,
    #[serde(default)]
    from_endpoints: bool,
    #[serde(default)]
    twin: u16,
}

impl From<Stored> for Entry {
    fn from(Stored { port, member, cluster_id, from_endpoints, twin }: Stored) -> Self {
        let cluster = (cluster_id != 0).then_some(ClusterKey { id: ClusterId(cluster_id), twin });
        Self { port, member, cluster, is_default: from_endpoints }
    }
}

impl From<Entry> for Stored {
    fn from(Entry { port, member, cluster, is_default }: Entry) -> Self {
        let (cluster_id, twin) = cluster.map_or((0, 0), |key| (key.id.0, key.twin));
        Self { port, member, cluster_id, from_endpoints: is_default, twin }
    }
}

#[derive(Serialize, Deserialize)]
struct Contents<Aliases> {
    version: u64,
    aliases: Aliases,
}

#[derive(Clone)]
pub struct AliasFile {
    path: PathBuf,
}

impl AliasFile {
    /// Reads the entries, and proves that the directory can be written. A file that cannot be
    /// understood is set aside, never overwritten.
    pub fn open(directory: &Path) -> Result<(Self, Vec<Entry>), StateError> {
        let file = Self { path: directory.join("aliases.json") };
        let entries = file.read().and_then(|entries| {
            file.write(&entries)?;
            Ok(entries)
        });
        let entries = entries.map_err(|source| StateError { directory: directory.to_owned(), source })?;
        Ok((file, entries))
    }

    pub fn write(&self, entries: &[Entry]) -> io::Result<()> {
        state::replace(&self.path, &serde_json::to_vec_pretty(&Contents { version: VERSION, aliases: entries })?, 0o644)
    }

    fn read(&self) -> io::Result<Vec<Entry>> {
        Ok(match state::load(&self.path, parse)? {
            Loaded::Whole(entries) => entries,
            Loaded::Missing => Vec::new(),
            Loaded::Damaged { problem, moved_to } => {
                tracing::warn!(
                    problem,
                    ?moved_to,
                    "the state file is damaged; aliases are made again as member lists pass"
                );
                Vec::new()
            }
        })
    }
}

#[derive(Debug, thiserror::Error)]
enum Damage {
    #[error(transparent)]
    Format(#[from] state::FormatError),
    #[error("an alias has no port or no member")]
    Incomplete,
}

fn parse(bytes: &[u8]) -> Result<Vec<Entry>, Damage> {
    let Contents::<Vec<Entry>> { aliases, .. } = state::parse_versioned(bytes, VERSION)?;
    match aliases.iter().any(|entry| entry.port == 0 || entry.member.id == MemberId::NONE) {
        true => Err(Damage::Incomplete),
        false => Ok(aliases),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_files_of_every_release_open_whole() {
        let first = include_str!("../../tests/e2e/compatibility/0.1.0/aliases.json");
        let with = |fields: &str| first.replace("\"member\":", &format!("{fields}, \"member\":"));
        let key = ClusterKey { id: ClusterId(7), twin: 0 };
        for (text, cluster, is_default) in [
            (first.to_owned(), None, false),
            (with(r#""cluster_id": 0, "from_endpoints": false"#), None, false),
            (with(r#""cluster_id": 7, "from_endpoints": true"#), Some(key), true),
        ] {
            let entries = parse(text.as_bytes()).unwrap();
            let [Entry { port: 15777, member, .. }] = &entries[..] else { panic!("{entries:?}") };
            assert_eq!((member.id.0, member.client_urls.len(), member.peer_urls.len()), (10276657743932975437, 1, 1));
            assert_eq!((entries[0].cluster, entries[0].is_default), (cluster, is_default));
            let written = serde_json::to_vec(&Contents { version: VERSION, aliases: &entries }).unwrap();
            assert_eq!(parse(&written).unwrap(), entries);
        }
    }
}
