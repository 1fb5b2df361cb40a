//! Reads fields from the first bytes of a protobuf or JSON message, which generated decoders would refuse as truncated.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use memchr::memmem;
use prost::encoding::decode_varint;

/// The fields that can be read, by number.
#[derive(Clone, Copy)]
pub struct Proto<'a>(pub &'a [u8]);

pub enum Value<'a> {
    Number(u64),
    /// May be truncated.
    Bytes(&'a [u8]),
}

impl<'a> Iterator for Proto<'a> {
    type Item = (u64, Value<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        let (key, number) = (decode_varint(&mut self.0).ok()?, decode_varint(&mut self.0).ok()?);
        let value = match key & 7 {
            0 => Value::Number(number),
            2 => Value::Bytes(self.0.split_off(..self.0.len().min(number.try_into().ok()?))?),
            // etcd has no others.
            _ => return None,
        };
        Some((key >> 3, value))
    }
}

impl<'a> Proto<'a> {
    pub fn bytes(mut self, wanted: u64) -> Option<&'a [u8]> {
        self.find_map(|field| match field {
            (number, Value::Bytes(bytes)) if number == wanted => Some(bytes),
            _ => None,
        })
    }

    pub fn message(self, wanted: u64) -> Option<Self> {
        self.bytes(wanted).map(Self)
    }

    pub fn number(mut self, wanted: u64) -> u64 {
        let number = self.find_map(|field| match field {
            (number, Value::Number(value)) if number == wanted => Some(value),
            _ => None,
        });
        number.unwrap_or(0)
    }
}

/// Finds the first field of a name, at any depth. Keys and values are base64, so none can pass for a name.
#[derive(Clone, Copy)]
pub struct Json<'a>(pub &'a [u8]);

impl<'a> Json<'a> {
    /// The field's value, unquoted and perhaps truncated. Pass `name` with its quotes.
    pub fn text(self, name: &str) -> Option<&'a str> {
        let after = &self.0[memmem::find(self.0, name.as_bytes())? + name.len()..];
        let value = after.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start();
        let value = match value.strip_prefix(b"\"") {
            Some(text) => text.split(|byte| *byte == b'"').next()?,
            None => value.split(|byte| matches!(byte, b',' | b'}')).next()?.trim_ascii_end(),
        };
        str::from_utf8(value).ok()
    }

    pub fn number<T: std::str::FromStr + Default>(self, name: &str) -> T {
        self.text(name).and_then(|text| text.parse().ok()).unwrap_or_default()
    }

    pub fn bytes(self, name: &str) -> Option<Vec<u8>> {
        let text = self.text(name)?.replace("\\/", "/");
        STANDARD.decode(text.get(..text.len() / 4 * 4)?).ok()
    }
}
