//! Finds where a run of proxy requests for one member ends, so that the gateway reads none that belongs elsewhere.

use super::body::Body;
use super::head::{BAD_HEAD, MAX_HEADERS, head_length};
use super::proxy::{ProxyLeg, for_member};
use crate::protocol::{MAX_HEAD, Malformed};

pub struct LegReader {
    leg: ProxyLeg,
    body: Body,
    held: Vec<u8>,
    is_diverted: bool,
}

impl LegReader {
    pub fn new(leg: ProxyLeg) -> Self {
        Self { leg, body: Body::EMPTY, held: Vec::new(), is_diverted: false }
    }

    /// Takes the app's next bytes, and returns the member's share, with each head in origin form.
    pub fn push(&mut self, input: &[u8]) -> Result<Vec<u8>, Malformed> {
        self.held.extend_from_slice(input);
        let (mut output, mut rest) = (Vec::new(), self.held.as_slice());
        while !rest.is_empty() && !self.is_diverted {
            if self.body != Body::EMPTY {
                let (piece, after) = rest.split_at(self.body.step(rest)?.1);
                output.extend_from_slice(piece);
                rest = after;
                continue;
            }
            let head = match head_length(&[], rest) {
                Some(length) => &rest[..length],
                None if rest.len() > MAX_HEAD => return Err(BAD_HEAD),
                None => break,
            };
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut request = httparse::Request::new(&mut headers);
            let (Ok(httparse::Status::Complete(_)), Some(verb), Some(target), Some(version)) =
                (request.parse(head), request.method, request.path, request.version)
            else {
                return Err(BAD_HEAD);
            };
            self.is_diverted = !self.leg.carries(verb, target)?;
            if !self.is_diverted {
                self.body = Body::stated(request.headers)?.unwrap_or(Body::EMPTY);
                output.extend(for_member(head, verb, target, version));
                rest = &rest[head.len()..];
            }
        }
        self.held = rest.to_vec();
        Ok(output)
    }

    /// Whether the held bytes start a request for another upstream.
    pub fn is_diverted(&self) -> bool {
        self.is_diverted
    }

    pub fn into_held(self) -> Vec<u8> {
        self.held
    }
}
