//! Builds the JSON value that Kubernetes would make of a document.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use libyaml_safer::{EventData, Parser, ScalarStyle};
use serde_json::{Map, Value};

use super::document::Document;
use super::{Error, Problem, blanks, scalar};

const MAX_DEPTH: usize = 128;
/// Of memory, roughly, for all the copies that one file's anchors and aliases make.
const MAX_COPIED: usize = 64 * 1024 * 1024;

/// Reads the documents of one file.
#[derive(Clone, Default)]
pub struct Reader {
    copied: usize,
}

impl Reader {
    /// An empty document is null.
    pub fn read(&mut self, document: &Document) -> Result<Value, Error> {
        self.read_with(document, None)
    }

    /// The same, but the entries of a top-level `items` are handed over one by one, and left out of the result.
    pub fn read_items(&mut self, document: &Document, each: &mut dyn FnMut(Value)) -> Result<Value, Error> {
        self.read_with(document, Some(each))
    }

    fn read_with(&mut self, document: &Document, each_item: Option<&mut dyn FnMut(Value)>) -> Result<Value, Error> {
        let before = self.clone();
        let failure = match self.build(document.text, each_item) {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        let fails_alike = |text: &str| before.clone().build(text, Some(&mut drop)).is_err_and(|other| other == failure);
        let (line, problem) = match blanks::blame(document.text, failure.0 + 1, fails_alike) {
            Some(blank) => (blank.line - 1, Problem::Blank(blank)),
            None => failure,
        };
        Err(Error::Read { line: document.first_line + line, problem })
    }

    /// A problem comes with its line, from 0.
    fn build(&mut self, text: &str, each_item: Option<&mut dyn FnMut(Value)>) -> Result<Value, (usize, Problem)> {
        // Kubernetes ends the last line too, which a block scalar shows.
        let text = format!("{}\n", text.strip_suffix('\n').unwrap_or(text));
        let mut parser = Parser::new();
        parser.set_input(text.as_bytes());
        let mut builder = Builder { parser, anchors: HashMap::new(), copied: &mut self.copied, each_item, line: 0 };
        builder.document().map_err(|problem| (builder.line, problem))
    }
}

struct Builder<'a, 'f> {
    parser: Parser<&'a [u8]>,
    anchors: HashMap<String, Value>,
    copied: &'a mut usize,
    each_item: Option<&'f mut dyn FnMut(Value)>,
    /// Of the last event, from 0.
    line: usize,
}

impl Builder<'_, '_> {
    fn document(&mut self) -> Result<Value, Problem> {
        let mut root = None;
        loop {
            match self.next()? {
                EventData::StreamEnd => return Ok(root.unwrap_or_default()),
                EventData::DocumentStart { .. } if root.is_some() => {
                    return Err(Problem::Rule("documents must be separated by a line that holds `---`"));
                }
                EventData::StreamStart { .. } | EventData::DocumentStart { .. } | EventData::DocumentEnd { .. } => {}
                event => root = Some(self.node(event, 0)?),
            }
        }
    }

    fn node(&mut self, event: EventData, depth: usize) -> Result<Value, Problem> {
        check_depth(depth)?;
        let (anchor, value) = match event {
            EventData::Scalar { anchor, tag, value, style, .. } => {
                (anchor, scalar::resolve(value, tag.as_deref(), style == ScalarStyle::Plain)?)
            }
            EventData::SequenceStart { anchor, .. } => (anchor, self.sequence(depth + 1, None)?),
            EventData::MappingStart { anchor, .. } => (anchor, self.mapping(depth + 1)?),
            EventData::Alias { anchor } => {
                let value = self.anchors.get(&anchor).ok_or_else(|| Problem::UnknownAnchor(anchor.clone()))?;
                count_copy(self.copied, value, depth)?;
                return Ok(value.clone());
            }
            _ => return Err(Problem::Rule("expected a value")),
        };
        if let Some(anchor) = anchor {
            count_copy(self.copied, &value, depth)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn sequence(&mut self, depth: usize, mut each: Option<&mut dyn FnMut(Value)>) -> Result<Value, Problem> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                EventData::SequenceEnd => return Ok(Value::Array(items)),
                event => match (&mut each, self.node(event, depth)?) {
                    (Some(each), item) => each(item),
                    (None, item) => items.push(item),
                },
            }
        }
    }

    /// A later entry replaces an earlier one. So does a later merge, unlike in the specification.
    fn mapping(&mut self, depth: usize) -> Result<Value, Problem> {
        let (mut entries, mut has_kind) = (Map::new(), false);
        loop {
            let key = match self.next()? {
                EventData::MappingEnd => return Ok(Value::Object(entries)),
                event if is_merge(&event) => None,
                // The line looks indented, and YAML would put its field somewhere else.
                EventData::Scalar { value, style: ScalarStyle::Plain, .. } if value.starts_with(blanks::is_blank) => {
                    return Err(Problem::Rule("a key starts with a character that cannot be seen"));
                }
                event => Some(scalar::key(self.node(event, depth)?)?),
            };
            // Replacing would lose a whole object.
            if depth == 1 && key.as_deref() == Some("kind") && std::mem::replace(&mut has_kind, true) {
                return Err(Problem::Rule("a second `kind`: documents must be separated by a line that holds `---`"));
            }
            let value = match self.next()? {
                EventData::SequenceStart { anchor: None, .. } if depth == 1 && key.as_deref() == Some("items") => {
                    match self.each_item.take() {
                        Some(each) => self.sequence(depth + 1, Some(each))?,
                        None => self.sequence(depth + 1, None)?,
                    }
                }
                event => self.node(event, depth)?,
            };
            match (key, value) {
                (Some(key), value) => _ = entries.insert(key, value),
                (None, Value::Array(sources)) => {
                    sources.into_iter().rev().try_for_each(|source| merge(&mut entries, source))?
                }
                (None, source) => merge(&mut entries, source)?,
            }
        }
    }

    fn next(&mut self) -> Result<EventData, Problem> {
        next_event(&mut self.parser, &mut self.line)
    }
}

/// Sets `line`, from 0, to where the event or the problem is.
pub(super) fn next_event(parser: &mut Parser<&[u8]>, line: &mut usize) -> Result<EventData, Problem> {
    let parsed = catch_parser_panic(|| parser.parse())
        .ok_or(Problem::Rule("not valid YAML: check the tags that start with `!`"))?;
    let event = parsed.map_err(|error| {
        *line = error.problem_mark().map_or(*line, |mark| mark.line as usize);
        let words = format!("{} {}", error.problem(), error.context().unwrap_or_default());
        Problem::Syntax(words.trim_end().to_owned())
    })?;
    *line = event.start_mark.line as usize;
    Ok(event.data)
}

/// libyaml-safer panics on a tag that a comma follows, as in `[!!str, a]`. The hook keeps that error to one line.
fn catch_parser_panic<T>(parse: impl FnOnce() -> T) -> Option<T> {
    static SILENCE: Once = Once::new();
    SILENCE.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !panic.location().is_some_and(|location| location.file().contains("libyaml-safer")) {
                report(panic);
            }
        }));
    });
    panic::catch_unwind(AssertUnwindSafe(parse)).ok()
}

fn is_merge(event: &EventData) -> bool {
    matches!(event, EventData::Scalar { value, plain_implicit, tag, .. }
        if value == "<<" && (*plain_implicit || tag.as_deref() == Some("tag:yaml.org,2002:merge")))
}

fn merge(entries: &mut Map<String, Value>, source: Value) -> Result<(), Problem> {
    let Value::Object(source) = source else { return Err(Problem::Rule("`<<` takes a mapping, or a list of them")) };
    entries.extend(source);
    Ok(())
}

/// Counts a copy of `value` against the limits, before it is made.
fn count_copy(copied: &mut usize, value: &Value, depth: usize) -> Result<(), Problem> {
    check_depth(depth)?;
    *copied += size_of::<Value>() + value.as_str().map_or(0, str::len);
    if *copied > MAX_COPIED {
        return Err(Problem::Rule("anchors and aliases expand to more than 64 MiB"));
    }
    match value {
        Value::Array(items) => items.iter().try_for_each(|item| count_copy(copied, item, depth + 1)),
        Value::Object(entries) => entries.iter().try_for_each(|(key, value)| {
            *copied += key.len();
            count_copy(copied, value, depth + 1)
        }),
        _ => Ok(()),
    }
}

fn check_depth(depth: usize) -> Result<(), Problem> {
    if depth > MAX_DEPTH { Err(Problem::TooDeep(MAX_DEPTH)) } else { Ok(()) }
}
