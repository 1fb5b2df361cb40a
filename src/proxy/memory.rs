//! Gives memory back to the system whenever a burst of connections or of slow readers has passed.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{self, Instant};

use super::Proxy;
use super::naming::NAME_TIMEOUT;
use crate::net::sys::return_free_memory;
use crate::relay::Backlog;

const INTERVAL: Duration = Duration::from_secs(2);
/// A closed connection's counts wait for its member's name, so not all of its memory is free at once.
const LINGER: Duration = NAME_TIMEOUT.saturating_add(Duration::from_secs(1));
/// About what a connection takes.
const CONNECTION: usize = 16 * 1024;
/// Smaller amounts are not worth giving back.
const MIN_FREED: usize = 256 * 1024;

pub async fn shrink_after_bursts(proxy: Arc<Proxy>) {
    let mut touched = Touched::default();
    loop {
        time::sleep(INTERVAL).await;
        let backlogs = Backlog::totals();
        touched.note(Load { connections: proxy.capacity.take_opened(), held: backlogs.peak });
        if touched.is_time_to_shrink(Load { connections: proxy.capacity.in_use(), held: backlogs.now }, Instant::now())
        {
            return_free_memory();
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Load {
    connections: usize,
    /// Bytes that wait for slow readers.
    held: usize,
}

impl Load {
    fn bytes(self) -> usize {
        self.connections * CONNECTION + self.held
    }
}

/// The most memory that can have been touched since some was last given back.
#[derive(Default)]
struct Touched {
    load: Load,
    lingers_until: Option<Instant>,
}

impl Touched {
    /// Even short connections that do not overlap add up: in a heap that was once large, each may touch other pages.
    fn note(&mut self, recent: Load) {
        self.load.connections += recent.connections;
        self.load.held = self.load.held.max(recent.held);
    }

    fn is_time_to_shrink(&mut self, in_use: Load, now: Instant) -> bool {
        let (touched, needed) = (self.load.bytes(), in_use.bytes());
        if needed <= touched / 2 && touched - needed >= MIN_FREED {
            *self = Self { load: in_use, lingers_until: Some(now + LINGER) };
            return true;
        }
        self.lingers_until.take_if(|until| *until <= now).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which memory is given back, if so many short connections come in each interval.
    fn shrinks(short_connections: &[usize]) -> Vec<u64> {
        let (mut touched, start) = (Touched::default(), Instant::now());
        let then_none = short_connections.iter().copied().chain([0; 20]);
        let times = (1..).zip(then_none).filter_map(|(tick, connections)| {
            touched.note(Load { connections, held: 0 });
            touched.is_time_to_shrink(Load::default(), start + INTERVAL * tick).then_some(INTERVAL * tick)
        });
        times.map(|time| time.as_secs()).collect()
    }

    #[test]
    fn memory_is_given_back_once_more_when_the_last_look_ups_have_ended() {
        assert_eq!(shrinks(&[5000]), [2, 8]);
        assert_eq!(shrinks(&[5000, 0, 5000]), [2, 6, 12]);
    }

    #[test]
    fn a_few_connections_are_not_worth_it() {
        assert!(shrinks(&[3, 3, 3]).is_empty());
    }
}
