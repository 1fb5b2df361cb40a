//! Turns annotations into flags of `init` and `run`. The commands' own clap definitions list and validate them.

use std::collections::BTreeMap;
use std::error::Error;

use clap::{Arg, ArgAction, Args, Command, FromArgMatches};

use crate::config::{Conflict, InitSettings, RunSettings};
use crate::net::BadValue;
use crate::telemetry::printable;

/// The flags that a pod may set, even under a locked policy. A flag that is in neither list is no annotation, and
/// never reaches the CNI plugin, which runs as root on the node.
pub const OPEN: &[&str] = &[
    "admin",
    "app-identity",
    "app-tls",
    "backend",
    "capture-local",
    "capture-port",
    "connect-timeout",
    "drain-timeout",
    "endpoints",
    "fence-leaderless",
    "first-byte-timeout",
    "gateway-memory",
    "ktls",
    "latency-buckets",
    "listen",
    "log-format",
    "max-connections",
    "mode",
    "no-dns-names",
    "no-rewrite",
    "prefer",
    "server-name",
    "slow-request",
    "steer",
    "threads",
    "translate",
];

/// A pod may set these unless the policy is locked, since they narrow capture or change the identity.
const GUARDED: &[&str] = &[
    "capture-uids",
    "etcd-ports",
    "exclude-cidrs",
    "exempt-marks",
    "exempt-uids",
    "http-proxy",
    "identity-from",
    "include-cidrs",
    "no-client-cert",
];

/// Values by flag name, without the dashes. A flag that takes no value has `true`.
pub type Flags = BTreeMap<String, String>;

#[derive(Debug, thiserror::Error)]
pub enum FlagError {
    #[error(transparent)]
    Value(#[from] BadValue),
    #[error("{problem}, not {value:?}")]
    Quoted { problem: String, value: String },
    /// The first line of clap's message.
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Conflict(#[from] Conflict),
}

impl FlagError {
    /// A parser's error, followed by the start of the value that it refused.
    pub fn quoting(problem: impl ToString, value: &str) -> Self {
        Self::Quoted { problem: problem.to_string(), value: value.chars().take(60).collect() }
    }
}

fn command<T: Args>() -> Command {
    T::augment_args(Command::new("etcd-sidecar").no_binary_name(true))
}

/// The flags of a command that an annotation may set.
fn settable<T: Args>() -> impl Iterator<Item = Arg> {
    let flags: Vec<_> = command::<T>().get_arguments().cloned().collect();
    flags.into_iter().filter(|flag| flag.get_long().is_some_and(is_allowed))
}

pub fn is_allowed(name: &str) -> bool {
    OPEN.contains(&name) || GUARDED.contains(&name)
}

pub fn names() -> Vec<String> {
    let flags = settable::<InitSettings>().chain(settable::<RunSettings>());
    let mut names: Vec<_> = flags.filter_map(|flag| flag.get_long().map(str::to_owned)).collect();
    names.sort();
    names.dedup();
    names
}

/// Validates `text` with the flag's own parser, and sets the flag. Returns false if the command `T` has no such flag.
pub fn set<T: Args>(flags: &mut Flags, name: &str, text: &str) -> Result<bool, FlagError> {
    let Some(flag) = settable::<T>().find(|flag| flag.get_long() == Some(name)) else { return Ok(false) };
    let value = match flag.get_action() {
        _ if text.is_empty() => String::new(),
        ArgAction::SetTrue => if boolean(text)? { text } else { "" }.to_owned(),
        action => {
            let values: Vec<_> = if matches!(action, ArgAction::Append) { entries(text).collect() } else { vec![text] };
            for value in &values {
                command::<T>()
                    .try_get_matches_from([format!("--{name}={value}")])
                    .map_err(|error| complaint(&flag, &error, value))?;
            }
            values.join(",")
        }
    };
    if !value.is_empty() {
        flags.insert(name.to_owned(), value);
    }
    Ok(true)
}

/// Parses and checks the flags as the container's command will.
pub fn parse<T: Args + FromArgMatches>(flags: &Flags, check: fn(&T) -> Result<(), Conflict>) -> Result<T, FlagError> {
    let command = command::<T>();
    let takes_none = |name: &str| {
        command
            .get_arguments()
            .any(|flag| flag.get_long() == Some(name) && matches!(flag.get_action(), ArgAction::SetTrue))
    };
    let argument = |(name, value): (&String, &String)| {
        if takes_none(name) { format!("--{name}") } else { format!("--{name}={value}") }
    };
    let arguments: Vec<_> = flags.iter().map(argument).collect();
    let parsed = command.try_get_matches_from(arguments).and_then(|matches| T::from_arg_matches(&matches));
    let settings =
        parsed.map_err(|error| FlagError::Usage(printable(error.to_string().lines().next().unwrap_or_default())))?;
    check(&settings)?;
    Ok(settings)
}

pub fn boolean(text: &str) -> Result<bool, BadValue> {
    text.parse().map_err(|_| BadValue::Expected("\"true\" or \"false\""))
}

pub fn entries(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|entry| !entry.is_empty())
}

fn complaint(flag: &Arg, error: &clap::Error, value: &str) -> FlagError {
    let choices: Vec<_> = flag.get_possible_values().iter().map(|choice| choice.get_name().to_owned()).collect();
    FlagError::quoting(
        error.source().map_or_else(|| format!("expected one of {}", choices.join(", ")), ToString::to_string),
        value,
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_allowed_name_is_a_flag_and_is_listed_once() {
        let mut allowed = [super::OPEN, super::GUARDED].concat();
        allowed.sort();
        assert_eq!(allowed, super::names());
    }

    #[test]
    fn the_docs_mark_every_flag_that_an_annotation_sets_and_no_other() {
        let page = include_str!("../../docs/configuration.md");
        let rows = page.lines().filter_map(|line| line.strip_prefix("| `--"));
        let mut marked: Vec<_> = rows.filter_map(|row| row.split_once("`† |")).map(|(name, _)| name).collect();
        marked.sort();
        assert_eq!(marked, super::names());
    }
}
