//! Member lists in JSON. URLs are replaced in the text, so that order and spacing survive.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::editor::Editor;
use crate::etcd::{Member, MemberId};

/// A member, or a reply that holds some: `/v2/members/leader` answers with a bare member.
#[derive(Deserialize)]
struct Node<'a> {
    #[serde(borrow)]
    members: Option<Vec<Node<'a>>>,
    #[serde(borrow)]
    member: Option<Box<Node<'a>>>,
    #[serde(rename = "ID")]
    decimal_id: Option<&'a RawValue>,
    #[serde(rename = "id")]
    hex_id: Option<String>,
    name: Option<String>,
    #[serde(rename = "peerURLs")]
    peer_urls: Option<Vec<String>>,
    #[serde(rename = "clientURLs", borrow)]
    client_urls: Option<Vec<&'a RawValue>>,
    #[serde(rename = "isLearner")]
    is_learner: Option<bool>,
}

pub fn edit(text: &str, urls_for: &mut Editor<'_>) -> Option<Vec<u8>> {
    let root: Node<'_> = serde_json::from_str(text).ok()?;
    let nodes = [&root].into_iter().chain(root.member.as_deref()).chain(root.members.iter().flatten());
    let mut edits = Vec::new();
    for node in nodes {
        let Some(old_urls) = &node.client_urls else { continue };
        for (old, new) in old_urls.iter().zip(urls_for(node.to_member()?)) {
            let start = old.get().as_ptr().addr().checked_sub(text.as_ptr().addr())?;
            edits.push((start, start + old.get().len(), serde_json::to_string(&new).ok()?));
        }
    }
    edits.sort();
    let (mut output, mut copied) = (String::with_capacity(text.len()), 0);
    for (start, end, new) in edits {
        output.push_str(text.get(copied..start)?);
        output.push_str(&new);
        copied = end;
    }
    output.push_str(text.get(copied..)?);
    Some(output.into_bytes())
}

pub fn is_complete(reply: &[u8]) -> bool {
    serde_json::from_slice::<Node<'_>>(reply).is_ok_and(|root| root.members.is_some())
}

impl Node<'_> {
    fn to_member(&self) -> Option<Member> {
        let id = match (self.decimal_id, &self.hex_id) {
            (Some(decimal), _) => decimal.get().trim_matches('"').parse().ok()?,
            (None, Some(hex)) => u64::from_str_radix(hex, 16).ok()?,
            (None, None) => 0,
        };
        let client_urls = self.client_urls.iter().flatten().map(|url| serde_json::from_str(url.get()).ok());
        Some(Member {
            id: MemberId(id),
            name: self.name.clone().unwrap_or_default(),
            peer_urls: self.peer_urls.clone().unwrap_or_default(),
            client_urls: client_urls.collect::<Option<_>>()?,
            is_learner: self.is_learner.unwrap_or_default(),
        })
    }
}
