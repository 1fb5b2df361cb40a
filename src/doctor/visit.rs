//! One address, step by step: TCP, TLS in both directions, names, and the member's state.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::apis::Apis;
use super::identity::with_expiry;
use super::report::Check;
use crate::members::roster::Roster;
use crate::protocol::Protocol;
use crate::telemetry::{Diagnosis, Failure, Reason, TlsReason};
use crate::tls::Certificate;
use crate::upstream::rpc::{Leader, MemberListReply, MemberListRequest, RpcError, StatusReply, StatusRequest};
use crate::upstream::{Claim, Upstream, Verified};

const SLOW: Duration = Duration::from_secs(1);
const NO_LEADER: &str = "etcdserver: no leader";
/// The gRPC code with which any other server, and etcd's HTTP-only port, answer.
const UNIMPLEMENTED: u8 = 12;

/// Its checks stop at the first step that fails, and have no subject yet.
#[derive(Default)]
pub struct Visit {
    pub checks: Vec<Check>,
    /// Who answered, if it told.
    pub member: Option<u64>,
    /// Set once the server has taken the client certificate and answered as etcd.
    pub apis: Option<Apis>,
}

/// The first call on a connection: it shows that the client certificate was taken.
struct Greeting {
    list: Result<MemberListReply, String>,
    latency: Duration,
}

impl Visit {
    pub async fn pay(
        upstream: &Upstream,
        roster: &Roster,
        address: SocketAddr,
        claims: &[Claim],
        deadline: Instant,
    ) -> Self {
        let mut visit = Self::default();
        match timeout_at(deadline, visit.greet(upstream, address, claims)).await {
            Ok(Ok(greeting)) => {
                let status = timeout_at(deadline, upstream.call(address, claims, &StatusRequest {}, Leader::Optional));
                let (status, apis) = tokio::join!(status, Apis::probe(upstream, address, claims, deadline));
                let status = status.ok().and_then(Result::ok);
                let listed = greeting.list.as_ref().ok().map(|list| list.header);
                visit.member = listed.or(status.as_ref().map(|status| status.header)).map(|header| header.member_id);
                visit.checks.push(state(&greeting, status, apis.version.as_deref(), roster));
                visit.apis = Some(apis);
            }
            Ok(Err(RpcError::Unreachable(failure))) => visit.checks.push(failed(&failure)),
            Ok(Err(error)) => visit.checks.push(Check::new("status", "", error).failing(Diagnosis::NoReply.cause())),
            Err(_) => {
                visit.checks.push(Check::new("status", "", "doctor's time ran out").failing(Diagnosis::NoReply.cause()))
            }
        }
        visit.checks.iter_mut().for_each(|check| check.address = Some(address));
        visit
    }

    async fn greet(
        &mut self,
        upstream: &Upstream,
        address: SocketAddr,
        claims: &[Claim],
    ) -> Result<Greeting, RpcError> {
        let started = Instant::now();
        let dialled = upstream.dial(address).await?;
        self.checks.push(Check::new("tcp", "", format!("connects in {}", milliseconds(started.elapsed()))));

        let mut verified = upstream.shake_hands(dialled, claims, Protocol::Http2).await?;
        let asked = Instant::now();
        let list = match upstream.call_on(&mut verified.stream, address, &MemberListRequest {}, Leader::Required).await
        {
            Ok(list) => Ok(list),
            Err(RpcError::Status { code, message }) if code != UNIMPLEMENTED => Err(message),
            Err(error) => return Err(error),
        };
        self.checks.extend([mutual_tls(&verified), names(&verified.certificate)]);
        Ok(Greeting { list, latency: asked.elapsed() })
    }
}

fn failed(failure: &Failure) -> Check {
    let step = match failure.reason {
        Reason::Connect(_) => "tcp",
        Reason::Tls(TlsReason::ServerNameMismatch) => "names",
        Reason::Tls(_) => "tls",
    };
    Check::new(step, "", &failure.detail).failing(failure.reason.cause())
}

fn mutual_tls(verified: &Verified) -> Check {
    let version = match verified.stream.get_ref().1.protocol_version() {
        Some(rustls::ProtocolVersion::TLSv1_3) => "1.3",
        _ => "1.2",
    };
    let check = Check::new("tls", "", format!("TLS {version}, trusted both ways; its certificate is "));
    with_expiry(check, &verified.certificate)
}

fn names(certificate: &Certificate) -> Check {
    Check::new("names", "", certificate.names().join(", "))
}

/// `status` is missing where etcd keeps that call for root.
fn state(greeting: &Greeting, status: Option<StatusReply>, version: Option<&str>, roster: &Roster) -> Check {
    let version = status.as_ref().map(|status| status.version.as_str()).or(version).unwrap_or("of unknown version");
    let refusal = greeting.list.as_ref().err();
    let leaderless =
        refusal.is_some_and(|message| message == NO_LEADER) || status.as_ref().is_some_and(|status| status.leader == 0);
    let role = match (&status, refusal) {
        _ if leaderless => "no leader".to_owned(),
        // Behind a Service, another member may have answered the second call.
        (Some(status), _)
            if status.leader == greeting.list.as_ref().map_or(status.header, |list| list.header).member_id =>
        {
            "the leader".to_owned()
        }
        (Some(StatusReply { leader, is_learner, .. }), _) => {
            let leader = roster.name_of(*leader).unwrap_or_else(|| format!("{leader:x}"));
            format!("{} {leader}", if *is_learner { "a learner that follows" } else { "follows" })
        }
        (None, None) => "has a leader".to_owned(),
        (None, Some(message)) => format!("does not tell its leader ({message})"),
    };
    let mut check =
        Check::new("status", "", format!("etcd {version}, {role}, replies in {}", milliseconds(greeting.latency)));
    match status.as_ref().map(|status| status.errors.join("; ")) {
        _ if leaderless => check.failing(Diagnosis::NoLeader.cause()),
        Some(alarms) if !alarms.is_empty() => {
            check.detail += &format!("; {}", alarms.trim());
            check.failing(Diagnosis::Alarm.cause())
        }
        _ if greeting.latency > SLOW => check.warning(Diagnosis::SlowMember.cause()),
        None if refusal.is_some() => check.not_checked(),
        _ => check,
    }
}

fn milliseconds(duration: Duration) -> String {
    format!("{:.1} ms", duration.as_secs_f64() * 1000.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_that_keeps_status_for_root_still_shows_its_version_leader_and_speed() {
        let state = |list, latency| state(&Greeting { list, latency }, None, Some("3.5.30"), &Roster::default());
        let quick = state(Ok(MemberListReply::default()), SLOW / 4);
        assert_eq!((quick.detail.as_str(), quick.problem), ("etcd 3.5.30, has a leader, replies in 250.0 ms", None));
        assert!(state(Ok(MemberListReply::default()), SLOW * 2).is(Diagnosis::SlowMember.cause()));
        assert!(state(Err(NO_LEADER.to_owned()), SLOW / 4).is(Diagnosis::NoLeader.cause()));
    }
}
