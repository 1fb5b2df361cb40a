//! `policy check`: whether a policy is valid, and which logged calls it would deny.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::calls;
use crate::etcd::Method;
use crate::guard::PolicyFile;
use crate::policy::Policy;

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
    let policy = PolicyFile::open(file)?.policy;
    for warning in &policy.warnings {
        _ = writeln!(io::stderr(), "etcd-sidecar: the policy {file:?} allows less than it seems to: {warning}");
    }
    let mut passes = policy.warnings.is_empty();
    if !against.is_empty() {
        passes &= allows_logs(&policy, against)?;
    } else if passes {
        let rules = if policy.rule_count == 1 { "1 rule".to_owned() } else { format!("{} rules", policy.rule_count) };
        writeln!(io::stdout(), "The policy is valid. It has {rules}, and its mode is {}.", policy.mode.label())?;
    }
    Ok(if passes { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Prints the calls that the policy would deny. Those that etcd refuses anyway do not count.
fn allows_logs(policy: &Policy, logs: &[PathBuf]) -> Result<bool, Box<dyn Error>> {
    let mut listed = BTreeMap::<_, u64>::new();
    let mut denied = 0;
    let mut unlisted = 0;
    let (totals, refused) = calls::read(logs, |call, count| {
        let missing: Vec<_> = call.needs.iter().filter(|need| !policy.allows(call.uid, call.method, need)).collect();
        if !missing.is_empty() {
            denied += count;
        }
        for need in missing {
            let denial = (need.to_string(), call.method.map_or("other", Method::name), call.uid);
            if listed.len() < MAX_LISTED || listed.contains_key(&denial) {
                *listed.entry(denial).or_default() += count;
            } else {
                unlisted += count;
            }
        }
    })?;
    let calls = totals.calls - refused;
    let mut output = io::stdout().lock();
    if denied == 0 {
        writeln!(output, "The policy allows all {calls} calls.")?;
    } else {
        writeln!(output, "The policy would deny {denied} of {calls} calls:")?;
        writeln!(output, "{:>8} {:>6} {:15} DENIED", "CALLS", "UID", "METHOD")?;
    }
    for ((need, method, uid), count) in listed {
        writeln!(output, "{count:8} {:>6} {method:15} {need}", uid.map_or("?".to_owned(), |uid| uid.to_string()))?;
    }
    if unlisted > 0 {
        writeln!(output, "{unlisted:8} more are not listed")?;
    }
    if refused > 0 {
        writeln!(output, "{refused} calls that etcd refused are left out.")?;
    }
    if let Some(gaps) = totals.gaps() {
        _ = writeln!(io::stderr(), "etcd-sidecar: warning: {gaps}");
    }
    Ok(denied == 0)
}
