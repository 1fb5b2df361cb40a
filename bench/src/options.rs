//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum, value_parser};

use crate::peer::Kind;
use crate::workload::Workload;

/// Runs etcd-sidecar and its peers on the same work, against real etcd through REDIRECT rules.
#[derive(Parser)]
#[command(bin_name = "bench/run")]
pub struct Options {
    /// Run only these peers
    #[arg(long, value_delimiter = ',')]
    peers: Vec<Kind>,
    /// Run only these workloads
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// Interleaved rounds
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// How many of them include the workloads that measure memory or lost calls [default: 3, and 1 for the largest]
    #[arg(long, value_name = "ROUNDS", value_parser = value_parser!(u32).range(1..))]
    pub idle_rounds: Option<u32>,
    /// Each peer's time in one round of serial, busy, bulk or stand-in; beside-bulk gets 3 s, and the others half
    #[arg(long, default_value = "600ms", value_parser = humantime::parse_duration)]
    time: Duration,
    /// The sidecar to measure, instead of a release build; repeat it to compare builds
    #[arg(long = "sidecar", value_name = "[NAME=]FILE", value_parser = Build::parse)]
    pub sidecars: Vec<Build>,
    /// Where the JSON and the chart go [default: target/bench]
    #[arg(long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Also regenerate the figures in docs/performance.md and bench/README.md
    #[arg(long)]
    pub publish: bool,
    /// Report an earlier run's JSON, and measure nothing
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    /// Only show that everything runs: one brief round, and no files
    #[arg(long, conflicts_with_all = ["publish", "from", "output", "rounds", "time"])]
    pub check: bool,

    /// Only count system calls, in an emulated machine that has kTLS. A run of everything does that too
    #[arg(long, conflicts_with_all = ["publish", "from", "output"])]
    pub system_calls: bool,

    // What `bench/run` found.
    /// The results of `--system-calls`.
    #[arg(long, hide = true)]
    pub emulated: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub stand_in: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub steady: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub last_release: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub repository: PathBuf,
    #[arg(long, hide = true)]
    pub etcd: Option<PathBuf>,
    /// Unpacked packages, with the HAProxy and nginx to use unless others are named.
    #[arg(long, hide = true)]
    pub debian_tree: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub haproxy: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub nginx: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub envoy: Option<PathBuf>,
}

impl Options {
    pub fn peers(&self) -> Vec<Kind> {
        match self.system_calls && self.peers.is_empty() {
            true if self.check => vec![Kind::SidecarKtls],
            true => vec![Kind::Sidecar, Kind::SidecarAutoKtls, Kind::SidecarKtls, Kind::SidecarL4Ktls],
            false => chosen_or_all(&self.peers),
        }
    }

    pub fn workloads(&self) -> Vec<Workload> {
        match (self.workloads.is_empty(), self.system_calls) {
            (false, _) => chosen_or_all(&self.workloads),
            (true, true) if self.check => vec![Workload::Queued],
            (true, true) => [&Workload::CORE[..], &[Workload::Queued]].concat(),
            (true, false) => chosen_or_all(&[]).into_iter().filter(|each| *each != Workload::Queued).collect(),
        }
    }

    pub fn rounds(&self) -> u32 {
        if self.check { 1 } else { self.rounds }
    }

    pub fn time(&self) -> Duration {
        if self.check { Duration::from_millis(100) } else { self.time }
    }
}

/// A sidecar binary.
#[derive(Clone)]
pub struct Build {
    pub name: Option<String>,
    pub file: PathBuf,
}

impl Build {
    fn parse(text: &str) -> Result<Self, String> {
        let (name, file) = text.split_once('=').map_or((None, text), |(name, file)| (Some(name.to_owned()), file));
        let file = PathBuf::from(file);
        if file.is_file() { Ok(Self { name, file }) } else { Err("no such file".to_owned()) }
    }
}

fn chosen_or_all<T: ValueEnum + PartialEq>(chosen: &[T]) -> Vec<T> {
    T::value_variants().iter().filter(|each| chosen.is_empty() || chosen.contains(each)).cloned().collect()
}
