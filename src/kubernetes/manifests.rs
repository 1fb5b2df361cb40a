//! The `inject` command: files in, and the same documents out with the sidecar added.

use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use serde_json::Value;

use super::settings::{InjectSettings, SidecarSettings};
use super::{workload, yaml};

const MAX_FILE: u64 = 32 * 1024 * 1024;

/// Writes nothing unless every document is good, so that a pipe to kubectl applies all or none.
pub fn manifests(settings: &InjectSettings) -> Result<(), Box<dyn Error>> {
    let (mut outputs, mut warnings) = (Vec::new(), Vec::new());
    for path in &settings.files {
        let source = if path == Path::new("-") { "standard input".to_owned() } else { format!("{path:?}") };
        let injected = read(path).and_then(|text| inject_text(&text, &settings.sidecar));
        let injected = injected.map_err(|problem| format!("{source}: {problem}"))?;
        warnings.extend(injected.warnings.iter().map(|warning| format!("{source}: {warning}")));
        outputs.push(injected);
    }
    for warning in warnings {
        _ = writeln!(io::stderr(), "etcd-sidecar: warning: {warning}");
    }
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(join(outputs)?.as_bytes()).and_then(|()| stdout.flush());
    Ok(written.map_err(|error| format!("cannot write to standard output: {error}"))?)
}

struct Injected {
    documents: Documents,
    warnings: Vec<String>,
}

enum Documents {
    Json(Vec<Value>),
    Yaml(String),
}

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = if path == Path::new("-") {
        io::stdin().take(MAX_FILE + 1).read_to_end(&mut bytes)
    } else {
        File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
    };
    if read.map_err(|error| error.to_string())? as u64 > MAX_FILE {
        return Err("it is larger than 32 MiB".to_owned());
    }
    // As in kubectl, a byte order mark picks the encoding: PowerShell's `>` writes UTF-16.
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        return Err("it is not text in UTF-8, or in UTF-16 with a byte order mark".to_owned());
    }
    Ok(text.into_owned())
}

fn inject_text(text: &str, settings: &SidecarSettings) -> Result<Injected, String> {
    if text.trim().is_empty() {
        return Err("it is empty".to_owned());
    }
    if !text.trim_start().starts_with('{') {
        return inject_yaml(text, settings);
    }
    let mut objects: Vec<Value> = match serde_json::Deserializer::from_str(text).into_iter().collect() {
        Ok(objects) => objects,
        // YAML can start with a brace too.
        Err(_) => return inject_yaml(text, settings),
    };
    let warnings = objects.iter_mut().map(|object| workload::inject(object, settings));
    let warnings = warnings.collect::<Result<Vec<_>, _>>()?.concat();
    Ok(Injected { documents: Documents::Json(objects), warnings })
}

/// A document that does not change is copied, comments and all.
fn inject_yaml(text: &str, settings: &SidecarSettings) -> Result<Injected, String> {
    let (mut output, mut warnings, mut reader) = (String::new(), Vec::new(), yaml::Reader::default());
    for document in yaml::split(text) {
        let original = reader.read(&document)?;
        let mut object = original.clone();
        if !object.is_null() {
            let place = |text| format!("document at line {}: {text}", document.first_line);
            warnings.extend(workload::inject(&mut object, settings).map_err(place)?.into_iter().map(place));
        }
        if object == original {
            output += document.text;
        } else {
            output += &document.heading();
            output += &yaml::write(&object)?;
        }
    }
    if !output.ends_with('\n') {
        output.push('\n');
    }
    Ok(Injected { documents: Documents::Yaml(output), warnings })
}

/// JSON if every file was, and otherwise YAML.
fn join(files: Vec<Injected>) -> Result<String, String> {
    let all_json = files.iter().all(|file| matches!(file.documents, Documents::Json(_)));
    let mut parts = Vec::new();
    for file in files {
        match file.documents {
            Documents::Json(objects) if all_json => parts.extend(objects.iter().map(|object| format!("{object:#}\n"))),
            Documents::Json(objects) => parts.extend(objects.iter().map(yaml::write).collect::<Result<Vec<_>, _>>()?),
            Documents::Yaml(text) => parts.push(text),
        }
    }
    Ok(parts.join(if all_json { "" } else { "---\n" }))
}
