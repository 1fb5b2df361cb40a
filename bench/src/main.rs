//! Runs etcd-sidecar and its peers on the same work. `bench/run` starts it; `bench/README.md` has the method.

mod host;
mod lab;
mod load;
mod metrics;
mod options;
mod peer;
mod process;
mod programs;
mod proxy;
mod report;
mod results;
mod rounds;
mod sick_member;
mod system_calls;
mod targets;
mod workload;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::options::Options;
use crate::results::Results;

fn main() -> Result<()> {
    let options = Options::parse();
    let results = match &options.from {
        Some(file) => read(file)?,
        None => Results {
            emulated: options.emulated.as_deref().map(read).transpose()?.map(Box::new),
            ..rounds::run(&options)?
        },
    };
    println!("\n{}", report::in_full(&results));
    let failures = results.failures();
    if options.system_calls {
        // The emulated machine has no other way out.
        println!("{}", serde_json::to_string(&results)?);
        ensure!(failures.is_empty(), "some counts failed:\n{}", failures.join("\n"));
        return Ok(());
    }

    if !options.check {
        report::save(&results, &options.output.clone().unwrap_or(options.repository.join("target/bench")))?;
    }
    ensure!(failures.is_empty(), "some measurements failed:\n{}", failures.join("\n"));
    if options.check {
        // Publishing is tried too, on a copy.
        let scratch = Path::new(lab::DIR);
        for page in report::PAGES {
            let copy = scratch.join(page);
            fs::create_dir_all(copy.parent().unwrap_or(scratch))?;
            fs::copy(options.repository.join(page), copy)?;
        }
        report::publish(&results, scratch)?;
        println!("Every workload ran. These figures are too brief to mean anything.");
    } else if options.publish {
        report::publish(&results, &options.repository)?;
    }
    Ok(())
}

fn read(file: &Path) -> Result<Results> {
    let json = fs::read(file).map_err(anyhow::Error::from).and_then(|json| Ok(serde_json::from_slice(&json)?));
    json.with_context(|| file.display().to_string())
}
