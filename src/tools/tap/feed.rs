//! Reads the sidecar's socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::admin::tap::{Message, Request, socket_path};

pub struct Feed {
    socket: BufReader<UnixStream>,
    /// The part of the next line that has been read so far.
    line: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum FeedError {
    #[error("{0:?} is for the sidecar's own uid; in a pod, use `kubectl exec -c etcd-sidecar`")]
    Denied(PathBuf),
    #[error("no sidecar listens at {path:?} ({source}); give run and this command the same --state-dir")]
    NotListening { path: PathBuf, source: io::Error },
    #[error("the sidecar refused: {0}")]
    Refused(String),
    #[error("the sidecar has stopped")]
    Stopped,
    #[error("the sidecar is of another version: use its own binary")]
    OtherVersion,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Feed {
    pub fn open(state_dir: &Path, request: &Request) -> Result<Self, FeedError> {
        let path = socket_path(state_dir);
        let mut socket = UnixStream::connect(&path).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => FeedError::Denied(path.clone()),
            _ => FeedError::NotListening { path: path.clone(), source: error },
        })?;
        writeln!(socket, "{}", serde_json::json!(request))?;
        Ok(Self { socket: BufReader::new(socket), line: Vec::new() })
    }

    /// `None` once the deadline has passed.
    pub fn next(&mut self, deadline: Option<Instant>) -> Result<Option<Message>, FeedError> {
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(None);
            }
            if self.socket.buffer().is_empty() {
                self.socket.get_ref().set_read_timeout(left)?;
            }
            match self.socket.read_until(b'\n', &mut self.line) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(_) if self.line.ends_with(b"\n") => break,
                _ => return Err(FeedError::Stopped),
            }
        }
        match serde_json::from_slice(&std::mem::take(&mut self.line)) {
            Ok(Message::Refused(reason)) => Err(FeedError::Refused(reason)),
            Ok(message) => Ok(Some(message)),
            Err(_) => Err(FeedError::OtherVersion),
        }
    }
}
