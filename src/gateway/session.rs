//! Answers the requests of one app connection, whichever HTTP version carries them.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::BytesMut;
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{Request, Version};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as _, Frame};
use parking_lot::Mutex;

use super::body::{Abort, Body};
use super::call::Backend;
use super::events::Events;
use super::forward::Forwarder;
use super::reply::{self, Reply};
use super::review::Review;
use super::websocket::{self, Upgraded};
use super::{JsonCheck, Question, json, other_paths, v2};
use crate::client::CallError;
use crate::config::{RunSettings, Translate};
use crate::etcd::{Api, ListFormat, Operation};
use crate::guard::AppJudge;
use crate::protocol::list_body::{Encoding, ListBody, MAX_LIST, TOO_LARGE};
use crate::protocol::{self, Notice, OpenCall, Side};
use crate::relay::CloseReason;
use crate::tls::Fault;

pub struct Session<'a> {
    pub settings: &'a RunSettings,
    pub json_check: &'a JsonCheck,
    pub backend: Backend,
    pub forwarder: Forwarder,
    pub events: Events,
    /// Set with a policy or an access log.
    pub judge: Option<Arc<AppJudge>>,
    pub v2: v2::Session,
    /// Set once a request has been answered with a switch to a WebSocket.
    pub websocket: Mutex<Option<Box<Upgraded>>>,
    /// Set once the app is to make its later calls on a new connection.
    pub is_retired: AtomicBool,
}

enum FrontEnd {
    Json(json::Route),
    V2(v2::Route),
}

impl Session<'_> {
    pub async fn answer(&self, request: Request<Body>) -> Result<Reply, Abort> {
        let (verb, headers) = (request.method().as_str().as_bytes(), request.headers());
        let target = request.uri().path_and_query().map_or("", |target| target.as_str()).as_bytes();
        let is_grpc = request.version() == Version::HTTP_2
            && headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
        let operation = Operation::of(verb, target, is_grpc);
        let translates = self.translates(operation.api()).await;
        if let Some((reply, upgraded)) = json_route(operation, &request)
            .filter(|_| translates)
            .and_then(|route| websocket::accept(&request, route.streams_requests()))
        {
            *self.websocket.lock() = Some(upgraded.into());
            return Ok(reply);
        }
        let front_end = front_end(operation, &request, translates);
        let open = self.events.start(|report| {
            let mut call = match front_end {
                Some(FrontEnd::Json(_) | FrontEnd::V2(_)) => OpenCall::translated(operation, target, report),
                _ => {
                    let mut call = OpenCall::new(operation, target, report);
                    call.timeout =
                        headers.get("grpc-timeout").and_then(|value| protocol::grpc::timeout(value.as_bytes()));
                    call
                }
            };
            call.access = self.judge.is_some().then(Box::default);
            call
        });
        let is_view = matches!(front_end, Some(FrontEnd::V2(_)));
        let (request, backend) = (request.map(|body| open.call.watch_request(body)), &self.backend);
        let reply = {
            // It ends with the reply's head, so an app that reads slowly keeps no place under the policy's limits.
            let review = self.judge.clone().map(|judge| Review::new(judge, operation, open.call.clone()));
            match (front_end, review.as_ref()) {
                (Some(FrontEnd::Json(route)), review) => {
                    route.answer(request, backend, open.call.clone(), review).await
                }
                (Some(FrontEnd::V2(route)), review) => {
                    Box::pin(route.answer(request, backend, &self.v2, (&open.call, review))).await
                }
                (None, Some(review)) => Box::pin(other_paths::forward(request, operation, self, review)).await,
                (None, None) => Box::pin(self.forwarder.forward(request, backend)).await,
            }
        };
        let reply = reply.inspect_err(|abort| open.abort(abort))?;
        let reply = open.watch_reply(reply);
        match operation.list_format() {
            Some(format)
                if !self.settings.no_rewrite && reply.status().is_success() && !reply.body().is_end_stream() =>
            {
                Box::pin(self.rewrite_members(format, is_view, reply)).await
            }
            _ => Ok(reply),
        }
    }

    /// Why the connection ends, now that the member has failed. `abort` is the call that showed it, if one did.
    pub fn member_failure(&self, abort: Option<&Abort>) -> CloseReason {
        if let Some(Abort::Member(CallError::Unreachable(failure))) = abort {
            return CloseReason::Unreachable(failure.clone().into());
        }
        let channel = &self.backend.channel;
        match (channel.tls_failure(), channel.io_error().unwrap_or(ErrorKind::ConnectionReset)) {
            (Some(failure), _) => CloseReason::Unreachable(failure.into()),
            (None, kind) => CloseReason::Failed(Side::Member, Fault::Io(kind.into())),
        }
    }

    async fn translates(&self, api: Api) -> bool {
        match api {
            // A JSON call can be denied only if the sidecar itself makes it.
            Api::Json if self.settings.translates(Translate::Json) || self.judge.is_some() => true,
            Api::Json if self.settings.translates(Translate::Auto) => {
                Box::pin(self.json_check.answer(Question::RefusesJson, &self.forwarder.dialer)).await
            }
            Api::V2 => self.settings.translates(Translate::V2),
            Api::Json | Api::Grpc | Api::Http => false,
        }
    }

    /// A list that cannot be read passes unchanged, with a finding.
    async fn rewrite_members(&self, format: ListFormat, is_view: bool, reply: Reply) -> Result<Reply, Abort> {
        let (mut head, mut body) = reply.into_parts();
        let (mut data, mut trailers) = (BytesMut::new(), None);
        while let Some(frame) = body.frame().await.transpose()? {
            match frame.into_data() {
                Ok(piece) => data.extend_from_slice(&piece),
                Err(frame) => trailers = Some(frame),
            }
            if data.len() > MAX_LIST {
                self.events.notice(Notice::ListUnchanged(TOO_LARGE));
                let frames = stream::iter([Ok(Frame::data(data.freeze()))]).chain(BodyStream::new(body));
                return Ok(Reply::from_parts(head, StreamBody::new(frames).boxed_unsync()));
            }
        }
        // This ends the call, so that its duration leaves out the wait for the URLs.
        drop(body);
        let encoding = head.headers.get("grpc-encoding").or(head.headers.get(CONTENT_ENCODING));
        let encoding = Encoding::named(encoding.map_or(&[], |name| name.as_bytes()));
        let mut data = data.freeze();
        match ListBody::parse(format, encoding, &data) {
            Ok((list, mut members)) => {
                // The v2 view leaves learners out.
                members.is_complete &= !is_view;
                if let Some(urls) = self.events.urls_for(members).await {
                    data = list.rewritten(&urls).into();
                    head.headers.remove(CONTENT_LENGTH);
                }
            }
            // A gRPC call that failed has only trailers.
            Err(_) if data.is_empty() => {}
            Err(problem) => self.events.notice(Notice::ListUnchanged(problem)),
        }
        let body = match trailers {
            Some(trailers) => StreamBody::new(stream::iter([Ok(Frame::data(data)), Ok(trailers)])).boxed_unsync(),
            None => reply::full(data),
        };
        Ok(Reply::from_parts(head, body))
    }
}

fn json_route(operation: Operation, request: &Request<Body>) -> Option<json::Route> {
    let Operation::Json(Some(method)) = operation else { return None };
    json::Route::of(method, request.uri().path())
}

/// `None` for a request that is forwarded.
fn front_end(operation: Operation, request: &Request<Body>, translates: bool) -> Option<FrontEnd> {
    let is_post = request.method() == http::Method::POST;
    match operation {
        Operation::Json(_) if translates && is_post => json_route(operation, request).map(FrontEnd::Json),
        Operation::V2 { verb, .. } if translates && verb != "OPTIONS" => {
            v2::Route::of(request.uri().path()).map(FrontEnd::V2)
        }
        _ => None,
    }
}
