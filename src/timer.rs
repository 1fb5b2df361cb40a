//! tokio's timers, which `run` keeps on a thread of their own.
//!
//! A runtime that has timers reads the clock, scans its wheel and arms a kernel timer every time
//! it sleeps, which is about three times for each small call.

#![allow(clippy::disallowed_methods)]

use std::io;
use std::pin::pin;
use std::sync::OnceLock;
use std::time::Duration;

use futures_util::future::poll_immediate;
use tokio::runtime::{Builder, EnterGuard, Handle};
use tokio::time::error::Elapsed;
pub use tokio::time::{Instant, Sleep};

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

pub fn timeout<F: Future>(duration: Duration, future: F) -> impl Future<Output = Result<F::Output, Elapsed>> {
    timeout_at(Instant::now() + duration, future)
}

pub async fn timeout_at<F: Future>(deadline: Instant, future: F) -> Result<F::Output, Elapsed> {
    let mut future = pin!(future);
    let limited = {
        let _keeper = enter_keeper();
        tokio::time::timeout_at(deadline, &mut future)
    };
    let elapsed = match limited.await {
        Ok(output) => return Ok(output),
        Err(elapsed) => elapsed,
    };
    // If this thread was stalled, an answer may have come in time: have the runtime look at its sockets.
    tokio::task::yield_now().await;
    poll_immediate(future).await.ok_or(elapsed)
}

/// A timer belongs to the runtime that is current when it is made.
fn enter_keeper() -> Option<EnterGuard<'static>> {
    KEEPER.get().map(Handle::enter)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    const SHORT: Duration = Duration::from_millis(20);

    #[test]
    fn input_that_came_while_the_thread_was_stalled_beats_the_deadline() {
        start_thread().unwrap();
        Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
            let (mut sender, receiver) = UnixStream::pair().unwrap();
            receiver.set_nonblocking(true).unwrap();
            let receiver = tokio::net::UnixStream::from_std(receiver).unwrap();
            timeout(SHORT, receiver.readable()).await.unwrap_err();

            let waiting = tokio::spawn(async move { timeout(SHORT, receiver.readable()).await });
            let stalling = tokio::spawn(async move {
                sender.write_all(b"in time").unwrap();
                std::thread::sleep(5 * SHORT);
            });
            stalling.await.unwrap();
            waiting.await.unwrap().unwrap().unwrap();
        });
    }
}
