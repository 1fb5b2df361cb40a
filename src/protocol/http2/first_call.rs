//! Holds back an app's first HTTP/2 call until it is known whom the call is for. What comes before it passes,
//! since gRPC clients send no call until the server has answered their SETTINGS.

use super::frame::{CONTINUATION, END_HEADERS, GOAWAY, HEAD, HEADERS, Head, PREFACE, RST_STREAM, SETTINGS, frames};
use super::hpack::Decoder;
use super::takeover::Takeover;
use crate::etcd::{Api, Method, Operation};
use crate::protocol::{MAX_HEAD, Side, Sides};

/// Room for SETTINGS and about 200 pings.
const MAX_RELAYED: usize = 4096;

pub struct FirstCall {
    held: Vec<u8>,
    /// What is left of the preface, or of a frame that passes.
    passing: usize,
    /// How much of the preface has come. `None` if something else has, and then nothing more passes.
    preface: Option<usize>,
    /// What has passed, by sender, in case another server takes over. `None` once that is too much to keep.
    relayed: Option<Sides<Vec<u8>>>,
}

impl Default for FirstCall {
    fn default() -> Self {
        Self { held: Vec::new(), passing: PREFACE.len(), preface: Some(0), relayed: Some(Sides::default()) }
    }
}

impl FirstCall {
    /// Takes the app's next bytes, and returns those that may go to the member now.
    pub fn push(&mut self, input: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(input);
        let continues = |seen: &usize| PREFACE[*seen..].iter().zip(input).all(|(expected, byte)| expected == byte);
        self.preface = self.preface.filter(continues).map(|seen| PREFACE.len().min(seen + input.len()));
        if self.preface.is_none() {
            self.relayed = None;
            return Vec::new();
        }
        let mut end = 0;
        loop {
            let passed = self.passing.min(self.held.len() - end);
            (end, self.passing) = (end + passed, self.passing - passed);
            match self.held[end..].first_chunk().map(Head::parse) {
                Some(head) if head.kind != HEADERS => self.passing = HEAD + head.length,
                _ => break,
            }
        }
        let passed: Vec<_> = self.held.drain(..end).collect();
        self.remember(Side::App, &passed);
        passed
    }

    pub fn note_member_bytes(&mut self, bytes: &[u8]) {
        self.remember(Side::Member, bytes);
    }

    /// The call's `:authority` or `host`, once its headers are whole. It is empty if they have none, or cannot be read.
    pub fn authority(&self) -> Option<String> {
        // Pseudo-headers come first, so `:authority` wins over `host`.
        Some(
            String::from_utf8_lossy(&field(&self.block()?, &[b":authority", b"host"]).unwrap_or_default()).into_owned(),
        )
    }

    /// `None` if the call's headers cannot be read.
    pub fn api(&self) -> Option<Api> {
        let block = self.block()?;
        if field(&block, &[b"content-type"]).is_some_and(|kind| kind.starts_with(b"application/grpc")) {
            return Some(Api::Grpc);
        }
        Some(
            Operation::of(&field(&block, &[b":method"])?, &field(&block, &[b":path"]).unwrap_or_default(), false).api(),
        )
    }

    /// Whether the call is about whichever member gets it, as `defrag` is.
    pub fn is_about_member(&self) -> bool {
        let path = self.block().and_then(|block| field(&block, &[b":path"]));
        path.and_then(|path| Method::at_grpc_path(&path))
            .is_some_and(|method| method.service().ends_with("Maintenance"))
    }

    /// Whether the app has cancelled a call that is still held.
    pub fn has_cancelled_call(&self) -> bool {
        frames(&self.held).any(|(head, _)| head.kind == RST_STREAM)
    }

    pub fn into_held(self) -> Vec<u8> {
        self.held
    }

    /// `None` if the frames that were relayed before the call cannot be replayed.
    pub fn into_takeover(self) -> Option<Takeover> {
        Takeover::new(&self.relayed?, &self.held)
    }

    fn remember(&mut self, from: Side, bytes: &[u8]) {
        self.relayed.take_if(|relayed| relayed[from].len() + bytes.len() > MAX_RELAYED);
        if let Some(relayed) = &mut self.relayed {
            relayed[from].extend_from_slice(bytes);
        }
    }

    /// The call's header block, once it is whole. It is empty if it is malformed or too large.
    fn block(&self) -> Option<Vec<u8>> {
        let mut block = Vec::new();
        if self.preface.is_none() {
            return Some(block);
        }
        for (position, (head, payload)) in frames(&self.held).enumerate() {
            let is_in_place = head.kind == if position == 0 { HEADERS } else { CONTINUATION };
            if !is_in_place || (position + 1) * HEAD + block.len() + head.length > MAX_HEAD {
                return Some(Vec::new());
            }
            let Ok(content) = head.content(payload?) else { return Some(Vec::new()) };
            block.extend_from_slice(content);
            if head.has(END_HEADERS) {
                return Some(block);
            }
        }
        None
    }
}

/// Tells a client that none of its calls was processed, so that it may send them elsewhere, also writes.
/// The SETTINGS frame is for a client that has had none from the member yet.
pub fn go_away(reason: &str) -> Vec<u8> {
    // The last stream is 0, and the code is NO_ERROR.
    let payload = [&[0; 8], reason.as_bytes()].concat();
    let head = Head { length: payload.len(), kind: GOAWAY, flags: 0, stream: 0 };
    [&empty_settings()[..], &head.encode(), &payload].concat()
}

/// The least that a server can say first.
pub fn empty_settings() -> [u8; HEAD] {
    Head { length: 0, kind: SETTINGS, flags: 0, stream: 0 }.encode()
}

/// The value of the first field that has one of these names.
fn field(block: &[u8], names: &[&[u8]]) -> Option<Vec<u8>> {
    let mut found = None;
    _ = Decoder::default().decode(block, |name, value| {
        if names.contains(&name) {
            found.get_or_insert_with(|| value.to_vec());
        }
    });
    found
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
    fn nothing_passes_after_a_wrong_preface() {
        let mut first = FirstCall::default();
        assert_eq!([first.push(b"P"), first.push(b"OST /v3/kv/put HTTP/1.1\r\nHost: etcd\r\n\r\n")].concat(), b"P");
        assert!(first.authority().is_some() && first.into_takeover().is_none());
    }

    #[test]
    fn headers_that_never_end_are_given_up_on() {
        let mut first = FirstCall::default();
        first.push(&[PREFACE, &frame(HEADERS, 0, &[])].concat());
        first.push(&frame(CONTINUATION, 0, &[]).repeat(MAX_HEAD / HEAD));
        assert_eq!(first.authority().as_deref(), Some(""));
    }
}
