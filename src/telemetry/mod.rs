//! Metrics and findings. One call yields both the count and the log line.

mod causes;
mod connection;
mod families;
mod labels;
mod log;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::protocol::Call;
pub use causes::{Cause, ConnectReason, Diagnosis, Failure, Finding, Reason, Refusal, TlsReason};
pub use connection::{ConnectionSeries, Handshake, Path};
use families::Families;
use labels::LabelSet;
pub use labels::MemberLabel;
use log::Limiter;
pub use log::start_log;

const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(30);
/// A finding stays true until someone mends it, so once a day is enough.
const FINDING_LOG_INTERVAL: Duration = Duration::from_secs(86_400);
const SLOW_LOG_INTERVAL: Duration = Duration::from_secs(5);
/// Long enough for the last values to be scraped, and for alerts on them to fire.
const SERIES_TTL: Duration = Duration::from_secs(15 * 60);

pub struct Telemetry {
    families: Families,
    labels: Mutex<Labels>,
    limiter: Limiter,
}

/// Names and addresses are capped apart, so that stray destinations cannot crowd members out.
#[derive(Default)]
struct Labels {
    names: LabelSet,
    addresses: LabelSet,
    current_names: Vec<String>,
    member_info: Vec<[String; 4]>,
}

impl Telemetry {
    pub fn new(ktls: bool) -> Arc<Self> {
        let families = Families::new();
        families.ktls_enabled.set(ktls.into());
        // Start at 0, so that `rate()` sees the first one.
        for finding in Finding::ALL {
            families.findings.with_label_values(&[finding.cause().label]);
        }
        for refusal in Refusal::ALL {
            families.connections_refused.with_label_values(&[refusal.cause().label]);
        }
        for result in ["ok", "error"] {
            families.identity_reloads.with_label_values(&[result]);
        }
        Arc::new(Self { families, labels: Mutex::default(), limiter: Limiter::default() })
    }

    /// The Prometheus text format.
    pub fn render(&self) -> String {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            self.families.tasks.set(runtime.metrics().num_alive_tasks() as i64);
        }
        prometheus::TextEncoder::new().encode_to_string(&self.families.registry.gather()).unwrap_or_default()
    }

    pub fn failure(&self, member: &MemberLabel, address: &str, failure: &Failure) {
        let Cause { label: reason, cause, fix } = failure.reason.cause();
        let family = match failure.reason {
            Reason::Tls(_) => &self.families.tls_errors,
            Reason::Connect(_) => &self.families.connect_errors,
        };
        let address_value = self.labels.lock().addresses.admit(address, Instant::now());
        family.with_label_values(&[&self.member_value(member), &address_value, reason]).inc();
        if let Some(suppressed) = self.may_log(reason, &address_value, ERROR_LOG_INTERVAL) {
            let (member, detail) = (member.as_str(), failure.detail.as_str());
            tracing::warn!(reason, member, address, detail, fix, suppressed, "{cause}");
        }
    }

    pub fn refused(&self, refusal: Refusal) {
        let Cause { label: reason, cause, fix } = refusal.cause();
        self.families.connections_refused.with_label_values(&[reason]).inc();
        if let Some(suppressed) = self.may_log(reason, "", ERROR_LOG_INTERVAL) {
            tracing::warn!(reason, fix, suppressed, "connection refused: {cause}");
        }
    }

    /// Counted every time, and logged once for each `detail`.
    pub fn finding(&self, finding: Finding, detail: &str) {
        let Cause { label: kind, cause, fix } = finding.cause();
        self.families.findings.with_label_values(&[kind]).inc();
        if self.may_log(kind, detail, FINDING_LOG_INTERVAL).is_some() {
            let detail = Some(detail).filter(|detail| !detail.is_empty());
            // Unquoted and last, so that a command in it can be copied as it stands.
            tracing::warn!(kind, detail, %fix, "{cause}");
        }
    }

    pub fn slow_call(&self, member: &str, call: &Call) {
        if let Some(suppressed) = self.may_log(call.route.method, member, SLOW_LOG_INTERVAL) {
            tracing::warn!(
                member,
                api = call.route.api.label(),
                method = call.route.method,
                code = call.code.to_string(),
                request_bytes = call.request_bytes,
                response_bytes = call.response_bytes,
                seconds = call.duration.as_millis() as f64 / 1000.0,
                suppressed,
                "slow call"
            );
        }
    }

    /// Whether a line is due, and if so how many like it were left out.
    pub fn may_log(&self, topic: &'static str, subject: &str, interval: Duration) -> Option<u64> {
        self.limiter.admit(topic, subject, interval, Instant::now())
    }

    pub fn identity_reloaded(&self, ok: bool) {
        self.families.identity_reloads.with_label_values(&[if ok { "ok" } else { "error" }]).inc();
    }

    pub fn set_identity_expiry(&self, client: i64, ca: i64) {
        self.families.certificate_expiry.with_label_values(&["client", ""]).set(client);
        self.families.certificate_expiry.with_label_values(&["ca", ""]).set(ca);
    }

    /// Replaces `member_info`. Each row is a member, its id, its cluster's id and an address.
    pub fn set_members(&self, rows: Vec<[String; 4]>) {
        let mut labels = self.labels.lock();
        for departed in labels.member_info.iter().filter(|row| !rows.contains(row)) {
            _ = self.families.member_info.remove_label_values(departed);
        }
        for row in &rows {
            self.families.member_info.with_label_values(row).set(1);
        }
        labels.current_names = rows.iter().map(|[name, ..]| name.clone()).collect();
        labels.member_info = rows;
    }

    /// Removes the series of departed members and of addresses that are no longer dialled.
    pub fn expire(&self, now: Instant) {
        let Labels { names, addresses, current_names, .. } = &mut *self.labels.lock();
        let departed = names.expire(now, SERIES_TTL, current_names);
        for value in departed.into_iter().chain(addresses.expire(now, SERIES_TTL, &[])) {
            self.families.forget(&value);
        }
    }

    fn member_value(&self, member: &MemberLabel) -> Arc<str> {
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
    use crate::protocol::Protocol;

    #[test]
    fn only_a_departed_members_series_expire() {
        let telemetry = Telemetry::new(false);
        let open =
            |name: &str| ConnectionSeries::open(&telemetry, &MemberLabel::Name(name.into()), Protocol::Http2, None);
        telemetry.set_members(vec![["stays", "1", "9", ""].map(String::from)]);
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
    fn a_members_name_stays_text() {
        let telemetry = Telemetry::new(false);
        telemetry.set_members(vec![["a\"} 1\nfake 2", "1", "9", ""].map(String::from)]);
        assert!(telemetry.render().contains(r#"member="a\"} 1\nfake 2"} 1"#));
    }
}
