//! The log. A background thread writes it, so a full pipe blocks nothing: lines are dropped and counted instead.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};

use crate::config::LogFormat;

/// The queue is allocated up front. The library's default of 128,000 lines would take 4 MB.
const MAX_QUEUED_LINES: usize = 64;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

static QUEUE_OVERFLOWS: OnceLock<ErrorCounter> = OnceLock::new();
static FAILED_WRITES: AtomicU64 = AtomicU64::new(0);

/// Dropping it flushes the queued lines.
pub struct Log(Option<WorkerGuard>);

impl Log {
    pub fn start(format: LogFormat) -> Self {
        let queue = NonBlockingBuilder::default().lossy(true).buffered_lines_limit(MAX_QUEUED_LINES);
        let (writer, guard) = queue.thread_name("log").finish(Stderr);
        _ = QUEUE_OVERFLOWS.set(writer.error_counter());
        let builder = tracing_subscriber::fmt().with_writer(writer).with_target(false).log_internal_errors(false);
        match format {
            LogFormat::Text => builder.init(),
            LogFormat::Json => builder.json().flatten_event(true).init(),
        }
        // The default hook writes straight to standard error, which may block.
        std::panic::set_hook(Box::new(|panic| tracing::error!(detail = panic.to_string(), "a task panicked")));
        Self(Some(guard))
    }
}

/// The number of lines dropped since this was last called.
pub fn take_dropped_lines() -> u64 {
    static TAKEN: AtomicU64 = AtomicU64::new(0);
    let overflows = QUEUE_OVERFLOWS.get().map_or(0, ErrorCounter::dropped_lines) as u64;
    let total = overflows + FAILED_WRITES.load(Ordering::Relaxed);
    total.saturating_sub(TAKEN.fetch_max(total, Ordering::Relaxed))
}

impl Drop for Log {
    /// If the queue is full, the guard complains on standard output, which may be the same full pipe. So another
    /// thread drops it.
    fn drop(&mut self) {
        let (guard, (done, flushed)) = (self.0.take(), mpsc::channel::<()>());
        _ = std::thread::Builder::new().spawn(move || drop((guard, done)));
        _ = flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Counts failed writes, as to a closed pipe. The library counts only the lines that overflow its queue.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        FAILED_WRITES.fetch_add(io::stderr().write_all(line).is_err().into(), Ordering::Relaxed);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
