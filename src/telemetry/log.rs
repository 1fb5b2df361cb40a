//! The log. A thread of its own writes it, so that a full pipe stalls nothing: lines are dropped instead.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use crate::config::LogFormat;

const MAX_QUEUED_LINES: usize = 64;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Dropping it gives the queued lines a moment to be written.
pub struct Log(Queue);

#[derive(Clone)]
struct Queue(SyncSender<Entry>);

enum Entry {
    Line(Vec<u8>),
    /// Dropped once all before it is written.
    Flush(#[expect(dead_code, reason = "its drop is the signal")] SyncSender<()>),
}

impl Log {
    pub fn start(format: LogFormat) -> io::Result<Self> {
        let (sender, entries) = mpsc::sync_channel(MAX_QUEUED_LINES);
        std::thread::Builder::new().name("log".into()).spawn(move || write_lines(entries))?;
        let queue = Queue(sender.clone());
        let builder = tracing_subscriber::fmt().with_writer(move || queue.clone());
        let builder = builder.with_target(false).log_internal_errors(false);
        match format {
            LogFormat::Text => builder.init(),
            LogFormat::Json => builder.json().flatten_event(true).init(),
        }
        // The default hook writes to standard error itself.
        std::panic::set_hook(Box::new(|panic| tracing::error!(detail = panic.to_string(), "a task panicked")));
        Ok(Self(Queue(sender)))
    }
}

pub fn dropped_lines() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

impl Drop for Log {
    fn drop(&mut self) {
        let (flush, flushed) = mpsc::sync_channel(0);
        _ = self.0.0.try_send(Entry::Flush(flush));
        _ = flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// `tracing` writes each line in one call.
impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.try_send(Entry::Line(line.to_vec())).is_err() {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_lines(entries: Receiver<Entry>) {
    for entry in entries {
        if let Entry::Line(line) = entry
            && io::stderr().write_all(&line).is_err()
        {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
    }
}
