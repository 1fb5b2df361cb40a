//! The v2 paths that the view serves.

use http::header::AUTHORIZATION;
use http::{Method, Request, Uri};
use http_body_util::BodyExt;

use super::answer::{Error, ErrorCode};
use super::login::Login;
use super::query::Query;
use super::wait::Waiter;
use super::{members, read};
use crate::etcd::errors::EtcdError;
use crate::gateway::body::{Abort, Body};
use crate::gateway::call::Backend;
use crate::gateway::events::CallEvents;
use crate::gateway::reply::Reply;

/// What one connection keeps between its requests.
#[derive(Default)]
pub struct Session {
    login: Login,
    waiter: Waiter,
}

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
        events: &CallEvents,
    ) -> Result<Reply, Abort> {
        Ok(self.try_answer(request, backend, session, events).await.or_else(Error::reply)?)
    }

    async fn try_answer(
        self,
        request: Request<Body>,
        backend: &Backend,
        session: &Session,
        events: &CallEvents,
    ) -> Result<Reply, Error> {
        let (head, mut body) = request.into_parts();
        // hyper closes a connection whose request body is left unread.
        while let Some(Ok(_)) = body.frame().await {}
        if !matches!(head.method, Method::GET | Method::HEAD) {
            return Err(ErrorCode::ReadOnly.because(format!("{} {}", head.method, head.uri.path())));
        }
        let as_user = async || {
            let backend = session.login.backend(head.headers.get(AUTHORIZATION), backend).await?;
            self.read(&head.uri, &backend, &session.waiter, events).await
        };
        match as_user().await {
            // A v2 client sends its password every time, and knows nothing of tokens that expire.
            Err(Error::Call(error)) if error.etcd_error() == Some(EtcdError::InvalidAuthToken) => {
                session.login.forget();
                as_user().await
            }
            answer => answer,
        }
    }

    async fn read(self, uri: &Uri, backend: &Backend, waiter: &Waiter, events: &CallEvents) -> Result<Reply, Error> {
        match self {
            Self::Keys => match Query::parse(uri)? {
                query if query.wait => waiter.wait(query, backend, events).await,
                query => read::read(&query, backend, events).await,
            },
            Self::Members => members::list(backend).await,
            Self::Leader => members::leader(backend).await,
            Self::Machines => members::machines(backend).await,
            Self::OwnStats => members::own_stats(backend).await,
        }
    }
}
