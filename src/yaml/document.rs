//! Splits a file into documents.

/// One document's text, with the `---` before it.
pub struct Document<'a> {
    pub text: &'a str,
    pub first_line: usize,
}

impl Document<'_> {
    /// The separator and the comments above the content, such as Helm's `# Source:`.
    pub fn heading(&self) -> String {
        let is_comment = |line: &&str| line.trim().is_empty() || line.trim_start().starts_with('#');
        let separator = is_separator(self.text).then_some("---");
        let rest = if separator.is_some() { self.text[3..].trim_start() } else { self.text };
        // A lone CR ends a comment too.
        let lines = rest.lines().flat_map(|line| line.split('\r'));
        separator.into_iter().chain(lines.take_while(is_comment)).flat_map(|line| [line, "\n"]).collect()
    }
}

/// Cuts at the separators before parsing, as Kubernetes does.
pub fn split(text: &str) -> Vec<Document<'_>> {
    let (mut documents, mut start, mut end, mut first_line) = (Vec::new(), 0, 0, 1);
    for (index, line) in text.split_inclusive('\n').enumerate() {
        if is_separator(line) {
            documents.push(Document { text: &text[start..end], first_line });
            (start, first_line) = (end, index + 1);
        }
        end += line.len();
    }
    documents.push(Document { text: &text[start..], first_line });
    documents
}

fn is_separator(line: &str) -> bool {
    line.strip_prefix("---").is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '\r', '\n']))
}
