//! Reads the sidecar's socket.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Instant;

use crate::admin::tap::{Message, socket_path};

pub struct Feed {
    socket: BufReader<UnixStream>,
    /// What has come of the next line.
    line: Vec<u8>,
}

impl Feed {
    pub fn open(state_dir: &Path, request: u8) -> Result<Self, String> {
        let path = socket_path(state_dir);
        let mut socket = UnixStream::connect(&path).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => {
                format!("{path:?} is for the sidecar's own uid; in a pod, use `kubectl exec -c etcd-sidecar`")
            }
            _ => format!("no sidecar listens at {path:?} ({error}); give run and this command the same --state-dir"),
        })?;
        socket.write_all(&[request]).map_err(|error| error.to_string())?;
        Ok(Self { socket: BufReader::new(socket), line: Vec::new() })
    }

    /// `None` once the deadline has passed.
    pub fn next(&mut self, deadline: Option<Instant>) -> Result<Option<Message>, String> {
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(None);
            }
            if self.socket.buffer().is_empty() {
                self.socket.get_ref().set_read_timeout(left).map_err(|error| error.to_string())?;
            }
            match self.socket.read_until(b'\n', &mut self.line) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(_) if self.line.ends_with(b"\n") => break,
                _ => return Err("the sidecar has stopped".to_owned()),
            }
        }
        match serde_json::from_slice(&std::mem::take(&mut self.line)) {
            Ok(Message::Refused(reason)) => Err(format!("the sidecar refused: {reason}")),
            Ok(message) => Ok(Some(message)),
            Err(_) => Err("the sidecar is of another version: use its own binary".to_owned()),
        }
    }
}
