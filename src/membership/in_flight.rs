//! Lets callers that overlap share one task. It keeps no result.

use std::collections::HashMap;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;

type Task<V> = Shared<BoxFuture<'static, V>>;

pub struct InFlight<K, V> {
    tasks: Arc<Mutex<HashMap<K, Task<V>>>>,
}

impl<K, V> Default for InFlight<K, V> {
    fn default() -> Self {
        Self { tasks: Arc::default() }
    }
}

impl<K, V> InFlight<K, V>
where
    K: Clone + Eq + Hash + Send + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// A new task starts at once, and goes on if nobody waits for it.
    pub fn join_or_start<F>(&self, key: K, start: impl FnOnce() -> F) -> Task<V>
    where
        F: Future<Output = V> + Send + 'static,
    {
        let mut tasks = self.tasks.lock();
        if let Some(task) = tasks.get(&key) {
            return task.clone();
        }
        let work = AssertUnwindSafe(start()).catch_unwind();
        let all = self.tasks.clone();
        let own_key = key.clone();
        let task = async move {
            let result = work.await;
            // After a panic too, or every later caller would get the same one.
            all.lock().remove(&own_key);
            result.unwrap_or_else(|panic| resume_unwind(panic))
        };
        let task = task.boxed().shared();
        tasks.insert(key, task.clone());
        tokio::spawn(task.clone());
        task
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn callers_share_a_task_only_while_it_runs() {
        let tasks = InFlight::default();
        drop(tasks.join_or_start("a", || async { 1 }));
        let other = tasks.join_or_start("b", || async { 2 });
        assert_eq!(tasks.join_or_start("a", || async { 3 }).await, 1);
        assert_eq!(other.await, 2);
        assert_eq!(tasks.join_or_start("a", || async { 4 }).await, 4);
    }
}
