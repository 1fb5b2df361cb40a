//! Plays a script once, in a lab of its own, and records what the app saw and what the clusters hold.

use super::client::{Call, Outcome, Transport};
use super::script::{Script, Step};
use super::servers::Servers;
use super::store::Store;
use crate::lab::Lab;

pub struct Run {
    /// In the script's order.
    pub outcomes: Vec<Outcome>,
    pub logs: [(Store, Vec<String>); 4],
    pub sidecar_log: String,
}

pub fn run(script: &Script, transport: Transport) -> Run {
    let lab = Lab::new();
    let mut servers = Servers::start(&lab, &script.setup);
    let sidecar = (transport == Transport::Captured).then(|| lab.sidecar(&script.setup.sidecar_flags));
    let mut outcomes = Vec::new();
    for step in &script.steps {
        match step {
            Step::Event(event) => servers.apply(*event),
            Step::Calls(calls) => outcomes.extend(make_together(calls, transport)),
        }
    }
    // Every fault is repaired by now. A request that the sidecar still holds gets its chance to land.
    if let Some(sidecar) = &sidecar {
        sidecar.expect("connections_active", 0);
    }
    Run {
        outcomes,
        logs: Store::ALL.map(|store| (store, store.log(&lab))),
        sidecar_log: sidecar.map(|sidecar| sidecar.output()).unwrap_or_default(),
    }
}

impl Run {
    /// The stores that hold the call's write.
    pub fn landed(&self, call: Call) -> impl Iterator<Item = Store> {
        self.logs.iter().filter(move |(_, log)| log.contains(&call.value())).map(|(store, _)| *store)
    }
}

fn make_together(calls: &[Call], transport: Transport) -> Vec<Outcome> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = calls.iter().map(|call| scope.spawn(move || call.make(transport))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
