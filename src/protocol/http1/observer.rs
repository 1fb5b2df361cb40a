//! Follows HTTP/1 in both directions. It changes only member lists, and requests meant for a proxy.

use std::collections::VecDeque;

use super::body::{Body, Piece};
use super::head::{BAD_HEAD, HeadReader, MAX_HEADERS, header, origin_form};
use super::list_reply::ListReply;
use super::proxy::{self, ProxyLeg};
use crate::etcd::{ClientUrls, ListFormat};
use crate::protocol::call::OpenCall;
use crate::protocol::list_body::{Encoding, TOO_LARGE};
use crate::protocol::{Code, Flow, Malformed, Notice, Report, Side, Sides, Tape};

/// The limit on pipelined requests. Further ones wait until some are answered.
const MAX_PIPELINED: usize = 1024;

pub struct Http1 {
    heads: Sides<HeadReader>,
    /// `None` between messages.
    bodies: Sides<Option<Body>>,
    exchanges: VecDeque<Exchange>,
    list_reply: Option<Box<ListReply>>,
    rewrite: bool,
    leg: Option<ProxyLeg>,
    /// Set if the next request is for another connection to a member.
    is_retired: bool,
    member_closed: bool,
    blind: bool,
}

/// A request that waits for its reply to end.
struct Exchange {
    /// `None` once the call has been reported as cancelled, because the app left before the reply ended.
    call: Option<OpenCall>,
    kind: Kind,
    list: Option<ListFormat>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    Head,
    Upgrade,
    Connect,
}

impl Http1 {
    pub fn new(rewrite: bool, leg: Option<ProxyLeg>) -> Self {
        Self {
            heads: Default::default(),
            bodies: Sides::default(),
            exchanges: VecDeque::new(),
            list_reply: None,
            rewrite,
            leg,
            is_retired: false,
            member_closed: false,
            blind: false,
        }
    }

    // Not inlined: its stack frame has room for 128 headers, which would cost HTTP/2 another page of stack.
    #[inline(never)]
    pub fn feed(&mut self, from: Side, tape: &mut Tape<'_>, report: &mut Report) -> Result<Flow, Malformed> {
        let followed = match from {
            _ if self.blind => Ok(Flow::Open),
            Side::App => self.follow_requests(tape, report),
            Side::Member => self.follow_replies(tape, report),
        };
        match followed {
            Ok(Flow::Open) if self.blind || tape.at_eof() => {}
            Ok(flow) => return Ok(flow),
            // On a connection to a proxy, unparsable bytes might be an etcd request, so they must not be forwarded.
            Err(problem) if self.leg.is_some() => return Err(problem),
            Err(problem) => {
                self.blind = true;
                self.end_calls(Code::UNKNOWN, report);
                report.notice(Notice::Unparsed(problem));
            }
        }
        if from == Side::Member {
            self.member_closed = tape.at_eof();
            tape.insert(&self.list_reply.take().map(|reply| reply.wire).unwrap_or_default());
        }
        if self.blind || from == Side::Member || self.leg.is_none() {
            self.heads[from].release(tape);
        }
        Ok(tape.pass_rest())
    }

    pub fn has_output(&self, from: Side) -> bool {
        self.blind && (self.heads[from].holds_bytes() || from == Side::Member && self.list_reply.is_some())
    }

    pub fn is_between_calls(&self) -> Option<bool> {
        let is_resumable =
            |exchange: &Exchange| exchange.call.as_ref().is_some_and(|call| call.operation().is_resumable());
        let holds_bytes = self.heads.app.holds_bytes() || self.list_reply.is_some();
        (!self.blind).then(|| !holds_bytes && self.exchanges.iter().all(is_resumable))
    }

    pub fn opaque(&self, from: Side) -> usize {
        let exchange = if from == Side::App { self.exchanges.back() } else { self.exchanges.front() };
        let unread = exchange.and_then(|exchange| exchange.call.as_ref()).map_or(usize::MAX, |call| call.opaque(from));
        match self.bodies[from] {
            _ if self.blind => usize::MAX,
            _ if from == Side::Member && self.list_reply.is_some() => 0,
            body => body.map_or(0, Body::data_ahead).min(unread),
        }
    }

    pub fn skip(&mut self, from: Side, count: usize) {
        if let (Some(body), false) = (&mut self.bodies[from], self.blind) {
            body.skip_data(count);
            if let Some(call) = self.current_call(from) {
                call.bytes[from] += count as u64;
                call.skip(from, count);
            }
        }
    }

    pub fn rewrite(&mut self, urls: &ClientUrls) {
        if let Some(reply) = &mut self.list_reply {
            reply.rewrite(urls);
        }
    }

    pub fn abandon(&mut self, gone: Side, report: &mut Report) {
        self.end_calls(if gone == Side::App { Code::CANCELED } else { Code::UNAVAILABLE }, report);
    }

    /// See [`OpenCall::announce_if_old`].
    pub fn announce_old_calls(&mut self, report: &mut Report) -> bool {
        let mut has_young = false;
        for call in self.exchanges.iter_mut().filter_map(|exchange| exchange.call.as_mut()) {
            has_young |= call.announce_if_old(report);
        }
        has_young
    }

    /// See [`OpenCall::waiting_since`].
    pub fn waiting_since(&self) -> Option<std::time::Instant> {
        self.exchanges.front()?.call.as_ref()?.waiting_since()
    }

    /// The next request is [`Flow::Diverted`], once the earlier ones are answered.
    pub fn divert_next_request(&mut self) {
        self.is_retired = true;
    }

    /// Whether the member has no more to do for the app, after [`Self::divert_next_request`].
    pub fn is_retired_and_idle(&self) -> bool {
        let is_in_request = self.bodies.app.is_some_and(|body| body != Body::EMPTY);
        self.is_retired && self.exchanges.is_empty() && !is_in_request && self.is_between_calls() == Some(true)
    }

    /// Gives back the start of the request that was [`Flow::Diverted`].
    pub fn diverted(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.heads.app).into_held()
    }

    fn follow_requests(&mut self, tape: &mut Tape<'_>, report: &mut Report) -> Result<Flow, Malformed> {
        loop {
            while let Some(body) = self.bodies.app.as_mut().filter(|body| **body != Body::EMPTY) {
                if tape.rest().is_empty() {
                    return Ok(Flow::Open);
                }
                let (piece, length) = body.step(tape.rest())?;
                let bytes = tape.pass(length);
                self.read_piece(Side::App, piece, bytes, report);
            }
            self.bodies.app = None;
            if let Some(flow) = self.begin_request(tape, report)? {
                return Ok(flow);
            }
        }
    }

    /// Takes the next request's head, or says why it cannot.
    fn begin_request(&mut self, tape: &mut Tape<'_>, report: &mut Report) -> Result<Option<Flow>, Malformed> {
        let reader = &mut self.heads.app;
        if tape.rest().is_empty() && !reader.holds_bytes() {
            return Ok(Some(Flow::Open));
        }
        // The member has closed. Earlier requests get no reply, and the app would take another upstream's for theirs.
        if self.member_closed && self.leg.is_some() {
            reader.consume(0, false, tape);
            tape.cut(usize::MAX);
            return Ok(Some(Flow::Open));
        }
        // Only its reply tells whether what follows an Upgrade or a CONNECT is still HTTP.
        let undecided = self.exchanges.back().is_some_and(|last| matches!(last.kind, Kind::Upgrade | Kind::Connect));
        if (undecided || self.exchanges.len() >= MAX_PIPELINED) && !self.member_closed {
            return Ok(Some(Flow::Paused));
        }
        let Some(head) = reader.peek(tape)? else { return Ok(Some(Flow::Open)) };
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let (Ok(httparse::Status::Complete(length)), Some(verb), Some(target), Some(version)) =
            (request.parse(head), request.method, request.path, request.version)
        else {
            return Err(BAD_HEAD);
        };
        let body = Body::stated(request.headers)?.unwrap_or(Body::EMPTY);
        let is_carried = match &self.leg {
            Some(leg) => leg.carries(verb, target)?,
            None => true,
        };
        if !is_carried || self.is_retired && !self.member_closed {
            let answered = self.exchanges.is_empty() && self.list_reply.is_none() && self.bodies.member.is_none();
            return Ok(Some(if answered { Flow::Diverted } else { Flow::Paused }));
        }
        let is_direct = self.leg.as_ref().is_some_and(|leg| leg.direct);
        let replacement = is_direct.then(|| proxy::for_member(head, verb, target, version));
        let kind = match verb {
            "HEAD" => Kind::Head,
            "CONNECT" => Kind::Connect,
            _ if header(request.headers, "upgrade").is_some() => Kind::Upgrade,
            _ => Kind::Plain,
        };
        let call = OpenCall::start(verb.as_bytes(), origin_form(target).as_bytes(), false, report);
        if self.member_closed {
            call.finish(Code::UNAVAILABLE, None, report);
        } else {
            let list = call.operation().list_format().filter(|_| self.rewrite);
            self.exchanges.push_back(Exchange { call: Some(call), kind, list });
        }
        reader.consume(length, replacement.is_none(), tape);
        tape.insert(&replacement.unwrap_or_default());
        self.bodies.app = Some(body);
        Ok(None)
    }

    fn follow_replies(&mut self, tape: &mut Tape<'_>, report: &mut Report) -> Result<Flow, Malformed> {
        while !self.blind {
            match self.bodies.member {
                None => {
                    if self.list_reply.as_ref().is_some_and(|reply| reply.awaits_urls()) {
                        return Ok(Flow::Paused);
                    }
                    if let Some(reply) = self.list_reply.take() {
                        tape.insert(&reply.wire);
                        // Pipelined replies had to wait behind the list, through no fault of the member.
                        let waited = report.now.saturating_duration_since(reply.completed.unwrap_or(report.now));
                        let calls = self.exchanges.iter_mut().filter_map(|exchange| exchange.call.as_mut());
                        calls.for_each(|call| call.discount(waited, report.now));
                    }
                    if !self.begin_reply(tape, report)? {
                        break;
                    }
                }
                Some(Body::EMPTY) => self.end_reply(report),
                Some(Body::UntilClose) if tape.at_eof() => self.end_reply(report),
                Some(_) if tape.rest().is_empty() => break,
                Some(mut body) => {
                    let (piece, length) = body.step(tape.rest())?;
                    self.bodies.member = Some(body);
                    self.take_reply_piece(piece, length, tape, report);
                }
            }
        }
        Ok(Flow::Open)
    }

    /// Takes the next reply's head, if it is complete.
    fn begin_reply(&mut self, tape: &mut Tape<'_>, report: &mut Report) -> Result<bool, Malformed> {
        let reader = &mut self.heads.member;
        // A server that speaks only HTTP/2 answers with a SETTINGS frame, which starts with these bytes.
        if !reader.holds_bytes() && tape.rest().first() == Some(&0) && self.leg.as_ref().is_none_or(|leg| leg.direct) {
            report.notice(Notice::GrpcOnlyPort);
            self.end_calls(Code::UNAVAILABLE, report);
            if self.leg.is_some() {
                return Err(BAD_HEAD);
            }
            self.blind = true;
            return Ok(false);
        }
        let Some(head) = reader.peek(tape)? else { return Ok(false) };
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut reply = httparse::Response::new(&mut headers);
        let (Ok(httparse::Status::Complete(length)), Some(status)) = (reply.parse(head), reply.code) else {
            return Err(BAD_HEAD);
        };
        // A server may answer before a request is complete, as with 400 and 408.
        let (call, kind, list) = self
            .exchanges
            .front_mut()
            .map_or((None, Kind::Plain, None), |first| (first.call.as_mut(), first.kind, first.list));
        let body = match (status, kind) {
            (101, Kind::Upgrade) | (200..300, Kind::Connect) => {
                self.blind = true;
                None
            }
            (101, _) => return Err(Malformed("an HTTP/1 server switched protocols unasked")),
            (..200, _) => None,
            (204 | 304, _) | (_, Kind::Head) => Some(Body::EMPTY),
            _ => Some(Body::stated(reply.headers)?.unwrap_or(Body::UntilClose)),
        };
        if let Some(call) = call.filter(|_| body.is_some() || self.blind) {
            call.answered(status);
        }
        if let (Some(format), 200..300, Some(body)) = (list, status, body.filter(|body| *body != Body::EMPTY)) {
            let encoding = Encoding::named(header(reply.headers, "content-encoding").unwrap_or_default());
            self.list_reply = Some(Box::new(ListReply::new(head, body, format, encoding)));
        }
        reader.consume(length, self.list_reply.is_none(), tape);
        self.bodies.member = body;
        // An upgraded stream stays open as a call; any other upgraded call ends here.
        if self.blind && !self.current_call(Side::Member).is_some_and(|call| call.operation().is_long_lived()) {
            self.end_reply(report);
        }
        Ok(true)
    }

    fn take_reply_piece(&mut self, piece: Piece, length: usize, tape: &mut Tape<'_>, report: &mut Report) {
        if let Some(reply) = self.list_reply.take_if(|reply| !reply.has_room_for(length)) {
            tape.insert(&reply.wire);
            report.notice(Notice::ListUnchanged(TOO_LARGE));
        }
        let bytes = tape.take(length, self.list_reply.is_none());
        if let Some(reply) = &mut self.list_reply {
            reply.push(piece, bytes);
        }
        self.read_piece(Side::Member, piece, bytes, report);
    }

    fn end_reply(&mut self, report: &mut Report) {
        self.bodies.member = None;
        if let Some(reply) = &mut self.list_reply {
            reply.complete(report);
        }
        if let Some(call) = self.exchanges.pop_front().and_then(|first| first.call) {
            let code = call.status().map_or(Code::UNKNOWN, Code::Http);
            call.finish(code, None, report);
        }
        if self.exchanges.is_empty() {
            self.exchanges.shrink_to(4);
        }
    }

    fn end_calls(&mut self, code: Code, report: &mut Report) {
        for call in self.exchanges.iter_mut().filter_map(|exchange| exchange.call.take()) {
            match call.status() {
                Some(101) => call.finish(Code::Http(101), None, report),
                _ => call.interrupt(code, report),
            }
        }
    }

    fn read_piece(&mut self, from: Side, piece: Piece, bytes: &[u8], report: &mut Report) {
        if let (Piece::Data, Some(call)) = (piece, self.current_call(from)) {
            call.bytes[from] += bytes.len() as u64;
            call.read(from, bytes, report);
        }
    }

    /// The exchange whose body `from` is sending.
    fn current_call(&mut self, from: Side) -> Option<&mut OpenCall> {
        let exchange = if from == Side::App { self.exchanges.back_mut() } else { self.exchanges.front_mut() };
        exchange?.call.as_mut()
    }
}
