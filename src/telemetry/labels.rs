//! Limits a label's cardinality, and expires the values that are no longer used.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::etcd::{ClusterId, MemberId};

/// Further values become `other`.
const MAX_VALUES: usize = 64;

/// What the `member` label says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemberLabel {
    Name(String),
    /// The dialled `ip:port`, where the name cannot be known.
    Address(String),
    /// Traffic that is not etcd's, on its way to the app's HTTP proxy.
    HttpProxy,
}

impl MemberLabel {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Name(text) | Self::Address(text) => text,
            Self::HttpProxy => "http-proxy",
        }
    }
}

/// One series of `member_info`.
#[derive(Clone, PartialEq, Eq)]
pub struct MemberInfo {
    pub name: String,
    pub id: MemberId,
    pub cluster: ClusterId,
    pub address: Option<SocketAddr>,
}

impl MemberInfo {
    pub(super) fn labels(&self) -> [String; 4] {
        let address = self.address.map(|address| address.to_string()).unwrap_or_default();
        [self.name.clone(), self.id.to_string(), self.cluster.to_string(), address]
    }
}

#[derive(Default)]
pub struct LabelSet {
    last_used: HashMap<Arc<str>, Instant>,
}

impl LabelSet {
    /// `value`, or `other` if the set is full. A value does not expire while the returned `Arc` is held.
    pub fn admit(&mut self, value: &str, now: Instant) -> Arc<str> {
        let value = match self.last_used.get_key_value(value) {
            Some((known, _)) => known.clone(),
            None if self.last_used.len() >= MAX_VALUES => return "other".into(),
            None => value.into(),
        };
        self.last_used.insert(value.clone(), now);
        value
    }

    /// Removes the values that have been neither held nor `current` for `ttl`.
    pub fn expire(&mut self, now: Instant, ttl: Duration, current: &[String]) -> Vec<Arc<str>> {
        let expired = self.last_used.extract_if(|value, last_used| {
            if Arc::strong_count(value) > 1 || current.iter().any(|name| **name == **value) {
                *last_used = now;
            }
            now >= *last_used + ttl
        });
        expired.map(|(value, _)| value).collect()
    }
}
