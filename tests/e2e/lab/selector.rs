//! Picks series out of a scrape. A name that the docs do not have is refused, since it would match
//! nothing, and so pass for a count of 0.

const MONITORING: &str = include_str!("../../../docs/monitoring.md");
const CAUSES: &str = include_str!("../../../docs/reasons.md");
/// Their values are a closed list.
const DOCUMENTED_LABELS: [&str; 9] =
    ["error", "reason", "kind", "api", "protocol", "direction", "path", "role", "result"];

/// One scrape.
pub struct Metrics(pub String);

impl Metrics {
    /// Adds up the series that match a selector such as `requests_total method=Put code=OK`.
    #[track_caller]
    pub fn sum(&self, selector: &str) -> f64 {
        self.series(selector).iter().map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    #[track_caller]
    pub fn series(&self, selector: &str) -> Vec<&str> {
        check(selector).unwrap();
        let mut words = selector.split(' ');
        let name = words.next().unwrap();
        let labels: Vec<_> = words.map(|label| format!("{}\"", label.replacen('=', "=\"", 1))).collect();
        let named = |line: &&str| line.trim_start_matches("etcd_sidecar_").split(['{', ' ']).next() == Some(name);
        let labelled = |line: &&str| {
            labels.iter().all(|label| ["{", ","].iter().any(|before| line.contains(&format!("{before}{label}"))))
        };
        self.0.lines().filter(named).filter(labelled).collect()
    }
}

fn check(selector: &str) -> Result<(), String> {
    let (name, labels) = selector.split_once(' ').unwrap_or((selector, ""));
    let quotes = |text: &str, word: &str| text.contains(&format!("`{word}`"));
    let histogram = ["_bucket", "_count", "_sum"].iter().find_map(|suffix| name.strip_suffix(suffix));
    let metrics = MONITORING.split("\n## ").find(|section| section.starts_with("Metrics\n")).unwrap();
    let mut rows = metrics.lines().map(|line| line.split('|').collect::<Vec<_>>()).filter(|cells| cells.len() == 5);
    let row = rows.find(|cells| quotes(cells[1], histogram.filter(|_| cells[1].contains("histogram")).unwrap_or(name)));
    let row = row.ok_or(format!("docs/monitoring.md has no {name}"))?;
    for (label, value) in labels.split_whitespace().map(|pair| pair.split_once('=').unwrap_or((pair, ""))) {
        if !(quotes(row[2], label) || label == "le" && name.ends_with("_bucket")) {
            return Err(format!("{name} has no label {label}"));
        }
        if DOCUMENTED_LABELS.contains(&label) && !quotes(metrics, value) && !quotes(CAUSES, value) {
            return Err(format!("the docs have no {label} {value}"));
        }
    }
    Ok(())
}

#[test]
fn a_misspelt_selector_is_refused() {
    check("request_duration_seconds_bucket member=a le=0.5 api=grpc").unwrap();
    for selector in ["finding_total", "requests_total_count", "findings_total reason=loop", "findings_total kind=lop"] {
        check(selector).unwrap_err();
    }
}
