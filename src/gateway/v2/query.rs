//! What a request to `/v2/keys` asks for.

use http::Uri;
use percent_encoding::percent_decode_str;

use super::answer::{Error, ErrorCode};

#[derive(Default, PartialEq, Eq)]
pub struct Query {
    /// With a `/` before each name, so the root's is empty.
    pub key: Vec<u8>,
    pub recursive: bool,
    pub quorum: bool,
    pub wait: bool,
    /// 0 for the next change.
    pub wait_index: i64,
}

impl Query {
    pub fn parse(uri: &Uri) -> Result<Self, Error> {
        let path: Vec<_> = percent_decode_str(uri.path().strip_prefix("/v2/keys").unwrap_or_default()).collect();
        let mut query = Self { key: clean(&path), ..Self::default() };
        for (name, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
            let invalid = format!("invalid value for {name:?}");
            let flag = || match &*value {
                "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
                "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
                _ => Err(ErrorCode::InvalidField.because(&invalid)),
            };
            match &*name {
                "recursive" => query.recursive = flag()?,
                "quorum" => query.quorum = flag()?,
                "wait" => query.wait = flag()?,
                // Nodes are always sorted.
                "sorted" => _ = flag()?,
                "stream" if flag()? => {
                    return Err(ErrorCode::InvalidField.because("etcd-sidecar's v2 view has no \"stream\""));
                }
                "waitIndex" => {
                    let index: u64 = value.parse().map_err(|_| ErrorCode::IndexNotANumber.because(&invalid))?;
                    query.wait_index = index.try_into().unwrap_or(i64::MAX);
                }
                _ => {}
            }
        }
        Ok(query)
    }

    /// The range of the keys beneath it.
    pub fn beneath(&self) -> (Vec<u8>, Vec<u8>) {
        ([&self.key, &b"/"[..]].concat(), past_folder(&self.key))
    }

    pub fn shown_key(&self) -> String {
        if self.key.is_empty() { "/".to_owned() } else { String::from_utf8_lossy(&self.key).into_owned() }
    }
}

/// The first key after all that are in a folder: `0` is the byte after `/`.
pub fn past_folder(folder: &[u8]) -> Vec<u8> {
    [folder, b"0"].concat()
}

/// Normalises a key like a file path, as v2 does.
fn clean(path: &[u8]) -> Vec<u8> {
    let mut names = vec![&b""[..]];
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => names.truncate(1.max(names.len() - 1)),
            _ => names.push(name),
        }
    }
    names.join(&b'/')
}
