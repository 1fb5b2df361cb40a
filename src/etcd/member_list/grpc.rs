//! Member lists in protobuf. Fields are copied as bytes, so that unknown ones survive.

use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use super::editor::Editor;
use crate::etcd::messages::Member;

const CLIENT_URLS: u32 = 4;

/// Members are field 2 of every Cluster reply, and field 3 of MemberAdd's as well.
pub fn edit(reply: &[u8], urls_for: &mut Editor<'_>) -> Option<Vec<u8>> {
    replace_fields(reply, &[2, 3], |member| {
        let mut urls = urls_for(Member::decode(member).ok()?.into()).into_iter();
        replace_fields(member, &[CLIENT_URLS], |old| Some(urls.next().map_or_else(|| old.to_vec(), String::into_bytes)))
    })
}

fn replace_fields(
    mut message: &[u8],
    tags: &[u32],
    mut replace: impl FnMut(&[u8]) -> Option<Vec<u8>>,
) -> Option<Vec<u8>> {
    let mut output = Vec::with_capacity(message.len());
    while !message.is_empty() {
        let field = message;
        let (tag, wire_type) = decode_key(&mut message).ok()?;
        let length = match wire_type {
            WireType::Varint => decode_varint(&mut message).map(|_| 0).ok()?,
            WireType::LengthDelimited => usize::try_from(decode_varint(&mut message).ok()?).ok()?,
            WireType::SixtyFourBit => 8,
            WireType::ThirtyTwoBit => 4,
            WireType::StartGroup | WireType::EndGroup => return None,
        };
        let content = message.split_off(..length)?;
        if wire_type == WireType::LengthDelimited && tags.contains(&tag) {
            let content = replace(content)?;
            encode_key(tag, wire_type, &mut output);
            encode_varint(content.len() as u64, &mut output);
            output.extend_from_slice(&content);
        } else {
            output.extend_from_slice(&field[..field.len() - message.len()]);
        }
    }
    Some(output)
}
