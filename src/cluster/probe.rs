//! Asks a server who it is and whether it can serve. It needs no credentials, and only reads.

use std::sync::Arc;

use super::keys::{ClusterKey, MemberKey};
use super::registry::{Registry, Sighting};
use crate::client::{CallError, Channel, Leader, Verified};
use crate::etcd::Member;
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::{MemberListRequest, StatusRequest, WatchCreateRequest, WatchRequest};
use crate::protocol::Code;

/// It need not exist.
pub const WATCHED_KEY: &[u8] = b"/etcd-sidecar";

pub type Probe = Result<Answer, CallError>;

#[derive(Clone)]
pub struct Answer {
    /// `None` for a server that has no ids, such as kine or etcd's grpc-proxy.
    pub responder: Option<MemberKey>,
    pub state: State,
    pub server: Arc<Verified>,
    /// An error is the server's reason for keeping it back.
    pub list: Result<Arc<[Member]>, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It votes, and has a leader.
    Serving,
    NoLeader,
    Learner,
}

impl Answer {
    pub fn cluster(&self) -> ClusterKey {
        self.responder.map_or(ClusterKey::NONE, |responder| responder.cluster)
    }
}

pub async fn ask(channel: &Channel, registry: &Registry) -> Probe {
    let mut listed = channel.call(&MemberListRequest::default(), Leader::Required).await;
    // etcd checks these two before it checks the user.
    let state = match listed.as_ref().err().and_then(CallError::etcd_error) {
        Some(EtcdError::NoLeader) => State::NoLeader,
        Some(EtcdError::Learner) => State::Learner,
        _ => State::Serving,
    };
    if state == State::NoLeader {
        listed = channel.call(&MemberListRequest::default(), Leader::Optional).await;
    }
    let (header, list): (_, Result<Arc<[Member]>, _>) = match listed {
        Ok(reply) => (reply.header, Ok(reply.members.into_iter().map(Member::from).collect())),
        Err(CallError::Status { message, .. }) if state == State::Learner => {
            (channel.call(&StatusRequest {}, Leader::Optional).await?.header, Err(message))
        }
        // Even a watch that is refused gets a header.
        Err(CallError::Status { code, message }) if code != Code::UNIMPLEMENTED => {
            let watch = WatchRequest::create(WatchCreateRequest { key: WATCHED_KEY.into(), ..Default::default() });
            (channel.call(&watch, Leader::Optional).await?.header, Err(message))
        }
        Err(error) => return Err(error),
    };
    let (address, certificate) = (channel.address, channel.server.certificate());
    let server = Sighting { address, certificate, list: list.as_deref().unwrap_or_default() };
    let responder = header.responder().map(|ids| registry.identify(ids, &server));
    Ok(Answer { responder, state, list, server: channel.server.clone() })
}
