//! HTTP/2 framing (RFC 9113, section 4), for input that may be split at any byte.

use crate::protocol::{Malformed, Tape};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub const HEAD: usize = 9;
/// Every peer accepts frames of this size.
pub const SAFE_PAYLOAD: usize = 16_384;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PUSH_PROMISE: u8 = 5;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

pub const NO_ERROR: u32 = 0;
pub const REFUSED_STREAM: u32 = 7;
pub const CANCEL: u32 = 8;

pub const END_STREAM: u8 = 0x1;
pub const ACK: u8 = 0x1;
pub const END_HEADERS: u8 = 0x4;
pub const PADDED: u8 = 0x8;
pub const PRIORITY: u8 = 0x20;

#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub length: usize,
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
}

/// The frames whose headers are in `bytes`. The last has no payload if that is incomplete.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (Head, Option<&[u8]>)> {
    std::iter::from_fn(move || {
        let (head, after) = bytes.split_first_chunk()?;
        let head = Head::parse(head);
        bytes = after.get(head.length..).unwrap_or_default();
        Some((head, after.get(..head.length)))
    })
}

impl Head {
    pub fn parse(&[l0, l1, l2, kind, flags, s0, s1, s2, s3]: &[u8; HEAD]) -> Self {
        let length = u32::from_be_bytes([0, l0, l1, l2]) as usize;
        Self { length, kind, flags, stream: u32::from_be_bytes([s0 & 0x7f, s1, s2, s3]) }
    }

    pub fn encode(self) -> [u8; HEAD] {
        let [_, l0, l1, l2] = (self.length as u32).to_be_bytes();
        let [s0, s1, s2, s3] = self.stream.to_be_bytes();
        [l0, l1, l2, self.kind, self.flags, s0, s1, s2, s3]
    }

    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Whether its whole payload is a piece of a body.
    pub fn is_plain_data(self) -> bool {
        self.kind == DATA && !self.has(PADDED)
    }

    /// What a DATA or HEADERS frame carries, given the whole payload or its start.
    pub fn content(self, payload: &[u8]) -> Result<&[u8], Malformed> {
        let (mut start, mut padding) = (0, 0);
        if self.has(PADDED) && self.kind != CONTINUATION {
            (start, padding) = (1, payload.first().copied().unwrap_or(0).into());
        }
        if self.has(PRIORITY) && self.kind == HEADERS {
            start += 5;
        }
        self.length
            .checked_sub(padding)
            .and_then(|end| payload.get(start..end.min(payload.len())))
            .ok_or(Malformed("an HTTP/2 frame is shorter than its padding"))
    }
}

/// The 31-bit number that starts a payload.
pub fn leading_number(payload: &[u8]) -> Result<u32, Malformed> {
    let bytes = payload.first_chunk().ok_or(Malformed("an HTTP/2 control frame is too short"))?;
    Ok(u32::from_be_bytes(*bytes) & 0x7fff_ffff)
}

pub fn window_update(stream: u32, increment: usize) -> Vec<u8> {
    if increment == 0 {
        return Vec::new();
    }
    let head = Head { length: 4, kind: WINDOW_UPDATE, flags: 0, stream };
    [&head.encode()[..], &(increment as u32).to_be_bytes()].concat()
}

pub fn reset(stream: u32, code: u32) -> Vec<u8> {
    let head = Head { length: 4, kind: RST_STREAM, flags: 0, stream };
    [&head.encode()[..], &code.to_be_bytes()].concat()
}

/// A header block, as frames that stand for `opening` and its CONTINUATIONs.
pub fn header_frames(opening: Head, block: &[u8]) -> Vec<u8> {
    let (mut kind, mut flags, mut frames) = (HEADERS, opening.flags & END_STREAM, Vec::new());
    let mut pieces = block.chunks(SAFE_PAYLOAD).peekable();
    while let Some(piece) = pieces.next() {
        flags |= if pieces.peek().is_none() { END_HEADERS } else { 0 };
        frames.extend(Head { length: piece.len(), kind, flags, stream: opening.stream }.encode());
        frames.extend_from_slice(piece);
        (kind, flags) = (CONTINUATION, 0);
    }
    frames
}

/// What becomes of a frame, decided from its head.
#[derive(Clone, Copy)]
pub struct Plan {
    /// False if it is taken out of the stream.
    pub forward: bool,
    /// How much of the start of its payload is read.
    pub wanted: usize,
}

/// A frame whose head has been read.
#[derive(Clone, Copy)]
pub struct Frame {
    pub head: Head,
    /// False if it is taken out of the stream.
    pub forward: bool,
    /// How many more bytes of the payload to keep.
    pub wanted: usize,
    pub left: usize,
}

/// The parser's position in one direction's frames.
#[derive(Default)]
pub struct Reader {
    /// A head that arrives in pieces is held back until it is known whether its frame is forwarded.
    partial: Vec<u8>,
    /// What is left of a frame that has been split.
    remainder: Option<Head>,
    pub frame: Option<Frame>,
    pub payload: Vec<u8>,
}

impl Reader {
    /// Peeks at the next head. The same one is returned until [`Self::begin`] is called.
    pub fn peek(&mut self, tape: &mut Tape<'_>) -> Option<Head> {
        if self.partial.is_empty()
            && let Some(remainder) = self.remainder.take()
        {
            self.partial.extend(remainder.encode());
        }
        if self.partial.is_empty()
            && let Some(bytes) = tape.rest().first_chunk()
        {
            return Some(Head::parse(bytes));
        }
        self.partial.extend_from_slice(tape.cut(HEAD - self.partial.len()));
        self.partial.first_chunk().map(Head::parse)
    }

    /// Makes two frames of the unpadded DATA frame whose head is next. The first has `length` bytes.
    pub fn split(&mut self, head: Head, length: usize, tape: &mut Tape<'_>) {
        if self.partial.is_empty() {
            tape.cut(HEAD);
        }
        self.partial = Head { length, flags: 0, ..head }.encode().into();
        self.remainder = Some(Head { length: head.length - length, ..head });
    }

    pub fn begin(&mut self, head: Head, Plan { forward, wanted }: Plan, tape: &mut Tape<'_>) {
        if self.partial.is_empty() {
            tape.take(HEAD, forward);
        } else if forward {
            tape.insert(&self.partial);
        }
        self.partial.clear();
        self.frame = Some(Frame { head, forward, wanted: wanted.min(head.length), left: head.length });
    }

    /// Continues the current frame. Returns its state afterwards, and the bytes that it has taken.
    pub fn advance<'a>(&mut self, tape: &mut Tape<'a>) -> Option<(Frame, &'a [u8])> {
        let frame = self.frame.as_mut()?;
        let bytes = tape.take(frame.left, frame.forward);
        let kept = &bytes[..bytes.len().min(frame.wanted)];
        self.payload.extend_from_slice(kept);
        frame.wanted -= kept.len();
        frame.left -= bytes.len();
        let frame = *frame;
        if frame.left == 0 {
            self.frame = None;
        }
        Some((frame, bytes))
    }

    /// Gives back the piece of a head that was held.
    pub fn release(&mut self, tape: &mut Tape<'_>) {
        tape.insert(&std::mem::take(&mut self.partial));
    }

    pub fn holds_bytes(&self) -> bool {
        !self.partial.is_empty()
    }
}
