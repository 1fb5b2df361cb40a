//! Every problem that the sidecar has met, and the successes that end them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::occurrences::{Occurrences, ProblemCount, ProblemKey};
use super::proof::Proof;
use super::{Diagnosis, MemberLabel, Phrase, Problem};
use crate::etcd::Operation;

#[derive(Default)]
pub struct Problems {
    /// While this is false, a successful call takes no lock.
    awaits_calls: AtomicBool,
    known: Mutex<BTreeMap<ProblemKey, Occurrences>>,
    last_answered: Mutex<Option<Instant>>,
}

impl Problems {
    pub fn call_succeeded(&self, operation: Operation) {
        if self.awaits_calls() {
            self.succeeded(&[Proof::Call(operation.label()), Proof::CallIn(operation.api()), Proof::AnyCall]);
        }
    }

    /// A member has given its first answer on an app's connection.
    pub fn connection_answered(&self, member: &str, address: &str) {
        if member == MemberLabel::HttpProxy.as_str() {
            return;
        }
        *self.last_answered.lock() = Some(Instant::now());
        for (key, occurrences) in self.known.lock().iter_mut() {
            occurrences.succeeded(&[Proof::AnyConnection]);
            if key.member == member || key.address == address {
                occurrences.succeeded(&[Proof::Connection]);
            }
        }
    }

    /// `None` if no member has ever answered an app.
    pub fn since_last_answered(&self) -> Option<Duration> {
        self.last_answered.lock().map(|at| at.elapsed())
    }

    pub(super) fn add(&self, key: ProblemKey, proof: Proof, fix: Phrase) {
        let now = Instant::now();
        let mut known = self.known.lock();
        self.awaits_calls.fetch_or(proof.is_a_call(), Ordering::Relaxed);
        known.entry(key).or_insert_with(|| Occurrences::none(now)).add(proof, fix, now);
    }

    pub(super) fn awaits_calls(&self) -> bool {
        self.awaits_calls.load(Ordering::Relaxed)
    }

    pub(super) fn succeeded(&self, proofs: &[Proof]) {
        let mut known = self.known.lock();
        let mut awaits_calls = false;
        for occurrences in known.values_mut() {
            occurrences.succeeded(proofs);
            awaits_calls |= occurrences.awaits_calls();
        }
        self.awaits_calls.store(awaits_calls, Ordering::Relaxed);
    }

    /// A member is no longer gone once it has an address, or has left its cluster.
    pub(super) fn only_these_are_gone(&self, members: &[String]) {
        for (key, occurrences) in self.known.lock().iter_mut() {
            if key.problem == Problem::Seen(Diagnosis::MemberGone) && !members.contains(&key.member) {
                occurrences.succeeded(&[Proof::MemberFound]);
            }
        }
    }

    pub(super) fn counted(&self) -> Vec<ProblemCount> {
        let now = Instant::now();
        self.known.lock().iter().map(|(key, occurrences)| occurrences.summary(key, now)).collect()
    }

    /// Drops the problems whose member or address is `value`.
    pub(super) fn forget(&self, value: &str) {
        self.known.lock().retain(|key, _| key.member != value && key.address != value);
    }
}
