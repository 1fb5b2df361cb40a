//! An SVG of bar charts. It brings its own background, to read the same on light and dark pages.

use std::fmt::Write;

use super::number;
use crate::peer::{Class, Peer};
use crate::results::{Metric, Results, Series};
use crate::workload::Workload;

const PANELS: [(&str, Workload, Metric); 6] = [
    ("CPU per call, µs: 256 B, one at a time", Workload::Serial, Metric::ProxyCpuUs),
    ("CPU per call, µs: 256 B, 64 at a time", Workload::Busy, Metric::ProxyCpuUs),
    ("CPU per call, µs: 1 MiB", Workload::Bulk, Metric::ProxyCpuUs),
    ("Median latency, µs: 256 B, one at a time", Workload::Serial, Metric::P50Us),
    ("Peak RSS, MiB", Workload::Bulk, Metric::PeakRssMib),
    ("Memory per idle connection, KiB", Workload::Idle1k, Metric::KibPerConnection),
];
const LEGEND: [(Class, &str); 5] = [
    (Class::Sidecar, "etcd-sidecar"),
    (Class::Floor, "a bare relay, with no cipher"),
    (Class::Tunnel, "TCP tunnel, blind to calls"),
    (Class::Http2Proxy, "HTTP/2 proxy"),
    (Class::NoProxy, "no proxy"),
];

const MARGIN: f64 = 20.0;
const HEADER: f64 = 72.0;
const PANEL_WIDTH: f64 = 420.0;
const LABEL_WIDTH: f64 = 135.0;
const LONGEST_BAR: f64 = 225.0;
const ROW: f64 = 19.0;
const INK: &str = "#1f2328";
const FAINT_INK: &str = "#59636e";

type Bar<'a> = (&'a Peer, &'a Series);

pub fn draw(results: &Results) -> String {
    let panels = PANELS.map(|(title, workload, metric)| (title, bars(results, workload, metric)));
    let panels: Vec<_> = panels.iter().filter(|(_, bars)| !bars.is_empty()).collect();
    let (mut body, mut top) = (legend(), HEADER);
    for pair in panels.chunks(2) {
        for ((title, bars), left) in pair.iter().zip([MARGIN, MARGIN + PANEL_WIDTH]) {
            _ = writeln!(body, "<g transform='translate({left} {top})'>\n{}</g>", panel(title, bars));
        }
        top += ROW * pair.iter().map(|(_, bars)| bars.len() + 2).max().unwrap_or(0) as f64;
    }
    let (host, width, height) = (&results.host, 2.0 * (MARGIN + PANEL_WIDTH), top + 38.0);
    let machine = format!("{}, {} cores, Linux {}", host.cpu, host.cores, host.kernel);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' viewBox='0 0 {width} {height}' \
         role='img' font-family='Helvetica, Arial, sans-serif' font-size='12' fill='{INK}'>\n\
         <title>CPU, latency and memory of each proxy</title>\n\
         <rect x='.5' y='.5' width='{}' height='{}' rx='8' fill='#fff' stroke='#d1d9e0'/>\n\
         <text x='{MARGIN}' y='30' font-size='16' font-weight='bold'>What it costs to add mTLS to etcd calls \
         (shorter is better)</text>\n{body}\
         <text y='{top}' font-size='11' fill='{FAINT_INK}'>\
         <tspan x='{MARGIN}' dy='6'>Bars are medians; lines are their 95% intervals. No kTLS unless named. {}.</tspan>\
         <tspan x='{MARGIN}' dy='16'>{}.</tspan></text>\n</svg>\n",
        width - 1.0,
        height - 1.0,
        escaped(&machine),
        escaped(&results.versions.join(", ")),
    )
}

/// Shortest first. The `l4` sidecars are left to the JSON.
fn bars(results: &Results, workload: Workload, metric: Metric) -> Vec<Bar<'_>> {
    let shown =
        |peer: &Peer| !matches!(peer.kind.class(), Class::Sidecar | Class::LastRelease) || peer.kind.is_l7_sidecar();
    let cells = results.of(workload).filter(|cell| shown(&cell.peer));
    let mut bars: Vec<_> = cells.filter_map(|cell| Some((&cell.peer, cell.series(metric)?))).collect();
    bars.sort_by(|one, other| one.1.median.total_cmp(&other.1.median));
    bars
}

fn legend() -> String {
    let (mut svg, mut x) = (String::new(), MARGIN);
    for (class, label) in LEGEND {
        let (fill, text_x) = (colour(class), x + 16.0);
        _ = writeln!(svg, "<rect x='{x}' y='43' width='11' height='11' fill='{fill}'/>");
        _ = writeln!(svg, "<text x='{text_x}' y='53' fill='{FAINT_INK}'>{label}</text>");
        x += 40.0 + 6.0 * label.len() as f64;
    }
    svg
}

fn panel(title: &str, bars: &[Bar<'_>]) -> String {
    let scale = LONGEST_BAR / bars.iter().map(|(_, series)| series.high).fold(f64::MIN_POSITIVE, f64::max);
    let mut svg = format!("<text y='14' font-size='13' font-weight='bold'>{title}</text>\n");
    for (index, (peer, series)) in bars.iter().enumerate() {
        let (y, class) = (32.0 + ROW * index as f64, peer.kind.class());
        let [length, from, to] = [series.median, series.low, series.high].map(|value| value.max(0.0) * scale);
        let weight = if class == Class::Sidecar { "bold" } else { "normal" };
        _ = writeln!(
            svg,
            "<g transform='translate({LABEL_WIDTH} {y})' font-weight='{weight}'>\
             <text x='-8' y='4' text-anchor='end'>{}</text>\
             <rect y='-7' width='{length:.1}' height='14' fill='{}'/>\
             <path d='M{from:.1} 0H{to:.1}' stroke='{INK}'/>\
             <text x='{:.1}' y='4'>{}</text></g>",
            escaped(&peer.name),
            colour(class),
            to + 5.0,
            number(series.median),
        );
    }
    svg
}

fn colour(class: Class) -> &'static str {
    match class {
        Class::Sidecar | Class::LastRelease | Class::StandIn => "#1f6feb",
        Class::Floor => "#d1d9e0",
        Class::Tunnel => "#9aa4af",
        Class::Http2Proxy => "#e3b062",
        Class::NoProxy => "#9fd3b4",
    }
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
