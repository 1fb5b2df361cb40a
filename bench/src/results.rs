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
}

impl Results {
    pub fn of(&self, workload: Workload) -> impl Iterator<Item = &Cell> {
        self.cells.iter().filter(move |cell| cell.workload == workload)
    }

    pub fn series(&self, peer: &Peer, workload: Workload, metric: Metric) -> Option<&Series> {
        self.of(workload).find(|cell| cell.peer.name == peer.name)?.series(metric)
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
        self.cells.iter().filter_map(failure).collect()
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
    P50Us,
    P99Us,
    CallsPerSecond,
    Calls,
    PeakRssMib,
    Connections,
    RssMib,
    KibPerConnection,
}

/// One figure, over the rounds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Series {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    pub rounds: Vec<f64>,
}

impl Series {
    fn push(&mut self, value: f64) {
        self.rounds.push((value * 1000.0).round() / 1000.0);
        let mut sorted = self.rounds.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        (self.min, self.max) = (sorted[0], sorted[last]);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_keeps_its_median_and_range() {
        let summary = |series: Series| (series.min, series.median, series.max);
        assert_eq!(summary(Series::from_iter([9.0, 1.0, 2.0])), (1.0, 2.0, 9.0));
        assert_eq!(summary(Series::from_iter([9.0, 1.0, 2.0, 4.0])), (1.0, 3.0, 9.0));
    }
}
