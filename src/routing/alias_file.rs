//! The file that keeps aliases across restarts. A file that is damaged or has an unknown version is renamed to
//! `aliases.json.damaged-N`. The format is:
//!
//! ```json
//! {"version": 1, "aliases": [{
//!   "port": 15777,
//!   "member": {"id": 1, "name": "etcd-0", "peer_urls": ["…"], "client_urls": ["…"], "is_learner": false},
//!   "cluster_id": 2, "from_endpoints": false, "twin": 0
//! }]}
//! ```
//!
//! `from_endpoints` is true for the cluster that `--listen` serves, and `twin` numbers clones that share a cluster id.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::etcd::{ClusterId, Member, MemberId};
use crate::membership::ClusterKey;
use crate::state::{self, Loaded, StateError};

const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "AliasRecord", into = "AliasRecord")]
pub struct SavedAlias {
    pub port: u16,
    pub member: Member,
    /// `None` until the member is found in a cluster.
    pub cluster: Option<ClusterKey>,
    /// Whether that is the cluster that `--endpoints` led to.
    pub is_default: bool,
}

/// An entry in the file. Release 0.1.0 wrote only the first two fields, and 0.2.0 all but the last.
#[derive(Serialize, Deserialize)]
struct AliasRecord {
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

impl From<AliasRecord> for SavedAlias {
    fn from(record: AliasRecord) -> Self {
        let key = ClusterKey { id: ClusterId(record.cluster_id), twin: record.twin };
        let cluster = (record.cluster_id != 0).then_some(key);
        Self { port: record.port, member: record.member, cluster, is_default: record.from_endpoints }
    }
}

impl From<SavedAlias> for AliasRecord {
    fn from(alias: SavedAlias) -> Self {
        Self {
            port: alias.port,
            member: alias.member,
            cluster_id: alias.cluster.map_or(0, |key| key.id.0),
            from_endpoints: alias.is_default,
            twin: alias.cluster.map_or(0, |key| key.twin),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct AliasDocument<Aliases> {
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
    pub fn open(directory: &Path) -> Result<(Self, Vec<SavedAlias>), StateError> {
        let file = Self { path: directory.join("aliases.json") };
        let in_directory = |source| StateError { directory: directory.to_owned(), source };
        let entries = file.read().map_err(in_directory)?;
        file.write(&entries).map_err(in_directory)?;
        Ok((file, entries))
    }

    pub fn write(&self, entries: &[SavedAlias]) -> io::Result<()> {
        state::replace(
            &self.path,
            &serde_json::to_vec_pretty(&AliasDocument { version: VERSION, aliases: entries })?,
            0o644,
        )
    }

    fn read(&self) -> io::Result<Vec<SavedAlias>> {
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

fn parse(bytes: &[u8]) -> Result<Vec<SavedAlias>, Damage> {
    let AliasDocument::<Vec<SavedAlias>> { aliases, .. } = state::parse_versioned(bytes, VERSION)?;
    if aliases.iter().any(|entry| entry.port == 0 || entry.member.id == MemberId::NONE) {
        return Err(Damage::Incomplete);
    }
    Ok(aliases)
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
            let [SavedAlias { port: 15777, member, .. }] = &entries[..] else { panic!("{entries:?}") };
            assert_eq!((member.id.0, member.client_urls.len(), member.peer_urls.len()), (10276657743932975437, 1, 1));
            assert_eq!((entries[0].cluster, entries[0].is_default), (cluster, is_default));
            let written = serde_json::to_vec(&AliasDocument { version: VERSION, aliases: &entries }).unwrap();
            assert_eq!(parse(&written).unwrap(), entries);
        }
    }
}
