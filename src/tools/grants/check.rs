//! `policy check`: whether a policy is valid, and which logged calls it would deny.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::log;
use crate::etcd::Method;
use crate::guard::PolicyFile;

/// Further denials are only counted.
const MAX_LISTED: usize = 200;

#[derive(clap::Subcommand)]
pub enum PolicyCommand {
    /// Say whether a policy is valid, and which calls of an access log it would deny
    Check {
        /// The policy
        file: PathBuf,

        /// An access log, or - for standard input; may be repeated. The exit status is 1 if a call would be denied
        #[arg(long, value_name = "LOG")]
        against: Vec<PathBuf>,
    },
}

pub fn policy(PolicyCommand::Check { file, against }: &PolicyCommand) -> Result<ExitCode, Box<dyn Error>> {
    let (policy, mut output) = (PolicyFile::open(file)?.policy, io::stdout().lock());
    if against.is_empty() {
        let rules = if policy.rule_count == 1 { "1 rule".to_owned() } else { format!("{} rules", policy.rule_count) };
        writeln!(output, "The policy is valid. It has {rules}, and its mode is {}.", policy.mode.label())?;
        return Ok(ExitCode::SUCCESS);
    }
    let (mut listed, mut denied, mut unlisted) = (BTreeMap::<_, u64>::new(), 0_u64, 0_u64);
    let totals = log::read(against, |line, needs| {
        let method = line.method();
        let missing: Vec<_> = needs.iter().filter(|need| !policy.allows(line.uid, method, need)).collect();
        denied += u64::from(!missing.is_empty());
        for need in missing {
            let denial = (need.to_string(), method.map_or("other", Method::name), line.uid);
            match listed.len() < MAX_LISTED || listed.contains_key(&denial) {
                true => *listed.entry(denial).or_default() += 1,
                false => unlisted += 1,
            }
        }
    })?;
    match denied {
        0 => writeln!(output, "The policy allows all {} calls.", totals.calls)?,
        _ => writeln!(
            output,
            "The policy would deny {denied} of {} calls:\n{:>8} {:>6} {:15} DENIED",
            totals.calls, "CALLS", "UID", "METHOD"
        )?,
    }
    for ((need, method, uid), count) in listed {
        writeln!(output, "{count:8} {:>6} {method:15} {need}", uid.map_or("?".to_owned(), |uid| uid.to_string()))?;
    }
    if unlisted > 0 {
        writeln!(output, "{unlisted:8} more are not listed")?;
    }
    totals.gaps().inspect(|gaps| _ = writeln!(io::stderr(), "etcd-sidecar: warning: {gaps}"));
    Ok(if denied == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
