//! Finds out, once, whether kernel TLS with splice costs less CPU than a copy on this node.
//!
//! The trial starts when a connection first proves to carry bulk. It has a thread of its own, and connections stay in user
//! space until it has ended.

mod peers;
mod round;

use std::error::Error;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, oneshot};
use tokio::time;

use crate::tls::{BulkCosts, Handover, SelfSigned};

const ROUNDS: usize = 5;
/// Spreads the work out, so that it does not use up a CPU limit that the relay shares.
const PAUSE: Duration = Duration::from_millis(25);
/// On a machine so slow or busy that the trial has taken this long, no further round begins.
const ENOUGH_TIME: Duration = Duration::from_secs(2);
const ROUND_TIMEOUT: Duration = Duration::from_secs(30);

/// The costs, or why they could not be measured.
pub type Outcome = Result<BulkCosts, String>;

static WANTED: Notify = Notify::const_new();
static OUTCOME: OnceLock<Outcome> = OnceLock::new();

/// Waits until a connection carries bulk, and then runs the trial.
pub async fn run_when_wanted() -> Outcome {
    WANTED.notified().await;
    let outcome = run_on_own_thread().await;
    OUTCOME.get_or_init(|| outcome).clone()
}

/// `None` until the trial has ended.
pub fn outcome() -> Option<Outcome> {
    OUTCOME.get().cloned()
}

/// `None` until the trial has ended. Asking starts it.
pub(super) fn chooses_splice() -> Option<bool> {
    match OUTCOME.get() {
        Some(Ok(costs)) => Some(costs.chooses_splice),
        Some(Err(_)) => Some(false),
        None => {
            WANTED.notify_one();
            None
        }
    }
}

/// The thread's buffers and pipes end with it.
async fn run_on_own_thread() -> Outcome {
    let (sender, outcome) = oneshot::channel();
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(compare())
    };
    let report = move || _ = sender.send(run().map_err(|error| error.to_string()));
    std::thread::Builder::new().name("splice trial".into()).spawn(report).map_err(|error| error.to_string())?;
    outcome.await.map_err(|_| "its thread has failed".to_owned())?
}

async fn compare() -> Result<BulkCosts, Box<dyn Error>> {
    let started = Instant::now();
    let tls = SelfSigned::new()?;
    let mut copy = Vec::new();
    let mut splice = Vec::new();
    for _ in 0..ROUNDS {
        for (handover, times) in [(Handover::Never, &mut copy), (Handover::AtOnce, &mut splice)] {
            time::sleep(PAUSE).await;
            times.push(time::timeout(ROUND_TIMEOUT, round::cpu_per_mib(&tls, handover)).await??);
        }
        if started.elapsed() >= ENOUGH_TIME {
            break;
        }
    }
    let mut costs = BulkCosts::from_rounds(&copy, &splice).ok_or("the CPU clock is too coarse")?;
    if let Some(choice) = forced_choice() {
        costs.chooses_splice = choice;
    }
    Ok(costs)
}

/// So that tests can reach both outcomes on one machine. A release build has no such variable.
fn forced_choice() -> Option<bool> {
    if !cfg!(debug_assertions) {
        return None;
    }
    std::env::var("LAB_CHOOSES_SPLICE").ok()?.parse().ok()
}
