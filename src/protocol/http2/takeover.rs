//! Lets another HTTP/2 server take over an app's connection at its first call: another member, or the gateway.
//!
//! By then the app may have exchanged SETTINGS with the first server. The new one is shown the app's frames again, and
//! sends SETTINGS of its own, which HTTP/2 allows at any time. Only two things must be corrected. An unexpected
//! acknowledgement is a connection error, and so is a window that both servers' credit together makes too large.

use super::frame::{ACK, HEAD, Head, PING, PREFACE, SETTINGS, WINDOW_UPDATE, frames, leading_number, window_update};
use crate::protocol::Sides;

pub struct Takeover {
    /// What the new server must read first.
    pub replay: Vec<u8>,
    /// For the app's further bytes, and for the new server's.
    pub filters: Sides<FrameFilter>,
}

/// Removes the first few SETTINGS acknowledgements from a stream of frames, and the first of the connection's credit.
#[derive(Default)]
pub struct FrameFilter {
    acks_to_remove: usize,
    credit_to_remove: usize,
    /// The start of a frame's head, or of a WINDOW_UPDATE.
    partial: Vec<u8>,
    payload_left: usize,
}

impl Takeover {
    /// `relayed` is what each side has been sent by the other, and `held` is the rest of the app's bytes.
    /// `None` if the app has been sent part of a frame.
    pub(super) fn new(relayed: &Sides<Vec<u8>>, held: &[u8]) -> Option<Self> {
        // One more acknowledgement is removed than the app owes, for the one that is made up below.
        let mut from_app = FrameFilter { acks_to_remove: 1, ..FrameFilter::default() };
        let mut from_member = FrameFilter::default();
        let mut answered_pings = 0;
        let mut length = 0;
        for (head, payload) in frames(&relayed.member) {
            length += HEAD + head.length;
            match (head.kind, head.has(ACK)) {
                (SETTINGS, false) => from_app.acks_to_remove += 1,
                (SETTINGS, true) => from_member.acks_to_remove += 1,
                (PING, true) => answered_pings += 1,
                (WINDOW_UPDATE, _) => from_member.credit_to_remove += leading_number(payload?).ok()? as usize,
                _ => {}
            }
        }
        if length != relayed.member.len() {
            return None;
        }
        let mut replay = PREFACE.to_vec();
        for (position, (head, payload)) in frames(relayed.app.get(PREFACE.len()..)?).enumerate() {
            if head.kind == PING && !head.has(ACK) && answered_pings > 0 {
                answered_pings -= 1;
                continue;
            }
            replay.extend(from_app.apply(&[&head.encode(), payload?].concat()));
            // The app may already be using the first server's larger limits, so the new one's must apply at once.
            if position == 0 {
                replay.extend(Head { length: 0, kind: SETTINGS, flags: ACK, stream: 0 }.encode());
            }
        }
        replay.extend(from_app.apply(held));
        Some(Self { replay, filters: Sides { app: from_app, member: from_member } })
    }
}

impl FrameFilter {
    /// Whether all further bytes pass unchanged.
    pub fn is_done(&self) -> bool {
        self.acks_to_remove == 0 && self.credit_to_remove == 0
    }

    pub fn apply(&mut self, mut input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len());
        while !self.is_done() && !input.is_empty() {
            if self.payload_left > 0 {
                let (payload, rest) = input.split_at(self.payload_left.min(input.len()));
                output.extend_from_slice(payload);
                self.payload_left -= payload.len();
                input = rest;
            } else {
                self.partial.extend(input.split_off_first());
                self.judge_partial(&mut output);
            }
        }
        output.extend_from_slice(input);
        output
    }

    /// Passes the start of a frame on, or removes it, once enough of it has come.
    fn judge_partial(&mut self, output: &mut Vec<u8>) {
        let Some((head, payload)) = self.partial.split_first_chunk() else { return };
        let head = Head::parse(head);
        if head.kind == WINDOW_UPDATE && head.stream == 0 && head.length == 4 {
            let Ok(credit) = leading_number(payload) else { return };
            let removed = self.credit_to_remove.min(credit as usize);
            self.credit_to_remove -= removed;
            output.extend(window_update(0, credit as usize - removed));
        } else if head.kind == SETTINGS && head.has(ACK) && head.length == 0 && self.acks_to_remove > 0 {
            self.acks_to_remove -= 1;
        } else {
            output.extend_from_slice(&self.partial);
            self.payload_left = head.length;
        }
        self.partial.clear();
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
            let Takeover { replay, mut filters } = Takeover::new(&relayed, &call).unwrap();
            assert_eq!(replay, [PREFACE, &settings, &ack, &call].concat());
            let apply = |filter: &mut FrameFilter, frames: &[&[u8]]| -> Vec<u8> {
                frames.concat().chunks(size).flat_map(|piece| filter.apply(piece)).collect()
            };
            assert_eq!(apply(&mut filters.app, &[&ack, &call, &ack, &call]), call.repeat(2));
            assert_eq!(apply(&mut filters.member, &[&settings, &ack, &ack]), [&settings[..], &ack].concat());
        }
        assert!(Takeover::new(&Sides { member: settings[..10].to_vec(), ..relayed }, &call).is_none());
    }

    #[test]
    fn the_window_that_the_first_server_gave_is_not_given_again() {
        let settings = frame(SETTINGS, 0, &[]);
        let relayed = Sides { app: [PREFACE, &settings].concat(), member: [settings, window_update(0, 1000)].concat() };
        let updates = [window_update(0, 600), window_update(1, 5), window_update(0, 600), window_update(0, 7)].concat();
        for size in 1..=updates.len() {
            let mut filter = Takeover::new(&relayed, &[]).unwrap().filters.member;
            let passed: Vec<u8> = updates.chunks(size).flat_map(|piece| filter.apply(piece)).collect();
            assert_eq!(passed, [window_update(1, 5), window_update(0, 200), window_update(0, 7)].concat());
            assert!(filter.is_done());
        }
    }
}
