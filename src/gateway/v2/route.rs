//! The v2 paths that the view serves.

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use http::header::AUTHORIZATION;
use http::{HeaderMap, Method, Request};
use http_body_util::BodyExt;

use super::answer::{Error, ErrorCode};
use super::login::Login;
use super::query::Query;
use super::wait::Waiter;
use super::{members, read};
use crate::client::CallError;
use crate::etcd::errors::EtcdError;
use crate::gateway::body::{Abort, Body};
use crate::gateway::call::Backend;
use crate::gateway::events::CallEvents;
use crate::gateway::reply::{Reply, streamed};
use crate::gateway::review::Review;

/// What one connection keeps between its requests.
#[derive(Default)]
pub struct Session {
    login: Login,
    waiter: Waiter,
}

/// Where one request is reported, and what judges it.
type Call<'a> = (&'a CallEvents, Option<&'a Review>);

#[derive(Clone, Copy)]
pub enum Route {
    Keys,
    Members,
    Leader,
    Machines,
    OwnStats,
}

impl Route {
    pub fn of(path: &str) -> Option<Self> {
        let rest = path.strip_prefix("/v2/")?;
        match rest.split_once('/').unwrap_or((rest, "")) {
            ("keys", _) => Some(Self::Keys),
            ("members", "") => Some(Self::Members),
            ("members", "leader") => Some(Self::Leader),
            ("machines", "") => Some(Self::Machines),
            ("stats", "self") => Some(Self::OwnStats),
            _ => None,
        }
    }

    pub async fn answer(
        self,
        request: Request<Body>,
        backend: &Backend,
        session: &Session,
        call: Call<'_>,
    ) -> Result<Reply, Abort> {
        Ok(self.try_answer(request, backend, session, call).await.or_else(Error::reply)?)
    }

    async fn try_answer(
        self,
        request: Request<Body>,
        backend: &Backend,
        session: &Session,
        (events, review): Call<'_>,
    ) -> Result<Reply, Error> {
        let (head, mut body) = request.into_parts();
        // hyper closes a connection whose request body is left unread.
        while let Some(Ok(_)) = body.frame().await {}
        if !matches!(head.method, Method::GET | Method::HEAD) {
            return Err(ErrorCode::ReadOnly.because(format!("{} {}", head.method, head.uri.path())));
        }
        let mut query = if matches!(self, Self::Keys) { Query::parse(&head.uri)? } else { Query::default() };
        let revoked = match review.filter(|_| matches!(self, Self::Keys)) {
            Some(review) => judge(&mut query, review).await?,
            None => None,
        };
        let as_user = async || {
            let backend = session.login.backend(head.headers.get(AUTHORIZATION), backend).await?;
            self.read(query.clone(), &backend, &session.waiter, (events, review)).await
        };
        let reply = match as_user().await {
            // A v2 client sends its password every time, and knows nothing of tokens that expire.
            Err(Error::Call(error)) if error.etcd_error() == Some(EtcdError::InvalidAuthToken) => {
                session.login.forget();
                as_user().await
            }
            answer => answer,
        }?;
        // The client asks again after an empty body, and is then denied.
        Ok(match revoked {
            Some(revoked) => reply.map(|body| streamed(body.into_data_stream().take_until(revoked))),
            None => reply,
        })
    }

    async fn read(
        self,
        query: Query,
        backend: &Backend,
        waiter: &Waiter,
        (events, review): Call<'_>,
    ) -> Result<Reply, Error> {
        match self {
            Self::Keys if query.wait => waiter.wait(query, backend, events).await,
            Self::Keys => read::read(&query, backend, events, review).await,
            Self::Members => members::list(backend).await,
            Self::Leader => members::leader(backend).await,
            Self::Machines => members::machines(backend).await,
            Self::OwnStats => members::own_stats(backend).await,
        }
    }
}

/// Narrows the query to the widest extent that the policy allows. For a wait, the result resolves once a later policy
/// denies it.
async fn judge(query: &mut Query, review: &Review) -> Result<Option<BoxFuture<'static, ()>>, CallError> {
    let extent =
        query.extents().iter().copied().find(|extent| review.allows(&query.needs(*extent))).unwrap_or(query.extent);
    let needs = query.needs(extent);
    query.allowed = extent;
    if review.is_enforcing() {
        query.extent = extent;
    }
    if !query.wait {
        return review.judge_and_wait(needs, 0, &mut HeaderMap::new()).await.map(|()| None);
    }
    let (slot, revoked) = (review.judge_watch(needs)?, review.revoked(query.needs(query.extent)));
    Ok(Some(revoked.map(move |_| drop(slot)).boxed()))
}
