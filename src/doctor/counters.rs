//! The errors and findings that the running sidecar has counted.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::exposition::Sample;
use super::report::Check;
use crate::net::HostPort;
use crate::telemetry::{Cause, ConnectReason, Finding, MemberLabel, Refusal, TlsReason};

const TLS_ERRORS: &str = "tls_errors_total";
const CONNECT_ERRORS: &str = "connect_errors_total";
const REFUSALS: &str = "connections_refused_total";
const FINDINGS: &str = "findings_total";
const KTLS_ENABLED: &str = "ktls_enabled";

/// The series of one scrape that are above zero.
pub struct Counters(Vec<Series>);

#[derive(Debug, PartialEq)]
struct Series {
    family: &'static str,
    labels: BTreeMap<String, String>,
    count: u64,
}

/// Counts are the past, and may have been mended since, so they warn and never fail.
pub fn checks(counters: Option<&Counters>) -> Vec<Check> {
    let Some(counters) = counters else {
        return vec![Check::new("counted", "", "only a running sidecar has errors and findings").not_checked()];
    };
    let mut checks = Vec::new();
    for series in counters.0.iter().filter(|series| series.family != KTLS_ENABLED) {
        let (member, address) = (series.label("member"), series.label("address"));
        let times = if series.count == 1 { "once".to_owned() } else { format!("{} times", series.count) };
        let place = if address == member { String::new() } else { format!(" at {address}") };
        let subject = if member.is_empty() { "sidecar" } else { member };
        let check = Check::new("counted", subject, format!("{times}{place} since the sidecar started"));
        checks.push(check.warning(series.cause().unwrap_or(Cause {
            label: "unknown",
            cause: "the sidecar has counted something that this doctor has no words for",
            fix: "read the sidecar's log, or run the doctor of its own version",
        })));
    }
    if checks.is_empty() {
        checks.push(Check::new("counted", "sidecar", "no errors and no findings since it started"));
    }
    checks
}

impl Counters {
    pub fn parse(metrics: &str) -> Self {
        Self(metrics.lines().filter_map(Series::parse).filter(|series| series.count > 0).collect())
    }

    pub fn ktls_enabled(&self) -> bool {
        self.of(KTLS_ENABLED).next().is_some()
    }

    pub fn has(&self, finding: Finding) -> bool {
        self.of(FINDINGS).any(|series| series.cause() == Some(finding.cause()))
    }

    /// Where the app has failed to reach etcd.
    pub fn failed_places(&self) -> impl Iterator<Item = HostPort> {
        let failures = self.of(TLS_ERRORS).chain(self.of(CONNECT_ERRORS));
        let of_etcd = failures.filter(|series| series.label("member") != MemberLabel::HttpProxy.as_str());
        // `other` has no port.
        let addresses = of_etcd.map(|series| series.label("address")).filter(|address| address.contains(':'));
        addresses.filter_map(|address| HostPort::endpoint(address).ok())
    }

    /// Why the sidecar has failed to connect to `address` since the `earlier` scrape, if it has.
    pub fn new_connect_error(&self, earlier: &Self, address: SocketAddr) -> Option<Cause> {
        let rose = |series: &&Series| {
            let before = earlier.of(series.family).find(|before| before.labels == series.labels);
            series.count > before.map_or(0, |before| before.count)
        };
        let loops = self.of(REFUSALS).filter(|series| series.cause() == Some(Refusal::Loop.cause()));
        let errors = self.of(CONNECT_ERRORS).filter(|series| series.label("address") == address.to_string());
        loops.chain(errors).find(rose)?.cause()
    }

    fn of(&self, family: &str) -> impl Iterator<Item = &Series> {
        self.0.iter().filter(move |series| series.family == family)
    }
}

impl Series {
    /// `None` for a line of any other family.
    fn parse(line: &str) -> Option<Self> {
        let Sample { name, labels, value } = Sample::parse(line.strip_prefix("etcd_sidecar_")?)?;
        let families = [TLS_ERRORS, CONNECT_ERRORS, REFUSALS, FINDINGS, KTLS_ENABLED];
        Some(Self { family: families.into_iter().find(|family| *family == name)?, labels, count: value as u64 })
    }

    fn label(&self, name: &str) -> &str {
        self.labels.get(name).map_or("", String::as_str)
    }

    fn cause(&self) -> Option<Cause> {
        let is = |label| move |cause: &Cause| cause.label == self.label(label);
        match self.family {
            TLS_ERRORS => TlsReason::ALL.iter().map(|reason| reason.cause()).find(is("reason")),
            CONNECT_ERRORS => ConnectReason::ALL.iter().map(|reason| reason.cause()).find(is("reason")),
            REFUSALS => Refusal::ALL.iter().map(|reason| reason.cause()).find(is("reason")),
            _ => Finding::ALL.iter().map(|kind| kind.cause()).find(is("kind")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::{Failure, Telemetry};

    #[test]
    fn a_real_scrape_is_read_back_whatever_a_member_is_called() {
        let (telemetry, name) = (Telemetry::new(true), "a\",reason=\"x\"} 7\n\\");
        let refused = Failure::connect(ConnectReason::Refused, "");
        let before = Counters::parse(&telemetry.render());
        telemetry.failure(&MemberLabel::Name(name.into()), "[fd00::1]:2379", &refused);
        telemetry.failure(&MemberLabel::HttpProxy, "10.0.0.9:3128", &refused);
        let after = Counters::parse(&telemetry.render());

        assert!(after.ktls_enabled());
        assert!(checks(Some(&after)).iter().any(|check| check.subject == name && check.is(refused.reason.cause())));
        assert_eq!(after.failed_places().map(|place| place.to_string()).collect::<Vec<_>>(), ["[fd00::1]:2379"]);
        let address = "[fd00::1]:2379".parse().unwrap();
        assert_eq!(after.new_connect_error(&before, address), Some(refused.reason.cause()));
        assert_eq!(after.new_connect_error(&after, address), None);
    }

    #[test]
    fn a_line_that_is_cut_off_is_left_out() {
        for line in
            ["etcd_sidecar_findings_total{kind=\"a 1", "etcd_sidecar_findings_total{kind=\"a\\ 1", "etcd_sidecar_"]
        {
            assert_eq!(Series::parse(line), None, "{line}");
        }
    }
}
