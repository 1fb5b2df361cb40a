//! Markdown, padded so that it also reads well in a terminal.

use super::{grouped, number};
use crate::results::{Cell, Metric, Outcome, Results, Series};
use crate::targets::{self, Finding};
use crate::workload::Workload;

const CALL_COLUMNS: &[(&str, Metric)] = &[
    ("proxy CPU, µs", Metric::ProxyCpuUs),
    ("app CPU, µs", Metric::AppCpuUs),
    ("p50, µs", Metric::P50Us),
    ("p99, µs", Metric::P99Us),
    ("per second", Metric::CallsPerSecond),
    ("peak RSS, MiB", Metric::PeakRssMib),
];
const IDLE_COLUMNS: &[(&str, Metric)] =
    &[("KiB per connection", Metric::KibPerConnection), ("RSS, MiB", Metric::RssMib)];

pub fn figures(results: &Results) -> String {
    let mut sections = vec![conditions(results)];
    sections.extend(results.workloads().into_iter().map(|workload| workload_table(results, workload)));
    sections.splice(1..1, target_tables(results));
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
    let verdicts = targets::judge(results);
    let tables = verdicts.chunk_by(|one, next| one.sidecar == next.sidecar).map(|verdicts| {
        let mut rows = vec![["figure", "target", "measured", "by round", "verdict"].map(String::from).to_vec()];
        for verdict in verdicts {
            let finding = verdict.finding.as_ref().map_or(["", "", "not measured"].map(String::from), finding_cells);
            rows.push([verdict.figure.to_owned(), verdict.target.clone()].into_iter().chain(finding).collect());
        }
        format!("### Targets of {}\n\n{}", verdicts[0].sidecar, table(&rows, usize::MAX))
    });
    tables.collect()
}

fn finding_cells(Finding { value, unit, against, by_round, met }: &Finding) -> [String; 3] {
    let measured = match against {
        Some(against) => format!("{value:.3} {unit} {against}"),
        None => format!("{} {unit}", number(*value)),
    };
    let range = match by_round.rounds.len() {
        1 => "one round".to_owned(),
        _ => format!("{} to {}", number(by_round.min), number(by_round.max)),
    };
    [measured, range, if *met { "met" } else { "**missed**" }.to_owned()]
}

fn workload_table(results: &Results, workload: Workload) -> String {
    let columns = if workload.idle_connections().is_some() { IDLE_COLUMNS } else { CALL_COLUMNS };
    let mut rows = vec![["peer"].into_iter().chain(columns.iter().map(|column| column.0)).map(String::from).collect()];
    rows.extend(results.of(workload).map(|cell| row(cell, columns)));
    let held = results.of(workload).find_map(|cell| cell.series(Metric::Connections));
    let count = held.map(|held| grouped(held.median as u64) + " ").unwrap_or_default();
    format!("### {workload}: {count}{}\n\n{}", workload.description(), table(&rows, 1))
}

fn row(cell: &Cell, columns: &[(&str, Metric)]) -> Vec<String> {
    let mut row = vec![cell.peer.name.clone()];
    match &cell.outcome {
        Outcome::Measured(metrics) => {
            row.extend(columns.iter().map(|(_, metric)| metrics.get(metric).map(with_spread).unwrap_or_default()));
        }
        Outcome::NotMeasured(why) => row.push(format!("not measured: {why}")),
        Outcome::Failed(_) => row.push("failed".to_owned()),
    }
    row.resize(1 + columns.len(), String::new());
    row
}

fn with_spread(series: &Series) -> String {
    match series.rounds.len() {
        1 => number(series.median),
        _ => format!("{} ±{:.0}%", number(series.median), 50.0 * (series.max - series.min) / series.median),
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
