//! Finds the gRPC messages in a request's body, and reads what each one needs.

use std::io::{self, Write};

use flate2::write::MultiGzDecoder;

use crate::etcd::Method;
use crate::etcd::needs::{self, NeedsReader, Request, Unreadable};
use crate::protocol::grpc::{self, Prefix};

/// Unpacking takes the relay's thread, so it is cut short well above etcd's own limit of 1.5 MiB.
const MAX_UNPACKED: usize = 16 * 1024 * 1024;
/// About what a gzip decoder takes.
const DECODER_SIZE: usize = 80 * 1024;

const NOT_GZIP: Unreadable = Unreadable("it is not valid gzip, or unpacks to more than 16 MiB");

pub struct Messages {
    method: Method,
    /// Whether the call's headers say that compressed messages are gzipped.
    is_gzipped: bool,
    prefix: Prefix,
    /// Set from a message's prefix to its end.
    current: Option<Box<Partial>>,
}

pub struct Message {
    pub length: usize,
    pub request: Result<Request, Unreadable>,
}

struct Partial {
    length: usize,
    left: usize,
    reader: Body,
}

#[expect(clippy::large_enum_variant, reason = "nearly every body is plain, and a box would cost each call")]
enum Body {
    Plain(NeedsReader),
    Gzipped(Box<MultiGzDecoder<Unpacked>>),
    Unreadable(Unreadable),
}

struct Unpacked {
    reader: NeedsReader,
    length: usize,
}

impl Messages {
    pub fn new(method: Method, is_gzipped: bool) -> Self {
        Self { method, is_gzipped, prefix: Prefix::default(), current: None }
    }

    /// Takes bytes off `data`, up to the end of one message at most. Returns that message if it has ended.
    pub fn read(&mut self, data: &mut &[u8]) -> Option<Message> {
        if self.is_between_messages()
            && let Some((false, message, rest)) = grpc::split_message(data)
        {
            *data = rest;
            return Some(Message { length: message.len(), request: needs::read(self.method, message) });
        }
        if self.current.is_none() {
            let (flag, length) = self.prefix.read(data)?;
            self.current = Some(Box::new(Partial { length, left: length, reader: self.body(flag) }));
        }
        let current = self.current.as_mut()?;
        let (piece, rest) = data.split_at(current.left.min(data.len()));
        *data = rest;
        current.left -= piece.len();
        current.reader.feed(piece);
        let whole = self.current.take_if(|current| current.left == 0)?;
        Some(Message { length: whole.length, request: whole.reader.finish() })
    }

    pub fn is_between_messages(&self) -> bool {
        self.current.is_none() && self.prefix.is_empty()
    }

    /// How many of the next bytes are sure not to end a message.
    pub fn harmless(&self) -> usize {
        self.current.as_ref().map_or(0, |current| current.left - 1)
    }

    /// How many of the next bytes need not be seen. A message's last byte is never among them.
    pub fn opaque(&self) -> usize {
        match self.current.as_ref().map(|current| &current.reader) {
            Some(Body::Plain(reader)) => reader.opaque().min(self.harmless()),
            Some(Body::Unreadable(_)) => self.harmless(),
            Some(Body::Gzipped(_)) | None => 0,
        }
    }

    pub fn skip(&mut self, count: usize) {
        if let Some(current) = &mut self.current {
            current.left -= count;
            if let Body::Plain(reader) = &mut current.reader {
                reader.skip(count);
            }
        }
    }

    /// About how much memory the current message takes.
    pub fn size(&self) -> usize {
        match self.current.as_ref().map(|current| &current.reader) {
            Some(Body::Plain(reader)) => reader.size(),
            Some(Body::Gzipped(decoder)) => DECODER_SIZE + decoder.get_ref().reader.size(),
            Some(Body::Unreadable(_)) | None => 0,
        }
    }

    /// Drops what is held of the current message, which will count as unreadable.
    pub fn give_up(&mut self, problem: Unreadable) {
        if let Some(current) = &mut self.current {
            current.reader = Body::Unreadable(problem);
        }
    }

    fn body(&self, flag: u8) -> Body {
        let reader = NeedsReader::new(self.method);
        match flag {
            0 => Body::Plain(reader),
            1 if self.is_gzipped => Body::Gzipped(MultiGzDecoder::new(Unpacked { reader, length: 0 }).into()),
            _ => Body::Unreadable(Unreadable("its compression is not gzip")),
        }
    }
}

impl Body {
    fn feed(&mut self, bytes: &[u8]) {
        match self {
            Self::Plain(reader) => reader.feed(bytes),
            Self::Gzipped(decoder) => {
                if decoder.write_all(bytes).is_err() {
                    *self = Self::Unreadable(NOT_GZIP);
                }
            }
            Self::Unreadable(_) => {}
        }
    }

    fn finish(self) -> Result<Request, Unreadable> {
        match self {
            Self::Plain(reader) => reader.finish(),
            Self::Gzipped(decoder) => decoder.finish().map_err(|_| NOT_GZIP)?.reader.finish(),
            Self::Unreadable(problem) => Err(problem),
        }
    }
}

impl Write for Unpacked {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.length += bytes.len();
        if self.length > MAX_UNPACKED {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.reader.feed(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
