//! What a run found, as it is kept in the JSON file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::peer::Peer;
use crate::workload::Workload;

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub date: String,
    pub host: Host,
    pub versions: Vec<String>,
    pub rounds: u32,
    pub seconds_per_measurement: f64,
    pub cells: Vec<Cell>,
    /// The run that counted system calls.
    pub emulated: Option<Box<Results>>,
}

impl Results {
    pub fn of(&self, workload: Workload) -> impl Iterator<Item = &Cell> {
        self.cells.iter().filter(move |cell| cell.workload == workload)
    }

    pub fn series(&self, peer: &Peer, workload: Workload, metric: Metric) -> Option<&Series> {
        self.of(workload).find(|cell| cell.peer.name == peer.name)?.series(metric)
    }

    /// Those that were measured at all.
    pub fn peers(&self) -> Vec<&Peer> {
        let mut peers = Vec::<&Peer>::new();
        for cell in self.cells.iter().filter(|cell| cell.is_running()) {
            if peers.iter().all(|known| known.name != cell.peer.name) {
                peers.push(&cell.peer);
            }
        }
        peers
    }

    /// In the order they ran.
    pub fn workloads(&self) -> Vec<Workload> {
        let mut workloads: Vec<_> = self.cells.iter().map(|cell| cell.workload).collect();
        workloads.dedup();
        workloads
    }

    pub fn failures(&self) -> Vec<String> {
        let failure = |cell: &Cell| match &cell.outcome {
            Outcome::Failed(why) => Some(format!("{}, {}: {why}", cell.workload, cell.peer.name)),
            _ => None,
        };
        let emulated = self.emulated.iter().flat_map(|emulated| &emulated.cells);
        self.cells.iter().chain(emulated).filter_map(failure).collect()
    }
}

/// One peer on one workload.
#[derive(Serialize, Deserialize)]
pub struct Cell {
    pub workload: Workload,
    pub peer: Peer,
    #[serde(flatten)]
    pub outcome: Outcome,
}

impl Cell {
    pub fn series(&self, metric: Metric) -> Option<&Series> {
        match &self.outcome {
            Outcome::Measured(metrics) => metrics.get(&metric),
            _ => None,
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.outcome, Outcome::Measured(_))
    }

    /// One failed round spoils the cell.
    pub fn record(&mut self, round: anyhow::Result<Sample>) {
        match (&mut self.outcome, round) {
            (Outcome::Measured(metrics), Ok(sample)) => {
                sample.into_iter().for_each(|(metric, value)| metrics.entry(metric).or_default().push(value));
            }
            (Outcome::Measured(_), Err(error)) => self.outcome = Outcome::Failed(format!("{error:#}")),
            _ => {}
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Measured(BTreeMap<Metric, Series>),
    NotMeasured(String),
    Failed(String),
}

/// One round of one cell.
pub type Sample = BTreeMap<Metric, f64>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    ProxyCpuUs,
    AppCpuUs,
    AppWakeups,
    SystemCalls,
    CopiedPercent,
    WorstWaitMs,
    BulkMibPerSecond,
    SocketMib,
    P50Us,
    P99Us,
    CallsPerSecond,
    Calls,
    PeakRssMib,
    Connections,
    RssMib,
    KibPerConnection,
    LostHang,
    LostCutOff,
    LostServiceHang,
    LostServiceCutOff,
}

/// One figure, over the rounds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Series {
    pub median: f64,
    /// The median's 95% confidence interval. Below six rounds, their whole range.
    pub low: f64,
    pub high: f64,
    pub rounds: Vec<f64>,
}

impl Series {
    /// Round by round, since the machine's speed drifts between them.
    pub fn over(&self, other: &Self) -> Self {
        self.rounds.iter().zip(&other.rounds).map(|(own, other)| own / other).collect()
    }

    fn push(&mut self, value: f64) {
        self.rounds.push((value * 1000.0).round() / 1000.0);
        let mut sorted = self.rounds.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let outside = rounds_outside_interval(sorted.len());
        (self.low, self.high) = (sorted[outside], sorted[last - outside]);
        self.median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
    }
}

impl FromIterator<f64> for Series {
    fn from_iter<T: IntoIterator<Item = f64>>(values: T) -> Self {
        let mut series = Self::default();
        values.into_iter().for_each(|value| series.push(value));
        series
    }
}

/// At each end. The number of rounds below the true median is binomial, whatever their distribution.
fn rounds_outside_interval(rounds: usize) -> usize {
    let mut chance_of_exactly = 0.5_f64.powi(rounds as i32);
    let (mut chance_of_at_most, mut outside) = (chance_of_exactly, 0);
    loop {
        chance_of_exactly *= (rounds - outside) as f64 / (outside + 1) as f64;
        chance_of_at_most += chance_of_exactly;
        if chance_of_at_most > 0.025 {
            return outside;
        }
        outside += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_keeps_its_median_and_interval() {
        let summary = |series: Series| (series.low, series.median, series.high);
        assert_eq!(summary(Series::from_iter([9.0, 1.0, 2.0])), (1.0, 2.0, 9.0));
        assert_eq!(summary(Series::from_iter([9.0, 1.0, 2.0, 4.0])), (1.0, 3.0, 9.0));
        // The sign test's tables give the 6th and the 15th of 20.
        assert_eq!(summary((1..=20).map(f64::from).collect()), (6.0, 10.5, 15.0));
    }
}
