//! The limit on how often the log repeats itself.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Past this many subjects, new ones share one allowance for each topic.
const MAX_SUBJECTS: usize = 256;

#[derive(Default)]
pub struct Limiter {
    silences: Mutex<HashMap<(&'static str, String), Silence>>,
}

struct Silence {
    until: Instant,
    suppressed: u64,
}

impl Limiter {
    /// If a line is due, how many like it were left out before it.
    pub fn admit(&self, topic: &'static str, subject: &str, interval: Duration, now: Instant) -> Option<u64> {
        let mut silences = self.silences.lock();
        let mut key = (topic, subject.to_owned());
        if silences.len() >= MAX_SUBJECTS && !silences.contains_key(&key) {
            silences.retain(|_, silence| silence.until > now);
            if silences.len() >= MAX_SUBJECTS {
                key.1.clear();
            }
        }
        let silence = silences.entry(key).or_insert(Silence { until: now, suppressed: 0 });
        if now < silence.until {
            silence.suppressed += 1;
            return None;
        }
        silence.until = now + interval;
        Some(std::mem::take(&mut silence.suppressed))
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
