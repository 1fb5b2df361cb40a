//! Takes `:authority` out of an app's requests. Some gRPC clients put their whole list of endpoints there. etcd
//! ignores it, but the gateway's HTTP/2 library would refuse every call.

use super::frame::{CONTINUATION, END_HEADERS, HEAD, HEADERS, Head, header_frames};
use super::hpack::{Decoder, TOO_LARGE, encode_literal, stateless_block};
use crate::protocol::{MAX_HEAD, Malformed};

/// Reads the frames that follow the preface, split at any byte.
#[derive(Default)]
pub struct AuthorityFilter {
    /// The start of a frame's head, or of a frame with headers.
    held: Vec<u8>,
    /// What is left of a frame that passes.
    passing: usize,
    /// A header block that has not ended, with its first frame's head.
    block: Option<(Head, Vec<u8>)>,
    decoder: Decoder,
}

impl AuthorityFilter {
    /// `None` if the library takes this authority.
    pub fn needed_for(authority: &str) -> Option<Self> {
        (!authority.is_empty() && authority.parse::<http::uri::Authority>().is_err()).then(Self::default)
    }

    pub fn apply(&mut self, input: &[u8]) -> Result<Vec<u8>, Malformed> {
        let all = [&std::mem::take(&mut self.held), input].concat();
        let (mut rest, mut output) = (&all[..], Vec::with_capacity(all.len()));
        loop {
            let passed = rest.split_off(..self.passing.min(rest.len())).unwrap_or_default();
            output.extend_from_slice(passed);
            self.passing -= passed.len();
            let Some(head) = rest.first_chunk().map(Head::parse) else { break };
            if (head.kind == CONTINUATION) != self.block.is_some() {
                return Err(Malformed("an HTTP/2 header block is interrupted"));
            }
            if !matches!(head.kind, HEADERS | CONTINUATION) {
                self.passing = HEAD + head.length;
                continue;
            }
            if head.length + self.block.as_ref().map_or(0, |(_, block)| block.len()) > MAX_HEAD {
                return Err(TOO_LARGE);
            }
            let Some(frame) = rest.split_off(..HEAD + head.length) else { break };
            self.block.get_or_insert((head, Vec::new())).1.extend_from_slice(head.content(&frame[HEAD..])?);
            if let Some((opening, block)) = self.block.take_if(|_| head.has(END_HEADERS)) {
                let mut fields = Vec::new();
                self.decoder.decode(&block, |name, value| {
                    if name != b":authority" {
                        encode_literal(name, value, &mut fields);
                    }
                })?;
                output.extend(header_frames(opening, &stateless_block(&fields)));
            }
        }
        self.held = rest.to_vec();
        Ok(output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(fields: &[(&str, &str)]) -> Vec<u8> {
        let mut block = Vec::new();
        fields.iter().for_each(|(name, value)| encode_literal(name.as_bytes(), value.as_bytes(), &mut block));
        header_frames(Head::parse(&[0, 0, 0, HEADERS, 0, 0, 0, 0, 1]), &stateless_block(&block))
    }

    #[test]
    fn only_the_authority_is_taken_out_however_the_frames_are_split() {
        let (list, data) = ("a:2379,b:2379", [0, 0, 2, 0, 1, 0, 0, 0, 1, 7, 7]);
        assert!(AuthorityFilter::needed_for("a:2379").is_none());
        let input = [&request(&[(":path", "/a"), (":authority", list)])[..], &data].concat();
        for size in 1..=input.len() {
            let mut filter = AuthorityFilter::needed_for(list).unwrap();
            let output: Vec<u8> = input.chunks(size).flat_map(|piece| filter.apply(piece).unwrap()).collect();
            assert_eq!(output, [&request(&[(":path", "/a")])[..], &data].concat());
        }
    }
}
