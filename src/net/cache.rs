//! A cache for slow async look-ups. Concurrent callers with the same key share one look-up.

use std::collections::HashMap;
use std::hash::Hash;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Past this many keys, the oldest answer is forgotten.
const CAPACITY: usize = 512;
/// An older answer is not served even while a new one is fetched.
const MAX_STALENESS: Duration = Duration::from_secs(300);

pub struct Cache<K, V> {
    entries: Arc<Mutex<HashMap<K, Entry<V>>>>,
}

struct Entry<V> {
    answer: Option<(V, Instant)>,
    pending: Option<Shared<BoxFuture<'static, V>>>,
}

/// A clone shares the entries.
impl<K, V> Clone for Cache<K, V> {
    fn clone(&self) -> Self {
        Self { entries: self.entries.clone() }
    }
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self { entries: Arc::default() }
    }
}

impl<K, V> Cache<K, V>
where
    K: Clone + Eq + Hash + Send + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// An answer no older than `max_age`. The look-up is spawned at once, and finishes even if the caller drops the
    /// future.
    pub fn fresh<F>(&self, key: K, max_age: Duration, fetch: impl FnOnce() -> F) -> BoxFuture<'static, V>
    where
        F: Future<Output = V> + Send + 'static,
    {
        let mut entries = self.entries.lock();
        if entries.len() >= CAPACITY && !entries.contains_key(&key) {
            let idle = entries.iter().filter(|(_, entry)| entry.pending.is_none());
            let oldest = idle.min_by_key(|(_, entry)| entry.answer.as_ref().map(|(_, at)| *at));
            if let Some(oldest) = oldest.map(|(key, _)| key.clone()) {
                entries.remove(&oldest);
            }
        }
        let entry = entries.entry(key.clone()).or_insert(Entry { answer: None, pending: None });
        if let Some((answer, _)) = entry.answer.as_ref().filter(|(_, at)| at.elapsed() < max_age) {
            return std::future::ready(answer.clone()).boxed();
        }
        let pending = entry.pending.get_or_insert_with(|| {
            let (entries, fetching) = (self.entries.clone(), fetch());
            let pending = async move {
                let answer = AssertUnwindSafe(fetching).catch_unwind().await.unwrap_or_else(|panic| {
                    // Otherwise every later caller would get the same panic.
                    entries.lock().remove(&key);
                    std::panic::resume_unwind(panic)
                });
                entries.lock().insert(key, Entry { answer: Some((answer.clone(), Instant::now())), pending: None });
                answer
            };
            let pending = pending.boxed().shared();
            tokio::spawn(pending.clone());
            pending
        });
        pending.clone().boxed()
    }

    /// Like [`Self::fresh`], but returns a stale answer at once while it refreshes in the background.
    pub fn recent<F>(&self, key: K, max_age: Duration, fetch: impl FnOnce() -> F) -> BoxFuture<'static, V>
    where
        F: Future<Output = V> + Send + 'static,
    {
        let last = self.last(&key);
        let fresh = self.fresh(key, max_age, fetch);
        last.map_or(fresh, |answer| std::future::ready(answer).boxed())
    }

    /// The last answer, however old.
    pub fn last_ever(&self, key: &K) -> Option<V> {
        Some(self.entries.lock().get(key)?.answer.as_ref()?.0.clone())
    }

    pub fn last(&self, key: &K) -> Option<V> {
        let entries = self.entries.lock();
        let (answer, at) = entries.get(key)?.answer.as_ref()?;
        (at.elapsed() < MAX_STALENESS).then(|| answer.clone())
    }
}
