//! What the sidecar should achieve, judged within one run.

use serde::Serialize;

use self::Goal::{AtMost, Flat, Within};
use crate::peer::{Class, Kind, Peer};
use crate::results::Metric::{self, *};
use crate::results::{Results, Series};
use crate::workload::Workload::{self, *};

const FLOOR: Rivals = Rivals::One(Kind::Floor);
const HAPROXY: Rivals = Rivals::One(Kind::HaproxyTcp);
const AUTO: Subject = Subject::Emulated(Kind::SidecarAutoKtls);
const KTLS: Subject = Subject::Emulated(Kind::SidecarKtls);
const KTLS_L4: Subject = Subject::Emulated(Kind::SidecarL4Ktls);

const POLICY: Subject = Subject::Other(Kind::SidecarPolicy);
const LARGE_POLICY: Subject = Subject::Other(Kind::SidecarLargePolicy);
const ACCESS_LOG: Subject = Subject::Other(Kind::SidecarAccessLog);
const NEITHER: Rivals = Rivals::One(Kind::Sidecar);
const SMALL_POLICY: Rivals = Rivals::One(Kind::SidecarPolicy);

const LAST_RELEASE: Rivals = Rivals::One(Kind::LastRelease);

const TARGETS: [Target; 51] = [
    Target::new("CPU per call: serial", Serial, ProxyCpuUs, AtMost(1.0, LAST_RELEASE)),
    Target::new("CPU per call: busy", Busy, ProxyCpuUs, AtMost(1.0, LAST_RELEASE)),
    Target::new("CPU per call: bulk", Bulk, ProxyCpuUs, AtMost(1.0, LAST_RELEASE)),
    Target::new("CPU per call: put", Put, ProxyCpuUs, AtMost(1.0, LAST_RELEASE)),
    Target::new("CPU per watch event", Watch, ProxyCpuUs, AtMost(1.0, LAST_RELEASE)),
    Target::new("CPU per call: json", Json, ProxyCpuUs, AtMost(1.0, LAST_RELEASE)),
    Target::new("CPU per call: translated", Translated, ProxyCpuUs, AtMost(1.0, LAST_RELEASE)),
    Target::new("CPU per call: connect", Connect, ProxyCpuUs, AtMost(1.0, LAST_RELEASE)),
    Target::new("CPU per call: own-tls", OwnTls, ProxyCpuUs, AtMost(1.0, LAST_RELEASE)),
    Target::new("CPU per call: https-serial", HttpsSerial, ProxyCpuUs, AtMost(1.0, LAST_RELEASE)),
    Target::new("CPU per call: https-busy", HttpsBusy, ProxyCpuUs, AtMost(1.0, LAST_RELEASE)),
    Target::new("CPU per call: serial", Serial, ProxyCpuUs, AtMost(1.10, FLOOR)),
    Target::new("CPU per call: busy", Busy, ProxyCpuUs, AtMost(1.10, FLOOR)),
    Target::new("CPU per call: bulk", Bulk, ProxyCpuUs, AtMost(1.20, FLOOR)),
    Target::new("CPU per call: connect", Connect, ProxyCpuUs, AtMost(1.30, FLOOR)),
    Target::new("CPU per watch event", Watch, ProxyCpuUs, AtMost(0.85, Rivals::Tunnels)),
    Target::new("CPU per call: https-serial", HttpsSerial, ProxyCpuUs, AtMost(1.0, Rivals::Tunnels)),
    Target::new("CPU per call: https-busy", HttpsBusy, ProxyCpuUs, AtMost(1.0, Rivals::Tunnels)),
    Target::new("p50: translated", Translated, P50Us, AtMost(1.0, Rivals::One(Kind::Direct))),
    Target::new("CPU per MiB by splice: stand-in", StandIn, ProxyCpuUs, AtMost(1.0, Rivals::One(Kind::StandInCopy)))
        .of(Subject::Other(Kind::StandInSplice)),
    Target::new("system calls, --ktls auto: serial", Serial, SystemCalls, AtMost(1.0, Rivals::One(Kind::Sidecar)))
        .of(AUTO),
    Target::new("system calls per MiB, kTLS: bulk", Bulk, SystemCalls, Within(300.0, "calls")).of(KTLS),
    Target::new("system calls per MiB, kTLS: queued", Queued, SystemCalls, Within(300.0, "calls")).of(KTLS),
    Target::new("bytes not spliced, kTLS: queued", Queued, CopiedPercent, Within(10.0, "%")).of(KTLS),
    Target::new("system calls per MiB, kTLS, l4: bulk", Bulk, SystemCalls, Within(200.0, "calls")).of(KTLS_L4),
    Target::new("system calls per MiB, kTLS, l4: queued", Queued, SystemCalls, Within(200.0, "calls")).of(KTLS_L4),
    Target::new("bytes not spliced, kTLS, l4: queued", Queued, CopiedPercent, Within(10.0, "%")).of(KTLS_L4),
    Target::new("worst wait: beside-bulk", BesideBulk, WorstWaitMs, AtMost(1.5, HAPROXY)),
    Target::new("peak RSS: slow-readers", SlowReaders, PeakRssMib, Within(24.0, "MiB")),
    Target::new("RSS afterwards: slow-readers", SlowReaders, RssMib, Within(12.0, "MiB")),
    Target::new("socket memory: slow-readers", SlowReaders, SocketMib, AtMost(0.5, HAPROXY)),
    // Bulk is the last of the three in one process.
    Target::new("peak RSS over serial, busy and bulk", Bulk, PeakRssMib, Within(9.5, "MiB")),
    Target::new("per idle connection: idle-1k", Idle1k, KibPerConnection, Within(14.0, "KiB")),
    Target::new("per idle connection: idle-10k", Idle10k, KibPerConnection, Flat(1.10, Idle1k)),
    Target::new("peak RSS: large-reads", LargeReads, PeakRssMib, Within(40.0, "MiB")),
    Target::new("peak RSS: many-large-reads", ManyLargeReads, PeakRssMib, Within(40.0, "MiB")),
    Target::new("peak RSS: stalled-watchers", StalledWatchers, PeakRssMib, Within(40.0, "MiB")),
    Target::new("peak RSS: many-stalled-watchers", ManyStalledWatchers, PeakRssMib, Within(40.0, "MiB")),
    Target::new("per idle watcher: idle-json", IdleJson, KibPerConnection, Within(25.0, "KiB")),
    Target::new("worst wait: beside-connects", BesideConnects, WorstWaitMs, Within(100.0, "ms")),
    Target::new("worst wait: beside-watchers", BesideWatchers, WorstWaitMs, Within(100.0, "ms")),
    Target::new("CPU per call, 100 rules: serial", Serial, ProxyCpuUs, AtMost(1.0, Rivals::Http2Proxies)).of(POLICY),
    Target::new("CPU per call, 100 rules: busy", Busy, ProxyCpuUs, AtMost(0.7, Rivals::Http2Proxies)).of(POLICY),
    Target::new("CPU per call, 10,000 rules: serial", Serial, ProxyCpuUs, AtMost(1.1, SMALL_POLICY)).of(LARGE_POLICY),
    Target::new("CPU per call, 10,000 rules: busy", Busy, ProxyCpuUs, AtMost(1.1, SMALL_POLICY)).of(LARGE_POLICY),
    Target::new("CPU per call, 100 rules and a log: serial", Serial, ProxyCpuUs, AtMost(1.15, NEITHER)).of(ACCESS_LOG),
    Target::new("CPU per call, 100 rules and a log: busy", Busy, ProxyCpuUs, AtMost(1.25, NEITHER)).of(ACCESS_LOG),
    Target::new("CPU per call, 100 rules and a log: bulk", Bulk, ProxyCpuUs, AtMost(1.05, NEITHER)).of(ACCESS_LOG),
    Target::new("CPU per call, 100 rules and a log: put", Put, ProxyCpuUs, AtMost(1.05, NEITHER)).of(ACCESS_LOG),
    Target::new("RSS, 100 rules and a log: watch-streams", WatchStreams, RssMib, AtMost(1.2, NEITHER)).of(ACCESS_LOG),
    Target::new("peak RSS, 100 rules and a log", Bulk, PeakRssMib, Within(16.0, "MiB")).of(ACCESS_LOG),
];

#[derive(Serialize)]
pub struct Verdict {
    pub sidecar: String,
    pub figure: &'static str,
    pub target: String,
    /// `None` if the run lacks something that the target needs.
    pub finding: Option<Finding>,
}

#[derive(Serialize)]
pub struct Finding {
    /// The figure, or its ratio within each round.
    pub series: Series,
    /// `×` for a ratio.
    pub unit: &'static str,
    pub against: Option<String>,
    pub standing: Standing,
}

/// By the median, and narrowly if the interval has the limit in it.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Met,
    MetNarrowly,
    MissedNarrowly,
    Missed,
}

/// Every target, for each `l7` sidecar that was measured.
pub fn judge(results: &Results) -> Vec<Verdict> {
    let verdicts = |sidecar: &Peer| {
        TARGETS.map(|target| Verdict {
            sidecar: sidecar.name.clone(),
            figure: target.figure,
            target: target.goal.describe(),
            finding: target.judge(results, sidecar),
        })
    };
    results.peers().into_iter().filter(|peer| peer.kind.is_l7_sidecar()).flat_map(verdicts).collect()
}

struct Target {
    figure: &'static str,
    workload: Workload,
    metric: Metric,
    goal: Goal,
    subject: Subject,
}

enum Subject {
    Sidecar,
    Other(Kind),
    Emulated(Kind),
}

impl Target {
    const fn new(figure: &'static str, workload: Workload, metric: Metric, goal: Goal) -> Self {
        Self { figure, workload, metric, goal, subject: Subject::Sidecar }
    }

    const fn of(self, subject: Subject) -> Self {
        Self { subject, ..self }
    }

    fn judge(&self, results: &Results, sidecar: &Peer) -> Option<Finding> {
        let results = if matches!(self.subject, Subject::Emulated(_)) { results.emulated.as_deref()? } else { results };
        let own = match self.subject {
            Subject::Sidecar => results.series(sidecar, self.workload, self.metric)?,
            Subject::Other(kind) | Subject::Emulated(kind) => self.best(results, Rivals::One(kind))?.1,
        };
        let has_core = Workload::CORE.iter().all(|core| results.workloads().contains(core));
        let ratio = |(name, other)| (own.over(other), "×", Some(name));
        let (limit, (series, unit, against)) = match self.goal {
            _ if (self.workload, self.metric) == (Bulk, PeakRssMib) && !has_core => return None,
            AtMost(limit, rivals) => (limit, ratio(self.best(results, rivals)?)),
            Flat(limit, smaller) => {
                (limit, ratio((smaller.to_string(), results.series(sidecar, smaller, self.metric)?)))
            }
            Within(limit, unit) => (limit, (own.clone(), unit, None)),
        };
        let standing = match [series.low, series.median, series.high].map(|value| value <= limit) {
            [_, _, true] => Standing::Met,
            [_, true, _] => Standing::MetNarrowly,
            [true, _, _] => Standing::MissedNarrowly,
            _ => Standing::Missed,
        };
        Some(Finding { series, unit, against, standing })
    }

    fn best<'a>(&self, results: &'a Results, rivals: Rivals) -> Option<(String, &'a Series)> {
        let cells = results.of(self.workload).filter(|cell| rivals.include(cell.peer.kind));
        let measured = cells.filter_map(|cell| Some((cell.peer.name.clone(), cell.series(self.metric)?)));
        measured.min_by(|one, other| one.1.median.total_cmp(&other.1.median))
    }
}

#[derive(Clone, Copy)]
enum Goal {
    /// Times the lowest figure among the rivals.
    AtMost(f64, Rivals),
    Within(f64, &'static str),
    /// Times its own figure on a smaller workload.
    Flat(f64, Workload),
}

impl Goal {
    fn describe(self) -> String {
        match self {
            AtMost(limit, Rivals::Tunnels) => format!("≤ {limit:.2} × the cheapest tunnel"),
            AtMost(limit, Rivals::Http2Proxies) => format!("≤ {limit:.2} × the cheapest HTTP/2 proxy"),
            AtMost(limit, Rivals::One(kind)) => format!("≤ {limit:.2} × {}", kind.label()),
            Within(limit, unit) => format!("≤ {limit} {unit}"),
            Flat(limit, smaller) => format!("≤ {limit:.2} × {smaller}"),
        }
    }
}

#[derive(Clone, Copy)]
enum Rivals {
    Tunnels,
    Http2Proxies,
    One(Kind),
}

impl Rivals {
    fn include(self, kind: Kind) -> bool {
        match self {
            Self::Tunnels => kind.class() == Class::Tunnel,
            Self::Http2Proxies => kind.class() == Class::Http2Proxy,
            Self::One(rival) => kind == rival,
        }
    }
}
