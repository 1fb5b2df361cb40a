//! Member lists in protobuf. They are edited by reflection, which keeps the fields that `api.proto` does not know.

use prost::Message;
use prost_reflect::{DynamicMessage, Value};

use super::editor::Editor;
use crate::etcd::messages::{DESCRIPTORS, Member};

pub fn edit(reply: &[u8], urls_for: &mut Editor<'_>) -> Option<Vec<u8>> {
    let mut reply = DynamicMessage::decode(DESCRIPTORS.get_message_by_name("AnyClusterReply")?, reply).ok()?;
    for member in reply.fields_mut().filter_map(|(_, members)| members.as_list_mut()).flatten() {
        let member = member.as_message_mut()?;
        let urls = urls_for(member.transcode_to::<Member>().ok()?.into());
        for (old, new) in member.get_field_by_name_mut("clientURLs")?.as_list_mut()?.iter_mut().zip(urls) {
            *old = Value::String(new);
        }
    }
    Some(reply.encode_to_vec())
}
