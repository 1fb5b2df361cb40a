//! tokio's timers, which `run` keeps on a thread of their own.
//!
//! A runtime that has timers reads the clock twice, scans its wheel and arms a kernel timer every
//! time it sleeps, which is about three times for each small call.

#![allow(clippy::disallowed_methods)]

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use tokio::runtime::{Builder, EnterGuard, Handle};
pub use tokio::time::{Instant, Sleep, Timeout};

static KEEPER: OnceLock<Handle> = OnceLock::new();

/// From here on, the functions below also work in a runtime that has no timers.
pub fn start_thread() -> io::Result<()> {
    let runtime = Builder::new_current_thread().enable_time().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name("timers".into()).spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    _ = KEEPER.set(handle);
    Ok(())
}

pub fn sleep(duration: Duration) -> Sleep {
    let _keeper = enter_keeper();
    tokio::time::sleep(duration)
}

pub fn timeout<F: Future>(duration: Duration, future: F) -> Timeout<F> {
    let _keeper = enter_keeper();
    tokio::time::timeout(duration, future)
}

pub fn timeout_at<F: Future>(deadline: Instant, future: F) -> Timeout<F> {
    let _keeper = enter_keeper();
    tokio::time::timeout_at(deadline, future)
}

/// A timer belongs to the runtime that is current when it is made.
fn enter_keeper() -> Option<EnterGuard<'static>> {
    KEEPER.get().map(Handle::enter)
}
