//! HTTP/2, frame by frame.

use std::time::Duration;

use proptest::prelude::*;

use super::harness::{Harness, Script, assert_splits_agree, assert_unchanged};
use super::{calls, damaged, member_list, seeded, splits};
use crate::etcd::Responder;
use crate::protocol::Side::{App, Member};
use crate::protocol::http2::frame::*;
use crate::protocol::http2::hpack::encode_literal;
use crate::protocol::{Event, Notice, Observer, PREFACE, Protocol};

fn observer(rewrite: bool) -> Observer {
    Observer::new(Protocol::Http2, rewrite)
}

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&Head { length: payload.len(), kind, flags, stream }.encode(), payload].concat()
}

pub fn block(fields: &[(&str, &str)]) -> Vec<u8> {
    let mut block = Vec::new();
    fields.iter().for_each(|(name, value)| encode_literal(name.as_bytes(), value.as_bytes(), &mut block));
    block
}

fn request(stream: u32, method: &str) -> Vec<u8> {
    let path = format!("/etcdserverpb.{method}");
    let fields = [(":path", &*path), ("content-type", "application/grpc"), ("grpc-timeout", "2000m")];
    frame(HEADERS, END_HEADERS, stream, &block(&fields))
}

pub fn headers(stream: u32) -> Vec<u8> {
    frame(HEADERS, END_HEADERS, stream, &[0x88])
}

pub fn trailers(stream: u32, status: &str) -> Vec<u8> {
    frame(HEADERS, END_HEADERS | END_STREAM, stream, &block(&[("grpc-status", status)]))
}

pub fn opening() -> Script {
    vec![(App, [PREFACE, &frame(SETTINGS, 0, 0, &[])].concat()), (Member, frame(SETTINGS, 0, 0, &[]))]
}

fn opened() -> Harness {
    let mut harness = Harness::new(observer(true));
    opening().iter().for_each(|(from, bytes)| harness.send(*from, bytes).unwrap());
    harness.transcript.output = Default::default();
    harness
}

#[test]
fn only_a_lone_unary_reply_that_lacks_nothing_but_the_members_next_write_can_wait() {
    let can_wait = |methods: &[&str], reads: &[&[u8]]| {
        let mut harness = opened();
        for (stream, method) in (1..).step_by(2).zip(methods) {
            harness.send(App, &request(stream, method)).unwrap();
            assert!(!harness.observer.can_wait(), "a request");
        }
        reads.iter().for_each(|bytes| harness.send(Member, bytes).unwrap());
        harness.observer.can_wait()
    };
    let (range, start, ping) = (["KV/Range"], headers(1), frame(PING, 0, 0, &[0; 8]));
    let (message, part) = (frame(DATA, 0, 1, &[0, 0, 0, 0, 2, 7, 7]), frame(DATA, 0, 1, &[0, 0, 0, 0, 9, 7, 7]));
    assert!(can_wait(&range, &[&start]));
    assert!(can_wait(&range, &[&start, &message]));
    assert!(can_wait(&["Watch/Watch", "KV/Put"], &[&headers(3)]));

    assert!(!can_wait(&range, &[&start, &message, &trailers(1, "0")]));
    assert!(!can_wait(&range, &[&start, &part]));
    assert!(!can_wait(&range, &[&start, &part, &message]), "a later part that looks like a message");
    assert!(!can_wait(&range, &[&[&ping[..], &start].concat()]));
    assert!(!can_wait(&range, &[&ping[..12], &[&ping[12..], &start].concat()]));
    assert!(!can_wait(&range, &[&[&start, &ping[..12]].concat()]));
    assert!(!can_wait(&range, &[&headers(3)]));
    assert!(!can_wait(&["KV/Range", "KV/Put"], &[&headers(3)]));
    assert!(!can_wait(&["KV/Range", "KV/Put"], &[&[trailers(1, "0"), headers(3)].concat()]));
    for method in ["Watch/Watch", "KV/New", "Cluster/MemberList"] {
        assert!(!can_wait(&[method], &[&start]) && !can_wait(&[method], &[&start, &message]), "{method}");
    }
}

#[test]
fn a_replys_later_frames_can_be_spliced_whole() {
    let (mut harness, data) = (opened(), frame(DATA, 0, 1, &[7; 4096]));
    harness.send(App, &request(1, "KV/Range")).unwrap();
    harness.send(Member, &[&headers(1), &data, &data[..HEAD]].concat()).unwrap();
    assert_eq!(harness.observer.opaque(Member), 4096);
}

/// Uses every feature of the framing that a peer may.
fn conversation() -> Script {
    // The table shrinks, `:path` enters it, and the next request refers to it there.
    let indexed =
        [&[0x3f, 0x45, 0x44, 20][..], b"/etcdserverpb.KV/Put", &block(&[("content-type", "application/grpc")])]
            .concat();
    let by_index = [&[0xbe][..], &block(&[("content-type", "application/grpc+proto")])].concat();
    let list = member_list(&["https://a:2379".into(), "https://b:2379".into()]);
    let steps = [
        (App, frame(HEADERS, PADDED | PRIORITY, 1, &[&[2, 0, 0, 0, 0, 16], &indexed[..9], &[0, 0]].concat())),
        (App, frame(CONTINUATION, 0, 1, &indexed[9..30])),
        (App, frame(CONTINUATION, END_HEADERS, 1, &indexed[30..])),
        (App, frame(DATA, END_STREAM, 1, &[7; 600])),
        (App, frame(HEADERS, END_HEADERS | END_STREAM, 3, &by_index)),
        (App, [request(5, "Watch/Watch"), request(7, "Cluster/MemberList"), frame(2, 0, 7, &[0; 5])].concat()),
        (App, [request(9, "KV/Txn"), request(11, "KV/Range"), request(13, "KV/Compact")].concat()),
        (Member, frame(HEADERS, END_HEADERS | END_STREAM, 3, &[&[0x88][..], &block(&[("grpc-status", "7")])].concat())),
        (Member, [headers(1), frame(DATA, PADDED, 1, &[3, 0, 0, 0, 0, 6, 0x0a, 4, 0, 0, 0])].concat()),
        (Member, [frame(DATA, 0, 1, &[0x08, 9, 0x10, 7]), trailers(1, "0"), frame(0xfa, 0xff, 0, b"unknown")].concat()),
        (Member, [headers(7), frame(DATA, 0, 7, &list[..20]), headers(5), frame(DATA, 0, 5, &[1; 700])].concat()),
        (Member, [frame(DATA, PADDED, 7, &[&[1], &list[20..], &[0]].concat()), trailers(7, "0")].concat()),
        (App, [window_update(0, 5000), frame(RST_STREAM, 0, 5, &[0, 0, 0, 8])].concat()),
        (Member, frame(RST_STREAM, 0, 9, &[0, 0, 0, 2])),
        (Member, [frame(GOAWAY, 0, 0, &[0, 0, 0, 11, 0, 0, 0, 0]), headers(11), trailers(11, "0")].concat()),
    ];
    [opening(), steps.into()].concat()
}

#[test]
fn every_way_to_end_a_call_is_counted_once() {
    let transcript = assert_splits_agree(|| observer(false), &conversation(), &[1]).unwrap();
    assert_unchanged(&conversation(), &transcript);
    assert_eq!(
        calls(&transcript.events),
        [
            "Put PermissionDenied",
            "Put OK",
            "MemberList OK",
            "Watch Canceled",
            "Txn Internal",
            "Compact Unavailable",
            "Range OK"
        ]
    );
    assert!(transcript.events.contains(&Event::Notice(Notice::Identified(Responder::new(9, 7).unwrap()))));
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn any_split_of_even_a_damaged_conversation_gives_the_same(script in damaged(conversation()), sizes in splits()) {
        assert_unchanged(&script, &assert_splits_agree(|| observer(false), &script, &sizes).unwrap());
        _ = assert_splits_agree(|| observer(true), &script, &sizes);
    }
}

#[test]
fn a_reset_at_the_deadline_is_not_a_cancellation() {
    let mut harness = opened();
    harness.send(App, &[1, 3, 5].map(|stream| request(stream, "KV/Put")).concat()).unwrap();
    for (stream, wait) in [(1, 1500), (3, 490)] {
        harness.report.now += Duration::from_millis(wait);
        harness.send(App, &frame(RST_STREAM, 0, stream, &[0, 0, 0, 8])).unwrap();
    }
    harness.observer.abandon(App, &mut harness.report);
    let events = [harness.transcript.events, harness.report.events].concat();
    assert_eq!(calls(&events), ["Put Canceled", "Put DeadlineExceeded", "Put DeadlineExceeded"]);
}

#[test]
fn an_app_that_leaves_with_a_ping_unanswered_has_lost_its_member() {
    for (answered, expected) in [(true, "Watch Canceled"), (false, "Watch Unavailable")] {
        let mut harness = opened();
        let watch = block(&[(":path", "/etcdserverpb.Watch/Watch"), ("content-type", "application/grpc")]);
        harness.send(App, &[frame(HEADERS, END_HEADERS, 1, &watch), frame(PING, 0, 0, &[0; 8])].concat()).unwrap();
        if answered {
            harness.send(Member, &frame(PING, ACK, 0, &[0; 8])).unwrap();
        }
        harness.report.now += Duration::from_secs(6);
        harness.observer.abandon(App, &mut harness.report);
        assert_eq!(calls(&harness.report.events), [expected]);
    }
}

#[test]
fn what_cannot_be_followed_is_relayed_blind_and_reported() {
    let oversized = frame(HEADERS, END_HEADERS, 1, &block(&[("token", &"t".repeat(70_000))]));
    let unknown_index = frame(HEADERS, END_HEADERS, 1, &[0xff, 0x7f]);
    // A 3,000-byte entry, and 30 one-byte references to it.
    let inflating =
        frame(HEADERS, END_HEADERS, 1, &[&[0x40], &block(&[("a", &"a".repeat(3000))])[1..], &[0xbe; 30]].concat());
    for script in [
        [opening(), vec![(App, inflating)]].concat(),
        [opening(), vec![(App, oversized), (Member, b"abc".into())]].concat(),
        [opening(), vec![(Member, b"abc".into()), (App, unknown_index)]].concat(),
        vec![opening().remove(0), (Member, b"HTTP/1.1 400 Bad Request\r\n\r\n".into())],
    ] {
        let transcript = assert_splits_agree(|| observer(true), &script, &[5, 0]).unwrap();
        assert_unchanged(&script, &transcript);
        assert!(matches!(transcript.events[..], [Event::Notice(Notice::Unparsed(_))]), "{:?}", transcript.events);
    }
}

#[test]
fn a_large_payload_need_not_be_seen() {
    let mut harness = opened();
    harness.send(App, &[&request(1, "KV/Put"), &frame(DATA, 0, 1, &[0; 16_384])[..100]].concat()).unwrap();
    assert_eq!(harness.observer.opaque(App), 16_384 - 91);
}

#[test]
fn credit_is_never_issued_inside_one_of_the_apps_frames_or_header_blocks() {
    let mut harness = opened();
    let (start, end) = (frame(HEADERS, 0, 3, &[0x83]), frame(CONTINUATION, END_HEADERS, 3, &[0x84]));
    let before = [request(1, "Cluster/MemberList"), start].concat();
    harness.send(App, &before).unwrap();
    harness.send(Member, &[headers(1), frame(DATA, 0, 1, &[0; 10])].concat()).unwrap();
    harness.send(App, &end[..9]).unwrap();
    harness.send(App, &end[9..]).unwrap();
    assert_eq!(harness.transcript.output[0], [before, end, window_update(0, 10), window_update(1, 10)].concat());
}

#[test]
fn while_credit_is_owed_a_frame_that_overruns_the_window_is_split() {
    let mut harness = opened();
    let list = member_list(&["http://a:2379".into()]);
    harness.send(App, &[request(1, "Cluster/MemberList"), request(3, "Watch/Watch")].concat()).unwrap();
    harness.send(Member, &[headers(1), frame(DATA, 0, 1, &list), trailers(1, "0"), headers(3)].concat()).unwrap();
    harness.transcript.output = Default::default();

    // The member has had the list's bytes back, so it may send a whole window.
    harness.send(Member, &frame(DATA, 0, 3, &[1; 65_535])).unwrap();
    assert_eq!(harness.transcript.output[1].len(), 65_535 - list.len() + 4 * HEAD);
    harness.send(App, &window_update(0, 1000)).unwrap();
    assert_eq!(harness.transcript.output[1].len(), 65_535 + 5 * HEAD);
    assert_eq!(harness.transcript.output[0], window_update(0, 1000 - list.len()));
}

#[test]
fn a_list_that_waits_for_window_holds_up_no_other_stream() {
    for (apps_answer, delivered) in [(window_update(1, 1000), true), (frame(RST_STREAM, 0, 1, &[0, 0, 0, 8]), false)] {
        let mut harness = opened();
        harness
            .send(App, &[frame(SETTINGS, 0, 0, &[0, 4, 0, 0, 0, 4]), request(1, "Cluster/MemberList")].concat())
            .unwrap();
        let (list, other) = (member_list(&["http://a:2379".into()]), frame(PING, 0, 0, &[0; 8]));
        harness
            .send(Member, &[headers(1), frame(DATA, 0, 1, &list), trailers(1, "0"), other.clone()].concat())
            .unwrap();
        assert_eq!(
            std::mem::take(&mut harness.transcript.output[1]),
            [headers(1), frame(DATA, 0, 1, &list[..4]), other].concat()
        );

        harness.send(App, &apps_answer).unwrap();
        let rest = [frame(DATA, 0, 1, &list[4..]), trailers(1, "0")].concat();
        assert_eq!(harness.transcript.output[1], if delivered { rest } else { Vec::new() });
    }
}

/// A connection with a Range open on stream 3, and a whole list on stream 1 that waits for its URLs.
fn with_waiting_list(trailers: &[u8]) -> (Harness, Vec<u8>) {
    let (mut harness, list) = (opened(), frame(DATA, 0, 1, &member_list(&["http://a:2379".into()])));
    harness.unanswered = Some(Vec::new());
    harness.send(App, &[request(1, "Cluster/MemberList"), request(3, "KV/Range")].concat()).unwrap();
    harness.send(Member, &[&headers(1), &list, trailers].concat()).unwrap();
    assert_eq!(std::mem::take(&mut harness.transcript.output[1]), headers(1));
    (harness, list)
}

#[test]
fn a_list_that_waits_for_its_urls_holds_up_no_other_call_and_is_timed_without_the_wait() {
    let (mut harness, list) = with_waiting_list(&trailers(1, "0"));
    let (other, late_reset) = ([headers(3), trailers(3, "0")].concat(), frame(RST_STREAM, 0, 1, &[0; 4]));
    harness.send(Member, &[&late_reset[..], &other].concat()).unwrap();
    assert_eq!(std::mem::take(&mut harness.transcript.output[1]), other);
    assert_eq!(calls(&harness.transcript.events), ["MemberList OK", "Range OK"]);

    harness.answer_one().unwrap();
    assert_eq!(harness.transcript.output[1], [list, trailers(1, "0"), late_reset].concat());
}

#[test]
fn headers_are_encoded_again_only_once_a_change_to_the_table_is_overtaken_or_dropped() {
    let indexed = [&[0x40], &block(&[("grpc-status", "0")])[1..]].concat();
    let indexed = frame(HEADERS, END_HEADERS | END_STREAM, 1, &indexed);
    let recoded = frame(HEADERS, END_HEADERS, 3, &[vec![0x20], block(&[(":status", "200")])].concat());

    let (mut answered, list) = with_waiting_list(&indexed);
    answered.answer_one().unwrap();
    answered.send(Member, &headers(3)).unwrap();
    assert_eq!(answered.transcript.output[1], [list, indexed.clone(), headers(3)].concat());

    for from_app in [Vec::new(), frame(RST_STREAM, 0, 1, &[0, 0, 0, 8])] {
        let (mut harness, _) = with_waiting_list(&indexed);
        harness.send(App, &from_app).unwrap();
        harness.send(Member, &headers(3)).unwrap();
        assert_eq!(harness.transcript.output[1], recoded);
    }
}
