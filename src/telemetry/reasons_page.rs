//! Generates docs/reasons.md from the tables of causes, and fails when the page is stale.

use std::fs;

use super::{Cause, ConnectReason, Diagnosis, Finding, FleetProblem, Loss, Phrase, Place, Refusal, TlsReason};
use crate::etcd::errors::EtcdError;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reasons.md");
const REGENERATE: &str = "UPDATE_DOCS=1 cargo test --lib reasons_page";
const INTRODUCTION: &str = "\
Look up a word from [`doctor`](troubleshooting.md#doctor), the log or a [metric](monitoring.md#metrics) here. The fixes name flags. In
an injected pod, `doctor` and the log name the [annotation](injection.md#annotations) to set instead.";

#[test]
fn the_page_is_up_to_date() {
    let page = page();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, &page).unwrap();
    }
    assert!(fs::read_to_string(PAGE).unwrap() == page, "docs/reasons.md is stale. Run: {REGENERATE}");
}

#[test]
fn flags_and_names_are_shown_as_code_once() {
    let text = "raise --quota, see calls_total; dial http:// or run `tap --errors`";
    assert_eq!(mark_code(text), "raise `--quota`, see `calls_total`; dial `http://` or run `tap --errors`");
}

struct Section {
    heading: &'static str,
    introduction: &'static str,
    causes: Vec<Cause>,
}

fn page() -> String {
    let mut page =
        format!("# Reasons and fixes\n\n<!-- Generated from src/telemetry by: {REGENERATE} -->\n\n{INTRODUCTION}\n");
    for section in sections() {
        page += &format!("\n## {}\n\n{}\n\n{}", section.heading, section.introduction, table(&section.causes));
    }
    page
}

fn sections() -> Vec<Section> {
    vec![
        Section {
            heading: "etcd's errors",
            introduction: "These are the `error` of `etcd_errors_total`, for gRPC and JSON apps. Each is logged at most \
                once in 30 s for each member.",
            causes: EtcdError::ALL.iter().map(|error| error.cause()).collect(),
        },
        Section {
            heading: "TLS errors",
            introduction: "These are the `reason` of `tls_errors_total`. An etcd built with an old Go reports every \
                client certificate fault as\n`client_cert_rejected`. A router that [needs SNI](certificates.md#sni) can \
                cause `server_not_tls`.",
            causes: TlsReason::ALL.iter().map(|reason| reason.cause()).collect(),
        },
        Section {
            heading: "Connect errors",
            introduction: "These are the `reason` of `connect_errors_total`.",
            causes: ConnectReason::ALL.iter().map(|reason| reason.cause()).collect(),
        },
        Section {
            heading: "Lost connections",
            introduction: "These are the `reason` of `connections_lost_total`. A member that closes its connections in \
                good order, or an app that leaves first,\nis not counted.",
            causes: Loss::ALL.iter().map(|reason| reason.cause()).collect(),
        },
        Section {
            heading: "Refused connections",
            introduction: "These are the `reason` of `connections_refused_total`.",
            causes: Refusal::ALL.iter().map(|reason| reason.cause()).collect(),
        },
        Section {
            heading: "Findings",
            introduction: "A finding is a set-up mistake that the sidecar has noticed. It is the `kind` of \
                `findings_total`, and is logged with its fix once a day.\nWith `--mode l4`, the sidecar does not read \
                HTTP replies, so it misses the findings that come from them.",
            causes: Finding::ALL.iter().map(|kind| kind.cause()).collect(),
        },
        Section {
            heading: "Other causes",
            introduction: "`doctor`, `/readyz` and the log report these.",
            causes: Diagnosis::ALL.iter().map(|reason| reason.cause()).collect(),
        },
        Section {
            heading: "What `check` finds",
            introduction: "[`check`](operations.md#check) also repeats each pod's TLS errors and findings.",
            causes: FleetProblem::ALL.iter().map(|problem| problem.cause()).collect(),
        },
    ]
}

fn table(causes: &[Cause]) -> String {
    let mut table = String::from("| name | cause | fix |\n|---|---|---|\n");
    let mut commands = String::new();
    for Cause { label, cause, fix } in causes {
        let mut fix_cell = markdown(*fix);
        // A shell command has a block of its own, since its pipes would break the table.
        if let Some(start) = fix_cell.find(": curl ") {
            fix_cell.replace_range(start.., " the command below");
            let plain = fix.text_in(Place::Host);
            let (_, arguments) = plain.split_once(": curl ").unwrap();
            commands += &format!("\nThe command for `{label}`:\n\n```sh\ncurl {arguments}\n```\n");
        }
        table += &format!("| `{label}` | {} | {fix_cell} |\n", markdown(*cause));
    }
    table + &commands
}

fn markdown(phrase: Phrase) -> String {
    match phrase {
        Phrase::Words(words) => mark_code(words),
        Phrase::Setting(setting) => format!("`{}`", setting.name_in(Place::Host)),
        Phrase::Parts(parts) => parts.iter().map(|part| markdown(*part)).collect(),
        Phrase::ByPlace { host, .. } => markdown(*host),
    }
}

/// The causes are written for a terminal, where flags and names need no quotes.
fn mark_code(text: &str) -> String {
    let mut words = Vec::new();
    let mut in_code = false;
    for word in text.split(' ') {
        let name = word.trim_end_matches([',', ';']);
        let is_code = name.starts_with("--") || name.contains(['_', '/']) && name.len() > 1;
        if is_code && !in_code && !word.contains(['`', '(']) {
            words.push(format!("`{name}`{}", &word[name.len()..]));
        } else {
            words.push(word.to_owned());
        }
        if word.matches('`').count() % 2 == 1 {
            in_code = !in_code;
        }
    }
    words.join(" ")
}
