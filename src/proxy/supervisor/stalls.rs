//! Notices when a connection's calls are stuck. Its timer runs only while a call waits for its reply.

use std::task::{Context, Poll};
use std::time::Duration;

use crate::proxy::recorder::Recorder;
use crate::proxy::steering::SUSPICIOUS_WAIT;
use crate::relay::{DataPath, Ticker};

/// A call that has waited this long on a member that is avoided already is stuck.
pub const SHORT_WAIT: Duration = Duration::from_millis(100);
const MAX_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Stalls(Ticker);

impl Stalls {
    /// Ready with how long a call has waited, again and again for as long as one does.
    pub fn poll(&mut self, cx: &mut Context<'_>, path: &mut impl DataPath<Sink = Recorder>) -> Poll<Duration> {
        let signs = &mut path.sink().signs;
        if std::mem::take(&mut signs.app_has_sent) {
            self.0.start_for(SHORT_WAIT);
        }
        if std::mem::take(&mut signs.call_has_timed_out) {
            return Poll::Ready(SUSPICIOUS_WAIT);
        }
        while self.0.poll_tick(cx) {
            let Some(wait) = path.longest_wait() else { break };
            self.0.start_for((wait / 8).clamp(SHORT_WAIT, MAX_INTERVAL));
            if wait >= SHORT_WAIT {
                return Poll::Ready(wait);
            }
        }
        Poll::Pending
    }
}
