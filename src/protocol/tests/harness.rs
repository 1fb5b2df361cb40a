//! Drives an observer as the relay does, without sockets. The fuzz targets use it too.

use std::sync::LazyLock;
use std::time::Instant;

use crate::etcd::ClientUrls;
use crate::protocol::{Event, Flow, ListId, Malformed, Notice, Observer, Report, Side, Tape};

/// What each side sends, in order.
pub type Script = Vec<(Side, Vec<u8>)>;

/// Everything that came out of an observer.
#[derive(Debug, Default, PartialEq)]
pub struct Transcript {
    /// By sender.
    pub output: [Vec<u8>; 2],
    pub events: Vec<Event>,
    pub diverted: Option<Vec<u8>>,
}

pub struct Harness {
    pub observer: Observer,
    pub report: Report,
    pub transcript: Transcript,
    /// Makes a client URL's replacement.
    pub new_url: fn(&str) -> String,
    /// If set, member lists wait here for [`Self::answer_one`].
    pub unanswered: Option<Vec<(ListId, ClientUrls)>>,
    unread: [Vec<u8>; 2],
    paused: [bool; 2],
    closed: [bool; 2],
}

impl Harness {
    pub fn new(observer: Observer) -> Self {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let mut report = Report::new(*START);
        report.wants_keys = true;
        Self {
            observer,
            report,
            transcript: Transcript::default(),
            new_url: |url| url.replace("https://", "http://"),
            unanswered: None,
            unread: Default::default(),
            paused: [false; 2],
            closed: [false; 2],
        }
    }

    /// Plays a script to its end in pieces of the given sizes, taken in turn. A size of 0 stands
    /// for splicing all that the observer need not see.
    pub fn play(mut self, script: &Script, sizes: &[usize]) -> Result<Transcript, Malformed> {
        let mut sizes = sizes.iter().copied().cycle();
        for (from, bytes) in script {
            let mut rest = bytes.as_slice();
            while !rest.is_empty() {
                // A side that waits must go on at the same byte of the other's, however that is split.
                let size = if self.paused[1 - *from as usize] { 1 } else { sizes.next().unwrap_or(usize::MAX) };
                let waiting = self.paused[*from as usize] || self.transcript.diverted.is_some();
                let spliced = if size == 0 && !waiting { self.observer.opaque(*from).min(rest.len()) } else { 0 };
                self.transcript.output[*from as usize].extend_from_slice(&rest[..spliced]);
                self.observer.skip(*from, spliced);
                let end = if spliced > 0 { spliced } else { size.clamp(1, rest.len()) };
                self.send(*from, &rest[spliced..end])?;
                rest = &rest[end..];
            }
        }
        for side in [Side::Member, Side::App] {
            self.closed[side as usize] = true;
            self.send(side, &[])?;
        }
        self.observer.abandon(Side::Member, &mut self.report);
        self.transcript.events.append(&mut self.report.events);
        Ok(self.transcript)
    }

    /// Feeds bytes, and goes on until nothing more comes out.
    pub fn send(&mut self, from: Side, bytes: &[u8]) -> Result<(), Malformed> {
        match &mut self.transcript.diverted {
            Some(rest) if from == Side::App => rest.extend_from_slice(bytes),
            _ => self.unread[from as usize].extend_from_slice(bytes),
        }
        self.feed(from)?;
        loop {
            let mut moved = false;
            for side in [Side::App, Side::Member] {
                if self.paused[side as usize] || self.observer.has_output(side) {
                    moved |= self.feed(side)?;
                }
            }
            if !moved {
                return Ok(());
            }
        }
    }

    /// Answers the newest list that waits.
    pub fn answer_one(&mut self) -> Result<(), Malformed> {
        if let Some((id, urls)) = self.unanswered.as_mut().and_then(Vec::pop) {
            self.observer.rewrite(id, &urls);
        }
        self.send(Side::Member, &[])
    }

    fn feed(&mut self, from: Side) -> Result<bool, Malformed> {
        let side = from as usize;
        if from == Side::App && self.transcript.diverted.is_some() {
            return Ok(false);
        }
        let (input, mut scratch) = (std::mem::take(&mut self.unread[side]), Vec::new());
        let mut tape = Tape::new(&input, self.closed[side], &mut scratch);
        let flow = self.observer.feed(from, &mut tape, &mut self.report)?;
        let (output, rest) = tape.finish();
        assert!(flow != Flow::Open || rest.is_empty(), "an open flow takes all its input");
        self.transcript.output[side].extend_from_slice(output);
        self.unread[side] = rest.to_vec();
        self.paused[side] = matches!(flow, Flow::Paused | Flow::Yielded);
        if let (Flow::Diverted, Observer::Http1(observer)) = (flow, &mut self.observer) {
            self.transcript.diverted = Some([&observer.diverted(), rest].concat());
        }
        let moved = !output.is_empty() || rest.len() < input.len() || !self.report.events.is_empty();
        for event in self.report.events.drain(..) {
            if let Event::Notice(Notice::MemberList(id, list)) = &event {
                let urls = list
                    .members
                    .iter()
                    .map(|member| member.client_urls.iter().map(|url| (self.new_url)(url)).collect());
                match &mut self.unanswered {
                    Some(unanswered) => unanswered.push((*id, urls.collect())),
                    None => self.observer.rewrite(*id, &urls.collect()),
                }
            }
            self.transcript.events.push(event);
        }
        Ok(moved)
    }
}

/// However a script is split, the same comes out. Returns that.
pub fn assert_splits_agree(
    observer: impl Fn() -> Observer,
    script: &Script,
    sizes: &[usize],
) -> Result<Transcript, Malformed> {
    let whole = Harness::new(observer()).play(script, &[]);
    assert_eq!(Harness::new(observer()).play(script, sizes), whole);
    whole
}

/// Without a rewrite, what comes out is what went in.
pub fn assert_unchanged(script: &Script, transcript: &Transcript) {
    for side in [Side::App, Side::Member] {
        let sent = script.iter().filter(|(from, _)| *from == side).flat_map(|(_, bytes)| bytes);
        assert_eq!(transcript.output[side as usize], sent.copied().collect::<Vec<_>>(), "from {side:?}");
    }
}
