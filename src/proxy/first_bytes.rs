//! Talks to an app before any member does: reads the plaintext start of its connection, or turns it away.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, sink};
use tokio::time;

use super::setback::Setback;
use crate::relay::Link;
use crate::telemetry::Refusal;

/// Enough for most first requests, and little enough that a large payload is still spliced.
const FIRST_READ: usize = 2048;
/// How long a client has to read the sidecar's last words. A reset could make it fail its calls instead.
const LINGER: Duration = Duration::from_secs(1);
const MAX_DISCARDED: u64 = 16 * 1024 * 1024;

/// Reads from the app until `decide` returns a value.
pub async fn read_until<T>(
    app: &Link,
    bytes: &mut Vec<u8>,
    timeout: Duration,
    decide: impl Fn(&[u8]) -> Option<T>,
) -> Result<T, Setback> {
    let reading = async {
        loop {
            if let Some(decision) = decide(bytes) {
                return Ok(decision);
            }
            app.socket().readable().await.map_err(|_| Setback::Harmless)?;
            bytes.reserve(FIRST_READ);
            match app.socket().try_read_buf(bytes) {
                Ok(0) => return Err(Setback::AppClosed),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(Setback::Harmless),
                _ => {}
            }
        }
    };
    match time::timeout(timeout, reading).await {
        Ok(read) => read,
        Err(_) if bytes.is_empty() => Err(Setback::Refused(Refusal::FirstByteTimeout, None)),
        Err(_) => Err(Setback::Harmless),
    }
}

/// Sends `last_words`, and waits a moment for the app to close.
pub async fn linger(app: &mut Link, last_words: &[u8]) {
    let telling = async {
        app.write(last_words).await.ok()?;
        tokio::io::copy(&mut app.socket_mut().take(MAX_DISCARDED), &mut sink()).await.ok()
    };
    _ = time::timeout(LINGER, telling).await;
}
