//! What a request to `/v2/keys` asks for.

use std::collections::BTreeMap;

use http::Uri;
use percent_encoding::percent_decode_str;

use super::answer::{Error, ErrorCode};
use super::index::Index;
use super::keys::{clean, past_folder};
use crate::etcd::access::{Need, Right};

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Query {
    /// With a `/` before each name, so the root's is empty.
    pub key: Vec<u8>,
    pub recursive: bool,
    pub quorum: bool,
    pub wait: bool,
    /// 0 for the next change.
    pub wait_index: Index,
    /// Whether a wait goes on after its first change.
    pub stream: bool,
    pub extent: Extent,
    /// What the policy allows, which in an audit may be less than `extent`.
    pub allowed: Extent,
}

/// The keys that a request may touch. A policy may allow only the key itself, or only those beneath it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Extent {
    #[default]
    Both,
    Beneath,
    Key,
}

impl Query {
    pub fn parse(uri: &Uri) -> Result<Self, Error> {
        let path: Vec<_> = percent_decode_str(uri.path().strip_prefix("/v2/keys").unwrap_or_default()).collect();
        let mut query = Self { key: clean(&path), ..Self::default() };
        // Of a name's values, the first counts.
        let pairs: Vec<_> = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).collect();
        for (name, value) in pairs.into_iter().rev().collect::<BTreeMap<_, _>>() {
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
                "stream" => query.stream = flag()?,
                "waitIndex" => {
                    query.wait_index = Index(value.parse().map_err(|_| ErrorCode::IndexNotANumber.because(&invalid))?)
                }
                _ => {}
            }
        }
        Ok(Self { extent: query.extents()[0], ..query })
    }

    /// The extents that make sense for it, widest first.
    pub fn extents(&self) -> &'static [Extent] {
        match self {
            _ if self.key.is_empty() => &[Extent::Beneath],
            Self { wait: true, recursive: false, .. } => &[Extent::Key],
            _ => &[Extent::Both, Extent::Beneath, Extent::Key],
        }
    }

    pub fn needs(&self, extent: Extent) -> Vec<Need> {
        let right = if self.wait { Right::Watch } else { Right::Read };
        let key = (extent != Extent::Beneath).then(|| Need::new(right, &self.key, &[]));
        key.into_iter().chain((extent != Extent::Key).then(|| Need::prefix(right, &self.beneath().0))).collect()
    }

    /// The range of the keys beneath it.
    pub fn beneath(&self) -> (Vec<u8>, Vec<u8>) {
        ([&self.key, &b"/"[..]].concat(), past_folder(&self.key))
    }

    pub fn shown_key(&self) -> String {
        if self.key.is_empty() { "/".to_owned() } else { String::from_utf8_lossy(&self.key).into_owned() }
    }
}
