//! Writes YAML that means the same in versions 1.1 and 1.2.

use libyaml_safer::{Emitter, Encoding, Error, Event, MappingStyle, ScalarStyle, SequenceStyle};
use serde_json::Value;

use super::scalar;

pub fn write(value: &Value) -> Result<String, super::Error> {
    let mut output = Vec::new();
    document(value, &mut output).map_err(|error| super::Error::Write(error.to_string()))?;
    String::from_utf8(output).map_err(|error| super::Error::Write(error.to_string()))
}

fn document(value: &Value, output: &mut Vec<u8>) -> Result<(), Error> {
    let mut emitter = Emitter::new();
    emitter.set_output(output);
    emitter.set_unicode(true);
    emitter.set_width(-1);
    emitter.emit(Event::stream_start(Encoding::Utf8))?;
    emitter.emit(Event::document_start(None, &[], true))?;
    node(&mut emitter, value)?;
    emitter.emit(Event::document_end(true))?;
    emitter.flush()
}

fn node(emitter: &mut Emitter, value: &Value) -> Result<(), Error> {
    match value {
        Value::Object(entries) => {
            emitter.emit(Event::mapping_start(None, None, true, MappingStyle::Block))?;
            for (key, value) in entries {
                emitter.emit(text(key))?;
                node(emitter, value)?;
            }
            emitter.emit(Event::mapping_end())
        }
        Value::Array(items) => {
            emitter.emit(Event::sequence_start(None, None, true, SequenceStyle::Block))?;
            items.iter().try_for_each(|item| node(emitter, item))?;
            emitter.emit(Event::sequence_end())
        }
        Value::String(value) => emitter.emit(text(value)),
        _ => emitter.emit(Event::scalar(None, None, &value.to_string(), true, true, ScalarStyle::Plain)),
    }
}

/// The emitter adds quotes where the grammar needs them; these are for the meaning.
fn text(text: &str) -> Event {
    let needs_escape = |c: char| c != '\n' && (c.is_control() || matches!(c, '\u{2028}' | '\u{2029}'));
    let is_word = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/') || text.starts_with("--");
    let style = match text {
        _ if text.contains(needs_escape) => ScalarStyle::DoubleQuoted,
        _ if text.contains('\n') => ScalarStyle::Literal,
        _ if is_word && scalar::plain(text).is_ok_and(|value| value.is_string()) => ScalarStyle::Plain,
        _ => ScalarStyle::DoubleQuoted,
    };
    Event::scalar(None, None, text, true, true, style)
}
