//! The one reader of PEM, for files as tools, editors and templates leave them.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

const BEGIN: &str = "-----BEGIN ";
const DASHES: &str = "-----";

#[derive(Debug, PartialEq, Eq)]
pub struct Block {
    pub label: String,
    /// Set by the `Proc-Type` header of OpenSSL's traditional format.
    pub encrypted: bool,
    pub der: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the file is empty")]
    Empty,
    #[error("the file holds no PEM block")]
    NotPem,
    #[error("the file is PEM that was base64-encoded once more")]
    Base64,
    #[error("the file is binary (DER or PKCS#12), not PEM")]
    Binary,
    #[error("the PEM block that begins on line {0} is cut off")]
    Truncated(usize),
    #[error("the PEM block that begins on line {0} is not valid base64")]
    Damaged(usize),
}

impl Error {
    pub fn fix(&self) -> &'static str {
        match self {
            Self::Empty | Self::NotPem => "check that the Secret has this key, with text that starts at -----BEGIN",
            Self::Base64 => "decode it with `base64 -d`",
            Self::Binary => {
                "convert it with `openssl x509 -inform der`, `openssl pkey -inform der` or `openssl pkcs12 -nodes`"
            }
            Self::Truncated(_) | Self::Damaged(_) => "copy the file again, whole",
        }
    }
}

/// Every block of a file. Text around them is ignored, and so is a block that is commented out.
pub fn parse(bytes: &[u8]) -> Result<Vec<Block>, Error> {
    // This follows a byte-order mark. PEM is ASCII, so UTF-16 without one only adds NULs.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace('\0', "");
    let (mut blocks, mut position) = (Vec::new(), 0);
    while let Some(found) = text[position..].find(BEGIN) {
        let (before, rest) = (&text[..position + found], &text[position + found + BEGIN.len()..]);
        position += found + BEGIN.len();
        let line_start = before[before.len() - found..].rsplit(['\n', '\r']).next().unwrap_or_default();
        if line_start.trim_start_matches(is_filler).starts_with('#') {
            continue;
        }
        let line = || before.matches('\n').count() + 1;
        let (label, rest) = rest.split_once(DASHES).ok_or_else(|| Error::Truncated(line()))?;
        let end = format!("-----END {label}{DASHES}");
        let body = rest.find(DASHES).filter(|at| rest[*at..].starts_with(&end)).map(|at| &rest[..at]);
        let body = body.ok_or_else(|| Error::Truncated(line()))?;
        position += label.len() + DASHES.len() + body.len() + end.len();
        blocks.push(Block {
            label: label.to_owned(),
            encrypted: body.contains("Proc-Type:") && body.contains("ENCRYPTED"),
            der: decode_base64(body).ok_or_else(|| Error::Damaged(line()))?,
        });
    }
    // A file that is being written may stop inside the next BEGIN line. Three dashes are YAML's.
    let last_line = text[position..].rsplit('\n').next().unwrap_or_default().trim();
    if last_line.len() > "---".len() && BEGIN.starts_with(last_line) {
        return Err(Error::Truncated(text.lines().count()));
    }
    match blocks.as_slice() {
        [_, ..] => Ok(blocks),
        [] if text.chars().all(is_filler) => Err(Error::Empty),
        [] if text.trim_start().starts_with("LS0tLS1CRUdJTi") => Err(Error::Base64),
        [] if matches!(bytes, [0x30, 0x80..=0xff, ..] | [0x30, _, 0x02, ..]) => Err(Error::Binary),
        [] => Err(Error::NotPem),
    }
}

fn decode_base64(body: &str) -> Option<Vec<u8>> {
    // JSON and environment variables leave line breaks escaped.
    let body = body.replace("\\n", "\n").replace("\\r", "\n");
    let lines = body.split(['\n', '\r']).filter(|line| !line.contains(':'));
    let base64: String = lines.flat_map(str::chars).filter(|symbol| !is_filler(*symbol)).collect();
    STANDARD_NO_PAD.decode(base64.trim_end_matches('=')).ok()
}

fn is_filler(symbol: char) -> bool {
    symbol.is_whitespace() || matches!(symbol, '\u{feff}' | '\u{200b}')
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEM: &str = "-----BEGIN CERTIFICATE-----\nAAEC\nAwQ=\n-----END CERTIFICATE-----\n";

    fn contents(bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        Ok(parse(bytes)?.into_iter().map(|block| block.der).collect())
    }

    #[test]
    fn what_tools_and_editors_do_to_a_file_changes_nothing() {
        let utf16 =
            |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{PEM}").encode_utf16().flat_map(unit).collect::<Vec<_>>();
        let texts = [
            PEM.replace('\n', "\r\n"),
            PEM.replace('\n', "\r"),
            PEM.replace('\n', " \t\n\n    "),
            PEM.replace('\n', " "),
            PEM.replace('\n', "\u{a0}\n"),
            format!("{PEM:?}"),
            PEM.trim_end().to_owned(),
            format!("\u{feff}{PEM}\u{1a}"),
            format!("Bag Attributes\n    friendlyName: caf\u{e9} #1\nsubject=CN = a\n{PEM}---\ntrailing text\n"),
            format!(
                "# a comment\n{}\n{PEM}",
                PEM.replace("AAEC", "BBBB").lines().map(|line| format!("# {line}\n")).collect::<String>()
            ),
        ];
        let latin1 = [b"caf\xe9\n", PEM.as_bytes()].concat();
        let unmarked = [u16::to_le_bytes, u16::to_be_bytes].map(|unit| utf16(unit).split_off(2));
        for file in texts
            .into_iter()
            .map(String::into_bytes)
            .chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), latin1])
            .chain(unmarked)
        {
            assert_eq!(contents(&file), Ok(vec![vec![0, 1, 2, 3, 4]]), "{}", String::from_utf8_lossy(&file));
        }
    }

    #[test]
    fn files_joined_without_a_line_break_are_both_read() {
        assert_eq!(contents(PEM.trim_end().repeat(2).as_bytes()).unwrap().len(), 2);
    }

    #[test]
    fn a_bundle_cut_anywhere_inside_a_block_is_refused() {
        let bundle = PEM.repeat(2);
        for end in PEM.len() + "----".len()..bundle.len() - 1 {
            assert_eq!(contents(&bundle.as_bytes()[..end]), Err(Error::Truncated(5)), "{}", &bundle[..end]);
        }
    }

    #[test]
    fn what_is_not_pem_is_called_what_it_is() {
        for (file, expected) in [
            (&b" \n"[..], Error::Empty),
            (b"LS0tLS1CRUdJTiBDRVJU", Error::Base64),
            (b"\x30\x82\x01\x0a\x30", Error::Binary),
            (b"<html>", Error::NotPem),
            (b"\n-----BEGIN X-----\nA?\n-----END X-----", Error::Damaged(2)),
        ] {
            assert_eq!(contents(file), Err(expected));
        }
    }
}
