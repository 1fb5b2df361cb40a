//! Long-lived apps on real client libraries, from `tests/clients`, and the record of what they saw.
//!
//! Each holds a lease, and watches `everything` and the key [`MARKER`] from the store's first revision. It makes
//! calls named `small`, `large` (100 KiB) and `renewal`, with keys under [`PREFIX`], and tries each once.
//! It uses the pod's certificate if its URLs are `https`. It prints one JSON [`Line`] for all that happens.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nix::sys::signal::Signal;
use serde::Deserialize;

use super::{Process, path, sh, spawn, write};

pub const PREFIX: &str = "steady/";
/// No app writes it, so its watches are idle unless the test does.
pub const MARKER: &str = "steady/marker";
pub const CALLS: [&str; 3] = ["small", "large", "renewal"];
pub const WATCHES: [&str; 2] = ["everything", "marker"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Library {
    /// etcd's own client. It resumes its watches by itself, and its calls do not wait for each other.
    Go,
    /// gRPC's C core, with one URL. That may have several addresses, with commas between them, to be used in turn.
    Grpcio,
    /// HTTP/1.1 to the JSON API, with one URL.
    Json,
}

pub struct AppPlan {
    pub library: Library,
    pub urls: Vec<String>,
    /// For each call.
    pub deadline: Duration,
    /// Only for grpcio: watches of its large value, named `slow-N`, which fall behind until [`hurry`].
    pub slow_watches: usize,
}

pub struct App {
    pub library: Library,
    process: Process,
    record: Record,
    /// How much of the output is in the record.
    parsed: usize,
}

#[derive(Default)]
pub struct Record {
    /// By their numbers.
    pub calls: BTreeMap<u64, SteadyCall>,
    /// By the watch's name, in the order that they came.
    pub events: BTreeMap<String, Vec<WatchEvent>>,
    pub ends: Vec<StreamEnd>,
}

pub struct SteadyCall {
    pub name: String,
    pub start: Seconds,
    /// `None` while it waits.
    pub end: Option<Seconds>,
    pub error: Option<String>,
}

pub struct WatchEvent {
    pub revision: u64,
    pub version: u64,
}

/// The app was told that a watch or its lease had ended.
pub struct StreamEnd {
    pub name: String,
    pub at: Seconds,
    pub error: String,
}

/// What [`App::record`] panics with if grpcio has hit an assertion of its own. Release 1.51 does so when a call ends
/// with no status, as one can while etcd shuts down. It happens with the app's own TLS too.
pub struct GrpcioCrashed;

/// Since 1970, which is a clock that all three languages share.
pub type Seconds = f64;

#[derive(Deserialize)]
#[serde(tag = "is", rename_all = "lowercase")]
enum Line {
    Call { name: String, number: u64, at: Seconds },
    Result { number: u64, at: Seconds, error: Option<String> },
    Event { name: String, revision: u64, version: u64 },
    End { name: String, at: Seconds, error: String },
}

/// Puts the apps into the lab. A first build of the Go app keeps the cores busy, so call this before etcd starts.
pub fn install() {
    static GO_APP: OnceLock<Vec<u8>> = OnceLock::new();
    write("bin/steady", GO_APP.get_or_init(build_go_app));
    write("steady.py", include_str!("../../clients/steady.py"));
    // A file that this process wrote may be open in another thread's child, and could not be run until that execs.
    sh("install bin/steady bin/steady-go; rm bin/steady").ok();
}

/// Makes 100 new connections to each URL as fast as it can, with one request on each. Some close their sending side.
pub fn burst(urls: &[String], deadline: Duration) -> Record {
    let mut record = Record::default();
    record.add(&sh(&format!("python3 steady.py burst {} {}", deadline.as_secs(), urls.join(" "))).ok());
    record
}

/// From now on the slow watches are read at full speed.
pub fn hurry() {
    write("hurry", "");
}

pub fn now() -> Seconds {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

impl App {
    pub fn start(plan: &AppPlan) -> Self {
        let arguments = format!("{} {}", plan.deadline.as_secs(), plan.urls.join(" "));
        let command = match plan.library {
            Library::Go => format!("steady-go {arguments}"),
            Library::Grpcio => format!("python3 steady.py grpcio {arguments} {}", plan.slow_watches),
            Library::Json => format!("python3 steady.py json {arguments}"),
        };
        Self { library: plan.library, process: spawn(&command), record: Record::default(), parsed: 0 }
    }

    /// All that the app has seen so far.
    pub fn record(&mut self) -> &Record {
        let output = self.process.output();
        if let Some(status) = self.process.exit_status() {
            eprintln!("the {:?} app has exited with {status}", self.library);
            if self.library == Library::Grpcio && status.signal() == Some(Signal::SIGILL as i32) {
                std::panic::panic_any(GrpcioCrashed);
            }
            panic!("a steady app must run until it is stopped");
        }
        let whole_lines = output.rfind('\n').map_or(0, |newline| newline + 1);
        self.record.add(&output[self.parsed..whole_lines]);
        self.parsed = whole_lines;
        &self.record
    }

    pub fn stop(mut self) -> Record {
        self.record();
        self.record
    }
}

impl Record {
    /// The libraries' own log lines are skipped.
    fn add(&mut self, output: &str) {
        for line in output.lines().filter_map(|line| serde_json::from_str(line).ok()) {
            match line {
                Line::Call { name, number, at } => {
                    self.calls.insert(number, SteadyCall { name, start: at, end: None, error: None });
                }
                Line::Result { number, at, error } => {
                    let call = self.calls.get_mut(&number).expect("a result follows its call");
                    call.end = Some(at);
                    call.error = error;
                }
                Line::Event { name, revision, version } => {
                    self.events.entry(name).or_default().push(WatchEvent { revision, version });
                }
                Line::End { name, at, error } => self.ends.push(StreamEnd { name, at, error }),
            }
        }
    }
}

/// Debian's Go libraries are in one GOPATH, so the build needs no network.
fn build_go_app() -> Vec<u8> {
    write("steady.go", include_str!("../../clients/steady.go"));
    let build = Command::new("go")
        .args(["build", "-ldflags=-s -w", "-o", &path("built"), &path("steady.go")])
        .env("GO111MODULE", "off")
        .env("GOPATH", "/usr/share/gocode")
        .output()
        .expect("the Go app needs golang-go and golang-etcd-server-dev: run `make test`");
    assert!(build.status.success(), "{}", String::from_utf8_lossy(&build.stderr));
    std::fs::read(path("built")).unwrap()
}
