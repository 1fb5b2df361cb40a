//! `run --restart-on-crash`: a parent process that starts the sidecar again at once, with none of the kubelet's back-off.
//!
//! The parent keeps the listening sockets open. An app that connects during the restart then waits a moment, where a
//! refusal would make its client back off, and no other process can take the ports.

use std::io;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, setpgid};

use crate::net::sys::fork;

/// The exit status of a Rust program whose main thread has panicked.
const PANIC: i32 = 101;
/// A sidecar that crashes as it starts is started no more often than this.
const MIN_LIFETIME: Duration = Duration::from_millis(500);

pub enum Role {
    /// This process is to serve. If an earlier one crashed, this says how.
    Sidecar { crash: Option<String> },
    /// This process is the parent, and the sidecar has ended for good.
    Parent(ExitCode),
}

/// Call it before any thread is started. It returns in each new sidecar process, and at last in the parent.
pub fn supervise() -> io::Result<Role> {
    let signals: SigSet = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGCHLD].into_iter().collect();
    signals.thread_block()?;
    let (mut crash, mut is_stopping) = (None, false);
    loop {
        let started = Instant::now();
        let ForkResult::Parent { child } = fork()? else {
            set_pdeathsig(Signal::SIGKILL)?;
            // Ctrl-C goes to the whole group, and the parent passes it on. A second one would end the drain.
            setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
            signals.thread_unblock()?;
            return Ok(Role::Sidecar { crash });
        };
        crash = Some(loop {
            let signal = signals.wait()?;
            if signal != Signal::SIGCHLD {
                is_stopping = true;
                kill(child, signal)?;
            }
            match waitpid(child, Some(WaitPidFlag::WNOHANG))? {
                WaitStatus::Exited(_, PANIC) => break "it panicked".to_owned(),
                WaitStatus::Signaled(_, signal, _) => break format!("it was ended by {signal}"),
                // A start that failed, as with a missing file, would fail again.
                WaitStatus::Exited(_, status) => return Ok(Role::Parent(ExitCode::from(status as u8))),
                _ => {}
            }
        });
        if is_stopping {
            return Ok(Role::Parent(ExitCode::FAILURE));
        }
        std::thread::sleep(MIN_LIFETIME.saturating_sub(started.elapsed()));
    }
}
