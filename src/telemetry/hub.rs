//! Metrics and findings. One call yields both the count and the log line.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::access_log::{AccessLog, LogFile};
use super::activity::{Activity, CallRecord, Holder, SeenCall};
use super::expiry::Expiries;
use super::families::Families;
use super::in_use::MembersInUse;
use super::labels::LabelSet;
use super::limiter::Limiter;
use super::occurrences::{ProblemCount, ProblemKey, failing_by_reason};
use super::policy_info::PolicyInfo;
use super::problems::Problems;
use super::proof::Proof;
use super::{
    Cause, Diagnosis, Expiry, Failure, Finding, Health, Loss, MemberInfo, MemberLabel, Problem, Reason, Refusal, log,
};
use crate::etcd::access::Verdict;
use crate::etcd::errors::EtcdError;
use crate::protocol::Call;

const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(30);
/// A finding stays true until someone fixes it, so once a day is enough.
const FINDING_LOG_INTERVAL: Duration = Duration::from_secs(86_400);
const SLOW_LOG_INTERVAL: Duration = Duration::from_secs(5);
/// Long enough for the last values to be scraped, and for alerts on them to fire.
const SERIES_TTL: Duration = Duration::from_secs(15 * 60);

pub struct Telemetry {
    pub health: Health,
    pub activity: Activity,
    pub problems: Problems,
    pub(super) families: Families,
    pub(super) old_identities: std::sync::atomic::AtomicUsize,
    pub(super) expiries: Expiries,
    pub(super) in_use: MembersInUse,
    labels: Mutex<Labels>,
    /// Held during a scrape, which replaces some series before it reads them.
    rendering: Mutex<()>,
    limiter: Limiter,
    access_log: OnceLock<Arc<AccessLog>>,
}

/// Member names and addresses have separate cardinality limits, so that stray destinations cannot crowd members out.
#[derive(Default)]
struct Labels {
    names: LabelSet,
    addresses: LabelSet,
    current_names: Vec<String>,
    member_info: Vec<MemberInfo>,
    policy: Option<PolicyInfo>,
    gone: Vec<String>,
}

impl Telemetry {
    pub fn new(ktls: bool, latency_buckets: &[f64]) -> Arc<Self> {
        let families = Families::new(latency_buckets);
        families.ktls_enabled.set(ktls.into());
        // Start at 0, so that `rate()` sees the first one.
        for finding in Finding::ALL {
            families.findings.with_label_values(&[finding.cause().label]);
        }
        for refusal in Refusal::ALL {
            families.connections_refused.with_label_values(&[refusal.cause().label]);
        }
        Arc::new(Self {
            health: Health::default(),
            activity: Activity::default(),
            problems: Problems::default(),
            families,
            old_identities: 0.into(),
            expiries: Expiries::default(),
            in_use: MembersInUse::default(),
            labels: Mutex::default(),
            rendering: Mutex::default(),
            limiter: Limiter::default(),
            access_log: OnceLock::new(),
        })
    }

    /// The Prometheus text format. It reads `/proc` and walks every series: keep it off the relay's thread.
    pub fn render(&self) -> String {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            self.families.tasks.set(runtime.metrics().num_alive_tasks() as i64);
        }
        self.families.log_lines_dropped.inc_by(log::take_dropped_lines());
        let _rendering = self.rendering.lock();
        let counted = self.counted();
        let mut unserved_for = Duration::ZERO;
        if self.in_use.is_empty() {
            unserved_for = self.problems.since_last_answered().unwrap_or(Duration::MAX);
        }
        self.families.set_failing(&failing_by_reason(&counted, unserved_for));
        self.families.set_problems(&counted);
        prometheus::TextEncoder::new().encode_to_string(&self.families.gather()).unwrap_or_default()
    }

    pub fn start_access_log(&self, file: LogFile) -> io::Result<()> {
        let log = AccessLog::start(file, self.families.access_log_lines_dropped.clone(), &self.health)?;
        _ = self.access_log.set(log);
        Ok(())
    }

    pub fn flush_access_log(&self) {
        self.access_log.get().inspect(|log| log.flush());
    }

    /// Tells the access log, if the call was judged, and `tap`.
    pub fn publish_call(&self, holder: &Holder, call: &Call, is_long_lived: bool) {
        let log = self.access_log.get().filter(|_| call.access.is_some());
        let is_tapped = self.activity.has_subscribers();
        if log.is_none() && !is_tapped {
            return;
        }
        let seen = SeenCall::now(holder, call, is_long_lived);
        if let Some(log) = log {
            log.write(&seen);
        }
        if is_tapped {
            self.activity.publish(CallRecord::new(&seen));
        }
    }

    /// Only the access log hears of a call before it ends.
    pub fn log_open_call(&self, holder: &Holder, call: &Call) {
        if let Some(log) = self.access_log.get() {
            log.write(&SeenCall::now(holder, call, call.operation.is_long_lived()));
        }
    }

    /// The log's line has no key, since keys reach only the access log and `tap`.
    pub fn policy_decision(&self, method: &'static str, verdict: Verdict) {
        self.families.policy_decisions.with_label_values(&[method, verdict.label()]).inc();
        match verdict {
            Verdict::Allowed if self.problems.awaits_calls() => {
                self.problems.succeeded(&[Proof::NotDenied(method), Proof::Allowed(method)]);
            }
            Verdict::Allowed => {}
            Verdict::Denied => self.finding_in(Some(method), Finding::PolicyDenied, method),
            Verdict::WouldDeny => {
                self.problems.succeeded(&[Proof::NotDenied(method)]);
                self.finding_in(Some(method), Finding::PolicyWouldDeny, method);
            }
        }
    }

    pub fn set_policy(&self, policy: PolicyInfo) {
        // So that no scrape sees two policies, or none.
        let _rendering = self.rendering.lock();
        self.families.policy_info.reset();
        self.families.policy_info.with_label_values(&[&policy.mode, &policy.digest]).set(1);
        self.labels.lock().policy = Some(policy);
    }

    pub fn policy(&self) -> Option<PolicyInfo> {
        self.labels.lock().policy.clone()
    }

    /// `None` when the first policy is loaded, so that `rate()` sees the first change.
    pub fn policy_reloaded(&self, ok: Option<bool>) {
        for (result, is_it) in [("ok", ok == Some(true)), ("error", ok == Some(false))] {
            self.families.policy_reloads.with_label_values(&[result]).inc_by(is_it.into());
        }
        if ok == Some(true) {
            self.problems.succeeded(&[Proof::PolicyLoaded]);
        }
    }

    /// The delay ends when the result is dropped.
    pub fn call_delayed(&self, limit: &'static str) -> prometheus::HistogramTimer {
        self.families.calls_delayed.with_label_values(&[limit]).inc();
        self.families.call_delay.with_label_values::<&str>(&[]).start_timer()
    }

    pub fn bulk_path_timed(&self, path: &str, cpu_per_mib: std::time::Duration, is_chosen: bool) {
        self.families.bulk_cpu.with_label_values(&[path]).set(cpu_per_mib.as_secs_f64());
        self.families.bulk_path_chosen.with_label_values(&[path]).set(is_chosen.into());
    }

    pub fn gateway_memory(&self) -> prometheus::IntGauge {
        self.families.gateway_memory.clone()
    }

    pub fn failure(&self, member: &MemberLabel, address: &str, failure: &Failure) {
        let Cause { label: reason, cause, fix } = failure.cause();
        let (family, problem) = match failure.reason {
            Reason::Tls(reason) => (&self.families.tls_errors, Problem::Tls(reason)),
            Reason::Connect(reason) => (&self.families.connect_errors, Problem::Connect(reason)),
        };
        let address_value = self.labels.lock().addresses.admit(address, Instant::now());
        let member_value = self.member_value(member);
        family.with_label_values(&[&*member_value, &*address_value, reason]).inc();
        let key = ProblemKey { problem, member: member_value.to_string(), address: address_value.to_string() };
        self.problems.add(key, Proof::of(problem, None), fix);
        if let Some(suppressed) = self.may_log(reason, &address_value, ERROR_LOG_INTERVAL) {
            let (member, detail) = (member.as_str(), failure.detail.as_str());
            tracing::warn!(reason, member, address, detail, fix = fix.to_string(), suppressed, "{cause}");
        }
    }

    /// `member` is the label that the connection's other series have.
    pub fn lost(&self, member: &str, address: &str, loss: Loss) {
        let Cause { label: reason, cause, fix } = loss.cause();
        self.families.connections_lost.with_label_values(&[member, reason]).inc();
        self.count(Problem::Lost(loss), member, None);
        if let Some(suppressed) = self.may_log(reason, &format!("lost {member}"), ERROR_LOG_INTERVAL) {
            tracing::warn!(reason, member, address, fix = fix.to_string(), suppressed, "connection lost: {cause}");
        }
    }

    pub fn refused(&self, refusal: Refusal, detail: Option<&str>) {
        let Cause { label: reason, cause, fix } = refusal.cause();
        self.families.connections_refused.with_label_values(&[reason]).inc();
        self.count(Problem::Refused(refusal), "", None);
        if let Some(suppressed) = self.may_log(reason, "", ERROR_LOG_INTERVAL) {
            tracing::warn!(reason, detail, fix = fix.to_string(), suppressed, "connection refused: {cause}");
        }
    }

    /// Counted every time, and logged once for each `detail`.
    pub fn finding(&self, finding: Finding, detail: &str) {
        self.finding_in(None, finding, detail);
    }

    fn finding_in(&self, method: Option<&'static str>, finding: Finding, detail: &str) {
        self.families.findings.with_label_values(&[finding.cause().label]).inc();
        self.count(Problem::Finding(finding), "", method);
        let Cause { label: kind, cause, fix } = finding.cause();
        if self.may_log(kind, detail, FINDING_LOG_INTERVAL).is_some() {
            let detail = Some(detail).filter(|detail| !detail.is_empty());
            // Unquoted and last, so that a command in it can be copied as it stands.
            tracing::warn!(kind, detail, fix = %fix, "{cause}");
        }
    }

    /// `member` is the label that the connection's other series have.
    pub fn etcd_error(&self, member: &str, method: &'static str, error: EtcdError) {
        self.families.etcd_errors.with_label_values(&[member, method, error.cause().label]).inc();
        self.warn_of(Problem::Etcd(error), member, Some(method));
    }

    /// Counts a problem for `doctor`, and logs it now and then.
    pub fn warn_of(&self, problem: Problem, member: &str, method: Option<&'static str>) {
        let Cause { label: error, cause, fix } = problem.cause();
        self.count(problem, member, method);
        if let Some(suppressed) = self.may_log(error, &format!("{problem:?} {member}"), ERROR_LOG_INTERVAL) {
            tracing::warn!(error, member, method, fix = fix.to_string(), suppressed, "{cause}");
        }
    }

    /// Counts, for `doctor`, a call that failed without an etcd error. It logs nothing, since the lost connection or
    /// the slow call is logged already.
    pub fn call_failed(&self, member: &str) {
        self.count(Problem::Seen(Diagnosis::CallsFailed), member, None);
    }

    /// `None` where it is not known.
    pub fn set_has_leader(&self, member: &MemberLabel, has_leader: Option<bool>) {
        let (family, member) = (&self.families.member_has_leader, self.member_value(member));
        match has_leader {
            Some(has_leader) => family.with_label_values(&[&*member]).set(has_leader.into()),
            None => _ = family.remove_label_values(&[&*member]),
        }
    }

    pub fn slow_call(&self, member: &str, call: &Call) {
        if let Some(suppressed) = self.may_log(call.operation.label(), member, SLOW_LOG_INTERVAL) {
            tracing::warn!(
                member,
                api = call.operation.api().label(),
                method = call.operation.label(),
                code = call.code.to_string(),
                request_bytes = call.request_bytes,
                response_bytes = call.response_bytes,
                seconds = call.duration.as_millis() as f64 / 1000.0,
                suppressed,
                "slow call"
            );
        }
    }

    /// Rate-limits a log line. `Some` means log it, and holds the number of similar lines that were suppressed.
    pub fn may_log(&self, topic: &'static str, subject: &str, interval: Duration) -> Option<u64> {
        self.limiter.admit(topic, subject, interval, Instant::now())
    }

    pub fn counted(&self) -> Vec<ProblemCount> {
        self.problems.counted()
    }

    pub fn members_in_use(&self) -> Vec<String> {
        self.in_use.names()
    }

    pub fn identity_reloaded(&self, identity: &str, ok: bool) {
        self.families.identity_reloads.with_label_values(&[if ok { "ok" } else { "error" }, identity]).inc();
        let proof = Proof::IdentityLoaded(identity.to_owned());
        if ok {
            self.problems.succeeded(&[proof]);
        } else {
            let problem = Problem::Seen(Diagnosis::IdentityNotReloaded);
            let key = ProblemKey { problem, member: String::new(), address: String::new() };
            self.problems.add(key, proof, problem.cause().fix);
        }
    }

    pub fn identity_loaded(&self, identity: &str, client: Option<&Expiry>, ca: Option<&Expiry>) {
        for result in ["ok", "error"] {
            self.families.identity_reloads.with_label_values(&[result, identity]);
        }
        self.expiries.set(&self.families, ["client", "", identity], client);
        self.expiries.set(&self.families, ["ca", "", identity], ca);
    }

    /// Replaces `member_info`.
    pub fn set_members(&self, rows: Vec<MemberInfo>) {
        let mut labels = self.labels.lock();
        for departed in labels.member_info.iter().filter(|row| !rows.contains(row)) {
            _ = self.families.member_info.remove_label_values(&departed.labels());
        }
        for row in &rows {
            self.families.member_info.with_label_values(&row.labels()).set(1);
        }
        labels.current_names = rows.iter().map(|row| row.name.clone()).collect();
        labels.member_info = rows;
    }

    /// The members that are still in their cluster's list, and have no address.
    pub fn set_gone(&self, members: Vec<String>) {
        let before = std::mem::replace(&mut self.labels.lock().gone, members.clone());
        self.problems.only_these_are_gone(&members);
        for member in members.into_iter().filter(|member| !before.contains(member)) {
            let member = self.member_value(&MemberLabel::Name(member));
            self.warn_of(Problem::Seen(Diagnosis::MemberGone), &member, None);
        }
    }

    /// Removes the series of departed members and of addresses that are no longer dialled.
    pub fn expire(&self, now: Instant) {
        let Labels { names, addresses, current_names, .. } = &mut *self.labels.lock();
        let departed = names.expire(now, SERIES_TTL, current_names);
        for value in departed.into_iter().chain(addresses.expire(now, SERIES_TTL, &[])) {
            self.families.forget(&value);
            self.expiries.forget(&value);
            self.problems.forget(&value);
        }
    }

    /// For a problem that has no address, and the usual fix.
    fn count(&self, problem: Problem, member: &str, method: Option<&'static str>) {
        let key = ProblemKey { problem, member: member.to_owned(), address: String::new() };
        self.problems.add(key, Proof::of(problem, method), problem.cause().fix);
    }

    pub(super) fn member_value(&self, member: &MemberLabel) -> Arc<str> {
        match member {
            MemberLabel::Name(name) => self.labels.lock().names.admit(name, Instant::now()),
            MemberLabel::Address(address) => self.labels.lock().addresses.admit(address, Instant::now()),
            MemberLabel::HttpProxy => member.as_str().into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::etcd::{ClusterId, MemberId};
    use crate::protocol::Protocol;
    use crate::telemetry::{ConnectReason, ConnectionSeries};

    fn info(name: &str) -> MemberInfo {
        MemberInfo { name: name.into(), id: MemberId(1), cluster: ClusterId(9), address: None }
    }

    #[test]
    fn only_a_departed_members_series_expire() {
        let telemetry = Telemetry::new(false, &[1.0]);
        let open =
            |name: &str| ConnectionSeries::open(&telemetry, &MemberLabel::Name(name.into()), Protocol::Http2, None);
        telemetry.set_members(vec![info("stays")]);
        drop([open("stays"), open("departed")]);
        let _in_use = open("connected");

        telemetry.expire(Instant::now());
        assert!(telemetry.render().contains("departed"));
        telemetry.expire(Instant::now() + SERIES_TTL);
        let text = telemetry.render();
        assert!(!text.contains("departed"), "{text}");
        for name in ["stays", "connected"] {
            assert!(text.contains(&format!("connections_total{{member=\"{name}\"")), "{text}");
        }
    }

    #[test]
    fn a_member_is_in_use_until_its_last_connection_closes_or_moves() {
        let telemetry = Telemetry::new(false, &[1.0]);
        let name = |name: &str| MemberLabel::Name(name.into());
        let open = |member| ConnectionSeries::open(&telemetry, &member, Protocol::Http2, None);
        let _proxied = open(MemberLabel::HttpProxy);
        let first = open(name("a"));
        let mut second = open(name("a"));
        drop(first);
        assert_eq!(telemetry.members_in_use(), ["a"]);
        second.relabel(&name("b"));
        telemetry.families.connections_active.reset();
        assert_eq!(telemetry.members_in_use(), ["b"]);
        drop(second);
        assert!(telemetry.members_in_use().is_empty());
    }

    #[test]
    fn an_unreachable_member_fails_the_app_only_while_it_has_no_other() {
        let telemetry = Telemetry::new(false, &[1.0]);
        let refused = Failure::connect(ConnectReason::Refused, "");
        telemetry.failure(&MemberLabel::Name("a".into()), "10.0.0.1:2379", &refused);
        let other = ConnectionSeries::open(&telemetry, &MemberLabel::Name("b".into()), Protocol::Http2, None);
        assert!(telemetry.render().contains(r#"app_failing{reason="refused"} 0"#));
        drop(other);
        assert!(telemetry.render().contains(r#"app_failing{reason="refused"} 1"#));
    }

    #[test]
    fn a_member_is_gone_until_it_is_found_or_removed() {
        let telemetry = Telemetry::new(false, &[1.0]);
        let series =
            |state| format!(r#"problem_info{{member="a",reason="member_gone",source="seen",state="{state}"}}"#);
        telemetry.set_gone(vec!["a".into()]);
        telemetry.set_gone(vec!["a".into(), "b".into()]);
        assert!(telemetry.render().contains(&series("active")));
        telemetry.set_gone(vec!["b".into()]);
        let text = telemetry.render();
        assert!(text.contains(&series("over")) && !text.contains(&series("active")), "{text}");
    }

    #[test]
    fn a_members_name_stays_text() {
        let telemetry = Telemetry::new(false, &[1.0]);
        telemetry.set_members(vec![info("a\"} 1\nfake 2")]);
        assert!(telemetry.render().contains(r#"member="a\"} 1\nfake 2"} 1"#));
    }
}
