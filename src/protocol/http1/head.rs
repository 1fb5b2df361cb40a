//! Gathers an HTTP/1 head from input that may be split at any byte.

use httparse::Header;

use crate::protocol::{MAX_HEAD, Malformed, Tape, recycle};

pub const MAX_HEADERS: usize = 128;
pub const BAD_HEAD: Malformed = Malformed("an HTTP/1 head is malformed or has more than 128 headers");
const TOO_LARGE: Malformed = Malformed("an HTTP/1 head is larger than 64 KiB");

/// A head that arrives in pieces is held back until it is known whether its message will be edited.
#[derive(Default)]
pub struct HeadReader {
    partial: Vec<u8>,
    complete: bool,
}

impl HeadReader {
    /// Peeks at the next head. The same one is returned until [`Self::consume`] is called.
    pub fn peek<'s, 'a: 's>(&'s mut self, tape: &mut Tape<'a>) -> Result<Option<&'s [u8]>, Malformed> {
        if !self.complete {
            let rest = tape.rest();
            let room = MAX_HEAD - self.partial.len();
            let length = head_length(&self.partial, &rest[..rest.len().min(room)]);
            match length {
                Some(length) if self.partial.is_empty() => return Ok(Some(&rest[..length])),
                None if rest.len() > room => return Err(TOO_LARGE),
                _ => self.partial.extend_from_slice(tape.cut(length.unwrap_or(rest.len()))),
            }
            self.complete = length.is_some();
        }
        Ok(self.complete.then_some(&self.partial))
    }

    pub fn consume(&mut self, length: usize, forward: bool, tape: &mut Tape<'_>) {
        if self.partial.is_empty() {
            tape.take(length, forward);
        } else if forward {
            tape.insert(&self.partial);
        }
        recycle(&mut self.partial);
        self.complete = false;
    }

    /// Gives back whatever is held.
    pub fn release(&mut self, tape: &mut Tape<'_>) {
        self.consume(0, true, tape);
    }

    pub fn into_held(self) -> Vec<u8> {
        self.partial
    }

    pub fn holds_bytes(&self) -> bool {
        !self.partial.is_empty()
    }
}

/// How much of `input` completes the head that began with `before`: up to its first empty line.
pub fn head_length(before: &[u8], input: &[u8]) -> Option<usize> {
    let ends_an_empty_line = |at: &usize| {
        let mut earlier = input[..*at].iter().rev().chain(before.iter().rev());
        matches!((earlier.next(), earlier.next()), (Some(b'\n'), _) | (Some(b'\r'), Some(b'\n')))
    };
    memchr::memchr_iter(b'\n', input).find(ends_an_empty_line).map(|at| at + 1)
}

pub fn header<'a>(headers: &[Header<'a>], name: &str) -> Option<&'a [u8]> {
    headers.iter().find(|header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
}

/// The lines of a head, with their endings.
pub fn lines(head: &[u8]) -> impl Iterator<Item = &[u8]> {
    head.split_inclusive(|byte| *byte == b'\n')
}

pub fn is_header(line: &[u8], name: &str) -> bool {
    line.split(|byte| *byte == b':').next().is_some_and(|found| found.eq_ignore_ascii_case(name.as_bytes()))
}

/// The path and query of a request target, which may be an absolute URI.
pub fn origin_form(target: &str) -> &str {
    match target.split_once("://") {
        Some((_, rest)) if !target.starts_with('/') => rest.find(['/', '?']).map_or("", |at| &rest[at..]),
        _ => target,
    }
}
