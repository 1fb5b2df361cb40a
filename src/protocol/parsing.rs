//! What the HTTP/1 and HTTP/2 readers share.

/// The longest HTTP/1 head, HTTP/2 header block or HPACK table that is read.
pub const MAX_HEAD: usize = 64 * 1024;

/// Why bytes could not be followed. An observer returns it only if relaying blind would be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

/// Empties a buffer, and frees it if it has grown: an idle connection keeps nothing large.
pub fn recycle(buffer: &mut Vec<u8>) {
    buffer.clear();
    if buffer.capacity() > 1024 {
        *buffer = Vec::new();
    }
}

pub fn decimal(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() {
        return None;
    }
    digits
        .iter()
        .try_fold(0_u64, |value, &digit| value.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into()))
}
