//! The sidecar under test, seen only as an operator sees it: its log and its admin port.

use std::ops::{Deref, DerefMut};

use super::selector::Metrics;
use super::{Lab, Process, eventually, http_get, read, sh, spawn, write};

const ADMIN: &str = "127.0.0.1:15380";
const INIT_FLAGS: [&str; 7] =
    ["--backend", "etcd-ports", "include-cidrs", "exclude-cidrs", "capture-port", "capture-local", "http-proxy"];

pub struct Sidecar(Process);

impl Lab {
    /// With a state directory, which `tap` and `top` need.
    pub fn sidecar_with_state(&self, flags: &str) -> Sidecar {
        sh("install -d -o 2379 state").ok();
        self.sidecar(&format!("--state-dir=state {flags}"))
    }

    /// Runs `init` and `run`, and waits until it is ready. Write flags as `--flag=value`.
    pub fn sidecar(&self, flags: &str) -> Sidecar {
        if !flags.contains("--no-capture") {
            let for_init = flags.split_whitespace().filter(|flag| INIT_FLAGS.iter().any(|name| flag.contains(name)));
            sh(&format!("etcd-sidecar init {}", for_init.collect::<Vec<_>>().join(" "))).ok();
        }
        let backend = flags.split_whitespace().find(|flag| flag.starts_with("--backend")).unwrap_or_default();
        let sidecar = Sidecar::run_as(2379, "", &flags.replacen(backend, "", 1));
        eventually(|| Some(sidecar.get("/readyz")).filter(|reply| reply.contains(" 200 ")).ok_or("not ready".into()));
        sidecar
    }
}

/// For a test with v2 clients: adds the view of v3 data to these flags, if etcd has no v2 store.
pub fn with_v2(flags: &str) -> String {
    if super::has_v2_store() { flags.to_owned() } else { format!("{flags} --translate=auto,v2") }
}

impl Sidecar {
    /// Runs `run` alone, with no capability, behind any `wrapper` command.
    pub fn run_as(uid: u32, wrapper: &str, flags: &str) -> Self {
        let unprivileged =
            format!("setpriv --reuid {uid} --regid {uid} --clear-groups --bounding-set=-all --no-new-privs");
        let process = spawn(&format!("{wrapper} {unprivileged} etcd-sidecar run {flags}"));
        process.wait_for("listening");
        Self(process)
    }

    /// The whole reply from the admin port.
    pub fn get(&self, path: &str) -> String {
        http_get(ADMIN, path).unwrap()
    }

    pub fn metrics(&self) -> Metrics {
        Metrics(self.get("/metrics").split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    /// Waits until the series that match add up to `expected`. See [`Metrics::sum`].
    #[track_caller]
    pub fn expect(&self, selector: &str, expected: u64) {
        let family = selector.split(' ').next().unwrap();
        // A counter starts at 0, so that would hold at once.
        if expected == 0 && (family.ends_with("_total") || family.ends_with("_count")) {
            self.settle();
        }
        self.expect_that(selector, |sum| sum == expected as f64);
    }

    /// Waits until the sidecar's tasks have stopped coming and going, since a connection is counted as its task ends.
    /// Under a running app they may never, so it waits at most two seconds.
    fn settle(&self) {
        let mut last = Vec::new();
        for _ in 0..40 {
            last.push(self.metrics().sum("tasks"));
            if last.last_chunk::<4>().is_some_and(|recent| recent.iter().all(|tasks| *tasks == recent[0])) {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }

    #[track_caller]
    pub fn expect_some(&self, selector: &str) {
        self.expect_that(selector, |sum| sum > 0.0);
    }

    #[track_caller]
    pub fn expect_that(&self, selector: &str, holds: impl Fn(f64) -> bool) {
        eventually(|| {
            let metrics = self.metrics();
            let (sum, family) = (metrics.sum(selector), selector.split(' ').next().unwrap());
            holds(sum)
                .then_some(())
                .ok_or_else(|| format!("`{selector}` is {sum} in:\n{}", metrics.series(family).join("\n")))
        });
    }

    /// The bytes that the sidecar's system calls spliced, and those they read or wrote, during `work`.
    pub fn trace(&self, work: impl FnOnce()) -> (usize, usize) {
        write("trace", "");
        let calls = "splice,read,readv,recvfrom,recvmsg,write,writev,sendto,sendmsg";
        let mut strace = spawn(&format!("strace -o trace -s 0 -e trace={calls} -p {}", self.pid()));
        strace.wait_for("attached");
        work();
        strace.signal(nix::sys::signal::Signal::SIGINT);
        strace.wait();
        let trace = read("trace");
        let total = |spliced: bool| {
            let lines = trace.lines().filter(|line| line.starts_with("splice(") == spliced);
            lines.filter_map(|line| line.rsplit_once(" = ")?.1.parse::<usize>().ok()).sum()
        };
        (total(true), total(false))
    }
}

impl Deref for Sidecar {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.0
    }
}

impl DerefMut for Sidecar {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.0
    }
}
