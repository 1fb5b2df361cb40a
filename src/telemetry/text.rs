//! Makes a server's or an app's text safe to show.

use std::fmt::Write;

/// Escapes all that could move a terminal's cursor or reorder its text, and every byte that is not UTF-8.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut shown = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for symbol in chunk.valid().chars() {
            match symbol {
                '"' | '\'' | '\\' => shown.push(symbol),
                _ => shown.extend(symbol.escape_debug()),
            }
        }
        _ = write!(shown, "{}", chunk.invalid().escape_ascii());
    }
    shown
}
