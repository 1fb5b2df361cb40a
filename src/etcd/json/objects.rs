//! Finds where each JSON object of a body ends, and refuses one that would cost too much to parse.

use bytes::{Buf, Bytes, BytesMut};

use super::{BadRequest, MAX_DEPTH};

/// The largest request that the gateway reads. etcd takes 1.5 MiB by default, which is 2 MiB in base64.
pub const MAX_REQUEST: usize = 32 * 1024 * 1024;
/// Fields and list items.
const MAX_ITEMS: usize = 200_000;
/// The bytes that one of them takes once it is parsed, however short its text.
const ITEM_COST: usize = 250;

#[derive(Default)]
pub struct Objects {
    buffer: BytesMut,
    scan: Scan,
    has_had_one: bool,
    /// Something that is no object has followed one. etcd's gateway ignores the rest of such a body.
    is_over: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Object {
    pub json: Bytes,
    /// The most memory that converting it takes, in bytes.
    pub cost: usize,
}

/// How far the first object in the buffer has been followed.
#[derive(Default)]
struct Scan {
    position: usize,
    depth: usize,
    items: usize,
    in_string: bool,
}

impl Objects {
    pub fn push(&mut self, bytes: &[u8]) {
        if !self.is_over {
            self.buffer.extend_from_slice(bytes);
        }
    }

    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// `None` until the next one is whole.
    pub fn next(&mut self) -> Result<Option<Object>, BadRequest> {
        let Self { buffer, scan, has_had_one, is_over } = self;
        if scan.position == 0 {
            buffer.advance(buffer.len() - buffer.trim_ascii_start().len());
            if buffer.first().is_some_and(|first| *first != b'{') {
                if !*has_had_one {
                    return Err(BadRequest::Malformed("the request is not a JSON object".to_owned()));
                }
                (*buffer, *is_over) = (BytesMut::new(), true);
            }
        }
        let is_whole = scan.follow(&buffer[..buffer.len().min(MAX_REQUEST)])?;
        if !is_whole && buffer.len() > MAX_REQUEST {
            return Err(BadRequest::too_long());
        }
        if !is_whole {
            return Ok(None);
        }
        *has_had_one = true;
        let Scan { position, items, .. } = std::mem::take(scan);
        // An idle stream must not keep the memory of its largest request.
        let json = if position == buffer.len() { std::mem::take(buffer) } else { buffer.split_to(position) };
        Ok(Some(Object { json: json.freeze(), cost: 5 * position + ITEM_COST * items }))
    }

    /// At the end of the body, once [`Self::next`] has no more.
    pub fn finish(&self) -> Result<(), BadRequest> {
        match self.buffer.is_empty() {
            true => Ok(()),
            false => {
                Err(BadRequest::Malformed("the JSON ends inside an object: check its quotes and braces".to_owned()))
            }
        }
    }
}

impl Scan {
    fn follow(&mut self, bytes: &[u8]) -> Result<bool, BadRequest> {
        while let Some(byte) = bytes.get(self.position) {
            self.position += 1;
            match (self.in_string, byte) {
                (_, b'"') => self.in_string = !self.in_string,
                (true, b'\\') => self.position += 1,
                (true, _) => {
                    let rest = &bytes[self.position..];
                    self.position += memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
                }
                (false, b'{' | b'[') => (self.depth, self.items) = (self.depth + 1, self.items + 1),
                (false, b'}' | b']') if self.depth == 1 => return Ok(true),
                (false, b'}' | b']') => self.depth -= 1,
                (false, b',') => self.items += 1,
                (false, _) => {}
            }
            if self.depth > MAX_DEPTH {
                return Err(BadRequest::TooLarge(format!("the request is nested more than {MAX_DEPTH} levels deep")));
            }
            if self.items > MAX_ITEMS {
                return Err(BadRequest::TooLarge(format!("the request has more than {MAX_ITEMS} fields and items")));
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(body: &[u8], piece: usize) -> Result<Vec<Bytes>, BadRequest> {
        let (mut objects, mut found) = (Objects::default(), Vec::new());
        for piece in body.chunks(piece) {
            objects.push(piece);
            while let Some(object) = objects.next()? {
                found.push(object.json);
            }
        }
        objects.finish().map(|()| found)
    }

    #[test]
    fn objects_are_found_however_the_body_is_split() {
        let objects = [r#"{"a":"}\"\\","b":[{},"["]}"#, "{}", "{ \"\":{} }"];
        let body = format!("\r\n{} {}{}\n,{{}}", objects[0], objects[1], objects[2]);
        for piece in 1..=body.len() {
            assert_eq!(split(body.as_bytes(), piece).unwrap(), objects);
        }
    }

    #[test]
    fn what_is_past_a_limit_or_no_object_is_refused() {
        for (body, words) in [
            (format!("{{{}", "[".repeat(MAX_DEPTH)), "400 levels"),
            (format!("{{{}", ",".repeat(MAX_ITEMS)), "200000 fields"),
            (format!("{{\"{}\"}}", "a".repeat(MAX_REQUEST)), "32 MiB"),
            ("[]".to_owned(), "not a JSON object"),
            ("{\"a}".to_owned(), "ends inside"),
        ] {
            let problem = split(body.as_bytes(), 1 << 20).unwrap_err().to_string();
            assert!(problem.contains(words), "{problem}");
        }
    }
}
