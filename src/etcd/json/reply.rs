//! From a reply to JSON, piece by piece, so that a reply of any size needs little memory. Generated decoders need the
//! whole message.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::encoding::decode_varint;
use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};

use super::MAX_DEPTH;

/// Text is held whole. It is only ever a name, a URL, a token or an error.
const MAX_TEXT: usize = 1024 * 1024;
/// A field's key and its value or length.
const MAX_HEAD: usize = 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadReply {
    #[error("it is not protobuf")]
    Malformed,
    #[error("the field {0} has another type, or comes twice")]
    Field(String),
    #[error("it is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("a text in it is larger than 1 MiB")]
    TextTooLarge,
}

/// Writes one message as etcd's gateway does: with the proto's field names, 64-bit numbers as strings, and no zero values.
pub struct ReplyWriter {
    /// The messages that have begun and not ended, outermost first.
    open: Vec<Object>,
    /// How many bytes have been read.
    position: usize,
    /// The value that is being read, and where it ends.
    value: Option<(Value, usize)>,
    /// Bytes that cannot be written yet: the start of a field's head, of a text, or of a base64 group.
    held: Vec<u8>,
}

struct Object {
    descriptor: MessageDescriptor,
    end: usize,
    /// A bit for each field number that has been written.
    written: u128,
    /// The field whose `[` is open.
    list: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Value {
    Bytes,
    Text,
    Unknown,
}

impl ReplyWriter {
    /// For a message of `length` bytes.
    pub(super) fn start(descriptor: MessageDescriptor, length: usize, json: &mut Vec<u8>) -> Self {
        let mut writer = Self { open: Vec::new(), position: 0, value: None, held: Vec::new() };
        writer.open_object(descriptor, length, json);
        writer
    }

    pub fn is_done(&self) -> bool {
        self.open.is_empty()
    }

    /// Appends the JSON for the message's next bytes.
    pub fn write(&mut self, mut input: &[u8], json: &mut Vec<u8>) -> Result<(), BadReply> {
        loop {
            if let Some((value, end)) = self.value {
                let piece = input.split_off(..input.len().min(end - self.position)).unwrap_or_default();
                self.position += piece.len();
                self.write_value(value, piece, self.position == end, json);
                if self.position < end {
                    return Ok(());
                }
                self.value = None;
            }
            while let Some(object) = self.open.pop_if(|object| object.end == self.position) {
                if !self.held.is_empty() {
                    return Err(BadReply::Malformed);
                }
                json.extend_from_slice(if object.list.is_some() { b"]}" } else { b"}" });
            }
            let Some(byte) = input.split_off_first() else { return Ok(()) };
            self.held.push(*byte);
            self.position += 1;
            if *byte < 0x80 || self.held.len() > MAX_HEAD {
                self.read_head(json)?;
            }
        }
    }

    /// Begins a field, if `held` has all of its head.
    fn read_head(&mut self, json: &mut Vec<u8>) -> Result<(), BadReply> {
        let mut head = &self.held[..];
        let key = decode_varint(&mut head).map_err(|_| BadReply::Malformed)?;
        let (is_number, number) = match key & 7 {
            0 | 2 if head.is_empty() => return Ok(()),
            kind @ (0 | 2) => (kind == 0, decode_varint(&mut head).map_err(|_| BadReply::Malformed)?),
            1 => (false, 8),
            5 => (false, 4),
            _ => return Err(BadReply::Malformed),
        };
        self.held.clear();
        let object = self.open.last_mut().ok_or(BadReply::Malformed)?;
        let length = if is_number { 0 } else { usize::try_from(number).unwrap_or(usize::MAX) };
        let end = self.position.checked_add(length).filter(|end| *end <= object.end).ok_or(BadReply::Malformed)?;
        let Some(field) = u32::try_from(key >> 3).ok().and_then(|number| object.descriptor.get_field(number)) else {
            self.value = Some((Value::Unknown, end));
            return Ok(());
        };
        let kind = field.kind();
        let is_delimited = matches!(kind, Kind::Message(_) | Kind::Bytes | Kind::String);
        if key & 7 != if is_delimited { 2 } else { 0 } {
            return Err(BadReply::Field(field.name().to_owned()));
        }
        if number == 0 && !field.is_list() && !matches!(kind, Kind::Message(_)) {
            return Ok(());
        }
        object.begin_field(&field, json)?;
        match kind {
            Kind::Message(_) if self.open.len() > MAX_DEPTH => return Err(BadReply::TooDeep),
            Kind::Message(descriptor) => self.open_object(descriptor, end, json),
            Kind::String if length > MAX_TEXT => return Err(BadReply::TextTooLarge),
            Kind::String => self.value = Some((Value::Text, end)),
            Kind::Bytes => {
                json.push(b'"');
                self.value = Some((Value::Bytes, end));
            }
            kind => write_number(&kind, number, json),
        }
        Ok(())
    }

    fn open_object(&mut self, descriptor: MessageDescriptor, end: usize, json: &mut Vec<u8>) {
        json.push(b'{');
        self.open.push(Object { descriptor, end, written: 0, list: None });
    }

    fn write_value(&mut self, value: Value, mut piece: &[u8], is_last: bool, json: &mut Vec<u8>) {
        if value == Value::Bytes {
            // Three bytes make one group, and only the last group may be padded.
            if !self.held.is_empty() {
                self.held.extend(piece.split_off(..piece.len().min(3 - self.held.len())).unwrap_or_default());
                if self.held.len() == 3 || is_last {
                    write_base64(&self.held, json);
                    self.held.clear();
                }
            }
            let (whole, rest) = piece.split_at(if is_last { piece.len() } else { piece.len() / 3 * 3 });
            write_base64(whole, json);
            self.held.extend_from_slice(rest);
            json.extend(is_last.then_some(b'"'));
        } else if value == Value::Text {
            self.held.extend_from_slice(piece);
            if is_last {
                _ = serde_json::to_writer(json, &String::from_utf8_lossy(&std::mem::take(&mut self.held)));
            }
        }
    }
}

impl Object {
    /// Writes what comes before a value. Encoders write all of a list's items in a row.
    fn begin_field(&mut self, field: &FieldDescriptor, json: &mut Vec<u8>) -> Result<(), BadReply> {
        let (bit, list) = (1 << field.number().min(127), field.is_list().then_some(field.number()));
        if list.is_some() && list == self.list {
            json.push(b',');
            return Ok(());
        }
        if self.written & bit != 0 {
            return Err(BadReply::Field(field.name().to_owned()));
        }
        json.extend(self.list.map(|_| b']'));
        json.extend_from_slice(if self.written == 0 { b"\"" } else { b",\"" });
        json.extend_from_slice(field.name().as_bytes());
        json.extend_from_slice(if list.is_some() { b"\":[" } else { b"\":" });
        (self.written, self.list) = (self.written | bit, list);
        Ok(())
    }
}

fn write_number(kind: &Kind, number: u64, json: &mut Vec<u8>) {
    _ = match kind {
        Kind::Bool => write!(json, "{}", number != 0),
        Kind::Int64 => write!(json, "\"{}\"", number as i64),
        Kind::Uint64 => write!(json, "\"{number}\""),
        Kind::Uint32 => write!(json, "{}", number as u32),
        _ => match kind.as_enum().and_then(|names| names.get_value(number as i32)) {
            Some(value) => write!(json, "\"{}\"", value.name()),
            None => write!(json, "{}", number as i32),
        },
    };
}

fn write_base64(bytes: &[u8], json: &mut Vec<u8>) {
    let start = json.len();
    json.resize(start + bytes.len().div_ceil(3) * 4, 0);
    _ = STANDARD.encode_slice(bytes, &mut json[start..]);
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_reflect::{DynamicMessage, SerializeOptions, Value as Reflected};

    use super::*;
    use crate::etcd::messages::DESCRIPTORS;

    fn convert(descriptor: &MessageDescriptor, message: &[u8], piece: usize) -> Result<serde_json::Value, BadReply> {
        let mut json = Vec::new();
        let mut writer = ReplyWriter::start(descriptor.clone(), message.len(), &mut json);
        message.chunks(piece).chain([&[][..]]).try_for_each(|piece| writer.write(piece, &mut json))?;
        assert!(writer.is_done());
        Ok(serde_json::from_slice(&json).unwrap())
    }

    fn random(descriptor: MessageDescriptor, rng: &mut fastrand::Rng, depth: usize) -> DynamicMessage {
        let mut message = DynamicMessage::new(descriptor.clone());
        for field in descriptor.fields().filter(|_| depth > 0) {
            let count = rng.usize(..if field.is_list() { 4 } else { 2 });
            let value = |_| match field.kind() {
                Kind::Message(descriptor) => Reflected::Message(random(descriptor, rng, depth - 1)),
                Kind::Bytes => Reflected::Bytes((0..rng.usize(..200)).map(|_| rng.u8(..)).collect()),
                Kind::String => Reflected::String((0..rng.usize(..9)).map(|_| rng.char(..'é')).collect()),
                Kind::Int64 => Reflected::I64(rng.i64(..) >> rng.u8(..64)),
                Kind::Uint64 => Reflected::U64(rng.u64(..) >> rng.u8(..64)),
                Kind::Uint32 => Reflected::U32(rng.u32(..)),
                Kind::Enum(_) => Reflected::EnumNumber(rng.i32(-1..5)),
                Kind::Bool => Reflected::Bool(rng.bool()),
                kind => panic!("{kind:?} cannot be written"),
            };
            let mut values: Vec<_> = (0..count).map(value).collect();
            let value = if field.is_list() { Some(Reflected::List(values)) } else { values.pop() };
            value.into_iter().for_each(|value| message.set_field(&field, value));
        }
        message
    }

    #[test]
    fn every_reply_is_written_as_a_protobuf_library_would_however_it_is_split() {
        let mut rng = fastrand::Rng::with_seed(2379);
        for method in DESCRIPTORS.services().flat_map(|service| service.methods().collect::<Vec<_>>()) {
            for piece in [1, 2, 3, 4, 7, 50, 99_999].repeat(5) {
                let message = random(method.output(), &mut rng, 5);
                let options = SerializeOptions::new().use_proto_field_name(true);
                let expected = message.serialize_with_options(serde_json::value::Serializer, &options).unwrap();
                assert_eq!(convert(&method.output(), &message.encode_to_vec(), piece), Ok(expected));
            }
        }
    }

    #[test]
    fn unknown_fields_are_skipped_and_what_is_not_etcds_is_refused() {
        let range = DESCRIPTORS.get_message_by_name("RangeReply").unwrap();
        let unknown = b"\x78\x05\x7a\x02ab\x7d1234\x7912345678\x18\x01";
        assert_eq!(convert(&range, unknown, 1), Ok(serde_json::json!({"more": true})));
        assert_eq!(convert(&range, b"\x12\x00\x18\x01\x12\x00", 9), Err(BadReply::Field("kvs".into())));
        assert_eq!(convert(&range, b"\x08\x01", 9), Err(BadReply::Field("header".into())));
        for message in [&b"\x0a\x05\x08\x01"[..], b"\x0a\x01\x08\x01", b"\x18", b"\x1f", &[0xff; 30]] {
            assert_eq!(convert(&range, message, 9), Err(BadReply::Malformed));
        }
    }
}
