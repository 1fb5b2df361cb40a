//! A member list, whichever format carries it.

use super::editor::Editor;
use super::{grpc, json, text};
use crate::etcd::Member;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberList {
    /// In the reply's order. MemberAdd's has the new member twice.
    pub members: Vec<Member>,
    /// Whether it names every member. Some of v2's replies hold one member, or URLs alone.
    pub is_complete: bool,
}

/// For each member of a list, in order, what replaces each of its client URLs.
pub type ClientUrls = Vec<Vec<String>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListFormat {
    Grpc,
    Json,
    Text,
}

impl ListFormat {
    pub fn read(self, reply: &[u8]) -> Option<MemberList> {
        let mut members = Vec::new();
        self.edit(reply, &mut |member| {
            members.push(member.clone());
            member.client_urls
        })?;
        let is_complete = match self {
            Self::Grpc => true,
            Self::Json => json::is_complete(reply),
            Self::Text => false,
        };
        Some(MemberList { members, is_complete })
    }

    pub fn with_urls(self, reply: &[u8], urls: &ClientUrls) -> Option<Vec<u8>> {
        let mut urls = urls.iter();
        self.edit(reply, &mut |member| urls.next().cloned().unwrap_or(member.client_urls))
    }

    fn edit(self, reply: &[u8], urls_for: &mut Editor<'_>) -> Option<Vec<u8>> {
        match self {
            Self::Grpc => grpc::edit(reply, urls_for),
            Self::Json => json::edit(std::str::from_utf8(reply).ok()?, urls_for),
            Self::Text => text::edit(std::str::from_utf8(reply).ok()?, urls_for),
        }
    }
}
