//! Reads PEM with the `pem` crate.

use pem::Pem;

const BEGIN: &str = "-----BEGIN";

/// Holds none of the file's text, which may be a private key.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the file is empty")]
    Empty,
    #[error("the file holds no PEM block")]
    NotPem,
    #[error("a PEM block is cut off")]
    Truncated,
    #[error("a PEM block is not valid base64, or does not end with its own END line")]
    Damaged,
}

impl Error {
    pub fn fix(&self) -> &'static str {
        match self {
            Self::Empty => "check that the Secret has this key, with text that starts at -----BEGIN",
            Self::NotPem => {
                "if it is DER or PKCS#12, convert it with `openssl x509 -inform der`, `openssl pkey -inform der` or \
                 `openssl pkcs12 -nodes`; if it is base64-encoded PEM, decode it with `base64 -d`"
            }
            Self::Truncated => "copy the file again, whole",
            Self::Damaged => "copy the file again, whole, with real line breaks in place of any \\n",
        }
    }
}

/// Returns every block of a file. Text around the blocks is ignored, and so is a block that is commented out with `#`.
pub fn parse(bytes: &[u8]) -> Result<Vec<Pem>, Error> {
    let text = encoding_rs::UTF_8.decode(bytes).0;
    // The crate would read a block inside a comment, and takes any blank line for the end of an encrypted key's headers.
    let lines = text.split(['\n', '\r']).filter_map(|line| line.split('#').next()).map(str::trim);
    let lines = lines.filter(|line| !line.is_empty());
    let content: String =
        lines.flat_map(|line| [line, if line.starts_with("DEK-Info:") { "\n\n" } else { "\n" }]).collect();

    let blocks = pem::parse_many(&content).map_err(|_| Error::Damaged)?;
    // The crate skips an unfinished last block. A half-written bundle must not replace a whole one.
    let ends_inside_begin =
        content.lines().last().is_some_and(|line| line.starts_with("----") && BEGIN.starts_with(line));
    match blocks.len() {
        count if count < content.matches(BEGIN).count() || ends_inside_begin => Err(Error::Truncated),
        0 if text.trim().is_empty() => Err(Error::Empty),
        0 => Err(Error::NotPem),
        _ => Ok(blocks),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEM: &str = "-----BEGIN CERTIFICATE-----\nAAEC\nAwQ=\n-----END CERTIFICATE-----\n";

    fn contents(bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        Ok(parse(bytes)?.into_iter().map(Pem::into_contents).collect())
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
            PEM.trim_end().to_owned(),
            format!("\u{feff}{PEM}\u{1a}"),
            format!("Bag Attributes\n    friendlyName: caf\u{e9} #1\nsubject=CN = a\n{PEM}---\ntrailing text\n"),
            format!(
                "# a comment\n{}\n{PEM}",
                PEM.replace("AAEC", "BBBB").lines().map(|line| format!("# {line}\n")).collect::<String>()
            ),
        ];
        let latin1 = [b"caf\xe9\n", PEM.as_bytes()].concat();

        for file in
            texts.into_iter().map(String::into_bytes).chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), latin1])
        {
            assert_eq!(contents(&file), Ok(vec![vec![0, 1, 2, 3, 4]]), "{}", String::from_utf8_lossy(&file));
        }
    }

    #[test]
    fn files_joined_without_a_line_break_are_both_read() {
        assert_eq!(contents(PEM.trim_end().repeat(2).as_bytes()).unwrap().len(), 2);
    }

    #[test]
    fn a_block_whose_begin_line_is_commented_out_is_not_read() {
        for before in ["", "  ", "\u{feff}", PEM.trim_end()] {
            let file = format!("{before}#{}{PEM}", PEM.replace("AAEC", "BBBB"));
            assert!(contents(file.as_bytes()).unwrap().iter().all(|der| *der == [0, 1, 2, 3, 4]), "{file}");
        }
    }

    #[test]
    fn a_bundle_cut_anywhere_inside_a_block_is_refused() {
        let bundle = PEM.repeat(2);
        for end in PEM.len() + "----".len()..bundle.len() - 1 {
            assert_eq!(contents(&bundle.as_bytes()[..end]), Err(Error::Truncated), "{}", &bundle[..end]);
        }
    }

    #[test]
    fn what_is_not_pem_is_called_what_it_is() {
        for (file, expected) in [
            (&b" \n"[..], Error::Empty),
            (b"LS0tLS1CRUdJTiBDRVJU", Error::NotPem),
            (b"\x30\x82\x01\x0a\x30", Error::NotPem),
            (b"<html>", Error::NotPem),
            (b"\n-----BEGIN X-----\nA?\n-----END X-----", Error::Damaged),
            (format!("{PEM:?}").as_bytes(), Error::Damaged),
        ] {
            assert_eq!(contents(file), Err(expected));
        }
    }
}
