//! Background work that the sidecar cannot do without. A panic there fails `/healthz`, so that it is restarted.

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;

#[derive(Clone, Default)]
pub struct Health(Arc<OnceLock<&'static str>>);

#[derive(Debug, thiserror::Error)]
#[error("the {0} task has panicked: read the log, and restart")]
pub struct Panicked(&'static str);

impl Health {
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let failed = self.0.clone();
        tokio::spawn(AssertUnwindSafe(task).catch_unwind().map(move |ended| ended.map_err(|_| failed.set(name))));
    }

    pub fn spawn_thread(&self, name: &'static str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let failed = self.0.clone();
        let guarded = move || panic::catch_unwind(AssertUnwindSafe(work)).map_err(|_| failed.set(name));
        std::thread::Builder::new().name(name.into()).spawn(guarded).map(drop)
    }

    pub fn check(&self) -> Result<(), Panicked> {
        self.0.get().map_or(Ok(()), |name| Err(Panicked(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_task_that_panics_fails_the_check() {
        let health = Health::default();
        health.spawn("finished", async {});
        tokio::task::yield_now().await;
        health.check().unwrap();
        health.spawn("refresh", async { panic!() });
        tokio::task::yield_now().await;
        assert!(health.check().unwrap_err().to_string().contains("refresh"));
    }
}
