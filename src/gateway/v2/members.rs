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

pub async fn machines(backend: &Backend) -> Result<Reply, Error> {
    let list = read(backend).await?;
    let mut urls: Vec<_> = list.members.iter().flat_map(|member| &member.client_urls).map(String::as_str).collect();
    urls.sort_unstable();
    let mut reply = answer(&list, urls.join(", "));
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    Ok(reply)
}

async fn read(backend: &Backend) -> Result<MemberListReply, Error> {
    Ok(backend.unary(&MemberListRequest::default()).await?)
}

fn answer(list: &MemberListReply, body: String) -> Reply {
    with_headers(reply::json(StatusCode::OK, body), list.header)
}

fn in_v2(member: &Member) -> Value {
    let id = MemberId(member.id).to_string();
    json!({"id": id, "name": member.name, "peerURLs": member.peer_urls, "clientURLs": member.client_urls})
}
