//! etcd's messages, generated from `api.proto`, and the calls that the sidecar itself makes with them.

use std::sync::LazyLock;

pub use generated::*;
use prost::Message;
use prost_reflect::DescriptorPool;

use super::{MemberId, Method, Responder};

#[allow(dead_code, clippy::all, reason = "generated code")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/api.rs"));
}

/// The same messages, for code that reads them by reflection.
pub(super) static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let compiled = include_bytes!(concat!(env!("OUT_DIR"), "/api.bin"));
    DescriptorPool::decode(&compiled[..]).expect("build.rs has checked api.proto")
});

/// A request, with its method and the type of its reply.
pub trait Request: Message {
    const METHOD: Method;
    type Reply: Message + Default;
}

macro_rules! requests {
    ($($method:ident($request:ty) -> $reply:ty;)*) => {$(
        impl Request for $request {
            const METHOD: Method = Method::$method;
            type Reply = $reply;
        }
    )*};
}

requests! {
    Authenticate(AuthenticateRequest) -> AuthenticateReply;
    MemberList(MemberListRequest) -> MemberListReply;
    Range(RangeRequest) -> RangeReply;
    Status(StatusRequest) -> StatusReply;
    Watch(WatchRequest) -> WatchReply;
}

impl ResponseHeader {
    pub fn responder(self) -> Option<Responder> {
        Responder::new(self.cluster_id, self.member_id)
    }
}

impl From<Member> for super::Member {
    fn from(Member { id, name, peer_urls, client_urls, is_learner }: Member) -> Self {
        Self { id: MemberId(id), name, peer_urls, client_urls, is_learner }
    }
}

impl RangeRequest {
    /// Asks one member how many keys there are, so that no key or value comes back.
    pub fn count(key: Vec<u8>, range_end: Vec<u8>) -> Self {
        Self { key, range_end, serializable: true, count_only: true, ..Self::default() }
    }
}

impl WatchRequest {
    pub fn create(watch: WatchCreateRequest) -> Self {
        Self { request: Some(watch_request::Request::CreateRequest(watch)) }
    }
}

impl WatchEvent {
    pub fn is_delete(&self) -> bool {
        self.r#type() == watch_event::Type::Delete
    }
}
