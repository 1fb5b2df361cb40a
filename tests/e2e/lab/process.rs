//! Commands, as a user would type them.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::{DIR, eventually, path, patience, read};

/// Runs a shell script to its end. `$M0` to `$M2` are the members' `http://` URLs, and `$ALL` all three.
pub fn sh(script: &str) -> Output {
    let output = shell(&["timeout", "-s", "KILL", &(4 * patience().as_secs()).to_string()], script).output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Output {
        script: script.to_owned(),
        status: output.status,
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

/// Starts one command in the background.
pub fn spawn(command: &str) -> Process {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let log = format!("process-{}.log", COUNT.fetch_add(1, Ordering::Relaxed));
    let file = File::create(path(&log)).unwrap();
    let mut shell = shell(&["env"], &format!("exec {command}"));
    let child = shell.stdout(file.try_clone().unwrap()).stderr(file).process_group(0).spawn().unwrap();
    Process { command: command.to_owned(), child, log }
}

#[derive(Debug)]
pub struct Output {
    script: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Standard output, trimmed, of a command that must succeed.
    #[track_caller]
    pub fn ok(self) -> String {
        self.result().unwrap_or_else(|complaint| panic!("{complaint}"))
    }

    pub fn result(self) -> Result<String, String> {
        match self.status.success() {
            true => Ok(self.stdout.trim().to_owned()),
            false => Err(format!("`{}` gave {}:\n{}{}", self.script, self.status, self.stdout, self.stderr)),
        }
    }

    /// All output of a command that must fail, and not for being missing.
    #[track_caller]
    pub fn fails(self) -> String {
        assert!(!matches!(self.status.code(), Some(0 | 126 | 127) | None), "should have failed by itself: {self:#?}");
        self.stdout + &self.stderr
    }

    /// The complaint of a command that must fail with one line, which holds every one of `words`.
    #[track_caller]
    pub fn fails_with_one_line(self, words: &[&str]) {
        let complaint = self.fails();
        assert_eq!(complaint.lines().count(), 1, "{complaint}");
        assert!(words.iter().all(|word| complaint.contains(word)), "{words:?} are not all in: {complaint}");
    }
}

/// Killed when dropped. If the test is failing, the end of its output is shown.
pub struct Process {
    pub command: String,
    child: Child,
    log: String,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn resident_bytes(&self) -> usize {
        self.memory("RssAnon")
    }

    pub fn peak_bytes(&self) -> usize {
        self.memory("VmHWM")
    }

    fn memory(&self, figure: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find(|line| line.starts_with(figure)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * 1024
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    pub fn output(&self) -> String {
        read(&self.log)
    }

    /// Waits for a line that holds `text`, and returns it.
    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        eventually(|| {
            let line = self.output().lines().find(|line| line.contains(text)).map(str::to_owned);
            line.ok_or_else(|| format!("`{}` has not said {text:?}", self.command))
        })
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually(|| self.exit_status().ok_or_else(|| format!("`{}` is running", self.command)))
    }

    pub fn kill(&mut self) {
        if self.exit_status().is_none() {
            _ = killpg(Pid::from_raw(self.pid() as i32), Signal::SIGKILL);
            _ = self.child.wait();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            eprintln!("--- {:.100}", self.command);
            lines[lines.len().saturating_sub(8)..].iter().for_each(|line| eprintln!("{line:.500}"));
        }
    }
}

/// Whether the etcd under test has a v2 store, which 3.6 dropped.
pub fn has_v2_store() -> bool {
    static HAS_IT: LazyLock<bool> = LazyLock::new(|| {
        let etcd =
            std::env::var("ETCD_BIN").ok().filter(|directory| !directory.is_empty()).unwrap_or("/usr/bin".into());
        let help = Command::new(format!("{etcd}/etcd")).arg("--help").output().unwrap();
        String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains("--enable-v2")
    });
    *HAS_IT
}

/// An etcd with no v2 store does not know the flag, and its etcdctl has no v2 commands, so the distribution's is used.
fn without_v2_store(script: &str) -> String {
    let script = script.replace("ETCDCTL_API=2 etcdctl", "ETCDCTL_API=2 /usr/bin/etcdctl");
    script.split(' ').filter(|word| !word.starts_with("--enable-v2")).collect::<Vec<_>>().join(" ")
}

fn shell(wrapper: &[&str], script: &str) -> Command {
    let script = &if has_v2_store() { script.to_owned() } else { without_v2_store(script) };
    let etcd = std::env::var("ETCD_BIN").ok().filter(|directory| !directory.is_empty());
    if let Some(directory) = &etcd {
        assert!(std::path::Path::new(directory).join("etcd").exists(), "ETCD_BIN={directory} holds no etcd");
    }
    let search =
        format!("{DIR}/bin:{}:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/bin", etcd.as_deref().unwrap_or("/usr/bin"));
    let members = [10, 11, 12].map(|host| format!("http://10.79.0.{host}:2379"));
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).args(["bash", "-euo", "pipefail", "-c", script]).current_dir(DIR).stdin(Stdio::null());
    command.env_clear().env("PATH", search).env("HOME", DIR).env("ALL", members.join(","));
    command.envs(["M0", "M1", "M2"].into_iter().zip(&members));
    command.envs(
        [("CACERT", "ca.crt"), ("CERT", "tls.crt"), ("KEY", "tls.key")]
            .map(|(flag, file)| (format!("ETCD_SIDECAR_{flag}"), path(&format!("tls/{file}")))),
    );
    command
}
