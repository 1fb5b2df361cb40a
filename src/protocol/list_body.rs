//! The body of a reply that holds a member list: its framing, its compression and its limits.

use std::borrow::Cow;
use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use flate2::write::{GzEncoder, ZlibEncoder};

use super::{Malformed, grpc};
use crate::etcd::{ClientUrls, ListFormat, MemberList};

/// The largest reply that is rewritten, before and after decompression.
pub const MAX_LIST: usize = 1024 * 1024;
pub const TOO_LARGE: Malformed = Malformed("the member list is larger than 1 MiB");
/// The limit on a list's URLs, since each may cost a DNS look-up and a connection.
const MAX_URLS: usize = 256;
pub const UNREADABLE: Malformed = Malformed("the member list cannot be parsed");

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Identity,
    Gzip,
    Deflate,
    Unknown,
}

/// A reply's body that has been read as a member list.
pub struct ListBody {
    format: ListFormat,
    encoding: Encoding,
    plain: Vec<u8>,
}

impl ListBody {
    pub fn parse(format: ListFormat, mut encoding: Encoding, mut body: &[u8]) -> Result<(Self, MemberList), Malformed> {
        if format == ListFormat::Grpc {
            let Some((compressed, message, [])) = grpc::split_message(body) else { return Err(UNREADABLE) };
            body = message;
            if !compressed {
                encoding = Encoding::Identity;
            }
        }
        let plain = encoding.decode(body)?.into_owned();
        let list = format.read(&plain).ok_or(UNREADABLE)?;
        if list.members.iter().map(|member| member.client_urls.len().max(1)).sum::<usize>() > MAX_URLS {
            return Err(Malformed("the member list has more than 256 members or client URLs"));
        }
        Ok((Self { format, encoding, plain }, list))
    }

    /// The body with `urls` in it.
    pub fn rewritten(self, urls: &ClientUrls) -> Vec<u8> {
        let body = self.encoding.encode(self.format.with_urls(&self.plain, urls).unwrap_or(self.plain));
        match self.format {
            ListFormat::Grpc => grpc::frame(self.encoding != Encoding::Identity, &body),
            ListFormat::Json | ListFormat::Text => body,
        }
    }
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
