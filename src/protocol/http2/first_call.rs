//! Holds back an app's first HTTP/2 call until it is known whom the call is for. What comes before it passes,
//! since gRPC clients send no call until the server has answered their SETTINGS.

use super::frame::{CONTINUATION, END_HEADERS, GOAWAY, HEAD, HEADERS, Head, PREFACE, RST_STREAM, SETTINGS};
use super::hpack::Decoder;
use crate::protocol::MAX_HEAD;

pub struct FirstCall {
    held: Vec<u8>,
    /// What is left of the preface, or of a frame that passes.
    passing: usize,
}

impl Default for FirstCall {
    fn default() -> Self {
        Self { held: Vec::new(), passing: PREFACE.len() }
    }
}

impl FirstCall {
    /// Takes the app's next bytes, and returns those that may go to the member now.
    pub fn push(&mut self, input: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(input);
        let mut end = 0;
        loop {
            let passed = self.passing.min(self.held.len() - end);
            (end, self.passing) = (end + passed, self.passing - passed);
            match self.held[end..].first_chunk().map(Head::parse) {
                Some(head) if head.kind != HEADERS => self.passing = HEAD + head.length,
                _ => return self.held.drain(..end).collect(),
            }
        }
    }

    /// The call's `:authority` or `host`, once its headers are whole. It is empty if they have none, or cannot be read.
    pub fn authority(&self) -> Option<String> {
        let mut block = Vec::new();
        for (position, (head, payload)) in self.frames().enumerate() {
            let is_in_place = head.kind == if position == 0 { HEADERS } else { CONTINUATION };
            if !is_in_place || (position + 1) * HEAD + block.len() + head.length > MAX_HEAD {
                return Some(String::new());
            }
            let Ok(content) = head.content(payload?) else { return Some(String::new()) };
            block.extend_from_slice(content);
            if head.has(END_HEADERS) {
                return Some(authority_in(&block));
            }
        }
        None
    }

    /// Whether the app has cancelled a call that is still held.
    pub fn has_cancelled_call(&self) -> bool {
        self.frames().any(|(head, _)| head.kind == RST_STREAM)
    }

    pub fn into_held(self) -> Vec<u8> {
        self.held
    }

    /// The last frame has no payload until all of it has come.
    fn frames(&self) -> impl Iterator<Item = (Head, Option<&[u8]>)> {
        let mut rest = self.held.as_slice();
        std::iter::from_fn(move || {
            let (head, after) = rest.split_first_chunk()?;
            let head = Head::parse(head);
            rest = after.get(head.length..).unwrap_or_default();
            Some((head, after.get(..head.length)))
        })
    }
}

/// Tells a client that none of its calls was processed, so that it may send them elsewhere, also writes.
/// The SETTINGS frame is for a client that has had none from the member yet.
pub fn go_away(reason: &str) -> Vec<u8> {
    let head = |kind, length| Head { length, kind, flags: 0, stream: 0 }.encode();
    // The last stream is 0, and the code is NO_ERROR.
    let payload = [&[0; 8], reason.as_bytes()].concat();
    [&head(SETTINGS, 0)[..], &head(GOAWAY, payload.len()), &payload].concat()
}

fn authority_in(block: &[u8]) -> String {
    let mut authority = None;
    // Pseudo-headers come first, so `:authority` wins over `host`.
    _ = Decoder::default().decode(block, |name, value| {
        if matches!(name, b":authority" | b"host") {
            authority.get_or_insert_with(|| String::from_utf8_lossy(value).into_owned());
        }
    });
    authority.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::super::frame::{DATA, WINDOW_UPDATE};
    use super::super::hpack::encode_literal;
    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&Head { length: payload.len(), kind, flags, stream: 1 }.encode()[..], payload].concat()
    }

    #[test]
    fn wherever_the_bytes_are_split_only_what_comes_before_the_call_passes() {
        let mut block = Vec::new();
        encode_literal(b":authority", b"etcd.lab:2379", &mut block);
        let before = [PREFACE, &frame(SETTINGS, 0, &[0, 4, 0, 1, 0, 0]), &frame(WINDOW_UPDATE, 0, &[1; 4])].concat();
        let headers = [frame(HEADERS, 0, &block[..5]), frame(CONTINUATION, END_HEADERS, &block[5..])].concat();
        let call = [headers.clone(), frame(DATA, 0, b"put"), frame(RST_STREAM, 0, &[0, 0, 0, 8])].concat();
        let all = [before.clone(), call.clone()].concat();
        for size in 1..=all.len() {
            let (mut first, mut passed, mut count) = (FirstCall::default(), Vec::new(), 0);
            for piece in all.chunks(size) {
                passed.extend(first.push(piece));
                count += piece.len();
                let is_whole = count >= before.len() + headers.len();
                assert_eq!(first.authority().as_deref(), is_whole.then_some("etcd.lab:2379"));
                assert_eq!(first.has_cancelled_call(), count >= all.len() - 4);
            }
            assert_eq!((passed, first.into_held()), (before.clone(), call.clone()));
        }
    }

    #[test]
    fn headers_that_never_end_are_given_up_on() {
        let mut first = FirstCall::default();
        first.push(&[PREFACE, &frame(HEADERS, 0, &[])].concat());
        first.push(&frame(CONTINUATION, 0, &[]).repeat(MAX_HEAD / HEAD));
        assert_eq!(first.authority().as_deref(), Some(""));
    }
}
