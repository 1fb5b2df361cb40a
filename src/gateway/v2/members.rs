//! The member paths that v2 clients start with. The session rewrites their URLs, as in any member list.

use http::{HeaderValue, StatusCode, header};
use serde_json::{Value, json};

use super::answer::{Error, ErrorCode, with_headers};
use crate::etcd::MemberId;
use crate::etcd::messages::{Member, MemberListReply, MemberListRequest, StatusRequest};
use crate::gateway::call::Backend;
use crate::gateway::reply::{self, Reply};

pub async fn list(backend: &Backend) -> Result<Reply, Error> {
    let list = read(backend).await?;
    Ok(answer(&list, json!({"members": list.members.iter().map(in_v2).collect::<Value>()}).to_string() + "\n"))
}

pub async fn leader(backend: &Backend) -> Result<Reply, Error> {
    let (status, list) = (backend.unary(&StatusRequest {}).await?, read(backend).await?);
    let leader = list.members.iter().find(|member| member.id == status.leader);
    let leader = leader.ok_or_else(|| ErrorCode::Internal.at(status.header, "the member has no leader"))?;
    Ok(answer(&list, in_v2(leader).to_string() + "\n"))
}

/// Without v2's counters of raft messages, and its times, which v3 does not give.
pub async fn own_stats(backend: &Backend) -> Result<Reply, Error> {
    let (status, list) = (backend.unary(&StatusRequest {}).await?, backend.unary(&MemberListRequest::default()).await?);
    let (id, leader) = (status.header.member_id, status.leader);
    let name = list.members.iter().find(|member| member.id == id).map_or("", |own| &own.name);
    let state = if id == leader { "StateLeader" } else { "StateFollower" };
    let leader = if leader == 0 { String::new() } else { MemberId(leader).to_string() };
    let stats = json!({"name": name, "id": MemberId(id).to_string(), "state": state, "leaderInfo": {"leader": leader}});
    Ok(answer(&list, stats.to_string()))
}

pub async fn machines(backend: &Backend) -> Result<Reply, Error> {
    let list = read(backend).await?;
    let mut urls: Vec<_> = list.members.iter().flat_map(|member| &member.client_urls).map(String::as_str).collect();
    urls.sort_unstable();
    let mut reply = answer(&list, urls.join(", "));
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    Ok(reply)
}

/// v2 clients use every member, and cannot tell a learner, which would refuse their waits.
async fn read(backend: &Backend) -> Result<MemberListReply, Error> {
    let mut list = backend.unary(&MemberListRequest::default()).await?;
    list.members.retain(|member| !member.is_learner);
    Ok(list)
}

fn answer(list: &MemberListReply, body: String) -> Reply {
    with_headers(reply::json(StatusCode::OK, body), list.header)
}

fn in_v2(member: &Member) -> Value {
    let id = MemberId(member.id).to_string();
    json!({"id": id, "name": member.name, "peerURLs": member.peer_urls, "clientURLs": member.client_urls})
}
