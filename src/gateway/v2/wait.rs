//! Answers `?wait=true`.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderValue, StatusCode};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::answer::{Error, with_index};
use super::index::Index;
use super::query::Query;
use super::watch::Watch;
use crate::client::{CallError, WINDOW};
use crate::gateway::body::Abort;
use crate::gateway::budget::Charge;
use crate::gateway::call::Backend;
use crate::gateway::events::CallEvents;
use crate::gateway::reply::{self, Reply};

/// How long the head of a wait from the past is held for its change. etcd looks at such watches every 100 ms.
const CATCH_UP: Duration = Duration::from_millis(150);
/// How long a watch with untold changes waits for the client to ask for them.
const KEEP: Duration = Duration::from_secs(2);

/// A watch normally ends with its answer. One that has more changes to tell is kept for the connection's next wait,
/// since a new watch would fetch all of them again for each one.
#[derive(Clone, Default)]
pub struct Waiter(Arc<Mutex<Option<Kept>>>);

struct Kept {
    watch: Watch,
    /// The token that created the watch. A request with another token must not reuse it.
    token: Option<HeaderValue>,
    /// For what the member sends meanwhile.
    _charge: Charge,
    _expiry: AbortOnDropHandle<()>,
}

impl Waiter {
    pub async fn wait(&self, query: Query, backend: &Backend, events: &CallEvents) -> Result<Reply, Error> {
        let kept =
            self.0.lock().take().filter(|kept| kept.watch.query == query && kept.token.as_ref() == backend.token());
        let mut watch = match kept.map(|kept| kept.watch) {
            Some(watch) => watch,
            None => Watch::create(query, backend).await?,
        };
        events.header(watch.header);
        // Some clients go on from the index in the head, so it must not be past a change that they have not been told of.
        let (index, first) = match watch.is_behind() {
            false => (Index::end_of(watch.header.revision), None),
            true => match Self::catch_up(&mut watch, backend).await? {
                Some((index, line)) => (index, Some(line)),
                None => (watch.query.wait_index.previous(), None),
            },
        };
        let header = watch.header;
        let body = match first {
            Some(line) if !watch.query.stream => {
                self.keep(watch, backend);
                reply::full(line)
            }
            first => reply::streamed(stream::try_unfold(
                (first, Some((self.clone(), watch, backend.clone()))),
                Self::next_line,
            )),
        };
        Ok(with_index(reply::with_body(StatusCode::OK, "application/json", body), header, index))
    }

    /// The first change, if it has happened already. A compacted index must be known before the head is sent.
    async fn catch_up(watch: &mut Watch, backend: &Backend) -> Result<Option<(Index, Bytes)>, Error> {
        match timeout(CATCH_UP, watch.next()).await {
            Ok(change) => change.map(Some),
            Err(_) if watch.has_more() || watch.is_compacted(backend).await => watch.next().await.map(Some),
            Err(_) => Ok(None),
        }
    }

    async fn next_line((first, waiting): Body) -> Result<Option<(Bytes, Body)>, Abort> {
        let Some((waiter, mut watch, backend)) = waiting else { return Ok(None) };
        let line = match first {
            Some(line) => line,
            None => match watch.next().await {
                Ok((_, line)) => line,
                Err(Error::Call(error @ (CallError::Unreachable(_) | CallError::Broken(_)))) => {
                    return Err(error.into());
                }
                // The status has been sent. As in v2, an empty body has the client ask again.
                Err(_) => return Ok(None),
            },
        };
        if watch.query.stream {
            return Ok(Some((line, (None, Some((waiter, watch, backend))))));
        }
        waiter.keep(watch, &backend);
        Ok(Some((line, (None, None))))
    }

    fn keep(&self, watch: Watch, backend: &Backend) {
        let mut charge = backend.memory.for_stream();
        if watch.has_more() && charge.try_grow_to(WINDOW as usize) {
            let kept = Arc::downgrade(&self.0);
            let expiry = tokio::spawn(async move {
                sleep(KEEP).await;
                drop(kept.upgrade().and_then(|kept| kept.lock().take()));
            });
            let (token, _expiry) = (backend.token().cloned(), AbortOnDropHandle::new(expiry));
            *self.0.lock() = Some(Kept { watch, token, _charge: charge, _expiry });
        }
    }
}

/// What is left of a reply's body: a line that is ready, and the watch unless the wait is over.
type Body = (Option<Bytes>, Option<(Waiter, Watch, Backend)>);
