//! The file that keeps aliases across restarts. Its format is in docs/members.md.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::keys::ClusterKey;
use crate::etcd::{ClusterId, Member, MemberId};
use crate::state::{self, Loaded, StateError};

const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub port: u16,
    pub member: Member,
    /// This and the fields after it are missing in older files.
    #[serde(default)]
    pub cluster_id: ClusterId,
    /// Whether that is the cluster that `--endpoints` led to.
    #[serde(default)]
    pub from_endpoints: bool,
    /// Tells apart clusters that have the same id.
    #[serde(default)]
    pub twin: u16,
}

impl Entry {
    pub fn cluster(&self) -> ClusterKey {
        ClusterKey { id: self.cluster_id, twin: self.twin }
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

fn parse(bytes: &[u8]) -> Result<Vec<Entry>, String> {
    let Contents::<Vec<Entry>> { aliases, .. } =
        state::parse_versioned(bytes, VERSION).map_err(|error| error.to_string())?;
    match aliases.iter().any(|entry| entry.port == 0 || entry.member.id == MemberId::NONE) {
        true => Err("an alias has no port or no member".to_owned()),
        false => Ok(aliases),
    }
}
