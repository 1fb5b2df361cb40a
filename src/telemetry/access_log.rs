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

use super::access_line::LineWriter;
use super::activity::SeenCall;
use super::{Health, Setting};

/// Lines are dropped while this much waits to be written.
const MAX_QUEUED: usize = 2 * 1024 * 1024;
/// Lines are gathered for this long, since waking the thread for each would cost more than the call.
const GATHER: Duration = Duration::from_millis(50);
/// The buffers are reused, since new ones cost a page fault for every few lines. They are freed after this long idle.
const KEEP_BUFFERS: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct AccessLog {
    queue: Mutex<Queue>,
    changed: Condvar,
    dropped: IntCounter,
}

#[derive(Default)]
struct Queue {
    text: Vec<u8>,
    lines: u64,
    writer: LineWriter,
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
#[error("{setting} {0:?} cannot be opened: {1}", setting = Setting::AccessLog)]
pub struct LogFileError(PathBuf, io::Error);

impl AccessLog {
    pub(super) fn start(file: LogFile, dropped: IntCounter, health: &Health) -> io::Result<Arc<Self>> {
        let log = Arc::new(Self { queue: Mutex::default(), changed: Condvar::new(), dropped });
        let writer = log.clone();
        health.spawn_thread("access log", move || writer.keep_writing(file)).map(|()| log)
    }

    pub(super) fn write(&self, seen: &SeenCall<'_>) {
        let mut queue = self.queue.lock();
        if queue.text.len() >= MAX_QUEUED {
            queue.lost += 1;
            return self.dropped.inc();
        }
        if queue.text.is_empty() {
            self.changed.notify_all();
        }
        let Queue { text, writer, .. } = &mut *queue;
        writer.append(text, seen);
        queue.lines += 1;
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
        let mut text = Vec::new();
        loop {
            let mut queue = self.queue.lock();
            self.changed.wait_while_for(&mut queue, |queue| queue.text.is_empty(), KEEP_BUFFERS);
            if queue.text.is_empty() {
                text = Vec::new();
                queue.text = Vec::new();
                self.changed.wait_while(&mut queue, |queue| queue.text.is_empty());
            }
            drop(queue);
            std::thread::sleep(GATHER);

            text.clear();
            let mut queue = self.queue.lock();
            std::mem::swap(&mut text, &mut queue.text);
            let lines = std::mem::take(&mut queue.lines);
            let lost = std::mem::take(&mut queue.lost);
            queue.is_writing = true;
            drop(queue);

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
