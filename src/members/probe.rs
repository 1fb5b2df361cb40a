//! Asks an address who it is, and learns its member list on the way.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;

use super::Directory;
use crate::protocol::{Member, Responder};
use crate::upstream::rpc::{Leader, MemberListRequest, ResponseHeader, RpcError, StatusRequest};

/// How long an answer is good for where it decides a route.
pub const BRIEFLY: Duration = Duration::from_secs(2);
const LOG_INTERVAL: Duration = Duration::from_secs(600);

pub type Probe = Result<Answer, RpcError>;

#[derive(Clone, Copy)]
pub struct Answer {
    pub responder: Responder,
    /// It votes and has a leader.
    pub serves: bool,
}

impl Directory {
    /// `member`, if given, is whom the server is thought to be: it may prove that member's names.
    pub(super) fn probe(
        self: &Arc<Self>,
        address: SocketAddr,
        member: Option<&Member>,
        max_age: Duration,
    ) -> BoxFuture<'static, Probe> {
        self.probes
            .fresh((address, member.map(|member| member.id)), max_age, || self.clone().ask(address, member.cloned()))
    }

    /// Like [`Self::probe`], but an old answer stands in while a new one is fetched.
    pub(super) fn recent_probe(self: &Arc<Self>, address: SocketAddr, member: &Member) -> BoxFuture<'static, Probe> {
        self.probes.recent((address, Some(member.id)), super::REFRESH_INTERVAL, || {
            self.clone().ask(address, Some(member.clone()))
        })
    }

    pub(super) async fn ask(self: Arc<Self>, address: SocketAddr, member: Option<Member>) -> Probe {
        if self.settings.listen.contains(&address) {
            return Err(RpcError::Broken("this is the sidecar's own listener".to_owned()));
        }
        let claims = self.claims(address, member.as_ref());
        let mut refusal = None;
        for leader in [Leader::Required, Leader::Optional] {
            match self.upstream.call(address, &claims, &MemberListRequest {}, leader).await {
                Ok(reply) => {
                    return Ok(self.learn(address, reply.header, Some(reply.members), leader == Leader::Required));
                }
                Err(error @ RpcError::Status { .. }) => refusal = Some(error),
                Err(error) => return Err(error),
            }
        }
        // A learner lists no members, but it does tell its id.
        match self.upstream.call(address, &claims, &StatusRequest {}, Leader::Optional).await {
            Ok(reply) => Ok(self.learn(address, reply.header, None, false)),
            Err(error) => {
                let error = refusal.unwrap_or(error);
                if self.telemetry.may_log("member_list", "", LOG_INTERVAL).is_some() {
                    tracing::warn!(%address, error = error.to_string(), "cannot read the member list, so members are labelled by address");
                }
                Err(error)
            }
        }
    }

    fn learn(
        self: &Arc<Self>,
        address: SocketAddr,
        header: ResponseHeader,
        list: Option<Vec<Member>>,
        has_leader: bool,
    ) -> Answer {
        let responder = Responder { cluster: header.cluster_id, member: header.member_id };
        let mut roster = self.roster.lock();
        roster.saw(address, responder.member);
        // A member that is cut off may hold an old list, which is only better than none.
        if let Some(list) = list.filter(|_| has_leader || roster.members(responder.cluster).is_empty()) {
            let changed = roster.members(responder.cluster) != list;
            let departed = roster.learn(responder.cluster, list.clone(), Instant::now());
            if changed {
                let directory = self.clone();
                tokio::spawn(async move {
                    directory.aliases.follow(&list, &departed).await;
                    directory.survey(responder.cluster).await;
                });
            }
        }
        let votes = roster.member(responder.member).is_some_and(|(_, member)| !member.is_learner);
        Answer { responder, serves: has_leader && votes }
    }
}
