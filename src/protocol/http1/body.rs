//! Where an HTTP/1 body ends (RFC 9112, sections 6 and 7).

use httparse::Header;

use crate::protocol::{Malformed, decimal};

const BAD_CHUNK: Malformed = Malformed("an HTTP/1 chunk is malformed");
const BAD_LENGTH: Malformed = Malformed("an HTTP/1 message has no one clear length");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// `Length(0)` is also how a chunked body ends.
    Length(u64),
    UntilClose,
    ChunkSize(Option<u64>),
    ChunkExtension(u64),
    ChunkData(u64),
    ChunkEnd,
    Trailers {
        line_is_empty: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece {
    Data,
    Framing,
    /// The trailer fields and the empty line after them.
    Trailers,
}

impl Body {
    pub const EMPTY: Self = Self::Length(0);
    pub const CHUNKED: Self = Self::ChunkSize(None);

    /// The framing that the headers state, if they state one.
    pub fn stated(headers: &[Header<'_>]) -> Result<Option<Self>, Malformed> {
        let mut stated = None;
        for header in headers {
            let value = header.value.trim_ascii();
            let body = if header.name.eq_ignore_ascii_case("content-length") {
                Self::Length(decimal(value).ok_or(BAD_LENGTH)?)
            } else if header.name.eq_ignore_ascii_case("transfer-encoding") {
                let last = value.rsplit(|byte| *byte == b',').next().unwrap_or(value);
                last.trim_ascii().eq_ignore_ascii_case(b"chunked").then_some(Self::CHUNKED).ok_or(BAD_LENGTH)?
            } else {
                continue;
            };
            if *stated.get_or_insert(body) != body {
                return Err(BAD_LENGTH);
            }
        }
        Ok(stated)
    }

    /// How many of the next bytes are data.
    pub fn data_ahead(self) -> usize {
        match self {
            Self::Length(left) | Self::ChunkData(left) => left.try_into().unwrap_or(usize::MAX),
            Self::UntilClose => usize::MAX,
            _ => 0,
        }
    }

    pub fn skip_data(&mut self, count: usize) {
        if let Self::Length(left) | Self::ChunkData(left) = self {
            *left = left.saturating_sub(count as u64);
        }
        if *self == Self::ChunkData(0) {
            *self = Self::ChunkEnd;
        }
    }

    /// Consumes the start of `input`, and returns what kind of piece it was and its length.
    pub fn step(&mut self, input: &[u8]) -> Result<(Piece, usize), Malformed> {
        let data = self.data_ahead().min(input.len());
        let (0, Some(&byte)) = (data, input.first()) else {
            self.skip_data(data);
            return Ok((Piece::Data, data));
        };
        let piece = if matches!(self, Self::Trailers { .. }) { Piece::Trailers } else { Piece::Framing };
        *self = match (*self, byte) {
            (Self::ChunkSize(Some(0)) | Self::ChunkExtension(0), b'\n') => Self::Trailers { line_is_empty: true },
            (Self::ChunkSize(Some(size)) | Self::ChunkExtension(size), b'\n') => Self::ChunkData(size),
            (Self::ChunkSize(Some(size)), b'\r' | b';' | b' ' | b'\t') | (Self::ChunkExtension(size), _) => {
                Self::ChunkExtension(size)
            }
            (Self::ChunkSize(size), _) => {
                let digit = char::from(byte).to_digit(16).ok_or(BAD_CHUNK)?;
                Self::ChunkSize(Some(size.unwrap_or(0).checked_mul(16).ok_or(BAD_CHUNK)? + u64::from(digit)))
            }
            (Self::ChunkEnd | Self::Trailers { .. }, b'\r') => *self,
            (Self::ChunkEnd, b'\n') => Self::CHUNKED,
            (Self::Trailers { line_is_empty: true }, b'\n') => Self::EMPTY,
            (Self::Trailers { .. }, _) => Self::Trailers { line_is_empty: byte == b'\n' },
            _ => return Err(BAD_CHUNK),
        };
        Ok((piece, 1))
    }
}
