//! Finds the `member` label of one connection, beside the relay.
//!
//! The name may come later than the first calls: the member list has to be read, and behind a Service
//! only a reply tells who answered.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout_at};

use super::Proxy;
use crate::membership::{Event, MemberKey, Verdicts};
use crate::net::NamedAddress;
use crate::telemetry::MemberLabel;

/// Past this, calls are counted under the address.
pub(super) const NAME_TIMEOUT: Duration = Duration::from_secs(4);
/// How long an address that is no member's own waits for a reply that names one.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(600);

pub struct Naming<'a> {
    proxy: &'a Arc<Proxy>,
    at: NamedAddress,
    pub responder: Option<MemberKey>,
    lookup: Option<BoxFuture<'static, MemberLabel>>,
}

impl<'a> Naming<'a> {
    pub fn new(proxy: &'a Arc<Proxy>, at: NamedAddress) -> Self {
        Self { proxy, at, responder: None, lookup: None }
    }

    /// The name, if it is known. If not, it is looked up for [`Self::next`].
    pub fn start(&mut self, responder: Option<MemberKey>) -> Option<MemberLabel> {
        let (membership, address) = (&self.proxy.membership, self.at.address);
        self.responder = responder;
        responder.inspect(|member| membership.send(Event::Replied { member: *member, address }));
        let snapshot = membership.snapshot();
        let name = responder.or_else(|| snapshot.member_at(address)).and_then(|member| snapshot.name_of(member));
        self.lookup = name.is_none().then(|| look_up(self.proxy.clone(), self.at.clone(), responder).boxed());
        name.map(MemberLabel::Name)
    }

    /// The label from now on: the name, or the address until there is one. Cancelling it loses nothing.
    pub async fn next(&mut self) -> MemberLabel {
        let Some(lookup) = &mut self.lookup else { return std::future::pending().await };
        let label = lookup.await;
        let (membership, at, responder) = (self.proxy.membership.clone(), self.at.clone(), self.responder);
        let later = async move { MemberLabel::Name(membership.await_name(&at, responder).await) };
        self.lookup = matches!(label, MemberLabel::Address(_)).then(|| later.boxed());
        label
    }

    /// Starts following the member's health, if it is known which member this is.
    pub fn follow(&self, label: &MemberLabel) -> Option<Verdicts> {
        let member = self.responder.or_else(|| self.proxy.membership.snapshot().member_at(self.at.address))?;
        Some(self.proxy.health.follow(member, label, &self.at))
    }

    /// The rest of the look-up, for a connection that has ended. Its member is then watched like any other.
    pub fn finish(self) -> Option<impl Future<Output = MemberLabel> + use<>> {
        let Self { proxy, at, responder, lookup } = self;
        let proxy = proxy.clone();
        lookup.map(|lookup| {
            lookup.inspect(move |label| _ = Naming { proxy: &proxy, at, responder, lookup: None }.follow(label))
        })
    }
}

async fn look_up(proxy: Arc<Proxy>, at: NamedAddress, responder: Option<MemberKey>) -> MemberLabel {
    let (membership, mut deadline) = (&proxy.membership, Instant::now() + NAME_TIMEOUT);
    let refusal = match timeout_at(deadline, membership.discover(&at, responder.is_some())).await {
        Ok(Ok(answer)) => answer.refusal.map(|refusal| refusal.to_string()),
        _ => None,
    };
    // Even if etcd refuses the sidecar's own call, the member list may still come in a reply to the app.
    if refusal.is_none() {
        deadline = deadline.min(Instant::now() + REPLY_TIMEOUT);
    }
    if let Ok(name) = timeout_at(deadline, membership.await_name(&at, responder)).await {
        return MemberLabel::Name(name);
    }
    if let Some(error) = refusal.filter(|_| proxy.telemetry.may_log("member_list", "", LOG_INTERVAL).is_some()) {
        tracing::warn!(address = %at.address, error, "cannot read the member list, so members are labelled by address until the app reads it");
    }
    MemberLabel::Address(at.address.to_string())
}
