//! Rewords the sidecar's own messages for a pod, where nobody can set a flag and annotations take their place.

use std::borrow::Cow;
use std::sync::LazyLock;

use crate::config::INJECTED;

/// Advice that is different in a pod, and flags that injection sets by itself.
const PHRASES: [(&str, &str); 15] = [
    (
        "run the sidecar as the uid that init was given in --proxy-uid",
        "keep other webhooks from changing the sidecar's runAsUser",
    ),
    ("give init any mesh proxy's uid", "give any mesh proxy's uid"),
    (
        "run `etcd-sidecar init` in this pod with the same --capture-port, or use --no-capture",
        "create the pod anew; with the CNI plugin, first see that its installer is Ready on this node",
    ),
    (
        "give init and run the same --etcd-ports, CIDR lists, --capture-local and --http-proxy, and run init again",
        "name the app's proxy in --http-proxy, and create the pod anew",
    ),
    (" for both init and run", ""),
    ("have the app trust --app-ca-file", "name the app's CA file in the annotation etcd-sidecar/app-ca-path"),
    ("use --app-tls terminate", "name the app's CA file in the annotation etcd-sidecar/app-ca-path"),
    (", or correct the path", ", or correct the annotations etcd-sidecar/secret-cacert, secret-cert and secret-key"),
    ("--app-ca-file", "/var/run/etcd-sidecar/ca.crt"),
    ("--extra-identities", "the annotation etcd-sidecar/extra-secrets"),
    ("--no-capture", "the annotation etcd-sidecar/capture: \"false\""),
    ("--proxy-uid", "the chart's sidecar.uid"),
    ("--cacert", "the identity's ca.crt"),
    ("--cert", "the identity's tls.crt"),
    ("--key", "the identity's tls.key"),
];
/// The flags that messages name, and that have an annotation of the same name.
const FLAGS: [&str; 21] = [
    "access-log",
    "admin",
    "app-identity",
    "app-tls",
    "capture-local",
    "capture-port",
    "capture-uids",
    "endpoints",
    "etcd-ports",
    "exclude-cidrs",
    "exempt-uids",
    "fence-leaderless",
    "first-byte-timeout",
    "http-proxy",
    "include-cidrs",
    "ktls",
    "listen",
    "max-connections",
    "policy",
    "server-name",
    "translate",
];
const SWITCHES: [&str; 2] = ["no-client-cert", "no-dns-names"];
/// After a flag, one of these words is its value.
const VALUES: [&str; 9] = ["auto", "json", "off", "on", "none", "pass", "replace", "terminate", "v2"];

/// `text` as it should read where this process runs. Pass only the sidecar's own words.
pub fn advice(text: &str) -> Cow<'_, str> {
    static IS_INJECTED: LazyLock<bool> = LazyLock::new(|| std::env::var_os(INJECTED).is_some());
    if *IS_INJECTED { for_pod(text).into() } else { text.into() }
}

/// `text` with annotations in place of the sidecar's flags.
pub fn for_pod(text: &str) -> String {
    let mut text = PHRASES.iter().fold(text.to_owned(), |text, (phrase, with)| replace(&text, phrase, with));
    for flag in FLAGS.iter().chain(&SWITCHES) {
        let annotation = format!("the annotation etcd-sidecar/{flag}");
        for value in VALUES {
            text = replace(&text, &format!("--{flag} {value}"), &format!("{annotation}: \"{value}\""));
        }
        text = replace(&text, &format!("--{flag}"), &annotation);
    }
    text
}

/// Replaces whole words only, so that etcd's `--listen-client-urls` stays. So do the flags of `doctor` itself.
fn replace(text: &str, old: &str, new: &str) -> String {
    let (mut replaced, mut end) = (String::new(), 0);
    for (start, _) in text.match_indices(old) {
        let goes_on = text[start + old.len()..].starts_with(|next: char| next.is_alphanumeric() || next == '-');
        if !goes_on && !text[..start].ends_with("doctor ") {
            replaced.extend([&text[end..start], new]);
            end = start + old.len();
        }
    }
    replaced + &text[end..]
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::config::{InitSettings, RunSettings};
    use crate::telemetry::{Cause, Problem};

    fn all_causes() -> Vec<Cause> {
        Problem::all().map(Problem::cause).collect()
    }

    #[test]
    fn no_cause_or_fix_names_a_flag_of_the_sidecars_in_a_pod() {
        let commands = [RunSettings::augment_args, InitSettings::augment_args].map(|add| add(clap::Command::new("")));
        let flags: Vec<_> =
            commands.iter().flat_map(|command| command.get_arguments()).filter_map(|flag| flag.get_long()).collect();
        for text in all_causes().iter().flat_map(|cause| [for_pod(cause.cause), for_pod(cause.fix)]) {
            for flag in &flags {
                assert_eq!(replace(&text, &format!("--{flag}"), ""), text, "--{flag}");
            }
        }
    }

    #[test]
    fn every_phrase_is_still_in_use() {
        let texts: String = all_causes().iter().flat_map(|cause| [cause.cause, cause.fix]).collect();
        for (phrase, _) in PHRASES.iter().filter(|(phrase, _)| phrase.contains("--") && phrase.contains(' ')) {
            assert!(texts.contains(phrase), "{phrase}");
        }
    }

    #[test]
    fn a_value_moves_into_the_annotation_and_other_programs_flags_stay() {
        assert_eq!(
            for_pod("use --translate json, --listen or --listen-client-urls; give doctor --endpoints"),
            "use the annotation etcd-sidecar/translate: \"json\", the annotation etcd-sidecar/listen or --listen-client-urls; give doctor --endpoints"
        );
    }
}
