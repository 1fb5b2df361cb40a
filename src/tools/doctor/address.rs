//! Checks one address: TCP, TLS in both directions, the certificate's names, and the member's state.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::apis::Apis;
use super::database::Database;
use super::identity::with_expiry;
use crate::client::probe::State;
use crate::client::{CallError, Channel, Leader, Target, Verified};
use crate::etcd::MemberId;
use crate::etcd::messages::{StatusReply, StatusRequest};
use crate::membership::{MemberKey, Membership};
use crate::protocol::Protocol;
use crate::telemetry::{ConnectReason, Diagnosis, Failure, Problem, ProblemCount, Reason, Refusal, TlsReason};
use crate::tools::report::{Check, Status, Topic};

const SLOW: Duration = Duration::from_secs(1);

/// The result of probing one address, up to the first step that failed.
pub struct Probed {
    address: SocketAddr,
    connect_time: Option<Duration>,
    /// The name of the identity that was presented.
    pub identity: Arc<str>,
    pub outcome: Result<Reached, CallError>,
}

/// A server that has taken the client certificate and answered as etcd.
pub struct Reached {
    pub apis: Apis,
    server: Arc<Verified>,
    report: MemberReport,
    database: Database,
}

struct MemberReport {
    responder: Option<MemberKey>,
    state: State,
    latency: Duration,
    /// `None` if etcd allows the Status call only to root.
    status: Option<StatusReply>,
}

/// How the capture rules affected doctor's own connections. A captured connection reaches the sidecar and not the
/// member, so its result may be misleading.
#[derive(Default)]
pub struct CaptureEffects {
    pub captured: Vec<SocketAddr>,
    pub sidecar_is_down: bool,
    pub under_other_uid: bool,
    pub sidecar_ends_tls: bool,
    /// What the sidecar has counted while doctor ran.
    pub new_problems: Vec<ProblemCount>,
}

/// What is needed to turn one address's result into checks.
pub struct CheckContext<'a> {
    pub subject: &'a str,
    /// If true, failing to connect here is only a warning.
    pub is_optional: bool,
    pub capture_effects: &'a CaptureEffects,
    pub name_of: &'a dyn Fn(MemberKey) -> String,
}

impl Probed {
    pub async fn run(membership: &Membership, target: &Target, deadline: Instant) -> Self {
        let connector = &membership.connector;
        let (mut connect_time, mut identity) = (None, Arc::default());
        let first_call = async {
            let started = Instant::now();
            let dialled = connector.dial(target.at.address).await?;
            connect_time = Some(started.elapsed());
            let secured = connector.handshake(dialled, target, Protocol::Http2.alpn()).await?;
            identity = secured.1.trusted.identity.name.clone();
            let (channel, asked) = (Channel::over(connector, secured).await?, Instant::now());
            Ok((membership.ask_on(&channel).await?, asked.elapsed(), channel))
        };
        let outcome = match timeout_at(deadline, first_call).await {
            Ok(Ok((answer, latency, channel))) => {
                let status = timeout_at(deadline, channel.call(&StatusRequest {}, Leader::Optional)).await;
                let status = status.ok().and_then(Result::ok);
                let (apis, database) = tokio::join!(
                    Apis::probe(connector, target, &channel, deadline),
                    Database::probe(connector, target, &channel, status.as_ref(), deadline)
                );
                let report = MemberReport { responder: answer.responder, state: answer.state, latency, status };
                Ok(Reached { apis, server: channel.server, report, database })
            }
            Ok(Err(error)) => Err(error),
            Err(_) => Err(CallError::Broken("doctor's time ran out".to_owned())),
        };
        Self { address: target.at.address, connect_time, identity, outcome }
    }

    pub fn responder(&self) -> Option<MemberKey> {
        self.outcome.as_ref().ok()?.report.responder
    }

    pub fn serves(&self) -> bool {
        self.outcome.as_ref().is_ok_and(|reached| reached.report.state == State::Serving)
    }

    pub fn failure(&self) -> Option<Reason> {
        match &self.outcome {
            Err(CallError::Unreachable(failure)) => Some(failure.reason),
            _ => None,
        }
    }

    pub fn checks(&self, context: &CheckContext<'_>) -> Vec<Check> {
        let checks = self.through_capture(context).map(|check| vec![check]).unwrap_or_else(|| {
            let connects = |time| self.tcp_check(context, &format!("connects in {}", milliseconds(time)));
            let mut checks: Vec<_> = self.connect_time.map(connects).into_iter().collect();
            match &self.outcome {
                Ok(reached) => checks.extend(reached.checks(context)),
                Err(CallError::Unreachable(failure)) => checks.push(self.failed(failure, context)),
                Err(error) => {
                    checks.push(Check::new(Topic::Status, context.subject, error).failing(Diagnosis::NoReply.cause()))
                }
            }
            checks
        });
        checks.into_iter().map(|check| Check { address: Some(self.address), ..check }).collect()
    }

    /// If the connection was captured and failed, the single check that explains it.
    fn through_capture(&self, context: &CheckContext<'_>) -> Option<Check> {
        let capture_effects =
            Some(context.capture_effects).filter(|capture_effects| capture_effects.captured.contains(&self.address))?;
        let Err(CallError::Unreachable(failure)) = &self.outcome else { return None };
        match failure.reason {
            Reason::Connect(ConnectReason::Refused) if capture_effects.sidecar_is_down => {
                Some(self.tcp_check(context, "the rules refuse it while no sidecar runs").not_checked())
            }
            Reason::Tls(TlsReason::ServerUntrusted)
                if capture_effects.under_other_uid && capture_effects.sidecar_ends_tls =>
            {
                let detail = "the sidecar ended doctor's TLS: run doctor under its uid, or with no settings of its own";
                Some(Check::new(Topic::Tls, context.subject, detail).not_checked())
            }
            Reason::Tls(TlsReason::ServerNotTls) => {
                let loops =
                    capture_effects.new_problems.iter().filter(|new| new.problem == Problem::Refused(Refusal::Loop));
                let here = capture_effects.new_problems.iter().filter(|new| {
                    matches!(new.problem, Problem::Connect(_)) && new.address == self.address.to_string()
                });
                let check =
                    self.tcp_check(context, "doctor's connection was captured, and the sidecar could not pass it on");
                Some(check.failing(loops.chain(here).next()?.problem.cause()))
            }
            Reason::Tls(TlsReason::HandshakeTimeout) if capture_effects.under_other_uid => {
                let detail = format!(
                    "{}; doctor's connection was captured, so the address may not answer at all",
                    failure.detail
                );
                Some(Check::new(Topic::Tls, context.subject, detail).failing(failure.reason.cause()))
            }
            _ => None,
        }
    }

    fn failed(&self, failure: &Failure, context: &CheckContext<'_>) -> Check {
        let (detail, cause) = (&failure.detail, failure.cause());
        match failure.reason {
            Reason::Connect(_) if context.is_optional => self.tcp_check(context, detail).because(Status::Warn, cause),
            Reason::Connect(_) => self.tcp_check(context, detail).failing(cause),
            Reason::Tls(TlsReason::ServerNameMismatch) => {
                Check::new(Topic::Names, context.subject, detail).failing(cause)
            }
            Reason::Tls(_) => Check::new(Topic::Tls, context.subject, detail).failing(cause),
        }
    }

    fn tcp_check(&self, CheckContext { subject, .. }: &CheckContext<'_>, detail: &str) -> Check {
        let address = self.address.to_string();
        Check::new(
            Topic::Tcp,
            subject,
            if *subject == address { detail.to_owned() } else { format!("{address}: {detail}") },
        )
    }
}

impl Reached {
    pub fn is_learner(&self) -> bool {
        self.report.state == State::Learner
    }

    fn checks(&self, context: &CheckContext<'_>) -> Vec<Check> {
        let Verified { trusted, is_tls13, .. } = &*self.server;
        let (version, tls) =
            (if *is_tls13 { "1.3" } else { "1.2" }, |detail: &str| Check::new(Topic::Tls, context.subject, detail));
        let by = if trusted.identity.name.is_empty() { String::new() } else { format!(" with {}", trusted.identity) };
        let mut checks = vec![with_expiry(tls(&format!("TLS {version}, trusted both ways{by}; ")), &trusted.chain)];
        checks.push(Check::new(Topic::Names, context.subject, trusted.chain.leaf().names()));
        checks.push(self.report.check(self.apis.version.as_deref(), context));
        checks.push(self.database.check(context.subject, self.report.status.as_ref()));
        checks
    }
}

impl MemberReport {
    fn check(&self, version: Option<&str>, CheckContext { subject, name_of, .. }: &CheckContext<'_>) -> Check {
        let Self { responder, state, latency, status } = self;
        let version = status.as_ref().map(|status| status.version.as_str()).or(version).unwrap_or("of unknown version");
        let leaderless = *state == State::NoLeader
            || responder.is_some() && status.as_ref().is_some_and(|status| status.leader == 0);
        let role = match (*responder, status) {
            _ if leaderless => "no leader".to_owned(),
            (None, _) => "has no ids, like kine or etcd's grpc-proxy".to_owned(),
            (Some(own), Some(status)) if own.member == MemberId(status.leader) => "the leader".to_owned(),
            (Some(own), Some(StatusReply { leader, is_learner, .. })) => {
                let leader = name_of(MemberKey { member: MemberId(*leader), ..own });
                format!("{} {leader}", if *is_learner { "a learner that follows" } else { "follows" })
            }
            (Some(_), None) if *state == State::Learner => "a learner".to_owned(),
            (Some(_), None) => "has a leader".to_owned(),
        };
        let answerer = responder.map(name_of).filter(|name| name != subject);
        let answers_as = answerer.map(|name| format!("answers as {name}; ")).unwrap_or_default();
        let detail = format!("{answers_as}etcd {version}, {role}, replies in {}", milliseconds(*latency));
        let check = |detail: &str| Check::new(Topic::Status, subject, detail);
        match *latency > SLOW {
            _ if leaderless => check(&detail).failing(Diagnosis::NoLeader.cause()),
            true => check(&detail).warning(Diagnosis::SlowMember.cause()),
            false => check(&detail),
        }
    }
}

fn milliseconds(duration: Duration) -> String {
    format!("{:.1} ms", duration.as_secs_f64() * 1000.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(
        responder: Option<MemberKey>,
        state: State,
        latency: Duration,
        status: Option<StatusReply>,
    ) -> (String, String) {
        let context = CheckContext {
            subject: "a",
            is_optional: false,
            capture_effects: &CaptureEffects::default(),
            name_of: &|_| "a".into(),
        };
        let check = MemberReport { responder, state, latency, status }.check(Some("3.5.30"), &context);
        (check.detail, check.problem.map(|problem| problem.reason).unwrap_or_default())
    }

    #[test]
    fn a_member_that_keeps_status_for_root_still_shows_its_version_leader_and_speed() {
        let judge = |state, latency| judge(Some(MemberKey::of(1, 2)), state, latency, None);
        assert_eq!(
            judge(State::Serving, SLOW / 4),
            ("etcd 3.5.30, has a leader, replies in 250.0 ms".into(), String::new())
        );
        assert_eq!(judge(State::Serving, SLOW * 2).1, "slow_member");
        assert_eq!(judge(State::NoLeader, SLOW / 4).1, "no_leader");
    }

    #[test]
    fn only_a_server_with_ids_needs_a_leader() {
        let judge = |responder| judge(responder, State::Serving, SLOW / 4, Some(StatusReply::default())).1;
        assert_eq!([judge(None), judge(Some(MemberKey::of(1, 2)))], ["", "no_leader"]);
    }
}
