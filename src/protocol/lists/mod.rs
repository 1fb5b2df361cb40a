//! Reads member lists, and writes them again with other client URLs and nothing else changed.

pub mod grpc;
mod json;

use std::borrow::Cow;
use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use flate2::write::{GzEncoder, ZlibEncoder};

use super::Malformed;

/// The largest reply that is rewritten, before and after decompression.
pub const MAX_LIST: usize = 1024 * 1024;
pub const TOO_LARGE: Malformed = Malformed("the member list is larger than 1 MiB");
/// Each may cost a look-up and a connection.
const MAX_URLS: usize = 256;
pub const UNREADABLE: Malformed = Malformed("the member list cannot be parsed");

/// A member as a list describes it. `/v2/machines` gives URLs alone, and so an id of 0.
#[derive(Clone, PartialEq, Eq, prost::Message, serde::Serialize, serde::Deserialize)]
pub struct Member {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, repeated, tag = "3")]
    pub peer_urls: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    pub client_urls: Vec<String>,
    #[prost(bool, tag = "5")]
    pub is_learner: bool,
}

/// For each member of a list, in order, what replaces each of its client URLs.
pub type ClientUrls = Vec<Vec<String>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Grpc,
    Json,
    Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Identity,
    Gzip,
    Deflate,
    Unknown,
}

/// A reply's body that has been read as a member list.
pub struct List {
    format: Format,
    encoding: Encoding,
    plain: Vec<u8>,
}

impl List {
    pub fn parse(format: Format, mut encoding: Encoding, mut body: &[u8]) -> Result<(Self, Vec<Member>), Malformed> {
        if format == Format::Grpc {
            let (compressed, message) = grpc::unframe(body).ok_or(UNREADABLE)?;
            body = message;
            if !compressed {
                encoding = Encoding::Identity;
            }
        }
        let list = Self { format, encoding, plain: encoding.decode(body)?.into_owned() };
        let mut members = Vec::new();
        list.edit(&mut |member| {
            members.push(member.clone());
            member.client_urls
        })
        .ok_or(UNREADABLE)?;
        if members.iter().map(|member| member.client_urls.len().max(1)).sum::<usize>() > MAX_URLS {
            return Err(Malformed("the member list has more than 256 members or client URLs"));
        }
        Ok((list, members))
    }

    /// The body with `urls` in it.
    pub fn rewritten(&self, urls: &ClientUrls) -> Vec<u8> {
        let mut urls = urls.iter();
        let plain = self.edit(&mut |member| urls.next().cloned().unwrap_or(member.client_urls));
        let body = self.encoding.encode(plain.unwrap_or_else(|| self.plain.clone()));
        match self.format {
            Format::Grpc => grpc::frame(self.encoding != Encoding::Identity, &body),
            Format::Json | Format::Text => body,
        }
    }

    fn edit(&self, urls_for: &mut Editor<'_>) -> Option<Vec<u8>> {
        match self.format {
            Format::Grpc => grpc::edit(&self.plain, urls_for),
            Format::Json => json::edit(std::str::from_utf8(&self.plain).ok()?, urls_for),
            Format::Text => edit_text(std::str::from_utf8(&self.plain).ok()?, urls_for),
        }
    }
}

/// Is shown each member in turn, and answers with its new client URLs.
type Editor<'a> = dyn FnMut(Member) -> Vec<String> + 'a;

fn edit_text(text: &str, urls_for: &mut Editor<'_>) -> Option<Vec<u8>> {
    let mut pieces = Vec::new();
    for piece in text.split(',') {
        let url = piece.trim();
        if !url.contains("://") {
            return None;
        }
        let member = Member { client_urls: vec![url.to_owned()], ..Member::default() };
        pieces.push(piece.replacen(url, urls_for(member).first()?, 1));
    }
    Some(pieces.join(",").into_bytes())
}

impl Encoding {
    pub fn named(name: &[u8]) -> Self {
        match name.trim_ascii().to_ascii_lowercase().as_slice() {
            b"" | b"identity" => Self::Identity,
            b"gzip" | b"x-gzip" => Self::Gzip,
            b"deflate" => Self::Deflate,
            _ => Self::Unknown,
        }
    }

    fn decode(self, body: &[u8]) -> Result<Cow<'_, [u8]>, Malformed> {
        let decoder: Box<dyn Read> = match self {
            Self::Identity => return Ok(body.into()),
            Self::Gzip => Box::new(MultiGzDecoder::new(body)),
            Self::Deflate => Box::new(ZlibDecoder::new(body)),
            Self::Unknown => return Err(Malformed("the member list has an unknown compression")),
        };
        let mut plain = Vec::new();
        match decoder.take(MAX_LIST as u64 + 1).read_to_end(&mut plain) {
            Ok(..=MAX_LIST) => Ok(plain.into()),
            Ok(_) => Err(TOO_LARGE),
            Err(_) => Err(UNREADABLE),
        }
    }

    fn encode(self, plain: Vec<u8>) -> Vec<u8> {
        let compressed = match self {
            Self::Identity | Self::Unknown => return plain,
            Self::Gzip => {
                let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
                encoder.write_all(&plain).and_then(|()| encoder.finish())
            }
            Self::Deflate => {
                let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
                encoder.write_all(&plain).and_then(|()| encoder.finish())
            }
        };
        compressed.expect("writing to memory cannot fail")
    }
}
