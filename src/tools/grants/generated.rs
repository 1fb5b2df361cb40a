//! Recognises the names that differ from one pod or run to the next.

use std::net::Ipv6Addr;

/// Kubernetes makes up names from these, so that they spell no words.
const RANDOM_SYMBOLS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
/// These look like the end of a pod's name.
const WORDS_WITH_NO_VOWEL: [&[u8]; 5] = [b"https", b"pgsql", b"mssql", b"smtps", b"grpcs"];

/// A run of letters and digits.
#[derive(Clone, Copy)]
struct Word<'a> {
    start: usize,
    text: &'a [u8],
    /// The byte before it.
    after: Option<u8>,
}

/// Where the generated end of a name starts. A number after a dash is as often a shard's or a tenant's as that of a
/// StatefulSet's pod, so it counts only `with_ordinals`.
pub fn start_in(name: &[u8], with_ordinals: bool) -> Option<usize> {
    let words = words(name);
    let mut starts = Vec::from_iter(ipv6_start(name));
    for index in 0..words.len() {
        let rest = &words[index..];
        if is_ipv4(rest) || is_uuid(rest) || is_pod_suffix(rest) || with_ordinals && is_ordinal(rest) {
            starts.push(rest[0].start);
        }
        starts.extend(id_start(rest[0]));
    }
    starts.into_iter().min()
}

fn words(name: &[u8]) -> Vec<Word<'_>> {
    let mut words = Vec::new();
    let mut start = 0_usize;
    for text in name.split(|byte| !byte.is_ascii_alphanumeric()) {
        if !text.is_empty() {
            words.push(Word { start, text, after: name[..start].last().copied() });
        }
        start += text.len() + 1;
    }
    words
}

/// With dots, or with dashes as in a node's name.
fn is_ipv4(words: &[Word<'_>]) -> bool {
    let Some(parts) = words.first_chunk::<4>() else { return false };
    let is_byte = |word: &Word<'_>| str::from_utf8(word.text).is_ok_and(|text| text.parse::<u8>().is_ok());
    parts.iter().all(is_byte) && parts[1..].iter().all(|word| matches!(word.after, Some(b'.' | b'-')))
}

fn ipv6_start(name: &[u8]) -> Option<usize> {
    let mut start = 0;
    for run in name.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b':') {
        // A word and a colon may come before the address.
        let after_word = run.iter().position(|byte| *byte == b':').map(|colon| colon + 1);
        for skipped in [0].into_iter().chain(after_word) {
            if str::from_utf8(&run[skipped..]).is_ok_and(|text| text.parse::<Ipv6Addr>().is_ok()) {
                return Some(start + skipped);
            }
        }
        start += run.len() + 1;
    }
    None
}

fn is_uuid(words: &[Word<'_>]) -> bool {
    let Some(parts) = words.first_chunk::<5>() else { return false };
    parts.map(|word| word.text.len()) == [8, 4, 4, 4, 12] && parts.iter().all(|word| is_hex(word.text))
}

/// Five random symbols. A Deployment's pod has its ReplicaSet's hash before them.
fn is_pod_suffix(words: &[Word<'_>]) -> bool {
    let is_random =
        |word: &Word<'_>| word.after == Some(b'-') && word.text.iter().all(|byte| RANDOM_SYMBOLS.contains(byte));
    let is_suffix =
        |word: &Word<'_>| word.text.len() == 5 && is_random(word) && !WORDS_WITH_NO_VOWEL.contains(&word.text);
    match words {
        [hash, suffix, ..] if (6..=10).contains(&hash.text.len()) => is_random(hash) && is_suffix(suffix),
        [suffix, ..] => is_suffix(suffix),
        [] => false,
    }
}

/// As in `web-0`, which a domain or a port may follow.
fn is_ordinal(words: &[Word<'_>]) -> bool {
    let [number, rest @ ..] = words else { return false };
    let ends_host = rest.first().is_none_or(|next| matches!(next.after, Some(b'.' | b':')));
    number.after == Some(b'-') && number.text.iter().all(u8::is_ascii_digit) && ends_host
}

/// A lease's id, a hash, a time or a counter.
fn id_start(word: Word<'_>) -> Option<usize> {
    let text = word.text;
    let has_digit = text.iter().any(u8::is_ascii_digit);
    let changes = text.windows(2).filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit()).count();
    // kube-apiserver names its lease by such a hash of its host's name.
    let is_base32 = text.len() == 26 && text.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'2'..=b'7'));
    if text.len() >= 8 && has_digit && is_hex(text)
        || text.len() >= 16 && changes >= 4
        || is_base32 && (has_digit || word.after == Some(b'-'))
    {
        return Some(word.start);
    }
    let number = text.windows(4).position(|run| run.iter().all(u8::is_ascii_digit))?;
    Some(if changes == 1 { word.start + number } else { word.start })
}

fn is_hex(text: &[u8]) -> bool {
    text.iter().all(u8::is_ascii_hexdigit)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `|` marks where the generated part starts.
    #[test]
    fn only_the_generated_end_of_a_name_is_found() {
        for marked in [
            "|694d9c1a2b3f4e05",
            "|abcdefab-77b0-4c1e-9a55-0d6f1b2c8e90",
            "web-|7c5ddbdf54-x2k9p",
            "web-|6b7xz9c4b-qmxzt_1",
            "agent-|qmxzt",
            "backup-|29412345-x2k9p",
            "pg-|0",
            "pg-|12.pg.svc:80",
            "|10.244.1.17",
            "orders-|10.244.1.17:8080",
            "ip-|10-0-1-17.internal",
            "|fd00:10:244:1::11",
            "[|fd00::1]:80",
            "node:|fd00::1",
            "apiserver-|jz43mcv2ovy5chcf5gwhrkdnqe",
            "job:|20260101",
            "report|2026",
            "leader",
            "api-https",
            "v1beta1",
            "sha256",
            "eu-1-primary",
            "certificatesigningrequests",
            "",
        ] {
            assert_eq!(start_in(marked.replace('|', "").as_bytes(), true), marked.find('|'), "{marked}");
        }
        assert_eq!(start_in(b"shard-1", false), None);
    }
}
