//! From JSON to a request.

use prost::Message;
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor};
use serde::Deserialize;
use serde_json::Value;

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
    let mut parser = serde_json::Deserializer::from_slice(object);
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

/// Takes out what the gateway ignores: unknown fields, and line breaks in base64. The parser could skip the
/// fields itself, but would then also take a misspelt enum value for the default.
fn tidy(kind: &Kind, value: &mut Value) {
    match (kind, value) {
        (_, Value::Array(items)) => items.iter_mut().for_each(|item| tidy(kind, item)),
        (Kind::Message(message), Value::Object(fields)) => fields.retain(|name, value| {
            let field = message.get_field_by_name(name).or_else(|| message.get_field_by_json_name(name));
            field.inspect(|field| tidy(&field.kind(), value)).is_some()
        }),
        (Kind::Bytes, Value::String(text)) if memchr::memchr(b'\n', text.as_bytes()).is_some() => {
            text.retain(|symbol| !matches!(symbol, '\r' | '\n'));
        }
        _ => {}
    }
}
