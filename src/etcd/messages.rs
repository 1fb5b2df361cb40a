//! The messages of the sidecar's own calls, with only the fields that it reads. None of them writes.

use bytes::Bytes;
use prost::Message;

use super::{MemberId, Method, Responder};

/// A request, with its method and the type of its reply.
pub trait Request: Message {
    const METHOD: Method;
    type Reply: Message + Default;
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct ResponseHeader {
    #[prost(uint64, tag = "1")]
    pub cluster_id: u64,
    #[prost(uint64, tag = "2")]
    pub member_id: u64,
    #[prost(int64, tag = "3")]
    pub revision: i64,
    #[prost(uint64, tag = "4")]
    pub raft_term: u64,
}

impl ResponseHeader {
    pub fn responder(self) -> Option<Responder> {
        Responder::new(self.cluster_id, self.member_id)
    }
}

#[derive(Clone, Message)]
pub struct Member {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, repeated, tag = "3")]
    pub peer_urls: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    pub client_urls: Vec<String>,
    #[prost(bool, tag = "5")]
    pub is_learner: bool,
}

impl From<Member> for super::Member {
    fn from(Member { id, name, peer_urls, client_urls, is_learner }: Member) -> Self {
        Self { id: MemberId(id), name, peer_urls, client_urls, is_learner }
    }
}

#[derive(Clone, Message)]
pub struct MemberListRequest {}

#[derive(Clone, Message)]
pub struct MemberListReply {
    #[prost(message, required, tag = "1")]
    pub header: ResponseHeader,
    #[prost(message, repeated, tag = "2")]
    pub members: Vec<Member>,
}

impl Request for MemberListRequest {
    const METHOD: Method = Method::MemberList;
    type Reply = MemberListReply;
}

#[derive(Clone, Message)]
pub struct StatusRequest {}

#[derive(Clone, Message)]
pub struct StatusReply {
    #[prost(message, required, tag = "1")]
    pub header: ResponseHeader,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(int64, tag = "3")]
    pub db_size: i64,
    /// 0 if there is none.
    #[prost(uint64, tag = "4")]
    pub leader: u64,
    /// Alarms, and the lack of a leader.
    #[prost(string, repeated, tag = "8")]
    pub errors: Vec<String>,
    #[prost(bool, tag = "10")]
    pub is_learner: bool,
    /// From etcd 3.6.
    #[prost(int64, tag = "12")]
    pub db_quota: i64,
}

/// With no action, it only lists them.
#[derive(Clone, Message)]
pub struct AlarmRequest {}

#[derive(Clone, Message)]
pub struct Alarm {
    #[prost(int32, tag = "2")]
    pub kind: i32,
}

impl Alarm {
    pub fn name(&self) -> &'static str {
        match self.kind {
            1 => "NOSPACE",
            2 => "CORRUPT",
            _ => "of an unknown kind",
        }
    }
}

#[derive(Clone, Message)]
pub struct AlarmReply {
    #[prost(message, repeated, tag = "2")]
    pub alarms: Vec<Alarm>,
}

impl Request for AlarmRequest {
    const METHOD: Method = Method::Alarm;
    type Reply = AlarmReply;
}

impl Request for StatusRequest {
    const METHOD: Method = Method::Status;
    type Reply = StatusReply;
}

#[derive(Clone, Message)]
pub struct RangeRequest {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub range_end: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub limit: i64,
    /// 0 for the newest.
    #[prost(int64, tag = "4")]
    pub revision: i64,
    #[prost(bool, tag = "7")]
    pub serializable: bool,
    #[prost(bool, tag = "8")]
    pub keys_only: bool,
    #[prost(bool, tag = "9")]
    pub count_only: bool,
}

#[derive(Clone, Message)]
pub struct KeyValue {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(int64, tag = "2")]
    pub create_revision: i64,
    #[prost(int64, tag = "3")]
    pub mod_revision: i64,
    #[prost(bytes = "bytes", tag = "5")]
    pub value: Bytes,
}

#[derive(Clone, Message)]
pub struct RangeReply {
    #[prost(message, required, tag = "1")]
    pub header: ResponseHeader,
    #[prost(message, repeated, tag = "2")]
    pub kvs: Vec<KeyValue>,
    #[prost(bool, tag = "3")]
    pub more: bool,
    #[prost(int64, tag = "4")]
    pub count: i64,
}

impl RangeRequest {
    /// Asks one member how many keys there are, so that no key or value comes back.
    pub fn count(key: Vec<u8>, range_end: Vec<u8>) -> Self {
        Self { key, range_end, serializable: true, count_only: true, ..Self::default() }
    }
}

impl Request for RangeRequest {
    const METHOD: Method = Method::Range;
    type Reply = RangeReply;
}

#[derive(Clone, Message)]
pub struct WatchRequest {
    #[prost(message, required, tag = "1")]
    pub create: WatchCreateRequest,
}

#[derive(Clone, Message)]
pub struct WatchCreateRequest {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub range_end: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub start_revision: i64,
    #[prost(bool, tag = "6")]
    pub prev_kv: bool,
    #[prost(bool, tag = "8")]
    pub fragment: bool,
}

#[derive(Clone, Message)]
pub struct WatchEvent {
    /// An enum of two values, of which the first is a put.
    #[prost(bool, tag = "1")]
    pub is_delete: bool,
    #[prost(message, required, tag = "2")]
    pub kv: KeyValue,
    #[prost(message, optional, tag = "3")]
    pub prev_kv: Option<KeyValue>,
}

#[derive(Clone, Message)]
pub struct WatchReply {
    #[prost(message, required, tag = "1")]
    pub header: ResponseHeader,
    #[prost(bool, tag = "4")]
    pub canceled: bool,
    #[prost(int64, tag = "5")]
    pub compact_revision: i64,
    #[prost(string, tag = "6")]
    pub cancel_reason: String,
    #[prost(bool, tag = "7")]
    pub fragment: bool,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<WatchEvent>,
}

impl Request for WatchRequest {
    const METHOD: Method = Method::Watch;
    type Reply = WatchReply;
}

/// This and its reply are not `Debug`, since they hold secrets.
#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct AuthenticateRequest {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub password: String,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct AuthenticateReply {
    #[prost(string, tag = "2")]
    pub token: String,
}

impl Request for AuthenticateRequest {
    const METHOD: Method = Method::Authenticate;
    type Reply = AuthenticateReply;
}
