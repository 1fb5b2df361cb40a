//! From JSON to a request.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::Message;
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::MAX_REQUEST;

/// Error messages are truncated to this, since they may quote a value of any length.
const MAX_COMPLAINT: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRequest {
    #[error("{0}")]
    Malformed(String),
    #[error("{0}")]
    TooLarge(String),
}

impl BadRequest {
    pub fn too_long() -> Self {
        Self::TooLarge(format!("the request is larger than {} MiB", MAX_REQUEST >> 20))
    }
}

pub fn encode(descriptor: MessageDescriptor, object: &[u8]) -> Result<Vec<u8>, BadRequest> {
    let object = String::from_utf8_lossy(object);
    let mut parser = serde_json::Deserializer::from_str(&object);
    parser.disable_recursion_limit();
    let mut value = tracked(|track| Value::deserialize(serde_path_to_error::Deserializer::new(&mut parser, track)))?;
    tidy(&Kind::Message(descriptor.clone()), &mut value);
    let message =
        tracked(|track| DynamicMessage::deserialize(descriptor, serde_path_to_error::Deserializer::new(value, track)))?;
    Ok(message.encode_to_vec())
}

/// Names the field at which parsing failed.
fn tracked<T>(parse: impl FnOnce(&mut serde_path_to_error::Track) -> serde_json::Result<T>) -> Result<T, BadRequest> {
    let mut track = serde_path_to_error::Track::new();
    parse(&mut track).map_err(|error| {
        let path = track.path().to_string();
        let complaint = match path.trim_end_matches(['.', '?']) {
            "" => error.to_string(),
            field => format!("field {field}: {error}"),
        };
        BadRequest::Malformed(complaint.chars().take(MAX_COMPLAINT).collect())
    })
}

/// Rewrites what the gateway of some etcd release takes, and a strict parser does not.
fn tidy(kind: &Kind, value: &mut Value) {
    match (kind, &mut *value) {
        (Kind::Message(message), Value::Object(fields)) => tidy_fields(message, fields),
        (Kind::Bytes, Value::Array(items)) => {
            let bytes: Option<Vec<u8>> = items.iter().map(|item| item.as_u64()?.try_into().ok()).collect();
            bytes.into_iter().for_each(|bytes| *value = STANDARD.encode(bytes).into());
        }
        (_, Value::Array(items)) => items.iter_mut().for_each(|item| tidy(kind, item)),
        (Kind::Bytes, Value::String(text)) if memchr::memchr2(b'\r', b'\n', text.as_bytes()).is_some() => {
            text.retain(|symbol| !matches!(symbol, '\r' | '\n'));
        }
        // The text may be any JSON for a number, such as `1e3`.
        (Kind::Int64 | Kind::Uint64, Value::String(text)) => {
            if let Ok(number @ (Value::Number(_) | Value::Null)) = serde_json::from_str(text) {
                *value = number;
            }
        }
        _ => {}
    }
}

fn tidy_fields(message: &MessageDescriptor, fields: &mut Map<String, Value>) {
    // Of a field's two spellings, the one in camel case wins.
    for field in message.fields().filter(|field| field.name() != field.json_name()) {
        if fields.contains_key(field.json_name()) {
            fields.remove(field.name());
        }
    }
    fields.retain(|name, value| {
        let Some(field) = message.get_field_by_name(name).or_else(|| message.get_field_by_json_name(name)) else {
            return false;
        };
        let kind = field.kind();
        tidy(&kind, value);
        kind.as_enum().zip(value.as_str()).is_none_or(|(names, name)| names.get_value_by_name(name).is_some())
    });
    if message.name() == "Compare" {
        keep_targets_operand(message, fields);
    }
}

/// Some clients send every operand of a comparison. Only the one that `target` names means anything.
fn keep_targets_operand(compare: &MessageDescriptor, fields: &mut Map<String, Value>) {
    let targets = compare.get_field_by_name("target").map(|field| field.kind());
    let target = match fields.get("target") {
        Some(Value::String(name)) => {
            targets.and_then(|targets| Some(targets.as_enum()?.get_value_by_name(name)?.number().into()))
        }
        number => number.and_then(Value::as_i64),
    };
    // The operands are in the order of the targets.
    for (position, operand) in compare.oneofs().flat_map(|oneof| oneof.fields().collect::<Vec<_>>()).enumerate() {
        if position as i64 != target.unwrap_or(0) {
            fields.retain(|name, _| name != operand.name() && name != operand.json_name());
        }
    }
}
