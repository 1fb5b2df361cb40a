//! The file that keeps aliases across restarts. Its format is in docs/members.md.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::etcd::{ClusterId, Member, MemberId};

const VERSION: u64 = 1;
const MAX_SIZE: u64 = 16 * 1024 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub port: u16,
    pub member: Member,
    /// Release 0.1.0 neither writes nor reads this and the next.
    #[serde(default)]
    pub cluster_id: ClusterId,
    /// Whether that is the cluster that `--endpoints` led to.
    #[serde(default)]
    pub from_endpoints: bool,
}

#[derive(Serialize, Deserialize)]
struct Contents<Aliases> {
    version: u64,
    aliases: Aliases,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "--state-dir {directory:?} cannot be used: {source}; name a directory that uid {} can write",
    nix::unistd::geteuid()
)]
pub struct StateError {
    directory: PathBuf,
    source: io::Error,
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
        let entries = fs::create_dir_all(directory).and_then(|()| file.read()).and_then(|entries| {
            file.write(&entries)?;
            Ok(entries)
        });
        let entries = entries.map_err(|source| StateError { directory: directory.to_owned(), source })?;
        Ok((file, entries))
    }

    /// A reader sees the old file or the new one, whole.
    pub fn write(&self, entries: &[Entry]) -> io::Result<()> {
        let temporary = self.path.with_extension("json.new");
        let mut file = File::create(&temporary)?;
        file.write_all(&serde_json::to_vec_pretty(&Contents { version: VERSION, aliases: entries })?)?;
        file.sync_all()?;
        fs::rename(temporary, &self.path)
    }

    fn read(&self) -> io::Result<Vec<Entry>> {
        let mut bytes = Vec::new();
        match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            opened => opened?.take(MAX_SIZE).read_to_end(&mut bytes)?,
        };
        parse(&bytes).or_else(|problem| {
            let mut names = (1..).map(|number: u64| self.path.with_extension(format!("json.damaged-{number}")));
            let aside = names.find(|name| !name.exists()).unwrap_or_default();
            fs::rename(&self.path, &aside)?;
            tracing::warn!(problem, moved_to = ?aside, "the state file is damaged; aliases are made again as member lists pass");
            Ok(Vec::new())
        })
    }
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Entry>, String> {
    let contents: Contents<serde_json::Value> = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
    if contents.version != VERSION {
        return Err(format!("it has format version {}, and this release reads {VERSION}", contents.version));
    }
    let entries: Vec<Entry> = serde_json::from_value(contents.aliases).map_err(|error| error.to_string())?;
    match entries.iter().any(|entry| entry.port == 0 || entry.member.id == MemberId::NONE) {
        true => Err("an alias has no port or no member".to_owned()),
        false => Ok(entries),
    }
}
