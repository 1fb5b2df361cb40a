//! Child processes, and what they cost.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

/// For anything that must happen, however loaded the machine is.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A server, killed when dropped.
pub struct Process {
    child: Child,
    log: String,
}

impl Process {
    pub fn spawn(command: &mut Command, log: String) -> Result<Self> {
        let file = File::create(&log)?;
        let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: child.with_context(|| format!("starting {command:?}"))?, log })
    }

    /// Retries until `attempt` succeeds, the process exits or patience runs out.
    pub fn wait_until<T>(&mut self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let outcome = eventually(|| match self.child.try_wait()? {
            Some(status) => Ok(Err(anyhow!("it ended with {status}"))),
            None => attempt().map(Ok),
        });
        outcome.flatten().map_err(|error| self.explain(error))
    }

    /// The same, for something that its log shows.
    pub fn wait_for_log<T>(&mut self, attempt: impl Fn(&str) -> Result<T>) -> Result<T> {
        let log = self.log.clone();
        self.wait_until(|| attempt(&fs::read_to_string(&log)?))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Adds the end of its log.
    pub fn explain(&self, error: Error) -> Error {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        anyhow!("{error:#}; its log ends: {}", lines[lines.len().saturating_sub(3)..].join(" "))
    }

    /// User and kernel time of all its threads, those that have ended too.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(clock_getcpuclockid(self.pid())?.now()?.into())
    }

    pub fn rss_kib(&self) -> Result<f64> {
        self.status_kib("VmRSS:")
    }

    pub fn peak_rss_kib(&self) -> Result<f64> {
        self.status_kib("VmHWM:")
    }

    /// What its TCP sockets in the current pod hold in the kernel, received and to be sent.
    pub fn socket_kib(&self) -> Result<f64> {
        let (sockets, owner) = (sh("ss -HOtnmp")?, format!("pid={},", self.pid()));
        let own = sockets.lines().filter(|line| line.contains(&owner)).filter_map(|line| line.split_once("skmem:("));
        let figures = own.flat_map(|(_, memory)| memory.split(','));
        let bytes = figures.filter_map(|figure| figure.strip_prefix(['r', 'w'])?.parse::<f64>().ok()).sum::<f64>();
        ensure!(bytes > 0.0, "ss shows no socket memory for it");
        Ok(bytes / 1024.0)
    }

    fn status_kib(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
        Ok(value.context("the process has ended")?.parse()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Retries, and gives the last complaint when patience runs out.
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(10)),
            outcome => return outcome,
        }
    }
}

/// Runs a command that must succeed, and returns all that it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("starting {command:?}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned();
    ensure!(output.status.success(), "{command:?} ended with {}: {text}", output.status);
    Ok(text)
}

pub fn sh(script: &str) -> Result<String> {
    output(Command::new("sh").args(["-ec", script]))
}
