//! Talks to an app before any member does: reads the plaintext start of its connection, or turns it away.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, sink};
use tokio::time;

use super::setback::Setback;
use crate::protocol::{Side, request_host};
use crate::relay::{Link, LinkStream};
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

/// Waits, for as long as the app keeps its HTTP/1 connection, until its next request has said where it goes. Closing an
/// idle connection could cross that request.
pub async fn await_next_request(app: &mut Link, mut bytes: Vec<u8>) -> Result<Vec<u8>, Setback> {
    // The app's TLS may end here.
    let (mut stream, _) = LinkStream::to(Side::App, app);
    stream.set_read_size(FIRST_READ);
    while request_host(&bytes).is_none() {
        match stream.read_buf(&mut bytes).await {
            Ok(0) => return Err(Setback::AppClosed),
            Ok(_) => {}
            Err(_) => return Err(Setback::Harmless),
        }
    }
    bytes.extend(stream.take_unread());
    Ok(bytes)
}

/// Sends `last_words`, and waits a moment for the app to close.
pub async fn linger(app: &mut Link, last_words: &[u8]) {
    let telling = async {
        app.write(last_words).await.ok()?;
        tokio::io::copy(&mut app.socket_mut().take(MAX_DISCARDED), &mut sink()).await.ok()
    };
    _ = time::timeout(LINGER, telling).await;
}
