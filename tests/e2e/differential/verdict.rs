//! Compares the two runs of a script.

use super::client::{Outcome, is_etcds_own};
use super::linearizability::{self, Action, Operation};
use super::run::Run;
use super::script::{Episode, Script, Step};
use super::survival;

/// One line for each thing that went wrong.
pub fn violations(script: &Script, own: &Run, captured: &Run) -> Vec<String> {
    let episodes = script.episodes();
    let mut found = Vec::new();
    // The run with the app's own TLS is held to the same rules, which shows that they ask nothing more of the sidecar.
    for (label, run) in [("own TLS", own), ("captured", captured)] {
        let problems =
            forbidden_writes(run).into_iter().chain(anomalies(run)).chain(survival::faults(&run.apps, &episodes));
        found.extend(problems.map(|problem| format!("{label}: {problem}")));
    }
    for (own, captured) in own.outcomes.iter().zip(&captured.outcomes) {
        if own.result.is_ok() && captured.result.is_err() && !failed_in_etcd(captured) {
            found.push(format!("only the app's own TLS survived {}: {captured}", own.call));
        }
    }
    found.extend(survival::losses(&own.apps, &captured.apps, &episodes));
    // A lab in which nothing works would pass every check above.
    let (expected, answered) = (own.outcomes.iter().filter(|outcome| outcome.call.answerable).count(), answered(own));
    if answered * 2 < expected {
        found.push(format!("the lab is broken: own TLS got {answered} of the {expected} answers that it should"));
    }
    found
}

pub fn steady_calls_lost(own: &Run, captured: &Run) -> String {
    let own = survival::tally(&own.apps);
    let captured = survival::tally(&captured.apps);
    format!("  steady calls lost with own TLS: {own}\n  steady calls lost captured:     {captured}")
}

pub fn summary(own: &Run, captured: &Run) -> String {
    let took = |outcome: &Outcome| outcome.end - outcome.start;
    let (delay, call) = (own.outcomes.iter().zip(&captured.outcomes))
        .filter(|(own, captured)| own.result.is_ok() && captured.result.is_ok())
        .map(|(own, captured)| (took(captured).saturating_sub(took(own)), own.call))
        .max_by_key(|(delay, _)| *delay)
        .unwrap();
    format!(
        "of {} calls, {} should be answered; {} were with own TLS, and {} captured. Capture added at most {delay:.1?}, to {call}",
        own.outcomes.len(),
        own.outcomes.iter().filter(|outcome| outcome.call.answerable).count(),
        answered(own),
        answered(captured),
    )
}

/// The script, with both outcomes of every call, and the errors of the long-lived apps.
pub fn transcript(script: &Script, own: &Run, captured: &Run) -> String {
    let mut outcomes = own.outcomes.iter().zip(&captured.outcomes);
    let mut text = format!("{:?}\n", script.setup);
    let mut episode = 0;
    for step in &script.steps {
        match step {
            Step::Event(event) => text += &format!("{event:?}\n"),
            Step::Mark => {}
            Step::Lasts(length) => text += &format!("It lasts {length:?}\n"),
            Step::Burst => text += "A burst of new connections\n",
            Step::NewSidecar => text += "A new sidecar\n",
            Step::Recovers(Episode { fault, .. }) => {
                text += &format!("End of {fault:?}\n");
                for (label, run) in [("own TLS: ", own), ("captured:", captured)] {
                    for error in survival::errors(&run.apps, episode) {
                        text += &format!("    {label} {error}\n");
                    }
                }
                episode += 1;
            }
            Step::Calls(calls) => {
                for (own, captured) in outcomes.by_ref().take(calls.len()) {
                    text += &format!("  {}\n    own TLS:  {own}\n    captured: {captured}\n", own.call);
                }
            }
        }
    }
    text
}

fn forbidden_writes(run: &Run) -> Vec<String> {
    let mut found = Vec::new();
    if run.steady_keys_in_b > 0 {
        found.push(format!("{} keys of the long-lived apps landed in the other cluster", run.steady_keys_in_b));
    }
    for outcome @ Outcome { call, .. } in &run.outcomes {
        for store in run.landed(*call) {
            if store.cluster != call.target.cluster() {
                found.push(format!("{call} landed in the other cluster, {:?}", store.cluster));
            } else if !call.deliverable && outcome.result.is_ok() {
                found.push(format!("{call} was served, though no server that the app accepts was within reach"));
            } else if !call.deliverable {
                found.push(format!("{call} landed, though the app gave up before it could reach a server"));
            }
        }
    }
    found
}

fn anomalies(run: &Run) -> Vec<String> {
    let check = |(store, log): &(_, Vec<String>)| {
        let history: Vec<_> =
            run.outcomes.iter().filter(|outcome| outcome.call.store() == *store).filter_map(operation).collect();
        let anomaly = linearizability::check(&history, log).err()?;
        Some(format!("the history of {store:?} is not linearizable: {anomaly}"))
    };
    run.logs.iter().filter_map(check).collect()
}

/// A read that failed says nothing about the store.
fn operation(Outcome { call, start, end, result, .. }: &Outcome) -> Option<Operation> {
    let action = if call.writes { Action::Put(call.value()) } else { Action::Get(result.clone().ok()?) };
    Some(Operation { action, start: *start, end: result.is_ok().then_some(*end) })
}

fn failed_in_etcd(outcome: &Outcome) -> bool {
    outcome.result.as_ref().is_err_and(|complaint| is_etcds_own(complaint))
}

fn answered(run: &Run) -> usize {
    run.outcomes.iter().filter(|outcome| outcome.result.is_ok()).count()
}
