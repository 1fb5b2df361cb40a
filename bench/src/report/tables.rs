//! Markdown, padded so that it also reads well in a terminal.

use super::{grouped, number};
use crate::peer::{Class, Kind, Peer};
use crate::results::{Cell, Metric, Outcome, Results, Series};
use crate::targets::{self, Finding, Standing};
use crate::workload::Workload;

/// The figures that the page has beyond each workload's CPU.
const MORE_ROWS: [(Workload, Metric); 13] = [
    (Workload::Serial, Metric::P50Us),
    (Workload::Bulk, Metric::PeakRssMib),
    (Workload::Translated, Metric::P50Us),
    (Workload::BesideBulk, Metric::WorstWaitMs),
    (Workload::SlowReaders, Metric::PeakRssMib),
    (Workload::SlowReaders, Metric::RssMib),
    (Workload::SlowReaders, Metric::SocketMib),
    (Workload::Idle1k, Metric::KibPerConnection),
    (Workload::Idle10k, Metric::KibPerConnection),
    (Workload::SickMember, Metric::LostHang),
    (Workload::SickMember, Metric::LostCutOff),
    (Workload::SickMember, Metric::LostServiceHang),
    (Workload::SickMember, Metric::LostServiceCutOff),
];

/// The columns of the manual's table.
const HEADLINES: [(&str, Workload, Metric); 5] = [
    ("one call, µs", Workload::Serial, Metric::ProxyCpuUs),
    ("busy, µs", Workload::Busy, Metric::ProxyCpuUs),
    ("1 MiB, µs", Workload::Bulk, Metric::ProxyCpuUs),
    ("new connection, µs", Workload::Connect, Metric::ProxyCpuUs),
    ("memory, MiB", Workload::Bulk, Metric::PeakRssMib),
];

/// For the manual.
pub fn headlines(results: &Results) -> String {
    let mut headings = vec!["proxy".to_owned()];
    headings.extend(HEADLINES.map(|(heading, ..)| heading.to_owned()));
    let mut rows = vec![headings];
    for peer in results.peers().into_iter().filter(|peer| is_compared(peer) && peer.kind != Kind::LastRelease) {
        let mut row = vec![peer.name.clone()];
        for (_, workload, metric) in HEADLINES {
            row.extend(results.series(peer, workload, metric).map(|series| number(series.median)));
        }
        if row.len() == HEADLINES.len() + 1 {
            rows.push(row);
        }
    }
    table(&rows, 1)
}

fn is_compared(peer: &Peer) -> bool {
    !matches!(peer.kind.class(), Class::Sidecar | Class::StandIn) || peer.kind.is_l7_sidecar()
}

/// For the benchmark's own page.
pub fn in_brief(results: &Results) -> String {
    let mut sections = vec![conditions(results)];
    sections.extend(target_tables(results));
    sections.push(overview(results));
    sections.extend(results.emulated.as_deref().map(system_calls));
    sections.join("\n")
}

/// For the terminal.
pub fn in_full(results: &Results) -> String {
    let mut sections = vec![conditions(results)];
    sections.extend(results.workloads().into_iter().map(|workload| workload_table(results, workload)));
    sections.extend(comparison_of_builds(results));
    sections.extend(target_tables(results));
    sections.join("\n")
}

fn conditions(results: &Results) -> String {
    let Results { date, host, versions, rounds, seconds_per_measurement: seconds, .. } = results;
    let cores = if host.virtual_machine { "virtual cores" } else { "cores" };
    format!(
        "- **Run:** {}, {rounds} × {seconds} s for each of serial, busy and bulk.\n\
         - **Machine:** {}, {} {cores}, {} GiB, Linux {}, at most {} open files.\n\
         - **Versions:** {}.\n",
        date.split('T').next().unwrap_or(date),
        host.cpu,
        host.cores,
        host.memory_gib,
        host.kernel,
        grouped(host.open_files),
        versions.join(", "),
    )
}

fn target_tables(results: &Results) -> Vec<String> {
    let mut verdicts = targets::judge(results);
    verdicts.retain(|verdict| verdict.finding.is_some());
    let tables = verdicts.chunk_by(|one, next| one.sidecar == next.sidecar).map(|verdicts| {
        let mut rows = vec![["figure", "target", "measured", "interval", "verdict"].map(String::from).to_vec()];
        for verdict in verdicts {
            let finding = verdict.finding.iter().flat_map(finding_cells);
            rows.push([verdict.figure.to_owned(), verdict.target.clone()].into_iter().chain(finding).collect());
        }
        format!("### Targets of {}\n\n{}", verdicts[0].sidecar, table(&rows, usize::MAX))
    });
    tables.collect()
}

fn finding_cells(Finding { series, unit, against, standing }: &Finding) -> [String; 3] {
    let measured = format!("{} {unit} {}", number(series.median), against.as_deref().unwrap_or_default());
    let verdict = match standing {
        Standing::Met => "met",
        Standing::MetNarrowly => "met, within the noise",
        Standing::MissedNarrowly => "**missed**, within the noise",
        Standing::Missed => "**missed**",
    };
    [measured.trim_end().to_owned(), interval(series), verdict.to_owned()]
}

/// All workloads in one table. The stand-in is among the targets.
fn overview(results: &Results) -> String {
    let peers: Vec<_> = results.peers().into_iter().filter(|peer| is_compared(peer)).collect();
    let names = peers.iter().map(|peer| peer.name.clone());
    let mut rows = vec![["workload", "figure"].map(String::from).into_iter().chain(names).collect::<Vec<_>>()];
    let cpu = results.workloads().into_iter().map(|workload| (workload, Metric::ProxyCpuUs));
    for (workload, metric) in cpu.chain(MORE_ROWS) {
        let series: Vec<_> = peers.iter().map(|peer| results.series(peer, workload, metric)).collect();
        if series.iter().any(Option::is_some) {
            let figures =
                series.into_iter().map(|series| series.map(|series| figure(metric, series)).unwrap_or_default());
            rows.push([workload.to_string(), heading(metric).to_owned()].into_iter().chain(figures).collect());
        }
    }
    format!("### All workloads\n\n{}", table(&rows, 2))
}

fn system_calls(emulated: &Results) -> String {
    let of_peer = |peer: &Peer| {
        let count = |workload| Some(number(emulated.series(peer, workload, Metric::SystemCalls)?.median));
        format!("{} {}", peer.name, Vec::from_iter(emulated.workloads().into_iter().filter_map(count)).join(", "))
    };
    let workloads = Vec::from_iter(emulated.workloads().iter().map(Workload::to_string)).join(", ");
    let counts = Vec::from_iter(emulated.peers().into_iter().map(of_peer)).join("; ");
    format!("System calls per call on Linux {}, emulated ({workloads}):\n{counts}.\n", emulated.host.kernel)
}

fn workload_table(results: &Results, workload: Workload) -> String {
    let mut metrics = Vec::from_iter(results.of(workload).flat_map(|cell| match &cell.outcome {
        Outcome::Measured(metrics) => Vec::from_iter(metrics.keys().copied()),
        _ => Vec::new(),
    }));
    metrics.sort();
    metrics.dedup();
    let mut rows = vec![["peer"].into_iter().chain(metrics.iter().copied().map(heading)).map(String::from).collect()];
    rows.extend(results.of(workload).map(|cell| row(cell, &metrics)));
    format!("### {workload}: {}\n\n{}", workload.description(), table(&rows, 1))
}

fn row(cell: &Cell, metrics: &[Metric]) -> Vec<String> {
    let name = match &cell.outcome {
        Outcome::Measured(_) => cell.peer.name.clone(),
        Outcome::NotMeasured(why) => format!("{} ({why})", cell.peer.name),
        Outcome::Failed(_) => format!("{} (failed)", cell.peer.name),
    };
    let figures =
        metrics.iter().map(|metric| cell.series(*metric).map(|series| figure(*metric, series)).unwrap_or_default());
    [name].into_iter().chain(figures).collect()
}

/// Whether a change pays: its interval must leave out 1.
fn comparison_of_builds(results: &Results) -> Option<String> {
    const METRICS: [Metric; 3] = [Metric::ProxyCpuUs, Metric::AppCpuUs, Metric::P50Us];
    let builds = Vec::from_iter(results.peers().into_iter().filter(|peer| peer.kind == Kind::Sidecar));
    let (first, others) = builds.split_first().filter(|(_, others)| !others.is_empty())?;
    let mut rows = vec![["workload", "build"].into_iter().chain(METRICS.map(heading)).map(String::from).collect()];
    for workload in results.workloads() {
        for build in others.iter().filter(|build| results.series(build, workload, METRICS[0]).is_some()) {
            let ratio = |metric| {
                let ratio = results.series(build, workload, metric)?.over(results.series(first, workload, metric)?);
                Some(format!("{:.3} ({:.3} to {:.3})", ratio.median, ratio.low, ratio.high))
            };
            let ratios = METRICS.map(|metric| ratio(metric).unwrap_or_default());
            rows.push([workload.to_string(), build.name.clone()].into_iter().chain(ratios).collect());
        }
    }
    Some(format!("### Divided by {}\n\n{}", first.name, table(&rows, 2)))
}

fn heading(metric: Metric) -> &'static str {
    match metric {
        Metric::ProxyCpuUs => "CPU, µs",
        Metric::AppCpuUs => "app's CPU, µs",
        Metric::AppWakeups => "app's wake-ups",
        Metric::SystemCalls => "system calls",
        Metric::CopiedPercent => "not spliced, %",
        Metric::WorstWaitMs => "worst wait, ms",
        Metric::BulkMibPerSecond => "bulk, MiB/s",
        Metric::SocketMib => "sockets, MiB",
        Metric::P50Us => "p50, µs",
        Metric::P99Us => "p99, µs",
        Metric::CallsPerSecond => "per second",
        Metric::Calls => "calls",
        Metric::PeakRssMib => "peak RSS, MiB",
        Metric::Connections => "connections",
        Metric::RssMib => "last RSS, MiB",
        Metric::KibPerConnection => "KiB each",
        Metric::LostHang => "lost: hang",
        Metric::LostCutOff => "lost: cut off",
        Metric::LostServiceHang => "lost: Service, hang",
        Metric::LostServiceCutOff => "lost: Service, cut off",
    }
}

fn interval(series: &Series) -> String {
    match series.rounds.len() {
        1 => "one round".to_owned(),
        _ => format!("{} to {}", number(series.low), number(series.high)),
    }
}

/// A count of lost calls may be 0, so its spread is not given as a share.
fn figure(metric: Metric, series: &Series) -> String {
    match metric {
        Metric::LostHang | Metric::LostCutOff | Metric::LostServiceHang | Metric::LostServiceCutOff => {
            if series.low == series.high {
                return series.median.to_string();
            }
            format!("{} ({} to {})", series.median, series.low, series.high)
        }
        _ => with_spread(series),
    }
}

fn with_spread(series: &Series) -> String {
    match series.rounds.len() {
        1 => number(series.median),
        _ => format!("{} ±{:.0}%", number(series.median), 50.0 * (series.high - series.low) / series.median),
    }
}

/// The first row is the head. Columns from `first_numeric` on are set flush right.
fn table(rows: &[Vec<String>], first_numeric: usize) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |cell: &dyn Fn(usize, usize) -> String| {
        let cells: Vec<_> = widths.iter().enumerate().map(|(column, width)| cell(column, *width)).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let padded = |row: &Vec<String>| {
        line(&|column, width| match column < first_numeric {
            true => format!("{:<width$}", row[column]),
            false => format!("{:>width$}", row[column]),
        })
    };
    let mut lines: Vec<_> = rows.iter().map(padded).collect();
    lines.insert(1, line(&|column, width| format!("{:->width$}", if column < first_numeric { "" } else { ":" })));
    lines.concat()
}
