//! The gate, frame by frame.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::atomic::Ordering;

use proptest::prelude::*;
use prost::Message;

use super::gated::{Received, Rules, assert_member_has_no_denied_request, receive};
use super::harness::{Harness, Script, Transcript, assert_splits_agree, assert_unchanged};
use super::http2::{block, frame, headers, opening, trailers};
use super::{calls, damaged, seeded, splits};
use crate::etcd::access::{Need, Right, Verdict};
use crate::etcd::messages::{
    LeaseId, PutRequest, RangeRequest, TimeToLiveReply, WatchCreateRequest, WatchReply, WatchRequest,
};
use crate::etcd::needs::Unreadable;
use crate::protocol::Side::{App, Member};
use crate::protocol::gate::{LeaseCheck, Update};
use crate::protocol::http2::frame::*;
use crate::protocol::{Event, Side, grpc};

fn request(stream: u32, method: &str) -> Vec<u8> {
    request_with(stream, method, &[])
}

fn request_with(stream: u32, method: &str, more: &[(&str, &str)]) -> Vec<u8> {
    let path = format!("/etcdserverpb.{method}");
    let fields = [(":method", "POST"), (":path", &*path), ("content-type", "application/grpc")];
    frame(HEADERS, END_HEADERS, stream, &block(&[&fields, more].concat()))
}

fn framed(message: &impl Message) -> Vec<u8> {
    grpc::frame(false, &message.encode_to_vec())
}

/// A delete has its key in the same field.
fn put(key: &str, size: usize) -> Vec<u8> {
    framed(&PutRequest { key: key.into(), value: vec![7; size], ..Default::default() })
}

fn watch(key: &str) -> Vec<u8> {
    framed(&WatchRequest::create(WatchCreateRequest { key: key.into(), ..Default::default() }))
}

fn created(watch_id: i64) -> Vec<u8> {
    framed(&WatchReply { watch_id, created: true, ..Default::default() })
}

fn refused() -> Vec<u8> {
    framed(&WatchReply {
        watch_id: -1,
        created: true,
        canceled: true,
        cancel_reason: "empty".into(),
        ..Default::default()
    })
}

fn gzip(framed: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&framed[grpc::MESSAGE_PREFIX..]).unwrap();
    grpc::frame(true, &encoder.finish().unwrap())
}

fn watch_replies(stream: &Received) -> Vec<String> {
    let describe = |(_, message)| {
        let reply = WatchReply::decode(message).unwrap();
        format!("{} {}", reply.watch_id, reply.cancel_reason.split(',').next().unwrap())
    };
    stream.messages().into_iter().map(describe).collect()
}

fn opened(rules: &Rules) -> Harness {
    let mut harness = Harness::new(rules.observer());
    for (from, bytes) in opening() {
        harness.send(from, &bytes).unwrap();
    }
    harness
}

fn update(harness: &mut Harness, update: Update) {
    harness.observer.apply(update, &mut harness.report).unwrap();
    harness.send(App, &[]).unwrap();
}

fn sent_to(to: Side, transcript: &Transcript) -> BTreeMap<u32, Received> {
    receive(&transcript.output[to.other() as usize])
}

/// Streams 1, 7 and 13 are allowed, 3, 5, 9 and 15 denied, and 11 has a watch of each kind.
fn conversation() -> Script {
    let late_denial = PutRequest { key: "b".into(), value: vec![7; 40], prev_kv: true, ..Default::default() };
    let large = put("b", 20_000);
    let watches = [watch("a"), watch(""), watch("a2")].concat();
    let gzipped = [("grpc-encoding", "gzip")];
    // Its `:method` enters the table, and the next request refers to it there.
    let not_grpc = [&[0x42, 4][..], b"POST", &block(&[(":path", "/v2/keys/b")])].concat();
    let after_it =
        [&[0xbe][..], &block(&[(":path", "/etcdserverpb.KV/Put"), ("content-type", "application/grpc")])].concat();
    let steps = [
        (App, [request(1, "KV/Put"), frame(DATA, END_STREAM, 1, &put("a", 30))].concat()),
        (
            App,
            [request(3, "KV/Put"), frame(DATA, PADDED, 3, &[&[2], &framed(&late_denial)[..], &[0, 0]].concat())]
                .concat(),
        ),
        (App, [frame(DATA, END_STREAM, 3, &[]), request(5, "KV/Put"), frame(DATA, END_STREAM, 5, &large)].concat()),
        (App, [request_with(7, "KV/Put", &gzipped), frame(DATA, END_STREAM, 7, &gzip(&put("a", 900)))].concat()),
        (App, [request_with(9, "KV/Put", &gzipped), frame(DATA, END_STREAM, 9, &gzip(&put("b", 900)))].concat()),
        (
            App,
            [request(11, "Watch/Watch"), frame(DATA, 0, 11, &watches[..12]), frame(DATA, 0, 11, &watches[12..])]
                .concat(),
        ),
        (App, [request(13, "Lease/LeaseTimeToLive"), frame(DATA, END_STREAM, 13, &grpc::frame(false, &[]))].concat()),
        (App, [frame(HEADERS, END_HEADERS, 15, &not_grpc), frame(DATA, 0, 15, b"x"), reset(15, CANCEL)].concat()),
        (App, [frame(HEADERS, END_HEADERS, 17, &after_it), frame(DATA, END_STREAM, 17, &put("a", 1))].concat()),
        (Member, [headers(1), trailers(1, "0"), trailers(3, "1"), headers(11), headers(13)].concat()),
        (Member, frame(DATA, 0, 11, &[created(0), gzip(&refused()), created(1)].concat())),
        (
            Member,
            frame(DATA, 0, 13, &framed(&TimeToLiveReply { keys: vec!["a".into(), "b".into()], ..Default::default() })),
        ),
        (Member, [trailers(13, "0"), window_update(0, 1000)].concat()),
    ];
    [opening(), steps.into()].concat()
}

fn check_conversation(sizes: &[usize]) {
    let script = conversation();
    let transcript = Harness::new(Rules::default().observer()).play(&script, sizes).unwrap();
    assert_member_has_no_denied_request(&transcript.output[App as usize]);
    let member = sent_to(Member, &transcript);
    let app = sent_to(App, &transcript);
    assert_eq!((&member[&1].body, member[&1].has_ended), (&put("a", 30), true));
    assert_eq!(member[&7].body, gzip(&put("a", 900)));
    for stream in [3, 5, 9] {
        assert_eq!((member[&stream].messages().len(), member[&stream].reset), (0, Some(CANCEL)), "{stream}");
        assert_eq!(
            app[&stream].fields.iter().filter(|field| field.starts_with("grpc-status")).collect::<Vec<_>>(),
            ["grpc-status: 7"]
        );
    }
    assert_eq!(member[&11].messages().len(), 3);
    assert_eq!(watch_replies(&app[&11]), ["0 ", "-1 etcd-sidecar: denied", "1 "]);
    assert_eq!(TimeToLiveReply::decode(app[&13].messages()[0].1).unwrap().keys, [b"a"]);
    assert_eq!(app[&13].field("grpc-status"), Some("0"));
    assert!(!member.contains_key(&15));
    assert_eq!((member[&17].field(":method"), &member[&17].body), (Some("POST"), &put("a", 1)));

    // The app is credited with every byte that the member did not get, and not with those that the gate has added.
    let requests: Vec<u8> = script.into_iter().filter(|(from, _)| *from == App).flat_map(|(_, bytes)| bytes).collect();
    assert_eq!(receive(&requests)[&0].spent + 1000, member[&0].spent + app[&0].credit);
}

#[test]
fn only_allowed_requests_are_whole_whether_the_bytes_come_at_once_one_by_one_or_spliced() {
    for sizes in [&[][..], &[1], &[0, 9]] {
        check_conversation(sizes);
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn the_verdicts_do_not_depend_on_how_the_bytes_are_split(sizes in splits()) {
        check_conversation(&sizes);
    }

    #[test]
    fn damaged_frames_end_the_connection_or_are_judged(script in damaged(conversation()), sizes in splits()) {
        if let Ok(transcript) = Harness::new(Rules::default().observer()).play(&script, &sizes) {
            assert_member_has_no_denied_request(&transcript.output[App as usize]);
        }
    }

    #[test]
    fn an_audit_changes_no_byte(script in damaged(conversation()), sizes in splits()) {
        let rules = Rules::default();
        rules.is_audit.store(true, Ordering::Relaxed);
        assert_unchanged(&script, &assert_splits_agree(|| rules.observer(), &script, &sizes).unwrap());
    }
}

#[test]
fn an_audit_says_what_it_would_deny() {
    let rules = Rules::default();
    rules.is_audit.store(true, Ordering::Relaxed);
    let transcript = Harness::new(rules.observer()).play(&conversation(), &[]).unwrap();
    let would_deny = |event: &&Event| matches!(event, Event::Finished(call) if call.access.as_ref().unwrap().verdict == Verdict::WouldDeny);
    assert_eq!(transcript.events.iter().filter(would_deny).count(), 4);
}

#[test]
fn a_large_value_is_spliced_under_a_policy_in_frames_of_any_size() {
    let message = put("a", 1 << 20);
    for frame_size in [SAFE_PAYLOAD, message.len()] {
        let mut harness = opened(&Rules::default());
        harness.send(App, &request(1, "KV/Put")).unwrap();
        let frames: Vec<u8> = message.chunks(frame_size).flat_map(|piece| frame(DATA, 0, 1, piece)).collect();
        let mut rest = &frames[..];
        let mut spliced = 0;
        while !rest.is_empty() {
            let opaque = harness.observer.opaque(App);
            harness.transcript.output[App as usize].extend_from_slice(rest.split_off(..opaque).unwrap());
            harness.observer.skip(App, opaque);
            spliced += opaque;
            harness.send(App, rest.split_off(..rest.len().min(HEAD)).unwrap()).unwrap();
        }
        assert!(spliced > message.len() * 96 / 100, "{spliced}");
        assert!(sent_to(Member, &harness.transcript)[&1].body == message);
    }
}

#[test]
fn a_waiting_call_keeps_its_last_byte_and_its_end_and_holds_up_no_other() {
    let mut harness = opened(&Rules::default());
    for stream in [1, 3, 5] {
        let call = [
            request(stream, "KV/DeleteRange"),
            frame(DATA, 0, stream, &put("a", 0)),
            frame(DATA, END_STREAM, stream, &[]),
        ];
        harness.send(App, &call.concat()).unwrap();
    }
    harness
        .send(App, &[request(7, "KV/Put"), frame(DATA, END_STREAM, 7, &put("a", 1)), reset(3, CANCEL)].concat())
        .unwrap();
    let member = sent_to(Member, &harness.transcript);
    assert_eq!((member[&1].body.len(), member[&1].has_ended), (put("a", 0).len() - 1, false));
    assert_eq!(member[&7].messages().len(), 1);

    update(&mut harness, Update::Turn(1, Ok(())));
    update(&mut harness, Update::Turn(3, Ok(())));
    harness.send(Member, &frame(GOAWAY, 0, 0, &[0, 0, 0, 7, 0, 0, 0, 0])).unwrap();
    let member = sent_to(Member, &harness.transcript);
    assert_eq!((&member[&1].body, member[&1].has_ended), (&put("a", 0), true));
    assert!(member[&3].messages().is_empty() && member[&5].messages().is_empty());
    assert_eq!(sent_to(App, &harness.transcript)[&5].reset, Some(REFUSED_STREAM));
    let is_held_back = |event: &&Event| matches!(event, Event::Finished(call) if call.is_held_back);
    assert_eq!(harness.transcript.events.iter().filter(is_held_back).count(), 2);
}

#[test]
fn a_revoke_keeps_its_last_byte_until_its_leases_keys_are_known() {
    let mut harness = opened(&Rules::default());
    let revoke = framed(&LeaseId { id: 7 });
    for stream in [1, 3, 5, 7] {
        let call = [request(stream, "Lease/LeaseRevoke"), frame(DATA, END_STREAM, stream, &revoke)].concat();
        harness.send(App, &call).unwrap();
    }
    update(&mut harness, Update::Lease(1, LeaseCheck::Clear));
    update(&mut harness, Update::Lease(3, LeaseCheck::Barred(Need::new(Right::Delete, b"theirs", &[]))));
    update(&mut harness, Update::Lease(5, LeaseCheck::Unknown(Unreadable("etcd will not tell"))));
    let member = sent_to(Member, &harness.transcript);
    assert_eq!((&member[&1].body, member[&1].has_ended), (&revoke, true));
    assert!([3, 5, 7].iter().all(|stream| member[stream].messages().is_empty()));
    assert_eq!(calls(&harness.transcript.events), ["LeaseRevoke PermissionDenied"; 2]);
}

#[test]
fn in_an_audit_a_revoke_does_not_wait() {
    let rules = Rules::default();
    rules.is_audit.store(true, Ordering::Relaxed);
    let mut harness = opened(&rules);
    let revoke = frame(DATA, END_STREAM, 1, &framed(&LeaseId { id: 7 }));
    harness.send(App, &[request(1, "Lease/LeaseRevoke"), revoke].concat()).unwrap();
    assert_eq!(sent_to(Member, &harness.transcript)[&1].messages().len(), 1);
}

#[test]
fn a_health_probe_reaches_the_member_and_its_reply_does_not_reach_the_app() {
    let mut harness = opened(&Rules::default());
    let probe = framed(&RangeRequest { key: "health".into(), ..Default::default() });
    harness.send(App, &[request(1, "KV/Range"), frame(DATA, END_STREAM, 1, &probe)].concat()).unwrap();
    assert_eq!(sent_to(Member, &harness.transcript)[&1].body, probe);
    harness.send(Member, &[headers(1), frame(DATA, 0, 1, &put("health", 9))].concat()).unwrap();
    let app = &sent_to(App, &harness.transcript)[&1];
    assert_eq!((app.body.len(), app.field("grpc-message")), (0, Some("etcdserver: permission denied")));
}

#[test]
fn waiting_calls_leave_room_under_the_members_stream_limit() {
    let mut harness = opened(&Rules::default());
    harness.send(Member, &frame(SETTINGS, 0, 0, &[0, 3, 0, 0, 0, 10])).unwrap();
    for stream in [1, 3, 5] {
        harness
            .send(App, &[request(stream, "KV/DeleteRange"), frame(DATA, END_STREAM, stream, &put("a", 0))].concat())
            .unwrap();
    }
    assert_eq!(calls(&harness.transcript.events), ["DeleteRange ResourceExhausted"]);
}

#[test]
fn a_new_policy_cancels_the_watches_that_it_denies_between_two_requests() {
    let rules = Rules::default();
    rules.is_audit.store(true, Ordering::Relaxed);
    let mut harness = opened(&rules);
    let half_sent = watch("a3");
    harness
        .send(App, &[request(1, "Watch/Watch"), frame(DATA, 0, 1, &[watch("a"), watch("ab")].concat())].concat())
        .unwrap();
    harness.send(Member, &[headers(1), frame(DATA, 0, 1, &[created(0), created(1)].concat())].concat()).unwrap();
    harness.send(App, &frame(DATA, 0, 1, &half_sent[..6])).unwrap();

    rules.is_audit.store(false, Ordering::Relaxed);
    rules.is_narrowed.store(true, Ordering::Relaxed);
    update(&mut harness, Update::PolicyChanged);
    assert_eq!(harness.observer.tick(&mut harness.report), Ok(true));
    harness.send(App, &frame(DATA, 0, 1, &half_sent[6..])).unwrap();
    assert_eq!(harness.observer.tick(&mut harness.report), Ok(false));
    let cancel = grpc::frame(false, &[0x12, 2, 8, 1]);
    assert_eq!(sent_to(Member, &harness.transcript)[&1].body, [watch("a"), watch("ab"), half_sent, cancel].concat());
    let cancelled = framed(&WatchReply { watch_id: 1, canceled: true, ..Default::default() });
    harness.send(Member, &frame(DATA, 0, 1, &[created(2), cancelled].concat())).unwrap();
    assert_eq!(watch_replies(&sent_to(App, &harness.transcript)[&1]), ["0 ", "1 ", "2 ", "1 etcd-sidecar: denied"]);
}

#[test]
fn bytes_that_the_gate_adds_never_overrun_a_window_and_hold_up_no_other_stream() {
    let mut harness = opened(&Rules::default());
    let window_of = |size: usize| frame(SETTINGS, 0, 0, &[0, 4, 0, 0, 0, size as u8]);
    harness.send(Member, &window_of(watch("").len())).unwrap();
    harness.send(App, &window_of(refused().len())).unwrap();
    harness.send(App, &[request(1, "Watch/Watch"), frame(DATA, 0, 1, &watch(""))].concat()).unwrap();
    assert_eq!(sent_to(Member, &harness.transcript)[&1].spent, watch("").len());
    harness.send(Member, &window_update(1, 100)).unwrap();
    let replacement = sent_to(Member, &harness.transcript)[&1].spent;
    assert_eq!(sent_to(App, &harness.transcript)[&1].credit, 100 - (replacement - watch("").len()));

    harness.send(App, &request(3, "KV/Put")).unwrap();
    harness.send(Member, &[headers(1), frame(DATA, 0, 1, &refused()), trailers(3, "0")].concat()).unwrap();
    let app = sent_to(App, &harness.transcript);
    assert_eq!((app[&1].spent, app[&3].has_ended), (refused().len(), true));
    harness.send(App, &window_update(1, 100)).unwrap();
    let app = sent_to(App, &harness.transcript);
    assert_eq!(watch_replies(&app[&1]), ["-1 etcd-sidecar: denied"]);
    assert_eq!(sent_to(Member, &harness.transcript)[&1].credit, 100 - (app[&1].spent - refused().len()));
}

#[test]
fn a_reply_that_the_app_has_cancelled_is_not_passed_on_unfiltered() {
    let mut harness = opened(&Rules::default());
    let call =
        [request(1, "Lease/LeaseTimeToLive"), frame(DATA, END_STREAM, 1, &grpc::frame(false, &[])), reset(1, CANCEL)];
    harness.send(App, &call.concat()).unwrap();
    let reply = framed(&TimeToLiveReply { keys: vec!["b".into()], ..Default::default() });
    harness.send(Member, &[headers(1), frame(DATA, 0, 1, &reply)].concat()).unwrap();
    assert!(sent_to(App, &harness.transcript)[&1].body.is_empty());
    assert_eq!(sent_to(Member, &harness.transcript)[&0].credit, reply.len());
}

#[test]
fn keys_past_the_connections_bound_are_denied_with_the_reason() {
    let mut harness = opened(&Rules::default());
    let message = put(&"a".repeat(6 << 20), 0);
    for stream in [1, 3, 5] {
        harness.send(App, &[request(stream, "KV/Put"), frame(DATA, END_STREAM, stream, &message)].concat()).unwrap();
    }
    assert_eq!(calls(&harness.transcript.events), ["Put PermissionDenied"]);
    assert!(sent_to(App, &harness.transcript)[&5].field("grpc-message").unwrap().ends_with("more than 16 MiB of keys"));
}

#[test]
fn bytes_that_cannot_be_followed_end_the_connection_now_or_once_a_policy_is_enforced() {
    let garbage = frame(HEADERS, END_HEADERS, 1, &[0xff]);
    opened(&Rules::default()).send(App, &garbage).unwrap_err();
    let rules = Rules::default();
    rules.is_audit.store(true, Ordering::Relaxed);
    let mut harness = opened(&rules);
    harness.send(App, &garbage).unwrap();
    rules.is_audit.store(false, Ordering::Relaxed);
    harness.observer.apply(Update::PolicyChanged, &mut harness.report).unwrap_err();
}
