//! Remembers slow answers, and asks each question only once at a time.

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
/// An older answer is not even a stand-in.
const MAX_STALENESS: Duration = Duration::from_secs(300);

pub struct Cache<K, V> {
    entries: Arc<Mutex<HashMap<K, Entry<V>>>>,
}

struct Entry<V> {
    answer: Option<(V, Instant)>,
    asking: Option<Shared<BoxFuture<'static, V>>>,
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
    /// An answer no older than `max_age`. The asking starts at once, and goes on if nobody waits.
    pub fn fresh<F>(&self, key: K, max_age: Duration, ask: impl FnOnce() -> F) -> BoxFuture<'static, V>
    where
        F: Future<Output = V> + Send + 'static,
    {
        let mut entries = self.entries.lock();
        if entries.len() >= CAPACITY && !entries.contains_key(&key) {
            let idle = entries.iter().filter(|(_, entry)| entry.asking.is_none());
            let oldest = idle.min_by_key(|(_, entry)| entry.answer.as_ref().map(|(_, at)| *at));
            if let Some(oldest) = oldest.map(|(key, _)| key.clone()) {
                entries.remove(&oldest);
            }
        }
        let entry = entries.entry(key.clone()).or_insert(Entry { answer: None, asking: None });
        if let Some((answer, _)) = entry.answer.as_ref().filter(|(_, at)| at.elapsed() < max_age) {
            return std::future::ready(answer.clone()).boxed();
        }
        let asking = entry.asking.get_or_insert_with(|| {
            let (entries, question) = (self.entries.clone(), ask());
            let asking = async move {
                let answer = AssertUnwindSafe(question).catch_unwind().await.unwrap_or_else(|panic| {
                    // Or every later caller would share the panic.
                    entries.lock().remove(&key);
                    std::panic::resume_unwind(panic)
                });
                entries.lock().insert(key, Entry { answer: Some((answer.clone(), Instant::now())), asking: None });
                answer
            };
            let asking = asking.boxed().shared();
            tokio::spawn(asking.clone());
            asking
        });
        asking.clone().boxed()
    }

    /// Like [`Self::fresh`], but the last answer stands in while a new one is fetched.
    pub fn recent<F>(&self, key: K, max_age: Duration, ask: impl FnOnce() -> F) -> BoxFuture<'static, V>
    where
        F: Future<Output = V> + Send + 'static,
    {
        let last = self.last(&key);
        let fresh = self.fresh(key, max_age, ask);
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
