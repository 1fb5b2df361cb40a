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

/// In the repository. The first has the headline figures, and the second all of them.
pub const PAGES: [&str; 2] = ["docs/performance.md", "bench/README.md"];
const CHART: &str = "performance.svg";
const JSON: &str = "performance.json";
const BEGIN: &str = "<!-- figures: written by `bench/run --publish` -->\n";
const END: &str = "<!-- end of figures -->";

/// Writes the JSON and the chart.
pub fn save(results: &Results, directory: &Path) -> Result<()> {
    if !directory.exists() {
        fs::create_dir_all(directory)?;
        give_to_parents_owner(directory)?;
    }
    write(&directory.join(JSON), &json(results)?)?;
    write(&directory.join(CHART), &chart::draw(results))
}

/// Replaces the figures of both pages, and the files that they link to.
pub fn publish(results: &Results, repository: &Path) -> Result<()> {
    let [manual, readme] = PAGES.map(|page| repository.join(page));
    write(&manual.with_file_name(CHART), &chart::draw(results))?;
    let chart = format!("![CPU, latency and memory of each proxy]({CHART})");
    replace_figures(&manual, &format!("{chart}\n\n{}", tables::headlines(results)))?;
    write(&readme.with_file_name(JSON), &json(results)?)?;
    replace_figures(&readme, &format!("Every round is in [{JSON}]({JSON}).\n\n{}", tables::in_brief(results)))
}

fn replace_figures(page: &Path, figures: &str) -> Result<()> {
    let name = page.display();
    let text = fs::read_to_string(page).with_context(|| name.to_string())?;
    let (before, rest) = text.split_once(BEGIN).with_context(|| format!("{name} lacks {BEGIN}"))?;
    let (_, after) = rest.split_once(END).with_context(|| format!("{name} lacks {END}"))?;
    write(page, &format!("{before}{BEGIN}\n{figures}\n{END}{after}"))
}

fn json(results: &Results) -> Result<String> {
    #[derive(Serialize)]
    struct Document<'a> {
        #[serde(flatten)]
        results: &'a Results,
        targets: Vec<Verdict>,
    }
    let json = serde_json::to_string(&Document { results, targets: targets::judge(results) })?;
    // A line for each cell and target keeps the file short, and its diffs readable.
    Ok(json.replace("{\"workload\"", "\n{\"workload\"").replace("{\"sidecar\"", "\n{\"sidecar\"") + "\n")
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
