//! `grants`: the narrowest sensible policy for what an access log shows.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use super::fold::Needs;
use super::{log, output};
use crate::etcd::access::{Need, Right, Verdict};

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
    let (depth, mut denied) = (settings.depth.map(NonZeroUsize::get), 0_u64);
    // `by_uid` is given up if some call's user is not known.
    let (mut all, mut by_uid) = (Needs::default(), Some(BTreeMap::<_, Needs>::new()));
    let totals = log::read(&settings.files, |line, needs| {
        if line.verdict == Verdict::Denied {
            return denied += 1;
        }
        for need in needs {
            // A lease call is granted by its name, since `lease` also lets an app revoke other clients' leases.
            let call = (need.op == Right::Lease).then(|| line.method().filter(|method| method.service() == "Lease"));
            let call = call.flatten().map(|method| Need::keyless(Right::Call(method)));
            let need = call.as_ref().unwrap_or(need);
            all.add(need, depth);
            by_uid.iter_mut().for_each(|by_uid| by_uid.entry(line.uid).or_default().add(need, depth));
            by_uid.take_if(|by_uid| line.uid.is_none() || by_uid.len() > MAX_UIDS);
        }
    })?;
    let warnings = [
        totals.gaps(),
        (denied > 0).then(|| format!("{denied} calls that a policy denied are left out")),
        all.was_cut.then(|| "there were too many keys to fold by their folders, so some prefixes end inside a name".to_owned()),
        all.widened.as_ref().map(|need| format!("a rule cannot name a range, so a wider prefix stands for the {need}")),
        all.keyless.contains(&Right::Unknown).then(|| "no rule can allow the lines whose op is \"unknown\", such as a real v2 store or an app's own TLS: try --translate v2 or --app-tls terminate".to_owned()),
    ];
    let mut by_uid = by_uid
        .filter(|by_uid| by_uid.len() > 1 && settings.output == Format::Policy)
        .unwrap_or_else(|| [(None, all)].into());
    by_uid.values_mut().filter(|_| depth.is_none()).for_each(Needs::fold);
    let mut text = String::new();
    for warning in warnings.into_iter().flatten() {
        _ = writeln!(io::stderr(), "etcd-sidecar: warning: {warning}");
        text += &format!("# Warning: {warning}.\n");
    }
    text += &match settings.output {
        Format::Policy => output::policy(&by_uid),
        Format::Etcdctl => output::etcdctl(&by_uid[&None], &settings.role),
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
