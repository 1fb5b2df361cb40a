//! Reads and atomically replaces the files in `--state-dir`. A damaged file is renamed, never overwritten.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

const MAX_SIZE: u64 = 16 * 1024 * 1024;

#[derive(Debug, thiserror::Error)]
#[error(
    "--state-dir {directory:?} cannot be used: {source}; name a directory that uid {} can write",
    nix::unistd::geteuid()
)]
pub struct StateError {
    pub directory: PathBuf,
    pub source: io::Error,
}

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("it has format version {found}, and this release reads {supported}")]
    Version { found: String, supported: u64 },
}

pub enum Loaded<T> {
    Missing,
    Whole(T),
    Damaged { problem: String, moved_to: PathBuf },
}

pub fn load<T, E: ToString>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, E>) -> io::Result<Loaded<T>> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let mut bytes = Vec::new();
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Loaded::Missing),
        opened => opened?.take(MAX_SIZE).read_to_end(&mut bytes)?,
    };
    parse(&bytes).map(Loaded::Whole).or_else(|problem| {
        let mut names = (1..).map(|number: u64| with_suffix(path, &format!(".damaged-{number}")));
        let moved_to = names.find(|name| !name.exists()).unwrap_or_default();
        fs::rename(path, &moved_to)?;
        Ok(Loaded::Damaged { problem: problem.to_string(), moved_to })
    })
}

/// Writes the file atomically: a reader sees either all of the old one or all of the new one.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let temporary = with_suffix(path, ".new");
    _ = fs::remove_file(&temporary);
    let mut file = File::options().write(true).create_new(true).mode(mode).open(&temporary)?;
    // The umask may have cleared bits of `mode`.
    file.set_permissions(Permissions::from_mode(mode))?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(temporary, path)
}

/// Parses a JSON object, and refuses it unless its `version` field equals `version`.
pub fn parse_versioned<T: DeserializeOwned>(bytes: &[u8], version: u64) -> Result<T, FormatError> {
    let contents: serde_json::Value = serde_json::from_slice(bytes)?;
    if contents["version"] != version {
        return Err(FormatError::Version { found: contents["version"].to_string(), supported: version });
    }
    Ok(serde_json::from_value(contents)?)
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
