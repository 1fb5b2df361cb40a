//! The requests in a JSON body.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::sync::Semaphore;

use crate::etcd::Method;
use crate::etcd::json::{BadRequest, MAX_REQUEST, Objects, Signature};
use crate::gateway::body::{Abort, Body};
use crate::gateway::call::Message;
use crate::gateway::events::CallEvents;
use crate::gateway::memory::Memory;
use crate::gateway::reply::convert;
use crate::protocol::Side;

pub struct JsonRequests {
    signature: &'static Signature,
    body: Body,
    objects: Objects,
    memory: Arc<Memory>,
    events: CallEvents,
}

/// Gets a permit for each renewal of a lease that is answered.
pub type Renewals = Arc<Semaphore>;

impl JsonRequests {
    pub fn new(signature: &'static Signature, body: Body, memory: Arc<Memory>, events: CallEvents) -> Self {
        Self { signature, body, objects: Objects::default(), memory, events }
    }

    pub async fn next(&mut self) -> Result<Option<Message>, Abort> {
        let mut charge = self.memory.for_call();
        loop {
            if let Some(object) = self.objects.next()? {
                self.memory.grow(&mut charge, object.cost).await;
                let signature = self.signature;
                let message = convert(object.json.len(), move || signature.request(&object.json)).await??;
                self.events.message(Side::App, &message);
                charge.shrink_to(message.len());
                return Ok(Some(Message { bytes: message.into(), charge: Some(charge) }));
            }
            self.memory.grow(&mut charge, self.objects.buffered()).await;
            let Some(data) = self.read().await? else { return Ok(self.objects.finish().map(|()| None)?) };
            self.objects.push(&data);
        }
    }

    /// As in etcd's gateway, an empty body is an empty request, and what follows the first is ignored.
    pub async fn only(&mut self) -> Result<Message, Abort> {
        if self.body.size_hint().lower() > MAX_REQUEST as u64 {
            return Err(BadRequest::too_long().into());
        }
        let request = self.next().await;
        // A call whose body is cut short must not be made, and a body that is left unread ends the connection.
        while self.read().await?.is_some() {}
        Ok(request?.unwrap_or(Vec::new().into()))
    }

    /// A stream's further requests. A JSON client cannot help ending its body, but etcd's grpc-proxy ends a call as soon
    /// as its requests end. So a watch's never do, and a keep-alive's end only once all have been answered.
    pub fn rest(
        self,
        method: Method,
        has_first: bool,
    ) -> (BoxStream<'static, Result<Message, Abort>>, Option<Renewals>) {
        let renewals = (method == Method::LeaseKeepAlive).then(|| Arc::new(Semaphore::new(0)));
        let state = (self, u32::from(has_first), renewals.clone());
        let rest = stream::try_unfold(state, async |(mut requests, sent, renewals)| {
            match (Box::pin(requests.next()).await?, &renewals) {
                (Some(message), _) => return Ok(Some((message, (requests, sent.wrapping_add(1), renewals)))),
                (None, Some(answered)) => drop(answered.acquire_many(sent).await),
                (None, None) => {
                    drop(requests);
                    std::future::pending().await
                }
            }
            Ok(None)
        });
        (rest.boxed(), renewals)
    }

    async fn read(&mut self) -> Result<Option<Bytes>, Abort> {
        Ok(self.body.frame().await.transpose()?.map(|frame| frame.into_data().unwrap_or_default()))
    }
}
