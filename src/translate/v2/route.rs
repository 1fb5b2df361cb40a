//! The v2 paths that the view serves.

use http::{Method, Request};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::answer::{Error, ErrorCode};
use super::query::Query;
use super::wait::Waiter;
use super::{members, read};
use crate::cluster::{CallError, Channel};
use crate::translate::reply::Reply;

#[derive(Clone, Copy)]
pub enum Route {
    Keys,
    Members,
    Leader,
    Machines,
}

impl Route {
    pub fn of(path: &str) -> Option<Self> {
        let rest = path.strip_prefix("/v2/")?;
        match rest.split_once('/').unwrap_or((rest, "")) {
            ("keys", _) => Some(Self::Keys),
            ("members", "") => Some(Self::Members),
            ("members", "leader") => Some(Self::Leader),
            ("machines", "") => Some(Self::Machines),
            _ => None,
        }
    }

    pub async fn answer(
        self,
        request: Request<Incoming>,
        channel: &Channel,
        waiter: &Waiter,
    ) -> Result<Reply, CallError> {
        self.try_answer(request, channel, waiter).await.or_else(Error::reply)
    }

    async fn try_answer(self, request: Request<Incoming>, channel: &Channel, waiter: &Waiter) -> Result<Reply, Error> {
        let (head, mut body) = request.into_parts();
        // Left unread, it would end the connection.
        while let Some(Ok(_)) = body.frame().await {}
        if !matches!(head.method, Method::GET | Method::HEAD) {
            return Err(ErrorCode::ReadOnly.because(format!("{} {}", head.method, head.uri.path())));
        }
        match self {
            Self::Keys => match Query::parse(&head.uri)? {
                query if query.wait => waiter.wait(query, channel).await,
                query => read::read(&query, channel).await,
            },
            Self::Members => members::list(channel).await,
            Self::Leader => members::leader(channel).await,
            Self::Machines => members::machines(channel).await,
        }
    }
}
