//! From a reply to JSON, one message at a time: a whole range, decoded, would take many times its size.

use bytes::{Buf, Bytes};
use prost::DecodeError;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, SerializeOptions};
use serde::ser::Error;
use serde::{Serialize, Serializer};

use super::MAX_DEPTH;

const AS_THE_GATEWAY: SerializeOptions = SerializeOptions::new().use_proto_field_name(true);

pub fn write(descriptor: MessageDescriptor, bytes: &[u8], json: &mut Vec<u8>) -> serde_json::Result<()> {
    serde_json::to_writer(json, &Encoded { descriptor: &descriptor, bytes, depth: 0 })
}

/// A protobuf message that is decoded only while it is being serialised.
struct Encoded<'a> {
    descriptor: &'a MessageDescriptor,
    bytes: &'a [u8],
    depth: usize,
}

/// Nested messages are written first, so that `header` starts the JSON, as it does in etcd's.
#[derive(Serialize)]
struct Fields<'a> {
    #[serde(flatten, serialize_with = "by_name")]
    messages: Vec<MessageField<'a>>,
    #[serde(flatten, serialize_with = "as_the_gateway")]
    scalars: DynamicMessage,
}

struct MessageField<'a> {
    field: FieldDescriptor,
    descriptor: MessageDescriptor,
    values: Vec<&'a [u8]>,
    depth: usize,
}

impl<'a> Encoded<'a> {
    fn fields(&self) -> Result<Fields<'a>, DecodeError> {
        let (mut messages, mut scalars, mut rest) = (Vec::<MessageField<'_>>::new(), Vec::new(), self.bytes);
        while rest.has_remaining() {
            let start = rest;
            let (number, wire_type) = decode_key(&mut rest)?;
            let mut content = rest;
            skip_field(wire_type, number, &mut rest, DecodeContext::default())?;
            let field = self.descriptor.get_field(number).filter(|_| wire_type == WireType::LengthDelimited);
            let Some((Kind::Message(descriptor), field)) = field.map(|field| (field.kind(), field)) else {
                scalars.extend_from_slice(&start[..start.len() - rest.len()]);
                continue;
            };
            decode_varint(&mut content)?;
            let value = &content[..content.len() - rest.len()];
            match messages.iter_mut().find(|known| known.field.number() == number) {
                Some(known) => known.values.push(value),
                None => messages.push(MessageField { field, descriptor, values: vec![value], depth: self.depth + 1 }),
            }
        }
        Ok(Fields { messages, scalars: DynamicMessage::decode(self.descriptor.clone(), Bytes::from(scalars))? })
    }
}

impl Serialize for Encoded<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.depth > MAX_DEPTH {
            return Err(S::Error::custom(format!("it is nested more than {MAX_DEPTH} levels deep")));
        }
        self.fields().map_err(S::Error::custom)?.serialize(serializer)
    }
}

impl Serialize for MessageField<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut values =
            self.values.iter().map(|bytes| Encoded { descriptor: &self.descriptor, bytes, depth: self.depth });
        if self.field.is_list() { serializer.collect_seq(values) } else { values.next_back().serialize(serializer) }
    }
}

fn by_name<S: Serializer>(messages: &[MessageField<'_>], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(messages.iter().map(|message| (message.field.name(), message)))
}

fn as_the_gateway<S: Serializer>(message: &DynamicMessage, serializer: S) -> Result<S::Ok, S::Error> {
    message.serialize_with_options(serializer, &AS_THE_GATEWAY)
}
