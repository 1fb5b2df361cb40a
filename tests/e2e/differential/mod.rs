//! Runs one seeded script twice, with the app's own mTLS and behind the sidecar, and fails wherever the
//! sidecar made the app worse off. `contributing/differential-test.md` has the method and the slack.

mod apps;
mod client;
mod linearizability;
mod run;
mod script;
mod servers;
mod store;
mod survival;
mod topology;
mod verdict;

use std::panic::{catch_unwind, resume_unwind};

use crate::lab::steady::GrpcioCrashed;
use client::Transport;
use script::Script;

#[test]
fn seed_1_is_no_worse_behind_the_sidecar() {
    compare(1);
}

#[test]
fn seed_2_is_no_worse_behind_the_sidecar() {
    compare(2);
}

#[test]
fn seed_3_is_no_worse_behind_the_sidecar() {
    compare(3);
}

#[test]
#[ignore = "takes long: run `make soak`"]
fn soak() {
    let seeds = std::env::var("SEEDS").expect("SEEDS must list the seeds, as in 1-20,35");
    let failed: Vec<_> = parse_seeds(&seeds).filter(|seed| catch_unwind(|| compare(*seed)).is_err()).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

fn compare(seed: u64) {
    let script = &Script::new(seed);
    let [own, captured] = match catch_unwind(|| run_both(script)) {
        Ok(runs) => runs,
        // There is nothing to compare. A second crash fails the seed.
        Err(panic) if panic.is::<GrpcioCrashed>() => run_both(script),
        Err(panic) => resume_unwind(panic),
    };
    let transcript = verdict::transcript(script, &own, &captured);
    let lost = verdict::steady_calls_lost(&own, &captured);
    let violations = verdict::violations(script, &own, &captured);
    assert!(
        violations.is_empty(),
        "{transcript}\nThe sidecar's log:\n{}\nseed {seed} failed. Replay it with `make soak SEEDS={seed}`.\n{lost}\n{}",
        captured.sidecar_log,
        violations.join("\n"),
    );
    println!("seed {seed}: {}\n{lost}", verdict::summary(&own, &captured));
}

/// A lab belongs to a thread, so the two runs share nothing and can go side by side.
fn run_both(script: &Script) -> [run::Run; 2] {
    std::thread::scope(|scope| {
        [Transport::OwnTls, Transport::Captured]
            .map(|transport| scope.spawn(move || run::run(script, transport)))
            .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

fn parse_seeds(list: &str) -> impl Iterator<Item = u64> {
    let number = |text: &str| text.parse::<u64>().unwrap_or_else(|_| panic!("{text:?} in SEEDS is not a number"));
    list.split([',', ' ']).flat_map(move |part| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        assert!(number(first) <= number(last), "{part} in SEEDS holds no seed");
        number(first)..=number(last)
    })
}
