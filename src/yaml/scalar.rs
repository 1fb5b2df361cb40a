//! What a scalar means to Kubernetes.

use base64::Engine;
use serde_json::Value;

use super::Problem;

pub fn resolve(text: String, tag: Option<&str>, is_plain: bool) -> Result<Value, Problem> {
    let Some(tag) = tag else { return if is_plain { plain(&text) } else { Ok(text.into()) } };
    let tag = tag.strip_prefix("tag:yaml.org,2002:").unwrap_or_default();
    let value = match tag {
        "null" => Some(plain(&text)?).filter(Value::is_null),
        "bool" => Some(plain(&text)?).filter(Value::is_boolean),
        "int" => Some(plain(&text)?).filter(|value| value.is_i64() || value.is_u64()),
        "float" => plain(&text)?.as_f64().map(Value::from),
        "binary" => {
            let bytes = base64::engine::general_purpose::STANDARD.decode(text.replace(['\n', '\r'], ""));
            bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok()).map(Value::from)
        }
        _ => Some(text.into()),
    };
    value.ok_or_else(|| Problem::WrongTag(tag.to_owned()))
}

/// The meaning of text with no quotes and no tag. Dates and `1:30` stay text.
pub fn plain(text: &str) -> Result<Value, Problem> {
    let is_digit = |at| text.as_bytes().get(at).is_some_and(u8::is_ascii_digit);
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => false.into(),
        _ if matches!(text, ".nan" | ".NaN" | ".NAN") || matches!(unsigned(text), ".inf" | ".Inf" | ".INF") => {
            return Err(Problem::NotFinite(text.to_owned()));
        }
        // After a leading point, an underscore is allowed only between digits.
        _ if text.starts_with('.') && !text.match_indices('_').all(|(at, _)| is_digit(at - 1) && is_digit(at + 1)) => {
            text.into()
        }
        _ if text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => {
            let digits = text.replace('_', "");
            integer(&digits).or_else(|| float(&digits)).unwrap_or_else(|| text.into())
        }
        _ => text.into(),
    })
}

/// JSON's keys are text, so the key `on` becomes `"true"`.
pub fn key(key: Value) -> Result<String, Problem> {
    match key {
        Value::String(text) => Ok(text),
        Value::Bool(_) => Ok(key.to_string()),
        Value::Number(number) => match number.as_f64() {
            _ if !number.is_f64() => Ok(number.to_string()),
            // Outside this range, Go would write an exponent.
            Some(real) if real == 0.0 || (1e-4..1e6).contains(&real.abs()) => Ok((real as f32).to_string()),
            _ => Err(Problem::Rule("a key reads as a very large or small number: put it in quotes")),
        },
        _ => Err(Problem::Rule("a key must be text; is this a template that has not been rendered?")),
    }
}

fn integer(text: &str) -> Option<Value> {
    let (radix, digits) = match unsigned(text).as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned(text)[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned(text)[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned(text)[2..]),
        [b'0', ..] => (8, unsigned(text)),
        _ => (10, unsigned(text)),
    };
    let magnitude = u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    if text.starts_with('-') { 0_i64.checked_sub_unsigned(magnitude).map(Value::from) } else { Some(magnitude.into()) }
}

/// Rust reads the same decimal forms, and also `inf` and `nan`, which stay text here.
fn float(text: &str) -> Option<Value> {
    text.parse().ok().filter(|real: &f64| real.is_finite()).map(Value::from)
}

fn unsigned(text: &str) -> &str {
    text.strip_prefix(['+', '-']).unwrap_or(text)
}
