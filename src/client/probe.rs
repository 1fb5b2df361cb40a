//! Asks a server who it is and whether it can serve. It needs no credentials, and only reads.

use super::{CallError, Channel, Leader};
use crate::etcd::errors::EtcdError;
use crate::etcd::messages::{MemberListRequest, StatusRequest, WatchCreateRequest, WatchRequest};
use crate::etcd::{Member, Responder};
use crate::protocol::Code;

/// The key of the watch that is opened only for its reply header. It need not exist.
pub const WATCHED_KEY: &[u8] = b"/etcd-sidecar";

pub struct Report {
    /// `None` for a server that has no ids, such as kine or etcd's grpc-proxy, and for a learner that does not give them.
    pub ids: Option<Responder>,
    pub state: State,
    /// An error if the server refused to give the list.
    pub list: Result<Vec<Member>, CallError>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It votes, and has a leader.
    Serving,
    NoLeader,
    Learner,
}

pub async fn ask(channel: &Channel) -> Result<Report, CallError> {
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
    let (header, list) = match listed {
        Ok(reply) => (reply.header, Ok(reply.members.into_iter().map(Member::from).collect())),
        Err(refusal) if state == State::Learner => match channel.call(&StatusRequest {}, Leader::Optional).await {
            // Some releases allow Status only to root.
            Err(error) if error.is_about_user() => return Ok(Report { ids: None, state, list: Err(refusal) }),
            status => (status?.header, Err(refusal)),
        },
        // Even a watch that is refused gets a header.
        Err(refusal @ CallError::Status { code, .. }) if code != Code::UNIMPLEMENTED => {
            let watch = WatchRequest::create(WatchCreateRequest { key: WATCHED_KEY.into(), ..Default::default() });
            (channel.call(&watch, Leader::Optional).await?.header, Err(refusal))
        }
        Err(error) => return Err(error),
    };
    Ok(Report { ids: header.responder(), state, list })
}
