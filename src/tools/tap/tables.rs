//! A summary as tables of text, for a screen or a file.

use std::fmt;

use super::summary::Summary;
use super::units;

pub struct Table {
    pub title: String,
    /// A column is aligned right if its heading starts with a space.
    pub headings: &'static [&'static str],
    pub rows: Vec<TableRow>,
}

pub struct TableRow {
    pub cells: Vec<String>,
    pub is_alarming: bool,
}

/// Calls, watches and leases.
pub fn tables(Summary { seconds, calls, lost, open }: &Summary) -> [Table; 3] {
    let lost = if *lost > 0 { format!("; {lost} were lost, because this listener is slow") } else { String::new() };
    let calls = calls.iter().map(|row| TableRow {
        cells: vec![
            units::uid(row.group.uid),
            row.group.method.clone(),
            format!("{:.1}", row.calls_per_second),
            row.p99_seconds.map_or("-".to_owned(), units::duration),
            units::bytes(row.bytes_per_second),
            if row.denied == 0 { "-".to_owned() } else { row.denied.to_string() },
            row.last_error.as_ref().map_or("-".to_owned(), |error| format!("{} {error}", row.errors)),
            row.group.prefix.clone(),
        ],
        is_alarming: row.errors + row.denied > 0,
    });
    let watches = open.watches.iter().map(|watch| TableRow {
        cells: vec![
            units::uid(watch.subject.uid),
            watch.subject.member.clone(),
            units::duration(watch.seconds_open),
            units::key(&watch.subject),
        ],
        is_alarming: false,
    });
    let leases = open.leases.iter().map(|lease| TableRow {
        cells: vec![
            units::uid(lease.uid),
            lease.member.clone(),
            format!("{}s", lease.ttl_seconds),
            units::duration(lease.seconds_left),
            lease.id.clone(),
        ],
        is_alarming: lease.seconds_left < lease.ttl_seconds as f64 / 3.0,
    });
    [
        Table {
            title: format!("Calls in the last {seconds:.0} s{lost}"),
            headings: &[" UID", "METHOD", " CALLS/S", " P99", " BYTES/S", " DENIED", "ERRORS", "KEY PREFIX"],
            rows: calls.collect(),
        },
        Table {
            title: format!("Watches: {}", open.watch_count),
            headings: &[" UID", "MEMBER", " OPEN", "KEY"],
            rows: watches.collect(),
        },
        Table {
            title: format!("Leases: {}", open.lease_count),
            headings: &[" UID", "MEMBER", " TTL", " LEFT", "ID"],
            rows: leases.collect(),
        },
    ]
}

impl Table {
    /// The headings, and then each row.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let headings: Vec<_> = self.headings.iter().map(|heading| heading.trim_start().to_owned()).collect();
        let all: Vec<_> = [headings].into_iter().chain(self.rows.iter().map(|row| row.cells.clone())).collect();
        let width = |column: usize| all.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..self.headings.len()).map(width).collect();
        all.into_iter().map(move |cells| {
            let padded = cells.iter().zip(&widths).zip(self.headings).map(|((cell, width), heading)| {
                match heading.starts_with(' ') {
                    true => format!("{cell:>width$}"),
                    false => format!("{cell:width$}"),
                }
            });
            padded.collect::<Vec<_>>().join("  ").trim_end().to_owned()
        })
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.title)?;
        self.lines().filter(|_| !self.rows.is_empty()).try_for_each(|line| writeln!(f, "{line}"))
    }
}
