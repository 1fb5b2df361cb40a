//! Runs the machine on a virtual clock, against clusters that behave as each test says.

use std::time::{Duration, Instant};

use super::machine::{Check, Health, Reply};
use crate::telemetry::Sickness;

const STEP: u64 = 10;
const OTHERS_TIMEOUT: u64 = 2000;

/// How a member takes a read that starts at some moment. Times are in milliseconds.
#[derive(Clone, Copy)]
enum Member {
    Takes(u64),
    Hangs,
    Says(Reply),
}
use Member::{Hangs, Says, Takes};

#[derive(Default)]
struct Run {
    /// Each change of the verdict, and when it came.
    changes: Vec<(u64, Option<Sickness>)>,
    own_reads: usize,
    others_reads: usize,
}

/// `is_stuck` says when the app has a call that has waited too long.
fn run(length: u64, is_stuck: fn(u64) -> bool, own: fn(u64) -> Member, others: fn(u64) -> Member) -> Run {
    let start = Instant::now();
    let at = |time| start + Duration::from_millis(time);
    let mut health = Health::new(start);
    let mut run = Run::default();
    let mut now = 0;
    while now < length {
        if is_stuck(now) {
            health.suspect(at(now));
        }
        let before = health.verdict().sickness;
        match health.next_check() {
            Some((due, Check::Own(limit))) if due <= at(now) => {
                let limit = limit.as_millis() as u64;
                let (took, reply) = match own(now) {
                    Takes(time) if time <= limit => (time, Reply::Served),
                    Takes(_) | Hangs => (limit, Reply::TimedOut),
                    Says(reply) => (1, reply),
                };
                now += took;
                run.own_reads += 1;
                health.note_own(reply, at(now));
            }
            Some((due, Check::Others)) if due <= at(now) => {
                let (took, latency) = match others(now) {
                    Takes(time) if time <= OTHERS_TIMEOUT => (time, Some(Duration::from_millis(time))),
                    Takes(_) | Hangs => (OTHERS_TIMEOUT, None),
                    Says(_) => (1, None),
                };
                now += took;
                run.others_reads += 1;
                health.note_others(latency, at(now));
            }
            _ => now += STEP,
        }
        if health.verdict().sickness != before {
            run.changes.push((now, health.verdict().sickness));
        }
    }
    run
}

#[test]
fn nothing_is_read_while_calls_are_answered() {
    let run = run(60_000, |_| false, |_| Takes(2), |_| Takes(2));
    assert_eq!((run.own_reads, run.others_reads), (0, 0));
}

#[test]
fn a_hung_member_is_avoided_within_a_second_and_used_again_within_five_of_its_return() {
    let run = run(700_000, |now| now < 1000, |now| if now < 600_000 { Hangs } else { Takes(2) }, |_| Takes(2));
    let [(avoided, Some(Sickness::NoReply)), (back, None)] = run.changes[..] else { panic!("{:?}", run.changes) };
    assert!(avoided < 600 && (600_000..605_000).contains(&back), "{avoided} {back}");
    // Ten minutes, at one round in 4.4 s.
    assert!(run.own_reads < 145 && run.others_reads < 145, "{} {}", run.own_reads, run.others_reads);
}

#[test]
fn a_member_that_is_cut_off_is_first_silent_and_then_has_no_leader() {
    let run = run(9000, |_| true, |now| if now < 1500 { Hangs } else { Says(Reply::NoLeader) }, |_| Takes(2));
    let reasons: Vec<_> = run.changes.iter().map(|(_, sickness)| *sickness).collect();
    assert_eq!(reasons, [Some(Sickness::NoReply), Some(Sickness::NoLeader)]);
}

#[test]
fn slow_queries_cost_one_read_a_second_on_their_own_member() {
    let run = run(60_000, |_| true, |_| Takes(2), |_| Takes(2));
    assert_eq!((run.changes.len(), run.others_reads), (0, 0));
    assert!(run.own_reads < 65, "{}", run.own_reads);
}

#[test]
fn nobody_is_avoided_when_all_are_slow_or_hang_or_have_no_leader() {
    let cases: [fn(u64) -> Member; 4] = [|_| Takes(700), |_| Takes(1900), |_| Hangs, |_| Says(Reply::NoLeader)];
    for all in cases {
        let run = run(60_000, |_| true, all, all);
        assert_eq!(run.changes, []);
        assert!(run.others_reads < 30, "{}", run.others_reads);
    }
}

#[test]
fn nobody_is_avoided_when_all_become_slow_during_a_trial() {
    let others = |now| if now < 200 { Takes(2) } else { Takes(700) };
    assert_eq!(run(20_000, |_| true, |_| Takes(700), others).changes, []);
}

#[test]
fn a_member_that_comes_back_to_a_slow_cluster_is_used_again() {
    let own = |now| if now < 2000 { Hangs } else { Takes(700) };
    let run = run(20_000, |_| true, own, |now| if now < 2000 { Takes(2) } else { Takes(700) });
    assert!(matches!(run.changes[..], [(_, Some(_)), (2000..7000, None)]), "{:?}", run.changes);
}

#[test]
fn a_member_that_hangs_in_a_slow_cluster_is_still_avoided() {
    let run = run(20_000, |_| true, |_| Hangs, |now| Takes(300 + now % 7 * 50));
    assert!(matches!(run.changes[..], [(..10_000, Some(Sickness::NoReply))]), "{:?}", run.changes);
}

#[test]
fn a_follower_that_hears_of_the_new_leader_last_is_not_avoided() {
    let own = |now| if now < 2050 { Says(Reply::NoLeader) } else { Takes(2) };
    let others = |now| if now < 1750 { Says(Reply::NoLeader) } else { Takes(2) };
    assert_eq!(run(9000, |now| now < 2100, own, others).changes, []);
}

#[test]
fn a_member_is_not_avoided_if_the_others_fail_while_it_is_on_trial() {
    assert_eq!(run(9000, |_| true, |_| Hangs, |now| if now < 200 { Takes(2) } else { Hangs }).changes, []);
}

#[test]
fn the_last_member_is_given_back_when_the_others_fail_too() {
    let run = run(20_000, |_| true, |_| Hangs, |now| if now < 5000 { Takes(2) } else { Hangs });
    assert!(matches!(run.changes[..], [(_, Some(_)), (5000..12_000, None)]), "{:?}", run.changes);
}

#[test]
fn a_member_that_is_far_away_gets_longer() {
    let now = Instant::now();
    let mut health = Health::new(now);
    health.note_usual_latency(Duration::from_millis(300));
    health.suspect(now);
    health.note_own(Reply::TimedOut, now);
    health.note_others(Some(Duration::from_millis(1)), now);
    assert_eq!(health.next_check(), Some((now, Check::Own(Duration::from_millis(1200)))));
}

#[test]
fn a_member_with_no_leader_is_checked_until_it_has_one_though_the_app_makes_no_call() {
    let now = Instant::now();
    let mut health = Health::new(now);
    health.note_leader(Some(false), now);
    health.note_own(Reply::NoLeader, now);
    health.note_others(None, now);
    assert!(health.next_check().is_some());
    health.note_own(Reply::Served, now);
    assert_eq!((health.has_leader(), health.next_check()), (Some(true), None));
}
