//! The app's frames.

use super::{HEADER_TABLE_SIZE, Http2, INITIAL_WINDOW_SIZE, settings};
use crate::protocol::gate::{Passage, Scene, Slice};
use crate::protocol::http2::frame::{
    self, ACK, CONTINUATION, DATA, END_STREAM, Frame, HEADERS, Head, PING, Plan, RST_STREAM, SAFE_PAYLOAD, SETTINGS,
    WINDOW_UPDATE,
};
use crate::protocol::http2::hpack;
use crate::protocol::{Code, Malformed, Report, Side, Tape, recycle};

impl Http2 {
    /// Inserts the sidecar's own frames.
    pub(super) fn add_to_requests(&mut self, tape: &mut Tape<'_>) {
        tape.insert(&std::mem::take(&mut self.rewriter.windows.updates));
        tape.insert(&std::mem::take(&mut self.endings.to_member));
        if let Some(gate) = &mut self.gate {
            gate.send_waiting(tape);
        }
    }

    /// `None` if the frame has been split, and its first part must be planned.
    pub(super) fn plan_request(&mut self, head: Head, tape: &mut Tape<'_>) -> Result<Option<Plan>, Malformed> {
        if head.kind == HEADERS {
            self.halves.app.is_cutting_block = self.is_gate_editing();
        }
        let (forward, wanted) = match head.kind {
            DATA => {
                let passage = match &mut self.gate {
                    Some(gate) => gate.admit_request(head)?,
                    None => Passage::Forward,
                };
                if let Passage::Split(length) = passage {
                    self.halves.app.reader.split(head, length, tape);
                    return Ok(None);
                }
                (passage == Passage::Forward, self.wanted_of_data(head, Side::App))
            }
            HEADERS | CONTINUATION => (!self.halves.app.is_cutting_block, head.length),
            SETTINGS => (true, head.length),
            WINDOW_UPDATE | RST_STREAM if self.may_be_unsent(head.stream) => (false, 4),
            WINDOW_UPDATE => (!self.rewriter.windows.has_deficit(head.stream), 4),
            _ => (true, 4),
        };
        Ok(Some(Plan { forward, wanted }))
    }

    /// How much of a DATA frame is gathered. etcd and its clients pad nothing, so a padded one is simply gathered whole.
    pub(super) fn wanted_of_data(&mut self, head: Head, from: Side) -> usize {
        if head.is_plain_data() {
            return 0;
        }
        if head.length <= SAFE_PAYLOAD {
            return head.length;
        }
        if let Some(call) = self.calls.get(head.stream) {
            call.stop_reading(from);
        }
        0
    }

    /// Takes the next bytes of a request's body.
    pub(super) fn on_request_data(
        &mut self,
        frame: Frame,
        data: &[u8],
        tape: &mut Tape<'_>,
        report: &mut Report,
    ) -> Result<(), Malformed> {
        let head = frame.head;
        if let Some(call) = self.calls.get(head.stream) {
            call.read(Side::App, data, report);
        }
        let Some((gate, mut scene)) = self.gate_and_scene(report) else { return Ok(()) };
        if frame.forward {
            return gate.see_request(head.stream, data, &mut scene);
        }
        let slice = Slice {
            stream: head.stream,
            data,
            cost: if head.is_plain_data() { data.len() } else { head.length },
            ends_stream: frame.left == 0 && head.has(END_STREAM),
        };
        gate.take_request(&slice, tape, &mut scene)
    }

    pub(super) fn on_request_frame(
        &mut self,
        frame: Frame,
        payload: &[u8],
        tape: &mut Tape<'_>,
        report: &mut Report,
    ) -> Result<(), Malformed> {
        let head = frame.head;
        match head.kind {
            DATA => {
                if let Some(call) = self.calls.get(head.stream) {
                    call.bytes.app += head.length as u64;
                }
                if !head.is_plain_data() {
                    let data = if payload.is_empty() { payload } else { head.content(payload)? };
                    self.on_request_data(frame, data, tape, report)?;
                }
            }
            HEADERS | CONTINUATION => {
                if let Some(opening) = self.halves.app.add_to_block(head, payload)? {
                    self.on_request_block(opening, tape, report)?;
                    recycle(&mut self.halves.app.block);
                }
            }
            RST_STREAM => {
                frame::leading_number(payload)?;
                self.on_reset(head.stream, Code::CANCELED, report);
            }
            SETTINGS => {
                for (setting, value) in settings(payload) {
                    match setting {
                        INITIAL_WINDOW_SIZE => self.rewriter.windows.set_initial(value),
                        HEADER_TABLE_SIZE => self.has_small_table |= value < 4096,
                        _ => {}
                    }
                }
            }
            WINDOW_UPDATE if self.may_be_unsent(head.stream) && !self.rewriter.windows.follows(head.stream) => {}
            WINDOW_UPDATE => self.rewriter.windows.credit(head.stream, frame::leading_number(payload)?, !frame.forward),
            PING if !head.has(ACK) => _ = self.unanswered_ping.get_or_insert(report.now),
            _ => {}
        }
        Ok(())
    }

    /// Starts a call. If its header block was cut out, this sends it on unless the gate forbids that.
    fn on_request_block(&mut self, opening: Head, tape: &mut Tape<'_>, report: &mut Report) -> Result<(), Malformed> {
        let half = &mut self.halves.app;
        let is_cut = half.is_cutting_block;
        let mut literals = half.is_recoding.then(Vec::new);
        self.fields.reset();
        half.decoder.decode(&half.block, |name, value| {
            self.fields.note(name, value);
            if let Some(literals) = &mut literals {
                hpack::encode_literal(name, value, literals);
            }
        })?;
        let Some(call) = self.calls.start(opening.stream, &self.fields, report)? else {
            // No gRPC client sends these. To a member that never got the first block, they would be a new request.
            return if is_cut { Err(Malformed("a request has trailers")) } else { Ok(()) };
        };
        let operation = call.operation();
        if let Some(gate) = &mut self.gate {
            call.access.get_or_insert_default();
            let mut scene = Scene { calls: &mut self.calls, endings: &mut self.endings, report };
            if !gate.open(&self.fields.opening(opening, operation, is_cut), &mut scene)? {
                half.is_recoding = true;
                return Ok(());
            }
            if gate.may_edit_replies(opening.stream) {
                self.rewriter.windows.follow(opening.stream);
            }
        }
        match literals {
            Some(literals) => tape.insert(&frame::header_frames(opening, &hpack::stateless_block(&literals))),
            None if is_cut => tape.insert(&frame::header_frames(opening, &half.block)),
            None => {}
        }
        if let Some(format) = operation.list_format().filter(|_| self.rewrite) {
            self.rewriter.expect_list(opening.stream, format);
        }
        Ok(())
    }

    /// Whether the member may never have heard of this stream. A frame for such a stream would end the connection.
    fn may_be_unsent(&self, stream: u32) -> bool {
        self.halves.app.is_recoding && stream != 0 && self.gate.as_ref().is_some_and(|gate| !gate.is_open(stream))
    }
}
