//! gRPC's framing of messages.

/// What comes before a message: a flag and its length.
pub const MESSAGE_PREFIX: usize = 5;

/// Splits the first message off a body, once it is whole: whether it is compressed, its content, and the rest.
pub fn split_message(body: &[u8]) -> Option<(bool, &[u8], &[u8])> {
    let (&[flag @ 0..=1, a, b, c, d], rest) = body.split_first_chunk()? else { return None };
    let (message, rest) = rest.split_at_checked(u32::from_be_bytes([a, b, c, d]) as usize)?;
    Some((flag == 1, message, rest))
}

/// What there is of an uncompressed message, in the start of a body.
pub fn message_start(body: &[u8]) -> Option<&[u8]> {
    body.strip_prefix(&[0])?.get(MESSAGE_PREFIX - 1..)
}

pub fn frame(compressed: bool, message: &[u8]) -> Vec<u8> {
    [&[u8::from(compressed)][..], &(message.len() as u32).to_be_bytes(), message].concat()
}
