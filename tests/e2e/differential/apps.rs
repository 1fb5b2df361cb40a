//! The long-lived apps of one run. After each fault the run waits until they have all recovered, so that what an
//! app suffers belongs to one fault, however differently the two runs are timed.

use std::time::{Duration, Instant};

use super::client::{Transport, slack};
use super::topology::Target;
use crate::lab::patience;
use crate::lab::steady::{self, App, AppPlan, CALLS, Library, Record, Seconds, WATCHES};

pub struct Apps {
    apps: Vec<App>,
    slow_watches: usize,
    transport: Transport,
    history: History,
}

#[derive(Default)]
pub struct History {
    pub records: Vec<(Library, Record)>,
    pub bursts: Vec<Record>,
    /// When each episode was over.
    pub episode_ends: Vec<Seconds>,
    pub stalls: Vec<Stall>,
}

/// A watch or a kind of call that did not work again after a repair.
pub struct Stall {
    pub library: Library,
    pub name: String,
    pub episode: usize,
}

/// What shows that an app has recovered.
pub struct Goal {
    /// Calls that began after this succeed, and none from before it still waits.
    pub repaired_at: Seconds,
    /// Watches have come this far.
    pub revision: u64,
}

impl Apps {
    pub fn start(transport: Transport, slow_watches: usize) -> Self {
        let start = |library, target| {
            App::start(&AppPlan { library, urls: transport.urls(target), deadline: deadline(transport), slow_watches })
        };
        let apps = vec![
            start(Library::Go, Target::List),
            start(Library::Grpcio, Target::Name(0)),
            start(Library::Json, Target::Name(0)),
        ];
        Self { apps, slow_watches, transport, history: History::default() }
    }

    pub fn burst(&mut self) {
        self.history.bursts.push(steady::burst(&self.transport.urls(Target::List), deadline(self.transport)));
    }

    pub fn end_episode(&mut self, goal: &Goal) {
        let episode = self.history.episode_ends.len();
        self.wait(episode, |_, record| not_recovered(record, goal));
        self.history.episode_ends.push(steady::now());
    }

    /// Lets the slow watches catch up with `revision` first.
    pub fn stop(mut self, revision: u64) -> History {
        steady::hurry();
        let slow: Vec<_> = (0..self.slow_watches).map(|number| format!("slow-{number}")).collect();
        self.wait(self.history.episode_ends.len() - 1, |library, record| match library {
            Library::Grpcio => slow.iter().filter(|name| !has_seen(record, name, revision)).cloned().collect(),
            Library::Go | Library::Json => Vec::new(),
        });
        self.history.records = self.apps.into_iter().map(|app| (app.library, app.stop())).collect();
        self.history
    }

    /// Whatever `behind` still names when patience runs out has stalled, and is not waited for again.
    fn wait(&mut self, episode: usize, behind: impl Fn(Library, &Record) -> Vec<String>) {
        let give_up = Instant::now() + deadline(self.transport) + slack();
        let stalls = &mut self.history.stalls;
        for app in &mut self.apps {
            let library = app.library;
            loop {
                let mut names = behind(library, app.record());
                names.retain(|name| !stalls.iter().any(|stall| stall.library == library && stall.name == *name));
                if names.is_empty() || Instant::now() > give_up {
                    stalls.extend(names.into_iter().map(|name| Stall { library, name, episode }));
                    break;
                }
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    }
}

/// It outlasts every fault, so a call is lost by what happens to its connection, and never by a busy machine.
fn deadline(transport: Transport) -> Duration {
    match transport {
        Transport::OwnTls => patience(),
        Transport::Captured => patience() + slack(),
    }
}

fn not_recovered(record: &Record, goal: &Goal) -> Vec<String> {
    let calls = CALLS.into_iter().filter(|name| !works_since(record, name, goal.repaired_at));
    let watches = WATCHES.into_iter().filter(|name| !has_seen(record, name, goal.revision));
    calls.chain(watches).map(str::to_owned).collect()
}

fn works_since(record: &Record, name: &str, since: Seconds) -> bool {
    let calls = || record.calls.values().filter(|call| call.name == name);
    let succeeded = calls().any(|call| call.start > since && call.end.is_some() && call.error.is_none());
    succeeded && calls().all(|call| call.start > since || call.end.is_some())
}

fn has_seen(record: &Record, watch: &str, revision: u64) -> bool {
    record.events.get(watch).and_then(|events| events.last()).is_some_and(|event| event.revision >= revision)
}
