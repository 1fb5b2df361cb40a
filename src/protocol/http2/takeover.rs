//! Lets a new HTTP/2 server take over an app's connection at its first call.
//!
//! By then the app may have exchanged SETTINGS with the member. The new server is shown the app's frames again, and
//! sends SETTINGS of its own, which HTTP/2 allows at any time. Only the acknowledgements must be corrected, since an
//! unexpected one is a connection error.

use super::authority::AuthorityFilter;
use super::frame::{ACK, HEAD, Head, PING, PREFACE, SETTINGS, frames};
use crate::protocol::Sides;

pub struct Takeover {
    /// What the new server must read first.
    pub replay: Vec<u8>,
    /// For the app's further bytes, and for the new server's.
    pub filters: Sides<AckFilter>,
    /// Set if all that follows the app's preface must pass this too.
    pub authority: Option<AuthorityFilter>,
}

/// Removes the first few SETTINGS acknowledgements from a stream of frames.
#[derive(Default)]
pub struct AckFilter {
    to_remove: usize,
    /// The start of a frame's header.
    partial: Vec<u8>,
    payload_left: usize,
}

impl Takeover {
    /// `relayed` is what each side has been sent by the other, and `held` is the rest of the app's bytes.
    /// `None` if the app has been sent part of a frame.
    pub(super) fn new(relayed: &Sides<Vec<u8>>, held: &[u8]) -> Option<Self> {
        let from_member: Vec<_> = frames(&relayed.member).map(|(head, _)| head).collect();
        if from_member.iter().map(|head| HEAD + head.length).sum::<usize>() != relayed.member.len() {
            return None;
        }
        let count = |kind, ack| from_member.iter().filter(|head| head.kind == kind && head.has(ACK) == ack).count();
        let filter = |to_remove| AckFilter { to_remove, ..AckFilter::default() };
        let mut filters = Sides { app: filter(count(SETTINGS, false) + 1), member: filter(count(SETTINGS, true)) };
        let (mut replay, mut answered_pings) = (PREFACE.to_vec(), count(PING, true));
        for (position, (head, payload)) in frames(relayed.app.get(PREFACE.len()..)?).enumerate() {
            if head.kind == PING && !head.has(ACK) && answered_pings > 0 {
                answered_pings -= 1;
                continue;
            }
            replay.extend(filters.app.apply(&[&head.encode(), payload?].concat()));
            // The app may already be using the member's larger limits, so the new server's must apply at once.
            if position == 0 {
                replay.extend(Head { length: 0, kind: SETTINGS, flags: ACK, stream: 0 }.encode());
            }
        }
        replay.extend(filters.app.apply(held));
        Some(Self { replay, filters, authority: None })
    }
}

impl AckFilter {
    /// Whether all further bytes pass unchanged.
    pub fn is_done(&self) -> bool {
        self.to_remove == 0
    }

    pub fn apply(&mut self, mut input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len());
        while !self.is_done() && !input.is_empty() {
            let (payload, rest) = input.split_at(self.payload_left.min(input.len()));
            let (header, rest) = rest.split_at((HEAD - self.partial.len()).min(rest.len()));
            output.extend_from_slice(payload);
            self.partial.extend_from_slice(header);
            (self.payload_left, input) = (self.payload_left - payload.len(), rest);
            let Some(head) = self.partial.first_chunk().map(Head::parse) else { break };
            if head.kind == SETTINGS && head.has(ACK) && head.length == 0 {
                self.to_remove -= 1;
            } else {
                output.extend_from_slice(&self.partial);
            }
            self.partial.clear();
            self.payload_left = head.length;
        }
        output.extend_from_slice(input);
        output
    }
}

#[cfg(test)]
mod tests {
    use super::super::frame::HEADERS;
    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&Head { length: payload.len(), kind, flags, stream: 0 }.encode()[..], payload].concat()
    }

    #[test]
    fn each_side_gets_one_acknowledgement_for_each_settings_frame_wherever_the_bytes_are_split() {
        let (settings, ack) = (frame(SETTINGS, 0, &[0; 6]), frame(SETTINGS, ACK, &[]));
        // Its payload looks like an acknowledgement.
        let call = frame(HEADERS, 0, &ack);
        let relayed = Sides {
            app: [PREFACE, &settings, &frame(PING, 0, &[1; 8])].concat(),
            member: [&settings[..], &ack, &frame(PING, ACK, &[1; 8])].concat(),
        };
        for size in 1..60 {
            let Takeover { replay, mut filters, .. } = Takeover::new(&relayed, &call).unwrap();
            assert_eq!(replay, [PREFACE, &settings, &ack, &call].concat());
            let apply = |filter: &mut AckFilter, frames: &[&[u8]]| -> Vec<u8> {
                frames.concat().chunks(size).flat_map(|piece| filter.apply(piece)).collect()
            };
            assert_eq!(apply(&mut filters.app, &[&ack, &call, &ack, &call]), call.repeat(2));
            assert_eq!(apply(&mut filters.member, &[&settings, &ack, &ack]), [&settings[..], &ack].concat());
        }
        assert!(Takeover::new(&Sides { member: settings[..10].to_vec(), ..relayed }, &call).is_none());
    }
}
