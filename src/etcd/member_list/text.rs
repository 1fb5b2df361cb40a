//! `/v2/machines`: URLs alone, joined by commas.

use super::editor::Editor;
use crate::etcd::Member;

pub fn edit(text: &str, urls_for: &mut Editor<'_>) -> Option<Vec<u8>> {
    let mut pieces = Vec::new();
    for piece in text.split(',') {
        let url = piece.trim();
        if !url.contains("://") {
            return None;
        }
        let member = Member { client_urls: vec![url.to_owned()], ..Member::default() };
        pieces.push(piece.replacen(url, urls_for(member).first()?, 1));
    }
    Some(pieces.join(",").into_bytes())
}
