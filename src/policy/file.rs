//! Reads a policy file. It refuses whatever it does not understand, since a guess could allow too much.

use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::rules::{Keys, Limits, Mode, Policy, Rule};
use crate::etcd::Method;
use crate::etcd::access::Right;
use crate::yaml;
use crate::yaml::blanks::{self, Blank};
use crate::yaml::located::{self, Content, Node};

pub const MAX_FILE: usize = 4 * 1024 * 1024;
/// Each uid gets its own copy of a rule.
const MAX_UIDS: usize = 64;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadPolicy {
    #[error("it is larger than 4 MiB")]
    TooLarge,
    #[error("it is not UTF-8 text: save it as UTF-8")]
    NotText,
    #[error("it is empty; to deny everything, write `rules: []`")]
    Empty,
    #[error(transparent)]
    Yaml(#[from] yaml::Error),
    #[error("line {line}: {problem}")]
    At { line: usize, problem: Problem },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Problem {
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("unknown word {word:?}; the nearest known one is `{nearest}`")]
    Unknown { word: String, nearest: String },
    #[error("`{0}` is given twice")]
    Twice(&'static str),
    #[error("`{0}` needs a `prefix` or a `key`; for all keys, write `prefix: \"\"`")]
    NoKeys(Right),
    #[error("{0} has keys: allow it with read, watch, write, delete, deleteRange or lock")]
    HasKeys(String),
    #[error("{0} has no keys, so a rule for some keys does not allow it: give it a rule of its own")]
    NotForKeys(String),
    #[error("{0}")]
    Blank(Blank),
    /// A fixed sentence, where the line is all the evidence.
    #[error("{0}")]
    Rule(&'static str),
}

impl Policy {
    pub fn parse(bytes: &[u8]) -> Result<Self, BadPolicy> {
        if bytes.len() > MAX_FILE {
            return Err(BadPolicy::TooLarge);
        }
        let (text, _, is_damaged) = encoding_rs::UTF_8.decode(bytes);
        if is_damaged || text.contains('\0') {
            return Err(BadPolicy::NotText);
        }
        let failure = match Self::of_text(&text) {
            Ok(policy) => return Ok(policy),
            Err(failure) => failure,
        };
        let line = match failure {
            BadPolicy::At { line, .. } | BadPolicy::Yaml(yaml::Error::Read { line, .. }) => line,
            _ => 1,
        };
        match blanks::blame(&text, line, |text| Self::of_text(text).is_err_and(|other| other == failure)) {
            Some(blank) => Err(BadPolicy::At { line: blank.line, problem: Problem::Blank(blank) }),
            None => Err(failure),
        }
    }

    fn of_text(text: &str) -> Result<Self, BadPolicy> {
        let root = located::read(text)?.ok_or(BadPolicy::Empty)?;
        let [mode, rules, limits] = fields(&root, ["mode", "rules", "limits"])?;
        let mode = match mode.map(|mode| one_of(mode, &["enforce", "audit"])).transpose()? {
            Some(1) => Mode::Audit,
            _ => Mode::Enforce,
        };
        let rules =
            rules.ok_or(at(&root, Problem::Rule("there are no `rules`; to deny everything, write `rules: []`")))?;
        let Content::List(rules) = &rules.content else {
            return Err(at(rules, Problem::Expected("a list of rules, each starting with `- allow:`")));
        };
        let mut warnings = Vec::new();
        let rules = rules.iter().map(|node| rule(node, &mut warnings)).collect::<Result<Vec<_>, _>>()?;
        let mut policy = Self::new(mode, limits.map_or(Ok(Limits::default()), read_limits)?, &rules);
        policy.warnings = warnings;
        Ok(policy)
    }
}

fn rule(node: &Node, warnings: &mut Vec<String>) -> Result<Rule, BadPolicy> {
    let [allow, prefix, key, uids] = fields(node, ["allow", "prefix", "key", "uids"])?;
    let words = items(allow.ok_or(at(node, Problem::Rule("the rule has no `allow`")))?)?;
    let keys = match (prefix, key) {
        (Some(_), Some(key)) => return Err(at(key, Problem::Rule("a rule has a `prefix` or a `key`, not both"))),
        (Some(prefix), None) => Some(Keys::Prefix(key_bytes(prefix)?)),
        (None, key) => key.map(key_bytes).transpose()?.map(Keys::One),
    };
    let is_for_some_keys = match &keys {
        Some(Keys::Prefix(prefix)) => !prefix.is_empty(),
        Some(Keys::One(_)) => true,
        None => false,
    };
    let mut allow = Vec::new();
    for word in words {
        let rights = rights(word)?;
        // Its author means "only for these keys", which a snapshot, say, cannot keep to.
        if is_for_some_keys && !rights.iter().all(|right| keeps_to_keys(*right)) {
            warnings.push(at(word, Problem::NotForKeys(text(word, "a word")?.to_owned())).to_string());
        } else {
            allow.extend(rights);
        }
    }
    if let (None, Some(right)) = (&keys, allow.iter().find(|right| right.has_keys())) {
        return Err(at(node, Problem::NoKeys(*right)));
    }
    let uid = |node| number(node, "a uid, such as 999").map(Some);
    let uids = match uids.map(items).transpose()? {
        Some(uids) if uids.len() > MAX_UIDS => return Err(at(node, Problem::Rule("a rule takes at most 64 uids"))),
        Some(uids) => uids.iter().map(uid).collect::<Result<_, _>>()?,
        None => vec![None],
    };
    Ok(Rule { allow, keys, uids })
}

/// A lease reveals and deletes only the keys that the rules allow.
fn keeps_to_keys(right: Right) -> bool {
    match right {
        Right::Call(method) => method.service() == "Lease",
        _ => right.has_keys() || right == Right::Lease,
    }
}

fn rights(node: &Node) -> Result<Vec<Right>, BadPolicy> {
    let word = text(node, "a word such as read")?;
    let in_service = |right: &Right| match right {
        Right::Call(method) => word.strip_suffix(".*") == Some(method.service()),
        _ => word == "Lease.*" && *right == Right::Lease,
    };
    let rights = Right::named(word).map_or_else(|| Right::all().filter(in_service).collect(), |right| vec![right]);
    let is_named = |method: &Method| {
        word.split_once('.')
            .is_some_and(|(service, name)| service == method.service() && [method.name(), "*"].contains(&name))
    };
    match rights.is_empty() {
        false => Ok(rights),
        true if Method::ALL.iter().any(is_named) => Err(at(node, Problem::HasKeys(word.to_owned()))),
        true => Err(unknown(node, word, Right::all().map(|right| right.to_string()))),
    }
}

fn key_bytes(node: &Node) -> Result<Vec<u8>, BadPolicy> {
    let Content::Scalar { text, is_plain, tag } = &node.content else {
        return Err(at(node, Problem::Expected("one key or prefix; write a rule for each")));
    };
    let problem = match (tag.as_deref(), &**text) {
        (Some("tag:yaml.org,2002:binary"), _) => {
            let joined: String = text.split_whitespace().collect();
            return STANDARD.decode(joined).map_err(|_| at(node, Problem::Expected("base64 after !!binary")));
        }
        (Some(tag), _) if tag != "tag:yaml.org,2002:str" => "a key that starts with `!` must be in quotes",
        _ if !is_plain => return Ok(text.clone().into_bytes()),
        (_, "" | "~" | "null") => "the value is missing; for all keys, write `prefix: \"\"`",
        _ if text.ends_with('*') => "there are no wildcards: use a `prefix` with no `*`, or put the text in quotes",
        _ if text.starts_with(['“', '‘', '„']) => "these are not YAML's quotes: use \" or '",
        _ if text.contains(|symbol: char| symbol.is_whitespace() || !crate::etcd::access::is_printable(symbol)) => {
            "a key that holds a space, or a character that cannot be seen, must be in quotes"
        }
        _ => return Ok(text.clone().into_bytes()),
    };
    Err(at(node, Problem::Rule(problem)))
}

fn read_limits(node: &Node) -> Result<Limits, BadPolicy> {
    let limit = |node: Option<&Node>| node.map(|node| number::<NonZeroU32>(node, "a whole number above 0")).transpose();
    let [in_flight, per_second, watches] = fields(node, ["inFlight", "perSecond", "watches"])?.map(limit);
    Ok(Limits { in_flight: in_flight?, per_second: per_second?, watches: watches? })
}

/// A mapping's values, in the order of `names`. It may have no others.
fn fields<'a, const N: usize>(node: &'a Node, names: [&'static str; N]) -> Result<[Option<&'a Node>; N], BadPolicy> {
    let Content::Mapping(entries) = &node.content else {
        return Err(at(node, Problem::Expected("fields, as in `name: value`")));
    };
    let mut values = [None; N];
    for (name, value) in entries {
        let position = one_of(name, &names)?;
        if values[position].replace(value).is_some() {
            return Err(at(name, Problem::Twice(names[position])));
        }
    }
    Ok(values)
}

/// A list, or a single value.
fn items(node: &Node) -> Result<&[Node], BadPolicy> {
    match &node.content {
        Content::List(items) if items.is_empty() => {
            Err(at(node, Problem::Rule("the list is empty, so the rule would allow nothing")))
        }
        Content::List(items) => Ok(items),
        _ => Ok(std::slice::from_ref(node)),
    }
}

fn one_of(node: &Node, words: &[&'static str]) -> Result<usize, BadPolicy> {
    let word = text(node, "a word")?;
    words
        .iter()
        .position(|known| *known == word)
        .ok_or_else(|| unknown(node, word, words.iter().map(ToString::to_string)))
}

fn number<T: std::str::FromStr>(node: &Node, expected: &'static str) -> Result<T, BadPolicy> {
    text(node, expected)?.parse().map_err(|_| at(node, Problem::Expected(expected)))
}

fn text<'a>(node: &'a Node, expected: &'static str) -> Result<&'a str, BadPolicy> {
    match &node.content {
        Content::Scalar { text, .. } if !text.is_empty() => Ok(text),
        _ => Err(at(node, Problem::Expected(expected))),
    }
}

fn unknown(node: &Node, word: &str, known: impl Iterator<Item = String>) -> BadPolicy {
    let word: String = word.chars().take(60).collect();
    let distance = |known: &str| strsim::damerau_levenshtein(&word.to_lowercase(), &known.to_lowercase());
    // A call may have been written without its service.
    let nearest =
        known.min_by_key(|known| distance(known).min(distance(known.rsplit('.').next().unwrap_or(known)) + 1));
    at(node, Problem::Unknown { word, nearest: nearest.unwrap_or_default() })
}

fn at(node: &Node, problem: Problem) -> BadPolicy {
    BadPolicy::At { line: node.line, problem }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "mode: audit\nrules:\n  - allow: [read, lease]\n    prefix: /é/\nlimits:\n  inFlight: 3\n";

    #[test]
    fn a_file_as_people_save_it_is_the_same_policy() {
        let utf16: Vec<u8> = ["\u{feff}", CLEAN].concat().encode_utf16().flat_map(u16::to_le_bytes).collect();
        let json = r#"{"mode":"audit","rules":[{"allow":["read","lease"],"prefix":"/é/"}],"limits":{"inFlight":3}}"#;
        for text in [
            CLEAN.replace('\n', "\r\n"),
            format!("\u{feff}---\n# Ours\n{CLEAN}---\n"),
            CLEAN.replace('\n', " \n").trim_end().into(),
            json.into(),
        ] {
            assert_eq!(Policy::parse(text.as_bytes()), Policy::parse(CLEAN.as_bytes()), "{text}");
        }
        assert_eq!(Policy::parse(&utf16).unwrap(), Policy::parse(CLEAN.as_bytes()).unwrap());
    }

    #[test]
    fn a_rule_for_some_keys_allows_no_call_that_reaches_past_them() {
        let snapshot = Right::Call(Method::Snapshot);
        for (rule, right, is_allowed) in [
            ("allow: [read, Maintenance.Snapshot], prefix: /app/", snapshot, false),
            ("allow: Maintenance.*, key: /app", snapshot, false),
            ("allow: [read, metrics], prefix: /app/", Right::Metrics, false),
            ("allow: [read, Maintenance.Snapshot], prefix: ''", snapshot, true),
            ("allow: Maintenance.Snapshot", snapshot, true),
            ("allow: [read, lease], prefix: /app/", Right::Lease, true),
            ("allow: Lease.*, prefix: /app/", Right::Lease, true),
        ] {
            let policy = Policy::parse(format!("rules: [{{{rule}}}]").as_bytes()).unwrap();
            assert_eq!(policy.allows(None, None, &crate::etcd::access::Need::keyless(right)), is_allowed, "{rule}");
            assert_eq!(policy.warnings.len(), usize::from(!is_allowed), "{rule}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_the_nearest_word() {
        for (old, new, message) in [
            ("read,", "raed,", "line 3: unknown word \"raed\"; the nearest known one is `read`"),
            ("lease]", "snapshot]", "`Maintenance.Snapshot`"),
            ("lease]", "KV.Put]", "line 3: KV.Put has keys"),
            ("prefix", "prefx", "line 4: unknown word \"prefx\"; the nearest known one is `prefix`"),
            ("audit", "Audit", "line 1: unknown word \"Audit\"; the nearest known one is `audit`"),
            ("inFlight", "inflight", "line 6: unknown word \"inflight\"; the nearest known one is `inFlight`"),
            (": 3", ": 0", "line 6: expected a whole number above 0"),
            (" /é/", "", "line 4: the value is missing"),
            ("/é/", "/é/*", "line 4: there are no wildcards"),
            ("/é/", "/é/\n      uids 5", "line 4: a key that holds a space"),
            ("    prefix: /é/\n", "", "line 3: `read` needs a `prefix` or a `key`"),
            ("limits:", "    prefix: ''\nlimits:", "line 5: `prefix` is given twice"),
            ("limits:", "---\nlimits:", "line 6: a second document"),
            ("    prefix", "\tprefix", "line 4: a tab is not a space"),
            ("mode: ", "mode:\u{a0}", "line 1: a no-break space"),
            ("read, ", "read,\u{a0}", "line 3: a no-break space"),
            ("    prefix", "\u{a0}\u{a0}\u{a0}\u{a0}prefix", "line 4: a no-break space"),
            ("/é/", "/é/\u{a0}", "line 4: a no-break space"),
            ("lease]", "laese] #\tours", "line 3: unknown word"),
            (CLEAN, "# nothing\n", "it is empty"),
        ] {
            let error = Policy::parse(CLEAN.replace(old, new).as_bytes()).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
