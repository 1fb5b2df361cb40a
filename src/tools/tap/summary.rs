//! Aggregates calls by caller, method and key prefix. Does no I/O and reads no clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::Serialize;

use super::TapSettings;
use crate::admin::tap::Message;
use crate::etcd::Scope;
use crate::telemetry::activity::{CallRecord, OpenRecord, Subject};

/// The most groups in one second. Further prefixes become `other`.
const MAX_GROUPS: usize = 500;
/// A prefix has this many folders at most, as in `/registry/pods/`.
const PREFIX_DEPTH: usize = 2;
/// The most latency samples kept for one group in one second, for its p99.
const MAX_SAMPLES: usize = 2000;

#[derive(Default)]
pub struct Aggregator {
    /// One bucket for each second since the start, oldest first.
    seconds: VecDeque<(u64, BTreeMap<Group, Totals>)>,
    lost: u64,
    open: OpenRecord,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Group {
    pub uid: Option<u32>,
    pub method: String,
    pub prefix: String,
}

#[derive(Default)]
struct Totals {
    calls: u64,
    bytes: u64,
    denied: u64,
    errors: u64,
    last_error: Option<String>,
    samples: Vec<f32>,
}

#[derive(Serialize)]
pub struct Summary {
    pub seconds: f64,
    /// The busiest first.
    pub calls: Vec<Row>,
    pub lost: u64,
    #[serde(flatten)]
    pub open: OpenRecord,
}

#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub group: Group,
    pub count: u64,
    pub calls_per_second: f64,
    /// `None` for streams.
    pub p99_seconds: Option<f64>,
    pub bytes_per_second: f64,
    /// By the policy, or that it would deny.
    pub denied: u64,
    pub errors: u64,
    pub last_error: Option<String>,
}

impl Aggregator {
    /// `now` is the time since the start.
    pub fn add(&mut self, message: Message, settings: &TapSettings, now: Duration) {
        match message {
            Message::Call(call) if settings.wants_call(&call) => self.add_call(call, now.as_secs()),
            Message::Lost(count) => self.lost += count,
            Message::Open(open) => self.open = open,
            Message::Call(_) | Message::Refused(_) => {}
        }
    }

    /// Forgets what is older than about `window`.
    pub fn summary(&mut self, now: Duration, window: Duration) -> Summary {
        let first = now.saturating_sub(window).as_secs();
        self.seconds.retain(|(second, _)| *second >= first);
        let mut groups = BTreeMap::<&Group, Totals>::new();
        for (group, totals) in self.seconds.iter().flat_map(|(_, groups)| groups) {
            let sum = groups.entry(group).or_default();
            (sum.calls, sum.bytes, sum.errors) =
                (sum.calls + totals.calls, sum.bytes + totals.bytes, sum.errors + totals.errors);
            sum.denied += totals.denied;
            sum.last_error = totals.last_error.clone().or(sum.last_error.take());
            sum.samples.extend(&totals.samples);
        }
        let seconds = (now.as_secs_f64() - first as f64).max(0.001);
        let row = |(group, mut totals): (&Group, Totals)| {
            totals.samples.sort_by(f32::total_cmp);
            Row {
                group: group.clone(),
                count: totals.calls,
                calls_per_second: totals.calls as f64 / seconds,
                p99_seconds: totals.samples.get(totals.samples.len() * 99 / 100).map(|p99| (*p99).into()),
                bytes_per_second: totals.bytes as f64 / seconds,
                denied: totals.denied,
                errors: totals.errors,
                last_error: totals.last_error,
            }
        };
        let mut calls: Vec<_> = groups.into_iter().map(row).collect();
        calls.sort_by_key(|row| std::cmp::Reverse(row.count));
        Summary { seconds, calls, lost: self.lost, open: self.open.clone() }
    }

    fn add_call(&mut self, call: CallRecord, second: u64) {
        if self.seconds.back().is_none_or(|(last, _)| *last != second) {
            self.seconds.push_back((second, BTreeMap::new()));
        }
        let Some((_, groups)) = self.seconds.back_mut() else { return };
        let is_denied = call.denial().is_some();
        let mut group = Group { uid: call.subject.uid, prefix: prefix(&call.subject).to_owned(), method: call.method };
        if groups.len() >= MAX_GROUPS && !groups.contains_key(&group) {
            "other".clone_into(&mut group.prefix);
        }
        let totals = groups.entry(group).or_default();
        totals.calls += 1;
        totals.denied += u64::from(is_denied);
        totals.bytes += call.request_bytes + call.response_bytes;
        totals.errors += u64::from(call.error.is_some());
        totals.last_error = call.error.or(totals.last_error.take());
        // Reservoir sampling: past the limit, every call has the same chance of being kept.
        match (call.long_lived, totals.samples.len() < MAX_SAMPLES) {
            (true, _) => {}
            (false, true) => totals.samples.push(call.seconds as f32),
            (false, false) => totals
                .samples
                .get_mut(fastrand::u64(..totals.calls) as usize)
                .into_iter()
                .for_each(|sample| *sample = call.seconds as f32),
        }
    }
}

/// The prefix that a call is grouped under. A key with no folder, and a short prefix that the app asked for, are kept
/// whole.
fn prefix(Subject { key, scope, .. }: &Subject) -> &str {
    let Some(key) = key else { return "-" };
    let ends: Vec<_> = key.match_indices('/').map(|(at, _)| at + 1).filter(|end| *end > 1).take(PREFIX_DEPTH).collect();
    match ends.last() {
        Some(end) if ends.len() == PREFIX_DEPTH || *scope != Scope::Prefix => &key[..*end],
        _ => key,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(key: &str, millis: u32) -> CallRecord {
        CallRecord {
            subject: Subject { key: Some(key.into()), ..Subject::default() },
            seconds: f64::from(millis) / 1e3,
            ..CallRecord::default()
        }
    }

    #[test]
    fn keys_are_grouped_by_their_first_two_folders() {
        for (key, expected) in
            [("/registry/pods/a/b", "/registry/pods/"), ("/a/b", "/a/"), ("a/b/c", "a/b/"), ("/a", "/a"), ("a", "a")]
        {
            assert_eq!(prefix(&call(key, 0).subject), expected);
        }
    }

    #[test]
    fn rates_and_p99_are_of_the_window_and_groups_are_bounded() {
        let mut aggregator = Aggregator::default();
        (0..2000).for_each(|number| aggregator.add_call(call(&number.to_string(), 1), 0));
        assert_eq!(aggregator.summary(Duration::from_secs(1), Duration::MAX).calls.len(), MAX_GROUPS + 1);
        (1..=200).for_each(|millis| aggregator.add_call(call("/a/b", millis), 5));
        let [row] = &aggregator.summary(Duration::from_secs(12), Duration::from_secs(10)).calls[..] else { panic!() };
        assert_eq!((row.calls_per_second, row.p99_seconds.map(millis)), (20.0, Some(199)));
    }

    fn millis(seconds: f64) -> u32 {
        (seconds * 1e3).round() as u32
    }
}
