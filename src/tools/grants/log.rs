//! Reads access logs, a line at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::etcd::Method;
use crate::etcd::access::{Need, Verdict};

/// Longer than the line of any call that the gateway takes from an etcd with default limits. A longer one is cut.
const MAX_LINE: u64 = 64 * 1024 * 1024;

/// The fields of a line that matter here.
#[derive(Deserialize)]
pub struct Line {
    pub uid: Option<u32>,
    #[serde(default)]
    pub api: String,
    #[serde(default)]
    pub method: String,
    #[serde(default)]
    pub request_bytes: u64,
    #[serde(default)]
    pub code: String,
    pub error: Option<String>,
    pub operations: Option<Vec<Need>>,
    #[serde(default)]
    pub verdict: Verdict,
    /// `open` or `closed`, for a call that has two lines.
    #[serde(default)]
    pub state: String,
    #[serde(default)]
    lost: u64,
}

impl Line {
    pub fn method(&self) -> Option<Method> {
        Method::ALL.iter().copied().find(|method| method.name() == self.method)
    }

    /// Whether it only tells how an earlier line's call has ended.
    pub fn is_closing(&self) -> bool {
        self.state == "closed"
    }
}

#[derive(Default)]
pub struct Totals {
    pub calls: u64,
    /// Calls that the sidecar could not log.
    lost: u64,
    damaged: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("{0:?} cannot be read: {1}")]
    Unreadable(PathBuf, io::Error),
    #[error(
        "the input has no line of an access log: run the sidecar with --access-log, and give its file, unpacked and in UTF-8"
    )]
    NoCalls,
}

/// Gives every line of a call to `each`. `-`, or no file at all, is standard input.
pub fn read(files: &[PathBuf], mut each: impl FnMut(&Line, &[Need])) -> Result<Totals, LogError> {
    let mut totals = Totals::default();
    let standard_input = [PathBuf::from("-")];
    for path in if files.is_empty() { &standard_input } else { files } {
        let unreadable = |error| LogError::Unreadable(path.clone(), error);
        let source: Box<dyn Read> = if path == Path::new("-") {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path).map_err(unreadable)?)
        };
        let mut source = BufReader::with_capacity(64 * 1024, source);
        let mut text = Vec::new();
        while (&mut source).take(MAX_LINE).read_until(b'\n', &mut text).map_err(unreadable)? > 0 {
            if text.len() as u64 == MAX_LINE {
                source.skip_until(b'\n').map_err(unreadable)?;
            }
            totals.add(&text, &mut each);
            text.clear();
        }
    }
    if totals.calls == 0 { Err(LogError::NoCalls) } else { Ok(totals) }
}

impl Totals {
    /// Says so if calls are missing.
    pub fn gaps(&self) -> Option<String> {
        let Self { lost, damaged, .. } = self;
        (lost + damaged > 0).then(|| format!("the log has gaps, so it may not show all that the app does: {lost} lines were dropped, and {damaged} are damaged"))
    }

    /// `kubectl logs` mixes in the sidecar's other lines, and may put a time or a pod's name before each.
    pub fn add(&mut self, text: &[u8], each: &mut impl FnMut(&Line, &[Need])) {
        let json = &text[memchr::memchr(b'{', text).unwrap_or(text.len())..];
        match serde_json::from_slice::<Line>(json) {
            Ok(line) => {
                self.lost = self.lost.saturating_add(line.lost);
                if let Some(needs) = &line.operations {
                    each(&line, needs);
                    self.calls += u64::from(!line.is_closing());
                }
            }
            Err(_) => {
                self.damaged +=
                    u64::from(json.starts_with(b"{\"time\"") || memchr::memmem::find(text, b"\"verdict\"").is_some())
            }
        }
    }
}
