//! YAML with each value's line, for the sidecar's own files. Every scalar stays text, and nothing is guessed.

use libyaml_safer::{EventData, Parser, ScalarStyle};

use super::read::next_event;
use super::{Error, Problem};

const MAX_DEPTH: usize = 16;

pub struct Node {
    /// From 1.
    pub line: usize,
    pub content: Content,
}

pub enum Content {
    Scalar {
        text: String,
        is_plain: bool,
        tag: Option<String>,
    },
    List(Vec<Node>),
    /// In the file's order, with any key that comes twice.
    Mapping(Vec<(Node, Node)>),
}

struct Builder<'a> {
    parser: Parser<&'a [u8]>,
    /// Of the last event, from 0.
    line: usize,
}

/// Reads a file that has one document. `None` if it has none.
pub fn read(text: &str) -> Result<Option<Node>, Error> {
    let mut builder = Builder { parser: Parser::new(), line: 0 };
    builder.parser.set_input(text.as_bytes());
    builder.document().map_err(|problem| Error::Read { line: builder.line + 1, problem })
}

impl Builder<'_> {
    fn document(&mut self) -> Result<Option<Node>, Problem> {
        let mut root = None;
        loop {
            match next_event(&mut self.parser, &mut self.line)? {
                EventData::StreamEnd => return Ok(root),
                EventData::StreamStart { .. } | EventData::DocumentStart { .. } | EventData::DocumentEnd { .. } => {}
                // A `---` with nothing after it.
                EventData::Scalar { value, style: ScalarStyle::Plain, .. } if value.is_empty() => {}
                _ if root.is_some() => {
                    return Err(Problem::Rule("a second document starts here, and only one is allowed"));
                }
                event => root = Some(self.node(event, 0)?),
            }
        }
    }

    fn node(&mut self, event: EventData, depth: usize) -> Result<Node, Problem> {
        let line = self.line + 1;
        let content = match event {
            _ if depth > MAX_DEPTH => return Err(Problem::TooDeep(MAX_DEPTH)),
            EventData::Scalar { value, tag, style, .. } => {
                Content::Scalar { text: value, is_plain: style == ScalarStyle::Plain, tag }
            }
            EventData::SequenceStart { .. } => Content::List(self.children(depth)?),
            EventData::MappingStart { .. } => {
                let mut children = self.children(depth)?.into_iter();
                Content::Mapping(std::iter::from_fn(|| children.next().zip(children.next())).collect())
            }
            _ => return Err(Problem::Rule("an alias is not allowed here: write the value out")),
        };
        Ok(Node { line, content })
    }

    fn children(&mut self, depth: usize) -> Result<Vec<Node>, Problem> {
        let mut children = Vec::new();
        loop {
            match next_event(&mut self.parser, &mut self.line)? {
                EventData::SequenceEnd | EventData::MappingEnd => {
                    children.shrink_to_fit();
                    return Ok(children);
                }
                event => children.push(self.node(event, depth + 1)?),
            }
        }
    }
}
