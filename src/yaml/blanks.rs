//! Finds the character that looks like a space, and has made a file invalid.

use std::fmt;

/// Each try reads the file again.
const MAX_TRIES: usize = 12;

#[derive(Debug, PartialEq)]
pub struct Blank {
    /// From 1.
    pub line: usize,
    symbol: char,
}

/// `line` is where a reader has failed, from 1. `fails_alike` says whether it fails in the same way on another text.
/// A line is blamed only if real spaces on it make a difference, since a tab in a value or a comment is no mistake.
pub fn blame(text: &str, line: usize, mut fails_alike: impl FnMut(&str) -> bool) -> Option<Blank> {
    let mut suspects = Vec::new();
    let mut start = 0;
    for (index, content) in text.split_inclusive('\n').enumerate() {
        if let Some(symbol) = content.chars().find(|symbol| is_blank(*symbol)) {
            suspects.push((Blank { line: index + 1, symbol }, start..start + content.len()));
        }
        start += content.len();
    }
    suspects.sort_by_key(|(blank, _)| blank.line.abs_diff(line));
    for (blank, place) in suspects.into_iter().take(MAX_TRIES) {
        let mut mended = text.to_owned();
        mended.replace_range(place.clone(), &text[place].replace(is_blank, " "));
        if !fails_alike(&mended) {
            return Some(blank);
        }
    }
    None
}

/// Whether it shows as a space or as nothing, and is neither a space nor a line break.
pub(super) fn is_blank(symbol: char) -> bool {
    matches!(symbol, '\t' | '\u{a0}' | '\u{2000}'..='\u{200b}' | '\u{202f}' | '\u{205f}' | '\u{2060}' | '\u{3000}')
}

impl fmt::Display for Blank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.symbol {
            '\t' => f.write_str("a tab")?,
            '\u{a0}' => f.write_str("a no-break space (U+00A0)")?,
            other => write!(f, "a character that cannot be seen (U+{:04X})", u32::from(other))?,
        }
        f.write_str(" is not a space to YAML: use plain spaces on this line")
    }
}
