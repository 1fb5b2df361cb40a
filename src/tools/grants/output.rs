//! Writes what an app has needed as a policy, or as a role in etcd's own auth.

use std::collections::BTreeMap;
use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::fold::{Keys, Rule};
use super::needs::Needs;
use crate::etcd::Method;
use crate::etcd::access::{KeyText, Right, is_printable};

/// What a role in etcd gives for one key or prefix.
#[derive(Default)]
struct Permission {
    reads: bool,
    writes: bool,
    comments: String,
}

/// `by_uid` has `None` for every process.
pub fn policy(by_uid: &BTreeMap<Option<u32>, Needs>) -> String {
    let mut rules = String::new();
    for (uid, needs) in by_uid {
        for (keys, rule) in needs.keyed.rules() {
            rules += &policy_rule(Some(&keys), &rule, *uid);
        }
        let keyless = keyless_rule(needs);
        if !keyless.rights.is_empty() {
            rules += &policy_rule(None, &keyless, *uid);
        }
    }
    let mut text = String::new();
    if by_uid.values().any(|needs| needs.has_health_probe) {
        text += "# Reads of the key \"health\" are taken for health checks, which need no rule.\n";
    }
    text + if rules.is_empty() { "mode: audit\nrules: []\n" } else { "mode: audit\nrules:\n" } + &rules
}

pub fn etcdctl(needs: &Needs, role: &str) -> String {
    let role = in_shell(role.as_bytes());
    let mut commands = format!("etcdctl role add -- {role}\n");
    for (Keys { bytes, is_prefix }, permission) in permissions(needs) {
        if bytes.contains(&0) {
            _ = writeln!(commands, "# No argument can hold a zero byte, so this is left out: {}", KeyText(bytes));
            continue;
        }
        let flag = if is_prefix { " --prefix" } else { "" };
        let kind = match permission {
            Permission { writes: false, .. } => "read",
            Permission { reads: false, .. } => "write",
            Permission { .. } => "readwrite",
        };
        commands += &permission.comments;
        _ = writeln!(commands, "etcdctl role grant-permission{flag} -- {role} {kind} {}", in_shell(&bytes));
    }
    let mut methods = needs.methods.clone();
    for right in needs.keyless.keys() {
        if let Right::Call(method) = right {
            methods.insert(*method);
        }
    }
    for method in methods {
        if let Some(condition) = etcds_condition(method) {
            _ = writeln!(commands, "# etcd may allow the app's {} only {condition}.", Right::Call(method));
        }
    }
    commands
}

fn policy_rule(keys: Option<&Keys>, rule: &Rule, uid: Option<u32>) -> String {
    let mut text = comments(rule, "  ");
    if keys.is_some_and(Keys::has_generated_folder) {
        text += "  # A folder's name looks generated. If it differs next time, shorten this to a prefix.\n";
    }
    _ = writeln!(text, "  - allow: [{}]", Vec::from_iter(rule.rights.iter().map(Right::to_string)).join(", "));
    if let Some(Keys { bytes, is_prefix }) = keys {
        _ = writeln!(text, "    {}: {}", if *is_prefix { "prefix" } else { "key" }, in_yaml(bytes));
    }
    if let Some(uid) = uid {
        _ = writeln!(text, "    uids: [{uid}]");
    }
    text
}

fn keyless_rule(needs: &Needs) -> Rule {
    let mut rule = Rule::default();
    for (right, widening) in &needs.keyless {
        let is_lease_call = matches!(right, Right::Call(method) if method.service() == "Lease");
        if *right != Right::Unknown && !(is_lease_call && needs.keyless.contains_key(&Right::Lease)) {
            rule.rights.push(*right);
            rule.reasons.extend(widening.reasons());
        }
    }
    rule
}

fn comments(rule: &Rule, indent: &str) -> String {
    rule.reasons.iter().map(|reason| format!("{indent}# Wider than the log: {}.\n", reason.text())).collect()
}

fn permissions(needs: &Needs) -> BTreeMap<Keys, Permission> {
    let mut permissions = BTreeMap::new();
    for (keys, rule) in needs.keyed.rules() {
        let permission = Permission {
            reads: rule.rights.iter().any(|right| matches!(right, Right::Read | Right::Watch | Right::Lock)),
            writes: rule.rights.iter().any(|right| !matches!(right, Right::Read | Right::Watch)),
            comments: comments(&rule, ""),
        };
        permissions.insert(keys, permission);
    }
    for keys in needs.leased.rules().into_keys() {
        if !needs.keyed.covers(Right::Read, &keys) {
            let permission = permissions.entry(keys).or_default();
            permission.reads = true;
            permission.comments +=
                "# Wider than the log: read, since etcd lists a lease's keys only to a user who may read them.\n";
        }
    }
    permissions
}

/// What some releases of etcd ask of a call, besides the keys that it names.
fn etcds_condition(method: Method) -> Option<&'static str> {
    match method {
        Method::MemberList | Method::Authenticate | Method::LeaseGrant => None,
        Method::LeaseKeepAlive | Method::LeaseRevoke => Some("for a lease whose keys this role may all write"),
        Method::LeaseTimeToLive => Some("for a lease whose keys this role may all read"),
        Method::LeaseLeases => Some("to a role that may read the keys of every lease"),
        _ if method.has_keys() => None,
        _ => Some("to the role root"),
    }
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
