//! The member's frames.

use super::{Farewell, Http2, INITIAL_WINDOW_SIZE, MAX_CONCURRENT_STREAMS, settings};
use crate::protocol::gate::too_many_keys;
use crate::protocol::grpc::MESSAGE_PREFIX;
use crate::protocol::http2::frame::{
    self, ACK, CANCEL, CONTINUATION, DATA, END_STREAM, Frame, GOAWAY, HEADERS, Head, PING, Plan, REFUSED_STREAM,
    RST_STREAM, SAFE_PAYLOAD, SETTINGS, WINDOW_UPDATE,
};
use crate::protocol::http2::rewriter::{Admission, Trailers};
use crate::protocol::http2::{CONNECTION, hpack};
use crate::protocol::{Code, Malformed, Report, Side, Tape, recycle};

impl Http2 {
    /// Inserts the sidecar's own frames, and the replies that it has changed.
    pub(super) fn add_to_replies(&mut self, tape: &mut Tape<'_>, report: &mut Report) {
        if let Some(gate) = &mut self.gate
            && !gate.windows().updates.is_empty()
        {
            tape.insert(&std::mem::take(&mut gate.windows().updates));
            self.only_unfinished_replies = false;
        }
        // It comes first, so that a stream which is ended is opened again elsewhere.
        if let Some(frame) = self.farewell.take_frame() {
            tape.insert(&frame);
            self.only_unfinished_replies = false;
        }
        while let Some(untold) = self.endings.next_untold() {
            self.rewriter.reset(untold.stream);
            // Either side may have ended the stream first.
            let Some(call) = self.calls.remove(untold.stream) else { continue };
            self.halves.member.is_recoding |= self.has_small_table;
            tape.insert(&untold.frames(&call, self.halves.member.is_recoding));
            self.only_unfinished_replies = false;
            let code = untold.code(&call);
            call.finish(code, None, report);
        }
        self.halves.member.is_recoding |= self.rewriter.drops_table_change();
        self.rewriter.deliver(tape, self.halves.member.is_recoding);
    }

    /// `None` if the frame must wait.
    pub(super) fn plan_reply(&mut self, head: Head, report: &mut Report) -> Option<Plan> {
        let stream = head.stream;
        if matches!(head.kind, HEADERS | RST_STREAM)
            && let Some(gate) = &mut self.gate
            && gate.refuse_if_waiting(stream, &mut self.endings)
        {
            return None;
        }
        let read = |wanted| Plan { forward: true, wanted };
        let cut_if = |cut: bool| Plan { forward: !cut, wanted: head.length };
        let is_edited = || self.gate.as_ref().is_some_and(|gate| gate.edits_reply(stream));
        if head.kind == DATA && (self.is_muted(stream) || is_edited()) {
            return Some(cut_if(true));
        }
        match self.rewriter.admit(head, report) {
            Admission::Later => return None,
            Admission::Collect => return Some(cut_if(true)),
            Admission::Forward => {}
        }
        Some(match head.kind {
            DATA if head.is_plain_data() && self.calls.awaits_message(stream) => read(MESSAGE_PREFIX),
            DATA => read(self.wanted_of_data(head, Side::Member)),
            HEADERS => {
                let half = &mut self.halves.member;
                half.is_recoding |= self.rewriter.may_state_length(stream) || self.rewriter.withholds_table_change();
                half.is_cutting_block =
                    half.is_recoding || self.rewriter.is_delivering(stream) || self.endings.has_ended(stream);
                cut_if(half.is_cutting_block)
            }
            CONTINUATION => cut_if(self.halves.member.is_cutting_block),
            // A server may reset a stream that it has answered in full. That must not overtake the answer.
            RST_STREAM if head.length == 4 => cut_if(self.rewriter.has_whole_reply(stream)),
            WINDOW_UPDATE => {
                let has_deficit = self.gate.as_mut().is_some_and(|gate| gate.windows().has_deficit(stream));
                Plan { forward: !has_deficit, wanted: 4 }
            }
            SETTINGS => read(head.length),
            _ => read(4),
        })
    }

    /// Takes the next bytes of a reply's body, which the app gets as they are.
    pub(super) fn on_reply_data(&mut self, stream: u32, data: &[u8], report: &mut Report) {
        if let Some(call) = self.calls.get(stream) {
            call.read(Side::Member, data, report);
        }
        if let Some((gate, mut scene)) = self.gate_and_scene(report) {
            gate.read_reply(stream, data, false, &mut scene);
        }
    }

    pub(super) fn on_reply_frame(
        &mut self,
        frame: Frame,
        payload: &[u8],
        tape: &mut Tape<'_>,
        report: &mut Report,
    ) -> Result<(), Malformed> {
        let head = frame.head;
        match head.kind {
            DATA => self.on_reply_data_frame(frame, payload, report)?,
            HEADERS | CONTINUATION => {
                if let Some(opening) = self.halves.member.add_to_block(head, payload)? {
                    self.on_reply_block(opening, tape, report)?;
                    recycle(&mut self.halves.member.block);
                }
            }
            RST_STREAM if !frame.forward => {
                self.rewriter.reset_after_reply(head.stream, [&head.encode(), payload].concat());
            }
            RST_STREAM => {
                let code = match frame::leading_number(payload)? {
                    CANCEL => Code::CANCELED,
                    REFUSED_STREAM => Code::UNAVAILABLE,
                    _ => Code::INTERNAL,
                };
                self.on_reset(head.stream, code, report);
            }
            GOAWAY => {
                self.farewell = Farewell::Sent;
                let last_stream = frame::leading_number(payload)?;
                self.calls.interrupt_above(last_stream, Code::UNAVAILABLE, report);
                if let Some(gate) = &mut self.gate {
                    gate.member_goes_away(last_stream, &mut self.endings);
                }
            }
            SETTINGS => {
                let Some(gate) = &mut self.gate else { return Ok(()) };
                for (setting, value) in settings(payload) {
                    match setting {
                        INITIAL_WINDOW_SIZE => gate.windows().set_initial(value),
                        MAX_CONCURRENT_STREAMS => gate.set_stream_limit(value),
                        _ => {}
                    }
                }
            }
            WINDOW_UPDATE => {
                let Some(gate) = &mut self.gate else { return Ok(()) };
                gate.windows().credit(head.stream, frame::leading_number(payload)?, !frame.forward);
            }
            PING if head.has(ACK) => self.unanswered_ping = None,
            _ => {}
        }
        Ok(())
    }

    fn on_reply_data_frame(&mut self, frame: Frame, payload: &[u8], report: &mut Report) -> Result<(), Malformed> {
        let head = frame.head;
        let data = if payload.is_empty() { payload } else { head.content(payload)? };
        if let Some(call) = self.calls.get(head.stream) {
            call.bytes.member += head.length as u64;
        }
        if !frame.forward {
            if !self.pass_on_cut_data(head, data, report) {
                self.rewriter.windows.give_back(CONNECTION, head.length);
                return Ok(());
            }
        } else if !head.is_plain_data() {
            self.on_reply_data(head.stream, data, report);
        }
        if head.has(END_STREAM) {
            self.on_end_of_reply(head.stream, false, report);
        }
        Ok(())
    }

    /// Has the rewriter deliver a frame that was cut out, as the gate has edited it. False if it is dropped instead.
    fn pass_on_cut_data(&mut self, head: Head, data: &[u8], report: &mut Report) -> bool {
        let stream = head.stream;
        let mut edited = None;
        if let Some((gate, mut scene)) = self.gate_and_scene(report) {
            edited = gate.read_reply(stream, data, true, &mut scene);
        }
        let data = edited.as_deref().unwrap_or(data);
        // The gate has gathered a whole message, and the app may be leaving many of them unread.
        if let Some(gate) = &mut self.gate
            && data.len() > head.length + SAFE_PAYLOAD
            && self.rewriter.is_full(data.len())
        {
            gate.refuse(stream, too_many_keys(), &mut self.endings);
        }
        if self.is_muted(stream) {
            return false;
        }
        if let Some(call) = self.calls.get(stream) {
            call.read(Side::Member, data, report);
        }
        self.rewriter.collected(head, data, report);
        true
    }

    /// Decodes a whole header block, and encodes it again if it was cut out.
    fn on_reply_block(&mut self, opening: Head, tape: &mut Tape<'_>, report: &mut Report) -> Result<(), Malformed> {
        let stream = opening.stream;
        let half = &mut self.halves.member;
        let mut literals = half.is_cutting_block.then(Vec::new);
        let drops_length = half.is_cutting_block && self.rewriter.may_state_length(stream);
        self.fields.reset();
        let table = half.decoder.decode(&half.block, |name, value| {
            self.fields.note(name, value);
            if let Some(literals) = &mut literals
                && !(drops_length && name == b"content-length")
            {
                hpack::encode_literal(name, value, literals);
            }
        })?;
        let changes_table = table == hpack::Table::Changed;
        if let Some(literals) = literals {
            if self.endings.has_ended(stream) {
                half.is_recoding |= changes_table;
                return Ok(());
            }
            let recoded = frame::header_frames(opening, &hpack::stateless_block(&literals));
            if let Some(trailers) = self.rewriter.trailers_behind(stream) {
                // As literals, a block that left the table alone means the same whenever it arrives.
                let in_step = frame::header_frames(opening, if changes_table { &half.block } else { &literals });
                *trailers = Some(Trailers { in_step, recoded, changes_table });
            } else {
                tape.insert(&recoded);
                half.is_recoding = true;
            }
        }
        if let (Some(status @ 200..), Some(call)) = (self.fields.status, self.calls.get(stream)) {
            call.answered(status);
            self.rewriter.answered(stream, status, self.fields.encoding);
        }
        if opening.has(END_STREAM) {
            self.on_end_of_reply(stream, true, report);
        } else if let Some(gate) = &mut self.gate {
            gate.answered(stream);
        }
        Ok(())
    }

    fn on_end_of_reply(&mut self, stream: u32, has_trailers: bool, report: &mut Report) {
        self.calls.finish(stream, has_trailers.then_some(&self.fields), report);
        self.rewriter.ended(stream);
        if let Some(gate) = &mut self.gate {
            gate.close(stream);
        }
    }

    /// Whether the app must get no more of this stream's data. Under an enforced policy that holds for any stream that
    /// has ended, since its replies are no longer filtered.
    fn is_muted(&self, stream: u32) -> bool {
        match &self.gate {
            Some(gate) if gate.is_editing() => !gate.is_open(stream),
            _ => self.endings.has_ended(stream),
        }
    }
}
