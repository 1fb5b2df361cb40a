//! Rate-limits repeated log lines.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Past this many subjects, new ones share one allowance for each topic.
const MAX_SUBJECTS: usize = 256;

#[derive(Default)]
pub struct Limiter {
    windows: Mutex<HashMap<(&'static str, String), Window>>,
}

struct Window {
    until: Instant,
    suppressed: u64,
}

impl Limiter {
    /// `Some` if the line may be logged, with the number of similar lines that were suppressed before it.
    pub fn admit(&self, topic: &'static str, subject: &str, interval: Duration, now: Instant) -> Option<u64> {
        let mut windows = self.windows.lock();
        let mut key = (topic, subject.to_owned());
        if windows.len() >= MAX_SUBJECTS && !windows.contains_key(&key) {
            windows.retain(|_, window| window.until > now);
            if windows.len() >= MAX_SUBJECTS {
                key.1.clear();
            }
        }
        let window = windows.entry(key).or_insert(Window { until: now, suppressed: 0 });
        if now < window.until {
            window.suppressed += 1;
            return None;
        }
        window.until = now + interval;
        Some(std::mem::take(&mut window.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn repeats_are_left_out_and_counted() {
        let (limiter, now) = (Limiter::default(), Instant::now());
        assert_eq!(limiter.admit("refused", "a", MINUTE, now), Some(0));
        assert_eq!(limiter.admit("refused", "a", MINUTE, now), None);
        assert_eq!(limiter.admit("refused", "b", MINUTE, now), Some(0));
        assert_eq!(limiter.admit("refused", "a", MINUTE, now + MINUTE), Some(1));
    }

    #[test]
    fn endless_subjects_give_a_bounded_number_of_lines() {
        let (limiter, now) = (Limiter::default(), Instant::now());
        let lines = (0..2000).filter_map(|n| limiter.admit("refused", &n.to_string(), MINUTE, now));
        assert_eq!(lines.count(), MAX_SUBJECTS + 1);
    }
}
