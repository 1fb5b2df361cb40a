//! The results as tables, JSON and a chart.

mod chart;
mod tables;

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

pub use self::tables::in_full;
use crate::results::Results;
use crate::targets::{self, Verdict};

pub const PAGE: &str = "performance.md";
const CHART: &str = "performance.svg";
const JSON: &str = "performance.json";
const BEGIN: &str = "<!-- figures: written by `bench/run --publish` -->\n";
const END: &str = "<!-- end of figures -->";

/// Writes the JSON and the chart.
pub fn save(results: &Results, directory: &Path) -> Result<()> {
    #[derive(Serialize)]
    struct Document<'a> {
        #[serde(flatten)]
        results: &'a Results,
        targets: Vec<Verdict>,
    }
    if !directory.exists() {
        fs::create_dir_all(directory)?;
        give_to_parents_owner(directory)?;
    }
    let json = serde_json::to_string(&Document { results, targets: targets::judge(results) })?;
    // A line for each cell and target keeps the file short, and its diffs readable.
    let json = json.replace("{\"workload\"", "\n{\"workload\"").replace("{\"sidecar\"", "\n{\"sidecar\"") + "\n";
    write(&directory.join(JSON), &json)?;
    write(&directory.join(CHART), &chart::draw(results))
}

/// Saves them beside the page, and replaces the page's figures.
pub fn publish(results: &Results, docs: &Path) -> Result<()> {
    let page = fs::read_to_string(docs.join(PAGE)).context(PAGE)?;
    let (before, rest) = page.split_once(BEGIN).with_context(|| format!("{PAGE} lacks {BEGIN}"))?;
    let (_, after) = rest.split_once(END).with_context(|| format!("{PAGE} lacks {END}"))?;
    save(results, docs)?;
    let links = format!("![CPU, latency and memory of each proxy]({CHART})\n\nEvery round is in [{JSON}]({JSON}).");
    write(&docs.join(PAGE), &format!("{before}{BEGIN}\n{links}\n\n{}\n{END}{after}", tables::in_brief(results)))
}

/// Three significant digits, or the whole number with separators.
fn number(value: f64) -> String {
    match value {
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        _ => grouped(value.round() as u64),
    }
}

fn grouped(value: u64) -> String {
    if value < 1000 { value.to_string() } else { format!("{},{:03}", grouped(value / 1000), value % 1000) }
}

fn write(file: &Path, text: &str) -> Result<()> {
    fs::write(file, text).with_context(|| file.display().to_string())?;
    eprintln!("Wrote {}", file.display());
    give_to_parents_owner(file)
}

/// The run is root's, and its files should be the user's.
fn give_to_parents_owner(path: &Path) -> Result<()> {
    let path = path.canonicalize()?;
    let parent = path.parent().unwrap_or(&path).metadata()?;
    if path.metadata()?.uid() == 0 {
        chown(&path, Some(parent.uid()), Some(parent.gid()))?;
    }
    Ok(())
}
