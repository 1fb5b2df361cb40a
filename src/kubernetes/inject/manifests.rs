//! The `inject` command: files in, and the same documents out with the sidecar added.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use serde_json::Value;
use serde_json::value::RawValue;

use super::settings::{InjectSettings, SidecarSettings};
use super::workload::{self, DefaultType, WorkloadError};
use crate::yaml;

const MAX_FILE: u64 = 32 * 1024 * 1024;

#[derive(Debug, thiserror::Error)]
enum FileError {
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error("it is larger than 32 MiB")]
    TooLarge,
    #[error("it is not text in UTF-8, or in UTF-16 with a byte order mark")]
    NotText,
    #[error("it is empty")]
    Empty,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Yaml(#[from] yaml::Error),
    #[error(transparent)]
    Workload(#[from] WorkloadError),
    #[error("{place}: {problem}")]
    At { place: String, problem: Box<Self> },
}

/// Writes nothing unless every document is good, so that a pipe to kubectl applies all or none.
pub fn run(settings: &InjectSettings) -> Result<(), Box<dyn Error>> {
    let mut files = Vec::new();
    for path in &settings.files {
        let source = if path == Path::new("-") { "standard input".to_owned() } else { format!("{path:?}") };
        files.push((read(path).map_err(|problem| format!("{source}: {problem}"))?, source));
    }
    let objects: Vec<_> = files.iter().map(|(text, _)| json_objects(text)).collect();
    let mut injector = Injector {
        settings: &settings.sidecar,
        writes_json: objects.iter().all(Option::is_some),
        output: String::new(),
        warnings: Vec::new(),
    };
    for ((text, source), objects) in files.iter().zip(objects) {
        match objects {
            Some(objects) => objects.into_iter().try_for_each(|object| injector.add_json(object, source)),
            None => injector.add_yaml(text, source),
        }
        .map_err(|problem| format!("{source}: {problem}"))?;
    }
    for warning in injector.warnings {
        _ = writeln!(io::stderr(), "etcd-sidecar: warning: {warning}");
    }
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(injector.output.as_bytes()).and_then(|()| stdout.flush());
    Ok(written.map_err(|error| format!("cannot write to standard output: {error}"))?)
}

/// Handles a list's items one at a time, since parsed JSON takes many times the memory of its text.
struct Injector<'a> {
    settings: &'a SidecarSettings,
    /// True if every input file is JSON.
    writes_json: bool,
    output: String,
    warnings: Vec<String>,
}

impl Injector<'_> {
    fn add_json(&mut self, object: &RawValue, source: &str) -> Result<(), FileError> {
        self.separate();
        let parse = |raw: &RawValue| serde_json::from_str::<Value>(raw.get());
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_str(object.get()).unwrap_or_default();
        let items = fields.remove("items").and_then(|items| serde_json::from_str::<Vec<&RawValue>>(items.get()).ok());
        if let Some(items) = items.filter(|items| !items.is_empty()) {
            let list =
                fields.into_iter().map(|(name, raw)| Ok((name, parse(raw)?))).collect::<serde_json::Result<Value>>()?;
            if let Some(default_type) = workload::list_type(&list) {
                self.open_list(list)?;
                items.into_iter().try_for_each(|item| self.add_item(parse(item)?, &default_type, source).map(drop))?;
                self.close_list();
                return Ok(());
            }
        }
        let mut object = parse(object)?;
        self.inject(&mut object, &DefaultType::default(), source)?;
        self.output += &if self.writes_json { format!("{object:#}\n") } else { yaml::write(&object)? };
        Ok(())
    }

    /// A document that does not change is copied, comments and all.
    fn add_yaml(&mut self, text: &str, source: &str) -> Result<(), FileError> {
        self.separate();
        let mut reader = yaml::Reader::default();
        for document in yaml::split(text) {
            let (start, place) = (self.output.len(), format!("document at line {}", document.first_line));
            self.output += &document.heading();
            if !self.add_document(&document, &mut reader, &place, &format!("{source}: {place}"))? {
                self.output.truncate(start);
                self.output += document.text;
            }
        }
        if !self.output.ends_with('\n') {
            self.output.push('\n');
        }
        Ok(())
    }

    /// Returns whether it has changed.
    fn add_document(
        &mut self,
        document: &yaml::Document,
        reader: &mut yaml::Reader,
        place: &str,
        source: &str,
    ) -> Result<bool, FileError> {
        let (placed, mut again, mut has_items) =
            (|problem| FileError::At { place: place.to_owned(), problem: Box::new(problem) }, reader.clone(), false);
        // A list's kind may follow its items.
        let mut object = reader.read_items(document, &mut |_| has_items = true)?;
        match workload::list_type(&object).filter(|_| object["items"] == Value::Array(Vec::new())) {
            Some(default_type) if has_items => {
                self.open_list(object)?;
                let mut changed = Ok(false);
                again.read_items(document, &mut |item| {
                    if let Ok(before) = changed {
                        changed = self.add_item(item, &default_type, source).map(|now| now || before);
                    }
                })?;
                return changed.map_err(placed);
            }
            None if has_items => object = again.read(document)?,
            _ => {}
        }
        let changed = self.inject(&mut object, &DefaultType::default(), source).map_err(placed)?;
        if changed {
            self.output += &yaml::write(&object)?;
        }
        Ok(changed)
    }

    fn open_list(&mut self, mut list: Value) -> Result<(), FileError> {
        list.as_object_mut().and_then(|fields| fields.shift_remove("items"));
        self.output += &match self.writes_json {
            true => format!("{},\n  \"items\": [", format!("{list:#}").strip_suffix("\n}").unwrap_or_default()),
            false => yaml::write(&list)? + "items:\n",
        };
        Ok(())
    }

    fn add_item(&mut self, mut item: Value, default_type: &DefaultType, source: &str) -> Result<bool, FileError> {
        let changed = self.inject(&mut item, default_type, source)?;
        self.output += &match self.writes_json {
            true => format!("\n{item:#},").replace('\n', "\n    "),
            false => yaml::write(&Value::Array(vec![item]))?,
        };
        Ok(changed)
    }

    fn close_list(&mut self) {
        if self.writes_json {
            self.output.pop();
            self.output += "\n  ]\n}\n";
        }
    }

    /// Returns whether it has changed.
    fn inject(&mut self, object: &mut Value, default_type: &DefaultType, source: &str) -> Result<bool, FileError> {
        let original = object.clone();
        let warnings = workload::inject(object, default_type, self.settings)?;
        self.warnings.extend(warnings.iter().map(|warning| format!("{source}: {warning}")));
        Ok(*object != original)
    }

    fn separate(&mut self) {
        if !self.writes_json && !self.output.is_empty() {
            self.output += "---\n";
        }
    }
}

/// `None` for YAML, which can start with a brace too.
fn json_objects(text: &str) -> Option<Vec<&RawValue>> {
    let objects = serde_json::Deserializer::from_str(text).into_iter();
    text.trim_start().starts_with('{').then(|| objects.collect::<Result<_, _>>().ok())?
}

fn read(path: &Path) -> Result<String, FileError> {
    let mut bytes = Vec::new();
    let read = if path == Path::new("-") {
        io::stdin().take(MAX_FILE + 1).read_to_end(&mut bytes)
    } else {
        File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
    };
    if read? as u64 > MAX_FILE {
        return Err(FileError::TooLarge);
    }
    // As in kubectl, a byte order mark picks the encoding: PowerShell's `>` writes UTF-16.
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        return Err(FileError::NotText);
    }
    if text.trim().is_empty() {
        return Err(FileError::Empty);
    }
    Ok(text.into_owned())
}
