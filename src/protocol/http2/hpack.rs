//! An HPACK (RFC 7541) decoder that lends each field to a visitor. The published crates allocate
//! twice for every field, which on small calls costs more than the rest of the observer.

use std::collections::VecDeque;

use crate::protocol::{MAX_HEAD, Malformed, recycle};

pub const TOO_LARGE: Malformed = Malformed("an HTTP/2 header block is larger than 64 KiB");
const BAD: Malformed = Malformed("an HTTP/2 header block is not valid HPACK");
const ENTRY_OVERHEAD: usize = 32;

pub struct Decoder {
    /// Newest first.
    table: VecDeque<Entry>,
    size: usize,
    capacity: usize,
    /// A literal field's name and value.
    literal: Vec<u8>,
}

/// What a block did to the dynamic table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Unchanged,
    Changed,
}

struct Entry {
    bytes: Box<[u8]>,
    name_length: usize,
}

impl Default for Decoder {
    fn default() -> Self {
        Self { table: VecDeque::new(), size: 0, capacity: 4096, literal: Vec::new() }
    }
}

impl Decoder {
    pub fn decode(&mut self, mut block: &[u8], mut visit: impl FnMut(&[u8], &[u8])) -> Result<Table, Malformed> {
        let mut table = Table::Unchanged;
        // One byte can stand for a whole table entry, so the decoded size needs a limit of its own.
        let mut room = MAX_HEAD;
        let mut visit = |name: &[u8], value: &[u8]| {
            room = room.checked_sub(name.len() + value.len()).ok_or(TOO_LARGE)?;
            visit(name, value);
            Ok(())
        };
        while let Some(&first) = block.first() {
            match first {
                0x80.. => {
                    let (name, value) = lookup(&self.table, integer(&mut block, 7)?)?;
                    visit(name, value)?;
                }
                0x20..0x40 => {
                    table = Table::Changed;
                    self.capacity = integer(&mut block, 5)?;
                    if self.capacity > MAX_HEAD {
                        return Err(Malformed("an HPACK table is larger than 64 KiB"));
                    }
                    self.evict();
                }
                _ => {
                    let indexed = first >= 0x40;
                    match integer(&mut block, if indexed { 6 } else { 4 })? {
                        0 => string(&mut block, &mut self.literal)?,
                        index => self.literal.extend_from_slice(lookup(&self.table, index)?.0),
                    }
                    let name_length = self.literal.len();
                    string(&mut block, &mut self.literal)?;
                    let (name, value) = self.literal.split_at(name_length);
                    visit(name, value)?;
                    if indexed {
                        table = Table::Changed;
                        self.size += self.literal.len() + ENTRY_OVERHEAD;
                        self.table.push_front(Entry { bytes: self.literal.as_slice().into(), name_length });
                        self.evict();
                    }
                    recycle(&mut self.literal);
                }
            }
        }
        Ok(table)
    }

    fn evict(&mut self) {
        while self.size > self.capacity
            && let Some(oldest) = self.table.pop_back()
        {
            self.size -= oldest.bytes.len() + ENTRY_OVERHEAD;
        }
    }
}

/// A block of `literals` that needs no table: it starts with a size update to 0, which every decoder accepts.
pub fn stateless_block(literals: &[u8]) -> Vec<u8> {
    [&[0x20], literals].concat()
}

/// Appends a literal that is not indexed.
pub fn encode_literal(name: &[u8], value: &[u8], block: &mut Vec<u8>) {
    block.push(0);
    for text in [name, value] {
        block.push(text.len().min(0x7f) as u8);
        if let Some(excess) = text.len().checked_sub(0x7f) {
            prost::encoding::encode_varint(excess as u64, block);
        }
        block.extend_from_slice(text);
    }
}

fn lookup(table: &VecDeque<Entry>, index: usize) -> Result<(&[u8], &[u8]), Malformed> {
    let index = index.checked_sub(1).ok_or(BAD)?;
    if let Some((name, value)) = STATIC.get(index) {
        return Ok((name.as_bytes(), value.as_bytes()));
    }
    let entry = table.get(index - STATIC.len()).ok_or(BAD)?;
    Ok(entry.bytes.split_at(entry.name_length))
}

fn integer(block: &mut &[u8], prefix_bits: u32) -> Result<usize, Malformed> {
    let mask = (1 << prefix_bits) - 1;
    let mut value = usize::from(*block.split_off_first().ok_or(BAD)?) & mask;
    if value < mask {
        return Ok(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *block.split_off_first().ok_or(BAD)?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(BAD)
}

fn string(block: &mut &[u8], output: &mut Vec<u8>) -> Result<(), Malformed> {
    let compressed = *block.first().ok_or(BAD)? >= 0x80;
    let length = integer(block, 7)?;
    let bytes = block.split_off(..length).ok_or(BAD)?;
    if compressed {
        return httlib_huffman::decode(bytes, output, httlib_huffman::DecoderSpeed::FiveBits).map_err(|_| BAD);
    }
    output.extend_from_slice(bytes);
    Ok(())
}

#[rustfmt::skip]
const STATIC: [(&str, &str); 61] = [
    (":authority", ""), (":method", "GET"), (":method", "POST"), (":path", "/"), (":path", "/index.html"),
    (":scheme", "http"), (":scheme", "https"), (":status", "200"), (":status", "204"), (":status", "206"),
    (":status", "304"), (":status", "400"), (":status", "404"), (":status", "500"), ("accept-charset", ""),
    ("accept-encoding", "gzip, deflate"), ("accept-language", ""), ("accept-ranges", ""), ("accept", ""),
    ("access-control-allow-origin", ""), ("age", ""), ("allow", ""), ("authorization", ""),
    ("cache-control", ""), ("content-disposition", ""), ("content-encoding", ""), ("content-language", ""),
    ("content-length", ""), ("content-location", ""), ("content-range", ""), ("content-type", ""),
    ("cookie", ""), ("date", ""), ("etag", ""), ("expect", ""), ("expires", ""), ("from", ""), ("host", ""),
    ("if-match", ""), ("if-modified-since", ""), ("if-none-match", ""), ("if-range", ""),
    ("if-unmodified-since", ""), ("last-modified", ""), ("link", ""), ("location", ""), ("max-forwards", ""),
    ("proxy-authenticate", ""), ("proxy-authorization", ""), ("range", ""), ("referer", ""), ("refresh", ""),
    ("retry-after", ""), ("server", ""), ("set-cookie", ""), ("strict-transport-security", ""),
    ("transfer-encoding", ""), ("user-agent", ""), ("vary", ""), ("via", ""), ("www-authenticate", ""),
];
