//! The access log: a line of JSON for each call. Its own thread writes it, so a stalled log stalls no call.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;

use super::Health;
use super::activity::CallRecord;

/// Lines are dropped while this much waits to be written.
const MAX_QUEUED: usize = 2 * 1024 * 1024;
/// Lines are gathered for this long, since waking the thread for each would cost more than the call.
const GATHER: Duration = Duration::from_millis(50);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct AccessLog {
    queue: Mutex<Queue>,
    changed: Condvar,
    dropped: IntCounter,
}

#[derive(Default)]
struct Queue {
    text: Vec<u8>,
    /// Lines that were dropped, and that the log does not tell of yet.
    lost: u64,
    is_writing: bool,
}

/// Where the lines go.
pub struct LogFile {
    /// `None` for standard output.
    path: Option<PathBuf>,
    file: File,
}

#[derive(Debug, thiserror::Error)]
#[error("--access-log {0:?} cannot be opened: {1}")]
pub struct LogFileError(PathBuf, io::Error);

impl AccessLog {
    pub(super) fn start(file: LogFile, dropped: IntCounter, health: &Health) -> io::Result<Arc<Self>> {
        let log = Arc::new(Self { queue: Mutex::default(), changed: Condvar::new(), dropped });
        let writer = log.clone();
        health.spawn_thread("access log", move || writer.keep_writing(file)).map(|()| log)
    }

    pub fn write(&self, record: &CallRecord) {
        let mut queue = self.queue.lock();
        if queue.text.len() >= MAX_QUEUED {
            queue.lost += 1;
            return self.dropped.inc();
        }
        if queue.text.is_empty() {
            self.changed.notify_all();
        }
        serde_json::to_writer(&mut queue.text, record).expect("a record is only text and numbers");
        queue.text.push(b'\n');
    }

    /// Waits a moment for the queued lines to be written.
    pub fn flush(&self) {
        self.changed.wait_while_for(
            &mut self.queue.lock(),
            |queue| queue.is_writing || !queue.text.is_empty(),
            FLUSH_TIMEOUT,
        );
    }

    fn keep_writing(&self, mut file: LogFile) {
        // Set after a failed write, which may have left half a line.
        let mut is_mid_line = false;
        loop {
            self.changed.wait_while(&mut self.queue.lock(), |queue| queue.text.is_empty());
            std::thread::sleep(GATHER);
            let Queue { mut text, lost, .. } =
                std::mem::replace(&mut *self.queue.lock(), Queue { is_writing: true, ..Queue::default() });
            let lines = memchr::memchr_iter(b'\n', &text).count() as u64;
            if is_mid_line {
                text.insert(0, b'\n');
            }
            if lost > 0 {
                _ = writeln!(text, "{{\"lost\":{lost}}}");
            }
            file.reopen_if_rotated();
            is_mid_line = file.file.write_all(&text).is_err();
            let mut queue = self.queue.lock();
            if is_mid_line {
                self.dropped.inc_by(lines);
                queue.lost += lost + lines;
            }
            queue.is_writing = false;
            self.changed.notify_all();
        }
    }
}

impl LogFile {
    /// `-` is standard output.
    pub fn open(path: &Path) -> Result<Self, LogFileError> {
        let own = Some(path).filter(|path| *path != Path::new("-"));
        let file = own.map_or_else(|| io::stdout().as_fd().try_clone_to_owned().map(File::from), append_to);
        Ok(Self { path: own.map(Path::to_owned), file: file.map_err(|error| LogFileError(path.to_owned(), error))? })
    }

    /// If no new file can be made, the lines go on to the old one.
    fn reopen_if_rotated(&mut self) {
        let id = |file: io::Result<std::fs::Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        let rotated = self.path.as_deref().filter(|path| id(path.metadata()) != id(self.file.metadata()));
        if let Some(Ok(file)) = rotated.map(append_to) {
            self.file = file;
        }
    }
}

/// The log holds keys, so other users may not read it. Opening does not wait for a named pipe's reader.
fn append_to(path: &Path) -> io::Result<File> {
    let file = File::options().append(true).create(true).mode(0o640).custom_flags(libc::O_NONBLOCK).open(path)?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    Ok(file)
}
