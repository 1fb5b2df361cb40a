//! `grants`: the narrowest sensible policy for what an access log shows.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use super::needs::Needs;
use super::{calls, output};
use crate::etcd::access::Right;

/// With more users than this, the rules are for every process.
const MAX_UIDS: usize = 8;

#[derive(clap::Args)]
pub struct GrantsSettings {
    /// Access logs [default: standard input]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// A policy for the sidecar, or the commands that make the same role in etcd
    #[arg(long, value_enum, default_value_t = Format::Policy)]
    output: Format,

    /// The role's name in those commands
    #[arg(long, value_name = "NAME", default_value = "app", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    role: String,

    /// Cut every key after this many folders, and fold no others
    #[arg(long, value_name = "N")]
    depth: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Policy,
    Etcdctl,
}

pub fn grants(settings: &GrantsSettings) -> Result<(), Box<dyn Error>> {
    let depth = settings.depth.map(NonZeroUsize::get);
    let mut denied = 0;
    let mut all = Needs::new(depth);
    let mut by_uid = BTreeMap::new();
    let mut splits_by_uid = settings.output == Format::Policy;
    let (totals, refused) = calls::read(&settings.files, |call, count| {
        if call.is_denied {
            denied += count;
            return;
        }
        all.add(call);
        if splits_by_uid && !call.needs.is_empty() {
            by_uid.entry(call.uid).or_insert_with(|| Needs::new(depth)).add(call);
            splits_by_uid = call.uid.is_some() && by_uid.len() <= MAX_UIDS;
        }
    })?;

    let mut warnings = Vec::from_iter(totals.gaps());
    if denied > 0 {
        warnings.push(format!("{denied} calls that a policy denied are left out"));
    }
    if refused > 0 {
        warnings.push(format!("{refused} calls that etcd refused are left out"));
    }
    warnings.extend(warnings_about(&all));
    let mut text = String::new();
    for warning in warnings {
        _ = writeln!(io::stderr(), "etcd-sidecar: warning: {warning}");
        text += &format!("# Warning: {warning}.\n");
    }

    if !splits_by_uid || by_uid.len() < 2 {
        by_uid = BTreeMap::from([(None, all)]);
    }
    for needs in by_uid.values_mut() {
        needs.finish();
    }
    text += &match settings.output {
        Format::Policy => output::policy(&by_uid),
        Format::Etcdctl => output::etcdctl(&by_uid[&None], &settings.role),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn warnings_about(needs: &Needs) -> Vec<String> {
    let mut warnings = Vec::new();
    if needs.keyed.was_cut {
        warnings
            .push("there were too many keys to fold by their folders, so some prefixes end inside a name".to_owned());
    }
    if let Some(need) = &needs.keyed.widened {
        warnings.push(format!("a rule cannot name a range, so a wider prefix stands for the {need}"));
    }
    if needs.keyless.contains_key(&Right::Unknown) {
        warnings.push(
            "no rule can allow the lines whose op is \"unknown\", such as a real v2 store or an app's own TLS: \
             try --translate v2 or --app-tls terminate"
                .to_owned(),
        );
    }
    warnings
}
