//! What the sidecar should achieve in `l7` mode, judged within one run.

use serde::Serialize;

use crate::peer::{Class, Peer};
use crate::results::{Metric, Results, Series};
use crate::workload::Workload::{self, Bulk, Busy, HttpsBusy, HttpsSerial, Idle1k, Idle10k, Serial, Translated};

const TARGETS: [Target; 13] = [
    Target::new("CPU per call: serial", Serial, Metric::ProxyCpuUs, Goal::AtMost(0.75, Rivals::Tunnels)),
    Target::new("CPU per call: busy", Busy, Metric::ProxyCpuUs, Goal::AtMost(0.95, Rivals::Tunnels)),
    Target::new("CPU per call: bulk", Bulk, Metric::ProxyCpuUs, Goal::AtMost(0.90, Rivals::All)),
    Target::new("CPU per call: serial", Serial, Metric::ProxyCpuUs, Goal::AtMost(0.55, Rivals::Http2Proxies)),
    Target::new("CPU per call: busy", Busy, Metric::ProxyCpuUs, Goal::AtMost(0.55, Rivals::Http2Proxies)),
    Target::new("p50: serial", Serial, Metric::P50Us, Goal::BelowAll),
    Target::new("CPU per call: https-serial", HttpsSerial, Metric::ProxyCpuUs, Goal::BelowAll),
    Target::new("CPU per call: https-busy", HttpsBusy, Metric::ProxyCpuUs, Goal::BelowAll),
    Target::new("p50: translated", Translated, Metric::P50Us, Goal::AtMost(1.0, Rivals::Direct)),
    // Bulk is the last of the three in one process.
    Target::new("peak RSS over serial, busy and bulk", Bulk, Metric::PeakRssMib, Goal::Within(10.0, "MiB")),
    Target::new("per idle connection: idle-1k", Idle1k, Metric::KibPerConnection, Goal::Within(24.0, "KiB")),
    Target::new("per idle connection: idle-10k", Idle10k, Metric::KibPerConnection, Goal::Within(24.0, "KiB")),
    Target::new("per idle connection: idle-10k", Idle10k, Metric::KibPerConnection, Goal::Flat(1.10, Idle1k)),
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
    /// A median, or a ratio of two.
    pub value: f64,
    /// `×`, or a unit of memory.
    pub unit: &'static str,
    pub against: Option<String>,
    /// The same, within each round.
    pub by_round: Series,
    pub met: bool,
}

/// Every target, for each `l7` sidecar that was measured.
pub fn judge(results: &Results) -> Vec<Verdict> {
    let mut sidecars = Vec::<&Peer>::new();
    for cell in results.cells.iter().filter(|cell| cell.peer.kind.is_l7_sidecar() && cell.is_running()) {
        if sidecars.iter().all(|known| known.name != cell.peer.name) {
            sidecars.push(&cell.peer);
        }
    }
    let verdicts = |sidecar: &Peer| {
        TARGETS.map(|target| Verdict {
            sidecar: sidecar.name.clone(),
            figure: target.figure,
            target: target.goal.describe(),
            finding: target.judge(results, sidecar),
        })
    };
    sidecars.into_iter().flat_map(verdicts).collect()
}

struct Target {
    figure: &'static str,
    workload: Workload,
    metric: Metric,
    goal: Goal,
}

impl Target {
    const fn new(figure: &'static str, workload: Workload, metric: Metric, goal: Goal) -> Self {
        Self { figure, workload, metric, goal }
    }

    fn judge(&self, results: &Results, sidecar: &Peer) -> Option<Finding> {
        let own = results.series(sidecar, self.workload, self.metric)?;
        if self.metric == Metric::PeakRssMib && !Workload::CORE.iter().all(|core| results.workloads().contains(core)) {
            return None;
        }
        let best = |rivals: Rivals| {
            let cells = results.of(self.workload).filter(|cell| rivals.include(cell.peer.kind.class()));
            let measured = cells.filter_map(|cell| Some((cell.peer.name.clone(), cell.series(self.metric)?)));
            measured.min_by(|one, other| one.1.median.total_cmp(&other.1.median))
        };
        let ratio = |(name, other): (String, &Series), holds: &dyn Fn(f64) -> bool| {
            let value = own.median / other.median;
            let by_round = own.rounds.iter().zip(&other.rounds).map(|(own, other)| own / other).collect();
            Finding { value, unit: "×", against: Some(name), by_round, met: holds(value) }
        };
        Some(match self.goal {
            Goal::AtMost(limit, rivals) => ratio(best(rivals)?, &|value| value <= limit),
            Goal::BelowAll => ratio(best(Rivals::All)?, &|value| value < 1.0),
            Goal::Flat(limit, smaller) => {
                ratio((smaller.to_string(), results.series(sidecar, smaller, self.metric)?), &|value| value <= limit)
            }
            Goal::Within(limit, unit) => {
                Finding { value: own.median, unit, against: None, by_round: own.clone(), met: own.median <= limit }
            }
        })
    }
}

#[derive(Clone, Copy)]
enum Goal {
    /// Times the lowest figure among the rivals.
    AtMost(f64, Rivals),
    BelowAll,
    Within(f64, &'static str),
    /// Times its own figure on a smaller workload.
    Flat(f64, Workload),
}

impl Goal {
    fn describe(self) -> String {
        match self {
            Self::AtMost(limit, Rivals::Tunnels) => format!("≤ {limit:.2} × the cheapest TCP tunnel"),
            Self::AtMost(limit, Rivals::Http2Proxies) => format!("≤ {limit:.2} × the cheapest HTTP/2 proxy"),
            Self::AtMost(limit, Rivals::All) => format!("≤ {limit:.2} × the cheapest proxy"),
            Self::AtMost(limit, Rivals::Direct) => format!("≤ {limit:.2} × the app's own mTLS"),
            Self::BelowAll => "below every proxy's".to_owned(),
            Self::Within(limit, unit) => format!("≤ {limit} {unit}"),
            Self::Flat(limit, smaller) => format!("no growth: ≤ {limit:.2} × {smaller}"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Rivals {
    Tunnels,
    Http2Proxies,
    All,
    Direct,
}

impl Rivals {
    fn include(self, class: Class) -> bool {
        match class {
            Class::Tunnel => matches!(self, Self::Tunnels | Self::All),
            Class::Http2Proxy => matches!(self, Self::Http2Proxies | Self::All),
            Class::NoProxy => self == Self::Direct,
            Class::Sidecar => false,
        }
    }
}
