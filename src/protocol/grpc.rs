//! gRPC's framing of messages.

use std::time::Duration;

use super::decimal;

/// What comes before a message: a flag and its length.
pub const MESSAGE_PREFIX: usize = 5;

/// A message's prefix, which may come in pieces.
#[derive(Default)]
pub struct Prefix {
    bytes: [u8; MESSAGE_PREFIX],
    seen: u8,
}

impl Prefix {
    /// Takes bytes off `data`. Once the prefix is whole, it returns the flag and the length, and starts anew.
    pub fn read(&mut self, data: &mut &[u8]) -> Option<(u8, usize)> {
        while usize::from(self.seen) < MESSAGE_PREFIX {
            self.bytes[usize::from(self.seen)] = *data.split_off_first()?;
            self.seen += 1;
        }
        self.seen = 0;
        Some((self.bytes[0], message_length(&self.bytes)?))
    }

    pub fn is_empty(&self) -> bool {
        self.seen == 0
    }
}

/// Splits the first message off a body, once it is whole: whether it is compressed, its content, and the rest.
pub fn split_message(body: &[u8]) -> Option<(bool, &[u8], &[u8])> {
    let (&[flag @ 0..=1, a, b, c, d], rest) = body.split_first_chunk()? else { return None };
    let (message, rest) = rest.split_at_checked(u32::from_be_bytes([a, b, c, d]) as usize)?;
    Some((flag == 1, message, rest))
}

/// The length that a body's first message declares.
pub fn message_length(body: &[u8]) -> Option<usize> {
    let &[_, a, b, c, d] = body.first_chunk()?;
    Some(u32::from_be_bytes([a, b, c, d]) as usize)
}

pub fn frame(compressed: bool, message: &[u8]) -> Vec<u8> {
    [&prefix(compressed, message.len())[..], message].concat()
}

pub fn prefix(compressed: bool, length: usize) -> [u8; MESSAGE_PREFIX] {
    let [a, b, c, d] = (length as u32).to_be_bytes();
    [compressed.into(), a, b, c, d]
}

/// The value of `grpc-timeout`.
pub fn timeout(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value.split_last()?;
    let unit = match unit {
        b'H' => Duration::from_secs(3600),
        b'M' => Duration::from_secs(60),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    let nanoseconds = unit.as_nanos().checked_mul(decimal(digits)?.into())?;
    Some(Duration::from_nanos(nanoseconds.try_into().unwrap_or(u64::MAX)))
}

/// The reverse, in the finest unit that fits gRPC's eight digits.
pub fn timeout_value(timeout: Duration) -> String {
    let units = [(timeout.as_micros(), 'u'), (timeout.as_millis(), 'm'), (timeout.as_secs().into(), 'S')];
    let (count, unit) = units.into_iter().find(|(count, _)| *count < 100_000_000).unwrap_or((99_999_999, 'S'));
    format!("{count}{unit}")
}
