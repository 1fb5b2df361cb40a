//! Compares what the long-lived apps kept and lost in the two runs, one episode at a time.

use std::ops::Range;

use super::apps::History;
use super::client::is_etcds_own;
use super::script::Episode;
use crate::lab::steady::{Library, Record, Seconds, SteadyCall, StreamEnd, WATCHES, WatchEvent};

/// The rules that hold for one run by itself.
pub fn faults(history: &History, episodes: &[Episode]) -> Vec<String> {
    let mut found = Vec::new();
    for stall in &history.stalls {
        let fault = episodes[stall.episode].fault;
        found.push(format!("the {:?} app's `{}` never recovered from {fault:?}", stall.library, stall.name));
    }
    for (library, record) in &history.records {
        for (watch, events) in &record.events {
            if let Some(problem) = disorder(watch, events) {
                found.push(format!("the {library:?} app's watch `{watch}` {problem}"));
            }
        }
        if record.calls.values().any(|call| error(call).contains("damaged")) {
            found.push(format!("the {library:?} app read a damaged value"));
        }
    }
    found
}

/// What survived only with the app's own TLS.
pub fn losses(own: &History, captured: &History, episodes: &[Episode]) -> Vec<String> {
    let mut found = Vec::new();
    for (number, episode) in episodes.iter().enumerate() {
        for ((library, own_record), (_, captured_record)) in own.records.iter().zip(&captured.records) {
            let own = Harm::within(own_record, span(own, number));
            let captured = Harm::within(captured_record, span(captured, number));
            for loss in compare(*library, episode, &own, &captured) {
                found.push(format!("in {:?}, only the {library:?} app's own TLS kept {loss}", episode.fault));
            }
        }
    }
    for (own, captured) in own.bursts.iter().zip(&captured.bursts) {
        if let Some(call) = failed(own).next() {
            found.push(format!("the lab is broken: own TLS lost a call of the burst: {}", error(call)));
        }
        if let Some(call) = failed(captured).next() {
            let count = failed(captured).count();
            found.push(format!("{count} captured calls of the burst were lost, the first to {}", error(call)));
        }
    }
    found
}

/// How many steady calls each app lost, and how many an app with a deadline of 1 s would have lost besides.
pub fn tally(history: &History) -> String {
    let mut parts = Vec::new();
    for (library, record) in &history.records {
        let answered = record.calls.values().filter(|call| call.error.is_none());
        let slow = answered.filter(|call| call.end.is_some_and(|end| end - call.start > 1.0)).count();
        parts.push(format!(
            "{library:?} {} of {} ({slow} more took over 1 s)",
            failed(record).count(),
            record.calls.len()
        ));
    }
    for burst in &history.bursts {
        parts.push(format!("burst {} of {}", failed(burst).count(), burst.calls.len()));
    }
    parts.join(", ")
}

/// Every error that the apps met in an episode, with how often.
pub fn errors(history: &History, episode: usize) -> Vec<String> {
    let span = span(history, episode);
    let mut counts = std::collections::BTreeMap::<String, usize>::new();
    for (library, record) in &history.records {
        for call in failed(record).filter(|call| call.end.is_some_and(|end| span.contains(&end))) {
            *counts.entry(format!("{library:?} {}: {:.200}", call.name, error(call))).or_default() += 1;
        }
        for end in record.ends.iter().filter(|end| span.contains(&end.at)) {
            *counts.entry(format!("{library:?} {} ended: {:.200}", end.name, end.error)).or_default() += 1;
        }
    }
    counts.into_iter().map(|(error, count)| format!("{count} of {error}")).collect()
}

/// What an app suffered in one episode, apart from etcd's own errors.
struct Harm<'a> {
    calls: Vec<&'a SteadyCall>,
    ends: Vec<&'a StreamEnd>,
}

impl<'a> Harm<'a> {
    fn within(record: &'a Record, span: Range<Seconds>) -> Self {
        let calls = failed(record).filter(|call| call.end.is_some_and(|end| span.contains(&end)));
        // A slow reader learns of its stream's end only later, in some other episode.
        let ends = record.ends.iter().filter(|end| span.contains(&end.at) && !end.name.starts_with("slow"));
        Self {
            calls: calls.filter(|call| !is_etcds_own(error(call))).collect(),
            ends: ends.filter(|end| !is_etcds_own(&end.error)).collect(),
        }
    }

    /// The fewest broken connections that explain the lost calls. How many calls one break catches is luck.
    /// Renewals are left out, since a stream that a break has ended shows it only at its next use.
    fn breaks(&self) -> usize {
        let mut calls: Vec<_> = self.calls.iter().filter(|call| call.name != "renewal").collect();
        calls.sort_by(|a, b| a.end.partial_cmp(&b.end).unwrap());
        let mut count = 0;
        let mut last_break = None;
        for call in calls {
            if last_break.is_none_or(|at| call.start > at) {
                count += 1;
                last_break = call.end;
            }
        }
        count
    }

    fn lost_renewal(&self) -> Option<&'a SteadyCall> {
        self.calls.iter().find(|call| call.name == "renewal").copied()
    }
}

fn compare(library: Library, episode: &Episode, own: &Harm, captured: &Harm) -> Vec<String> {
    // Which connection a break hits, and what is under way on it, differs between the runs.
    let breaks = match library {
        // It does not wait for a connection, so it loses calls for as long as its member takes to return.
        Library::Json if episode.breaks > 0 => return Vec::new(),
        Library::Json => 0,
        // The sidecar may end a gRPC connection to a silent member while another one answers.
        Library::Go | Library::Grpcio => episode.breaks + episode.cuts,
    };
    let mut found = Vec::new();
    if captured.breaks() > own.breaks() + breaks {
        let last = captured.calls.last().unwrap();
        found.push(format!("its calls: {} were lost, the last to {}", captured.calls.len(), error(last)));
    }
    if breaks > 0 && library != Library::Go {
        return found;
    }
    if let (0, None, Some(call)) = (breaks, own.lost_renewal(), captured.lost_renewal()) {
        found.push(format!("renewing its lease: {}", error(call)));
    }
    for name in WATCHES.into_iter().chain(["lease"]) {
        let ended = captured.ends.iter().find(|end| end.name == name);
        if let Some(end) = ended.filter(|_| own.ends.iter().all(|end| end.name != name)) {
            found.push(format!("`{name}` open: {}", end.error));
        }
    }
    found
}

/// Each write makes one revision, from 2 on, and the next version of its key. So the numbers have no gaps.
fn disorder(watch: &str, events: &[WatchEvent]) -> Option<String> {
    for (index, event) in events.iter().enumerate() {
        let (what, due, seen) = match watch {
            "everything" => ("revision", index as u64 + 2, event.revision),
            _ => ("version", index as u64 + 1, event.version),
        };
        if seen != due {
            return Some(format!("got {what} {seen} where {due} was due"));
        }
    }
    None
}

fn span(history: &History, episode: usize) -> Range<Seconds> {
    let start = if episode == 0 { 0.0 } else { history.episode_ends[episode - 1] };
    start..history.episode_ends[episode]
}

fn failed(record: &Record) -> impl Iterator<Item = &SteadyCall> {
    record.calls.values().filter(|call| call.error.is_some())
}

fn error(call: &SteadyCall) -> &str {
    call.error.as_deref().unwrap_or_default()
}

mod tests {
    use super::super::script::Fault;
    use super::*;

    const CALM: Episode = Episode { fault: Fault::Outage, breaks: 0, cuts: 0 };
    const RESTART: Episode = Episode { fault: Fault::GracefulRestart, breaks: 1, cuts: 0 };

    #[test]
    fn a_watch_that_misses_repeats_or_reorders_an_event_is_rejected() {
        let verdict = |revisions: &[u64]| {
            let events: Vec<_> = revisions.iter().map(|&revision| WatchEvent { revision, version: 1 }).collect();
            disorder("everything", &events)
        };
        assert_eq!(verdict(&[2, 3, 4]), None);
        for wrong in [&[3, 4][..], &[2, 4], &[2, 2, 3], &[2, 4, 3]] {
            assert!(verdict(wrong).is_some(), "{wrong:?}");
        }
    }

    #[test]
    fn a_break_excuses_the_calls_under_way_and_no_later_one() {
        let under_way = lost_calls("small", &[1.0..2.0, 1.5..2.1, 1.9..2.0], "reset");
        assert_eq!(losses_in(Library::Go, &RESTART, &under_way), 0);
        assert_eq!(losses_in(Library::Go, &CALM, &under_way), 1);
        assert_eq!(losses_in(Library::Go, &RESTART, &lost_calls("small", &[1.0..2.0, 3.0..4.0], "reset")), 1);
    }

    #[test]
    fn a_lost_renewal_counts_unless_etcd_itself_refused_it() {
        let lost_to = |error| lost_calls("renewal", &[1.0..2.0, 3.0..4.0], error);
        assert_eq!(losses_in(Library::Json, &CALM, &lost_to("reset")), 1);
        assert_eq!(losses_in(Library::Json, &CALM, &lost_to("etcdserver: no leader")), 0);
    }

    #[test]
    fn a_watch_may_end_only_with_its_connection_and_never_for_the_go_client() {
        let end = StreamEnd { name: "marker".into(), at: 1.0, error: "reset".into() };
        let record = Record { ends: vec![end], ..Record::default() };
        assert_eq!(losses_in(Library::Grpcio, &CALM, &record), 1);
        assert_eq!(losses_in(Library::Grpcio, &RESTART, &record), 0);
        assert_eq!(losses_in(Library::Go, &RESTART, &record), 1);
        let cut = Episode { cuts: 1, ..CALM };
        assert_eq!(losses_in(Library::Grpcio, &cut, &record), 0);
        assert_eq!(losses_in(Library::Json, &cut, &record), 1);
    }

    fn lost_calls(name: &str, spans: &[Range<Seconds>], error: &str) -> Record {
        let call = |span: &Range<Seconds>| SteadyCall {
            name: name.into(),
            start: span.start,
            end: Some(span.end),
            error: Some(error.into()),
        };
        Record { calls: (0..).zip(spans.iter().map(call)).collect(), ..Record::default() }
    }

    /// Against a run with the app's own TLS that lost nothing.
    fn losses_in(library: Library, episode: &Episode, captured: &Record) -> usize {
        let own = Record::default();
        compare(library, episode, &Harm::within(&own, 0.0..9.0), &Harm::within(captured, 0.0..9.0)).len()
    }
}
