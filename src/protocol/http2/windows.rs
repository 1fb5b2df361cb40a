//! One direction's flow control, where the sidecar changes how many bytes of DATA pass.
//!
//! Bytes that the sidecar takes out are credited to the sender at once. Bytes that it adds are a deficit: the sender
//! believes the window to be that much larger than it is. The deficit is withheld from the receiver's next
//! WINDOW_UPDATEs, and until it is gone, DATA that would overrun the real window has to wait.

use std::collections::BTreeMap;

use super::frame::{self, Head, SAFE_PAYLOAD};

const DEFAULT_WINDOW: i64 = 65_535;
/// Stands for the whole connection, as it does in a WINDOW_UPDATE.
pub const CONNECTION: u32 = 0;

pub struct Windows {
    /// The receiver's real windows. Only a stream that may get a deficit is followed.
    connection: i64,
    streams: BTreeMap<u32, i64>,
    initial: i64,
    deficits: BTreeMap<u32, usize>,
    /// WINDOW_UPDATE frames for the sender, which wait for a gap between the receiver's own frames.
    pub updates: Vec<u8>,
}

impl Default for Windows {
    fn default() -> Self {
        Self {
            connection: DEFAULT_WINDOW,
            streams: BTreeMap::new(),
            initial: DEFAULT_WINDOW,
            deficits: BTreeMap::new(),
            updates: Vec::new(),
        }
    }
}

impl Windows {
    /// Call it before the stream has had any DATA.
    pub fn follow(&mut self, stream: u32) {
        self.streams.insert(stream, self.initial);
    }

    pub fn follows(&self, stream: u32) -> bool {
        self.streams.contains_key(&stream)
    }

    pub fn forget(&mut self, stream: u32) {
        if self.streams.remove(&stream).is_some() {
            self.deficits.remove(&stream);
        }
    }

    /// From the receiver's SETTINGS.
    pub fn set_initial(&mut self, size: u32) {
        let change = i64::from(size) - self.initial;
        self.initial = size.into();
        for window in self.streams.values_mut() {
            *window += change;
        }
    }

    /// Whether the receiver's next WINDOW_UPDATE for `stream` must be cut out and issued again.
    pub fn has_deficit(&self, stream: u32) -> bool {
        self.deficits.contains_key(&stream)
    }

    /// Records the receiver's WINDOW_UPDATE. If it was `cut` out, the credit that exceeds the deficit is sent on.
    pub fn credit(&mut self, stream: u32, increment: u32, cut: bool) {
        if let Some(window) = self.window(stream) {
            *window = window.saturating_add(increment.into());
        }
        if cut {
            self.give_back(stream, increment as usize);
        }
    }

    /// Whether the sender's frame is too large for a real window, because of a deficit.
    pub fn is_overrun_by(&self, head: Head) -> bool {
        self.is_short(head.stream) && head.length as i64 > self.open(head.stream)
    }

    /// Whether the sender's idea of a window of this stream is too large.
    pub fn is_short(&self, stream: u32) -> bool {
        self.has_deficit(CONNECTION) || self.has_deficit(stream)
    }

    /// How much the stream's next DATA frame may hold.
    pub fn room(&self, stream: u32) -> usize {
        self.open(stream).clamp(0, SAFE_PAYLOAD as i64) as usize
    }

    /// Notes DATA that the receiver gets.
    pub fn spend(&mut self, stream: u32, length: usize) {
        self.connection -= length as i64;
        if let Some(window) = self.streams.get_mut(&stream) {
            *window -= length as i64;
        }
    }

    /// Notes that `sent` bytes of the sender's have been replaced by `passed` bytes.
    pub fn replace(&mut self, stream: u32, sent: usize, passed: usize) {
        for window in [CONNECTION, stream] {
            if passed > sent {
                self.add_deficit(window, passed - sent);
            } else {
                self.give_back(window, sent - passed);
            }
        }
    }

    /// Credits the sender with bytes that the receiver does not get.
    pub fn give_back(&mut self, stream: u32, mut count: usize) {
        if let Some(deficit) = self.deficits.remove(&stream) {
            self.add_deficit(stream, deficit.saturating_sub(count));
            count = count.saturating_sub(deficit);
        }
        self.updates.extend(frame::window_update(stream, count));
    }

    /// Whether both ends see the same windows as they would without the sidecar.
    pub fn is_settled(&self) -> bool {
        self.deficits.is_empty() && self.updates.is_empty()
    }

    fn add_deficit(&mut self, stream: u32, count: usize) {
        if count > 0 && self.window(stream).is_some() {
            *self.deficits.entry(stream).or_default() += count;
        }
    }

    fn open(&self, stream: u32) -> i64 {
        self.connection.min(self.streams.get(&stream).copied().unwrap_or(i64::MAX))
    }

    fn window(&mut self, stream: u32) -> Option<&mut i64> {
        match stream {
            CONNECTION => Some(&mut self.connection),
            _ => self.streams.get_mut(&stream),
        }
    }
}
