//! A cursor over received bytes that copies nothing until something is edited.

/// How far an observer got with a tape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// A member list was found. Answer it if that can be done at once, and feed the rest either way.
    Yielded,
    /// Feed the rest again once the other direction has moved or a member list is answered.
    Paused,
    /// The rest starts with a proxy request that belongs to another upstream.
    Diverted,
}

pub struct Tape<'a> {
    input: &'a [u8],
    position: usize,
    /// `input[unedited..kept]` follows `edited` in the output, and `input[kept..position]` has been cut.
    unedited: usize,
    kept: usize,
    edited: &'a mut Vec<u8>,
    last: bool,
    longest_pass: usize,
}

impl<'a> Tape<'a> {
    /// `last` says that the sender has closed and nothing follows `input`.
    pub fn new(input: &'a [u8], last: bool, scratch: &'a mut Vec<u8>) -> Self {
        scratch.clear();
        Self { input, position: 0, unedited: 0, kept: 0, edited: scratch, last, longest_pass: 0 }
    }

    /// The longest run of bytes that was taken at once. A long one is a payload.
    pub fn longest_pass(&self) -> usize {
        self.longest_pass
    }

    /// The bytes to send on, and the input that was not reached.
    pub fn finish(self) -> (&'a [u8], &'a [u8]) {
        let (run, rest) = (&self.input[self.unedited..self.kept], self.rest());
        if self.edited.is_empty() {
            return (run, rest);
        }
        self.edited.extend_from_slice(run);
        (self.edited, rest)
    }

    pub(super) fn rest(&self) -> &'a [u8] {
        &self.input[self.position..]
    }

    pub(super) fn at_eof(&self) -> bool {
        self.last && self.rest().is_empty()
    }

    /// Lets up to `count` bytes through.
    pub(super) fn pass(&mut self, count: usize) -> &'a [u8] {
        if self.kept < self.position && count > 0 && !self.rest().is_empty() {
            self.commit();
            self.unedited = self.position;
            self.kept = self.position;
        }
        let passed = self.cut(count);
        self.kept += passed.len();
        passed
    }

    pub(super) fn pass_rest(&mut self) -> Flow {
        self.pass(usize::MAX);
        Flow::Open
    }

    /// Takes up to `count` bytes out of the output.
    pub(super) fn cut(&mut self, count: usize) -> &'a [u8] {
        let rest = self.rest();
        let cut = &rest[..count.min(rest.len())];
        self.position += cut.len();
        self.longest_pass = self.longest_pass.max(cut.len());
        cut
    }

    pub(super) fn take(&mut self, count: usize, forward: bool) -> &'a [u8] {
        if forward { self.pass(count) } else { self.cut(count) }
    }

    /// Bytes that were cut and are put back as they were cost no copy.
    pub(super) fn insert(&mut self, bytes: &[u8]) {
        if self.input[self.kept..self.position].starts_with(bytes) {
            self.kept += bytes.len();
        } else {
            self.commit();
            self.edited.extend_from_slice(bytes);
        }
    }

    fn commit(&mut self) {
        self.edited.extend_from_slice(&self.input[self.unedited..self.kept]);
        self.unedited = self.kept;
    }
}
