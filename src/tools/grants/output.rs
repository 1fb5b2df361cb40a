//! Writes what an app has needed as a policy, or as a role in etcd's own auth.

use std::collections::BTreeMap;
use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::fold::{Keys, Needs};
use crate::etcd::access::{KeyText, Right, is_printable};

/// `by_uid` has `None` for every process.
pub fn policy(by_uid: &BTreeMap<Option<u32>, Needs>) -> String {
    let mut rules = String::new();
    for (uid, needs) in by_uid {
        let is_needed = |right: &Right| {
            *right != Right::Unknown && !(is_lease_call(*right) && needs.keyless.contains(&Right::Lease))
        };
        let keyless: Vec<_> = needs.keyless.iter().copied().filter(is_needed).collect();
        let keyed = needs.rules().into_iter().map(|(keys, rights)| (Some(keys), rights));
        for (keys, rights) in keyed.chain([(None, keyless)]).filter(|(_, rights)| !rights.is_empty()) {
            _ = writeln!(rules, "  - allow: [{}]", Vec::from_iter(rights.iter().map(Right::to_string)).join(", "));
            if let Some(Keys { bytes, is_prefix }) = keys {
                _ = writeln!(rules, "    {}: {}", if is_prefix { "prefix" } else { "key" }, in_yaml(&bytes));
            }
            uid.inspect(|uid| _ = writeln!(rules, "    uids: [{uid}]"));
        }
    }
    format!("mode: audit\nrules:{}{rules}", if rules.is_empty() { " []\n" } else { "\n" })
}

pub fn etcdctl(needs: &Needs, role: &str) -> String {
    let role = in_shell(role.as_bytes());
    let mut granted = BTreeMap::<Keys, (bool, bool)>::new();
    let mut commands = format!("etcdctl role add -- {role}\n");
    for (keys, rights) in needs.rules() {
        if keys.bytes.contains(&0) {
            _ = writeln!(commands, "# No argument can hold a zero byte, so this is left out: {}", KeyText(keys.bytes));
            continue;
        }
        let (reads, writes) = granted.entry(keys).or_default();
        *reads |= rights.iter().any(|right| matches!(right, Right::Read | Right::Watch | Right::Lock));
        *writes |= rights.iter().any(|right| !matches!(right, Right::Read | Right::Watch));
    }
    for (Keys { bytes, is_prefix }, (reads, writes)) in granted {
        let (flag, kind) = (
            if is_prefix { " --prefix" } else { "" },
            [if reads { "read" } else { "" }, if writes { "write" } else { "" }].concat(),
        );
        _ = writeln!(commands, "etcdctl role grant-permission{flag} -- {role} {kind} {}", in_shell(&bytes));
    }
    for right in needs.keyless.iter().filter(|right| matches!(right, Right::Call(_)) && !is_lease_call(**right)) {
        _ = writeln!(commands, "# The app also calls {right}, which etcd may allow only to the role root.");
    }
    commands
}

fn is_lease_call(right: Right) -> bool {
    matches!(right, Right::Call(method) if method.service() == "Lease")
}

fn in_yaml(key: &[u8]) -> String {
    let is_plain = |text: &str| {
        text.starts_with('/') && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte))
    };
    match str::from_utf8(key) {
        Ok(text) if is_plain(text) => text.to_owned(),
        Ok(text) if text.chars().all(is_printable) => format!("'{}'", text.replace('\'', "''")),
        _ => format!("!!binary {}", STANDARD.encode(key)),
    }
}

/// For any POSIX shell. What is not printable is made by `printf`, but for a line break, which `$(…)` would drop.
fn in_shell(text: &[u8]) -> String {
    let mut quoted = String::from("'");
    let escape = |quoted: &mut String, bytes: &[u8]| {
        bytes.iter().for_each(|byte| _ = write!(quoted, "'\"$(printf '\\{byte:03o}')\"'"))
    };
    for chunk in text.utf8_chunks() {
        for symbol in chunk.valid().chars() {
            match symbol {
                '\'' => quoted.push_str(r"'\''"),
                _ if symbol == '\n' || is_printable(symbol) => quoted.push(symbol),
                _ => escape(&mut quoted, symbol.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        escape(&mut quoted, chunk.invalid());
    }
    quoted + "'"
}
