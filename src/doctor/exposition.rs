//! Reads a line of Prometheus's text format, as the sidecar writes it.

use std::collections::BTreeMap;

#[derive(Debug, PartialEq)]
pub struct Sample<'a> {
    pub name: &'a str,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl<'a> Sample<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, mut rest) = series.split_once('{').unwrap_or((series, ""));
        let mut labels = BTreeMap::new();
        while let Some((label, quoted)) = rest.split_once("=\"") {
            let (mut symbols, mut text) = (quoted.chars(), String::new());
            loop {
                text.push(match symbols.next()? {
                    '"' => break,
                    '\\' => symbols.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?,
                    symbol => symbol,
                });
            }
            labels.insert(label.trim_start_matches(',').to_owned(), text);
            rest = symbols.as_str();
        }
        Some(Self { name, labels, value: value.parse().ok()? })
    }
}
