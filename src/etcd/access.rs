//! The rights that a call needs, in the words of the policy and of the access log.

use std::fmt;
use std::fmt::Write;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Method;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    Read,
    Watch,
    Write,
    Delete,
    DeleteRange,
    Lock,
    Lease,
    /// etcd's own `/metrics`.
    Metrics,
    /// A call that has no keys.
    Call(Method),
    /// What the sidecar cannot read. No rule allows it.
    Unknown,
}

/// One right, and the keys that it is needed for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Need {
    pub op: Right,
    #[serde(default, skip_serializing_if = "KeyText::is_empty")]
    pub key: KeyText,
    /// As in etcd: empty for one key, and a zero byte for all keys from `key` on.
    #[serde(default, skip_serializing_if = "KeyText::is_empty")]
    pub range_end: KeyText,
}

/// A key. As text it is safe to print and can be read back: `\` is `\\`, and a byte that is not printable is `\xNN`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyText(pub Vec<u8>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    #[default]
    Allowed,
    Denied,
    WouldDeny,
}

/// What a call asked for, and what the policy said.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub operations: Vec<Need>,
    pub verdict: Verdict,
}

impl Right {
    /// Those that are for some keys.
    pub const KEYED: [Self; 6] = [Self::Read, Self::Watch, Self::Write, Self::Delete, Self::DeleteRange, Self::Lock];

    /// Every right that a rule can give.
    pub fn all() -> impl Iterator<Item = Self> {
        let calls = Method::ALL.iter().filter(|method| !method.has_keys()).copied().map(Self::Call);
        Self::KEYED.into_iter().chain([Self::Lease, Self::Metrics]).chain(calls)
    }

    pub fn has_keys(self) -> bool {
        Self::KEYED.contains(&self)
    }

    pub fn named(word: &str) -> Option<Self> {
        match word.split_once('.') {
            Some((service, name)) => Self::all()
                .find(|right| matches!(right, Self::Call(own) if own.name() == name && own.service() == service)),
            None => Self::all().find(|right| !matches!(right, Self::Call(_)) && right.word() == word),
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Watch => "watch",
            Self::Write => "write",
            Self::Delete => "delete",
            Self::DeleteRange => "deleteRange",
            Self::Lock => "lock",
            Self::Lease => "lease",
            Self::Metrics => "metrics",
            Self::Call(_) | Self::Unknown => "unknown",
        }
    }
}

impl Need {
    pub fn new(op: Right, key: &[u8], range_end: &[u8]) -> Self {
        Self { op, key: KeyText(key.to_vec()), range_end: KeyText(range_end.to_vec()) }
    }

    pub fn prefix(op: Right, prefix: &[u8]) -> Self {
        Self::new(op, prefix, &prefix_end(prefix).unwrap_or(vec![0]))
    }

    pub fn keyless(op: Right) -> Self {
        Self::new(op, &[], &[])
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.key.0.len() + self.range_end.0.len()
    }

    /// The first key after its range, or `None` if that has no end. A range that holds no key counts as its first key.
    pub fn end(&self) -> Option<Vec<u8>> {
        match &self.range_end.0[..] {
            [0] => None,
            end if *end > self.key.0[..] => Some(end.to_vec()),
            _ => Some([&self.key.0[..], &[0]].concat()),
        }
    }
}

impl Verdict {
    pub fn label(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Denied => "denied",
            Self::WouldDeny => "would_deny",
        }
    }
}

/// The first key after all that start with `prefix`, if there is one.
pub fn prefix_end(prefix: &[u8]) -> Option<Vec<u8>> {
    let last = prefix.iter().rposition(|byte| *byte != u8::MAX)?;
    Some([&prefix[..last], &[prefix[last] + 1]].concat())
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call(method) => write!(f, "{}.{}", method.service(), method.name()),
            right => f.write_str(right.word()),
        }
    }
}

/// For a message. Long keys are cut.
impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [key, end] = [&self.key, &self.range_end].map(|key| KeyText(key.0.iter().copied().take(200).collect()));
        match (self.op, &self.range_end.0[..]) {
            (Right::Unknown, _) => f.write_str("a request that the sidecar cannot judge"),
            (op, _) if !op.has_keys() => write!(f, "{op}"),
            (op, []) => write!(f, "{op} of the key \"{key}\""),
            (op, [0]) if self.key.0[..] <= [0][..] => write!(f, "{op} of all keys"),
            (op, [0]) => write!(f, "{op} of all keys from \"{key}\" on"),
            (op, _) if self.end() == prefix_end(&self.key.0) => write!(f, "{op} of the prefix \"{key}\""),
            (op, _) => write!(f, "{op} of the keys from \"{key}\" up to \"{end}\""),
        }
    }
}

impl KeyText {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn parse(text: &str) -> Option<Self> {
        let (mut bytes, mut rest) = (Vec::with_capacity(text.len()), text);
        while let Some((plain, escaped)) = rest.split_once('\\') {
            bytes.extend_from_slice(plain.as_bytes());
            let (byte, after) = match escaped.strip_prefix('x') {
                Some(hex) => (u8::from_str_radix(hex.get(..2)?, 16).ok()?, &hex[2..]),
                None => (b'\\', escaped.strip_prefix('\\')?),
            };
            bytes.push(byte);
            rest = after;
        }
        bytes.extend_from_slice(rest.as_bytes());
        Some(Self(bytes))
    }
}

/// Whether a character can neither move a terminal's cursor, reorder its text, nor hide in it.
pub fn is_printable(symbol: char) -> bool {
    symbol.is_ascii_graphic() || symbol.escape_debug().len() == 1
}

impl fmt::Display for KeyText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escape =
            |f: &mut fmt::Formatter<'_>, bytes: &[u8]| bytes.iter().try_for_each(|byte| write!(f, "\\x{byte:02x}"));
        for chunk in self.0.utf8_chunks() {
            for piece in chunk.valid().split_inclusive(|symbol| symbol == '\\' || !is_printable(symbol)) {
                let (last_at, last) = piece.char_indices().next_back().unwrap_or_default();
                f.write_str(if is_printable(last) { piece } else { &piece[..last_at] })?;
                match last {
                    '\\' => f.write_char('\\')?,
                    _ if !is_printable(last) => escape(f, &piece.as_bytes()[last_at..])?,
                    _ => {}
                }
            }
            escape(f, chunk.invalid())?;
        }
        Ok(())
    }
}

impl Serialize for KeyText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for KeyText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(deserializer)?).ok_or_else(|| D::Error::custom("a key has a bad escape"))
    }
}

impl Serialize for Right {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Right {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::named(&String::deserialize(deserializer)?).unwrap_or(Self::Unknown))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_key_is_safe_as_text_and_reads_back() {
        assert_eq!(KeyText("/é \\x00\0\n\u{202e}".into()).to_string(), r"/é \\x00\x00\x0a\xe2\x80\xae");
        let mut rng = fastrand::Rng::with_seed(2379);
        for _ in 0..2000 {
            let key = KeyText(
                (0..rng.usize(..12))
                    .map(|_| rng.choice([rng.clone().u8(..), b'\\', b'x', 0xc3, 0xa9]).unwrap())
                    .collect(),
            );
            let text = key.to_string();
            assert!(text.chars().all(is_printable), "{text:?}");
            assert_eq!(KeyText::parse(&text), Some(key));
        }
    }

    #[test]
    fn every_right_is_found_by_its_word() {
        Right::all().for_each(|right| assert_eq!(Right::named(&right.to_string()), Some(right)));
        assert_eq!([Right::named("unknown"), Right::named("KV.Put")], [None, None]);
    }
}
