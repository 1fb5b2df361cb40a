//! The metrics' names, labels and help. They are a public contract: see docs/monitoring.md.

use std::collections::BTreeMap;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::process_collector::ProcessCollector;
use prometheus::proto::{Counter, MetricFamily};
use prometheus::{
    GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
};

use super::{ProblemCount, ProblemState};

/// There are few buckets, because each adds a series for every member.
const RENEWAL_BUCKETS: [f64; 5] = [0.005, 0.05, 0.25, 1.0, 5.0];

pub struct Families {
    registry: Registry,
    pub request_duration: HistogramVec,
    pub requests: IntCounterVec,
    pub streams_active: IntGaugeVec,
    pub response_bytes: IntCounterVec,
    pub etcd_errors: IntCounterVec,
    pub member_has_leader: IntGaugeVec,
    pub member_avoided: IntGaugeVec,
    pub connections_steered: IntCounterVec,
    pub member_revision: IntGaugeVec,
    pub member_raft_term: IntGaugeVec,
    pub watches_active: IntGaugeVec,
    pub watch_events: IntCounterVec,
    pub watch_cancels: IntCounterVec,
    pub lease_renewals: IntCounterVec,
    pub lease_renewal_duration: HistogramVec,
    pub tls_errors: IntCounterVec,
    pub connect_errors: IntCounterVec,
    pub handshake_duration: HistogramVec,
    pub member_rtt: GaugeVec,
    pub connections: IntCounterVec,
    pub connections_active: IntGaugeVec,
    pub connections_refused: IntCounterVec,
    pub connections_lost: IntCounterVec,
    pub log_lines_dropped: IntCounter,
    pub bytes: IntCounterVec,
    pub member_info: IntGaugeVec,
    pub certificate_expiry: IntGaugeVec,
    pub certificate_info: IntGaugeVec,
    pub identity_reloads: IntCounterVec,
    pub findings: IntCounterVec,
    app_failing: IntGaugeVec,
    problem_info: IntGaugeVec,
    pub gateway_memory: IntGauge,
    pub policy_decisions: IntCounterVec,
    pub policy_info: IntGaugeVec,
    pub policy_reloads: IntCounterVec,
    pub calls_delayed: IntCounterVec,
    pub call_delay: HistogramVec,
    pub access_log_lines_dropped: IntCounter,
    pub ktls_enabled: IntGauge,
    pub connections_old_identity: IntGauge,
    pub bulk_cpu: GaugeVec,
    pub bulk_path_chosen: IntGaugeVec,
    pub tasks: IntGauge,
}

impl Families {
    pub fn set_failing(&self, by_reason: &BTreeMap<&'static str, bool>) {
        // A reason may have been forgotten with its member.
        self.app_failing.reset();
        for (reason, is_failing) in by_reason {
            self.app_failing.with_label_values(&[reason]).set(i64::from(*is_failing));
        }
    }

    /// A member with several addresses has the state of the worst.
    pub fn set_problems(&self, counted: &[ProblemCount]) {
        let mut states = BTreeMap::new();
        for ProblemCount { problem, member, state, .. } in counted {
            let worst = states.entry((problem, member)).or_insert(ProblemState::Over);
            *worst = *state.max(worst);
        }
        self.problem_info.reset();
        for ((problem, member), state) in states {
            self.problem_info
                .with_label_values(&[problem.source(), problem.cause().label, member, state.label()])
                .set(1);
        }
    }

    pub fn new(latency_buckets: &[f64]) -> Self {
        let registry = Registry::new();
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("etcd_sidecar");
        let counter = |name, help, labels: &[&str]| add(&registry, IntCounterVec::new(opts(name, help), labels));
        let gauge = |name, help, labels: &[&str]| add(&registry, IntGaugeVec::new(opts(name, help), labels));
        let histogram = |name, help, labels: &[&str], buckets: &[f64]| {
            add(&registry, HistogramVec::new(HistogramOpts::from(opts(name, help)).buckets(buckets.into()), labels))
        };
        _ = registry.register(Box::new(ProcessCollector::for_self()));
        gauge("build_info", "Always 1, with the sidecar's version.", &["version"])
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        let failure = &["member", "address", "reason"];
        Self {
            request_duration: histogram(
                "request_duration_seconds",
                "Time from a request's head to the end of its reply, without streams and calls that block by design.",
                &["member", "api", "method"],
                latency_buckets,
            ),
            requests: counter("requests_total", "Finished calls.", &["member", "api", "method", "code"]),
            streams_active: gauge(
                "streams_active",
                "Open streams and calls that block by design.",
                &["member", "method"],
            ),
            response_bytes: counter(
                "response_bytes_total",
                "Bytes in the replies of finished calls.",
                &["member", "method"],
            ),
            etcd_errors: counter("etcd_errors_total", "Errors that etcd itself gave.", &["member", "method", "error"]),
            member_has_leader: gauge("member_has_leader", "1 if a member that the app uses has a leader.", &["member"]),
            member_revision: gauge("member_revision", "The revision in the member's last reply.", &["member"]),
            member_raft_term: gauge(
                "member_raft_term",
                "The term in the member's last reply. Each election raises it.",
                &["member"],
            ),
            watches_active: gauge("watches_active", "Open watches.", &["member"]),
            watch_events: counter("watch_events_total", "Events that watches delivered.", &["member"]),
            watch_cancels: counter("watch_cancels_total", "Watches that ended or were refused.", &["member", "reason"]),
            lease_renewals: counter("lease_renewals_total", "Answered renewals of leases.", &["member", "result"]),
            lease_renewal_duration: histogram(
                "lease_renewal_duration_seconds",
                "Time that renewals of leases took.",
                &["member"],
                &RENEWAL_BUCKETS,
            ),
            tls_errors: counter("tls_errors_total", "TLS failures towards members.", failure),
            connect_errors: counter("connect_errors_total", "Failures to open a TCP connection.", failure),
            handshake_duration: histogram(
                "tls_handshake_duration_seconds",
                "Time that TLS handshakes took.",
                &["member"],
                latency_buckets,
            ),
            member_rtt: add(
                &registry,
                GaugeVec::new(
                    opts("member_rtt_seconds", "The least TCP round-trip time of the last five minutes."),
                    &["member"],
                ),
            ),
            connections: counter("connections_total", "Connections that reached a member.", &["member", "protocol"]),
            connections_active: gauge("connections_active", "Open connections.", &["member", "protocol"]),
            connections_refused: counter(
                "connections_refused_total",
                "Connections that the sidecar turned away.",
                &["reason"],
            ),
            member_avoided: gauge(
                "member_avoided",
                "1 while a member fails a read that another member passes.",
                &["member", "reason"],
            ),
            connections_steered: counter(
                "connections_steered_total",
                "gRPC connections whose clients were told to leave an avoided member.",
                &["member", "reason"],
            ),
            connections_lost: counter(
                "connections_lost_total",
                "Open connections that a member reset, or stopped acknowledging.",
                &["member", "reason"],
            ),
            log_lines_dropped: add(
                &registry,
                IntCounter::with_opts(opts("log_lines_dropped_total", "Log lines that standard error did not take.")),
            ),
            gateway_memory: add(
                &registry,
                IntGauge::with_opts(opts("gateway_memory_bytes", "How much of --gateway-memory is in use.")),
            ),
            policy_decisions: counter(
                "policy_decisions_total",
                "Calls and watches that the policy has judged.",
                &["method", "verdict"],
            ),
            policy_info: gauge(
                "policy_info",
                "Always 1, with the loaded policy's mode and digest.",
                &["mode", "digest"],
            ),
            policy_reloads: counter("policy_reloads_total", "Changes to the policy file.", &["result"]),
            calls_delayed: counter(
                "calls_delayed_total",
                "Calls that had to wait for one of the policy's limits.",
                &["limit"],
            ),
            call_delay: histogram("call_delay_seconds", "How long those calls waited.", &[], latency_buckets),
            access_log_lines_dropped: add(
                &registry,
                IntCounter::with_opts(opts(
                    "access_log_lines_dropped_total",
                    "Lines that the access log did not take.",
                )),
            ),
            bytes: counter(
                "bytes_total",
                "Bytes sent to and received from members, without the sidecar's TLS overhead.",
                &["member", "direction", "path"],
            ),
            member_info: gauge(
                "member_info",
                "Always 1, for each known member.",
                &["member", "id", "cluster_id", "address"],
            ),
            certificate_expiry: gauge(
                "certificate_expiry_timestamp_seconds",
                "When the first certificate of a chain expires, in Unix time.",
                &["role", "member", "identity"],
            ),
            certificate_info: gauge(
                "certificate_info",
                "Always 1, with the certificate that expires first in each chain.",
                &["role", "member", "identity", "link", "subject"],
            ),
            identity_reloads: counter(
                "identity_reloads_total",
                "Changes to the identity's files.",
                &["result", "identity"],
            ),
            app_failing: gauge("app_failing", "1 while an app's calls are failing for this reason.", &["reason"]),
            problem_info: gauge(
                "problem_info",
                "Always 1, with the state of each problem that has occurred.",
                &["source", "reason", "member", "state"],
            ),
            findings: counter("findings_total", "Diagnosed mistakes in the set-up.", &["kind"]),
            ktls_enabled: add(
                &registry,
                IntGauge::with_opts(opts("ktls_enabled", "1 if connections may use kernel TLS.")),
            ),
            connections_old_identity: add(
                &registry,
                IntGauge::with_opts(opts("connections_old_identity", "Open connections that have a former etcd user.")),
            ),
            bulk_cpu: add(
                &registry,
                GaugeVec::new(
                    opts("bulk_cpu_seconds", "The CPU time for one MiB, as --ktls auto measured it."),
                    &["path"],
                ),
            ),
            bulk_path_chosen: gauge("bulk_path_chosen", "1 for the path that --ktls auto chose.", &["path"]),
            tasks: add(&registry, IntGauge::with_opts(opts("tasks", "Live asynchronous tasks."))),
            registry,
        }
    }

    /// The default identity's series have no `identity` label.
    pub fn gather(&self) -> Vec<MetricFamily> {
        let mut families = self.registry.gather();
        // The library gives whole seconds.
        let cpu = families.iter_mut().filter(|family| family.name() == "process_cpu_seconds_total");
        for (series, usage) in cpu.flat_map(|family| family.mut_metric()).zip(getrusage(UsageWho::RUSAGE_SELF)) {
            let mut counter = Counter::default();
            counter.set_value((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6);
            series.set_counter(counter);
        }
        for series in families.iter_mut().flat_map(|family| family.mut_metric()) {
            let mut labels = series.take_label();
            labels.retain(|label| label.name() != "identity" || !label.value().is_empty());
            series.set_label(labels);
        }
        families
    }

    /// Removes every series whose `member` or `address` is `value`.
    pub fn forget(&self, value: &str) {
        for family in [&self.request_duration, &self.handshake_duration, &self.lease_renewal_duration] {
            forget(family, value);
        }
        for family in [
            &self.requests,
            &self.tls_errors,
            &self.connect_errors,
            &self.connections,
            &self.connections_lost,
            &self.connections_steered,
            &self.bytes,
            &self.response_bytes,
            &self.etcd_errors,
            &self.watch_events,
            &self.watch_cancels,
            &self.lease_renewals,
        ] {
            forget(family, value);
        }
        for family in [
            &self.streams_active,
            &self.connections_active,
            &self.certificate_expiry,
            &self.certificate_info,
            &self.member_revision,
            &self.member_raft_term,
            &self.watches_active,
        ] {
            forget(family, value);
        }
        forget(&self.member_rtt, value);
    }
}

fn add<C: Collector + Clone + 'static>(registry: &Registry, family: prometheus::Result<C>) -> C {
    let family = family.expect("the names are valid");
    registry.register(Box::new(family.clone())).expect("the names are distinct");
    family
}

fn forget<B: MetricVecBuilder>(family: &MetricVec<B>, value: &str) {
    for series in family.collect().iter().flat_map(|family| family.get_metric()) {
        let labels = series.get_label();
        if labels.iter().any(|label| matches!(label.name(), "member" | "address") && label.value() == value) {
            _ = family.remove(
                &labels.iter().map(|label| (label.name(), label.value())).collect::<std::collections::HashMap<_, _>>(),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    /// It reads this file, since a registry lists only the families that have a series.
    #[test]
    fn the_reference_has_a_row_for_every_family_and_for_no_other() {
        let source: String =
            include_str!("families.rs").split("#[cfg(test)]").next().unwrap().split_whitespace().collect();
        let calls = ["counter(\"", "gauge(\"", "histogram(\"", "opts(\""]
            .into_iter()
            .flat_map(|call| source.split(call).skip(1));
        let declared: BTreeSet<_> = calls.filter_map(|rest| rest.split('"').next()).collect();
        let page = include_str!("../../docs/monitoring.md")
            .lines()
            .skip_while(|line| !line.starts_with("| metric | labels |"));
        let first_cells = page.take_while(|line| line.starts_with('|')).filter_map(|line| line.split('|').nth(1));
        assert_eq!(first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect::<BTreeSet<_>>(), declared);
    }
}
