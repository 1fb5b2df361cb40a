//! How v3's flat keys map to v2's folders: they are split at `/`.

use std::cmp::Ordering;

/// The names between a folder and a key. `None` if the key is not beneath the folder.
pub fn names_beneath<'a>(folder: &[u8], key: &'a [u8]) -> Option<impl Iterator<Item = &'a [u8]> + use<'a>> {
    Some(key.strip_prefix(folder)?.strip_prefix(b"/")?.split(|byte| *byte == b'/'))
}

/// v2 lists no name that starts with `_`.
pub fn is_hidden(name: &[u8]) -> bool {
    name.starts_with(b"_") || is_impossible(name)
}

/// v2 has no way to ask for these names.
pub fn is_impossible(name: &[u8]) -> bool {
    matches!(name, b"" | b"." | b"..")
}

/// v2 sorts name by name, so a folder's keys come before those of `folder-1`. In v3 they come after.
pub fn compare(one: &[u8], other: &[u8]) -> Ordering {
    let same = one.iter().zip(other).take_while(|(one, other)| one == other).count();
    let rank = |key: &[u8]| key.get(same).map(|byte| (*byte != b'/', *byte));
    rank(one).cmp(&rank(other))
}

/// The first key after all that are in a folder: `0` is the byte after `/`.
pub fn past_folder(folder: &[u8]) -> Vec<u8> {
    [folder, b"0"].concat()
}

pub fn past_key(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// Normalises a key like a file path, as v2 does. The root's key is empty.
pub fn clean(path: &[u8]) -> Vec<u8> {
    let mut names = vec![&b""[..]];
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b".." if names.len() > 1 => _ = names.pop(),
            _ if is_impossible(name) => {}
            _ => names.push(name),
        }
    }
    names.join(&b'/')
}
