//! What is read from the messages inside calls, in both encodings.

use proptest::prelude::*;
use prost::Message;

use super::harness::{Harness, Script, assert_splits_agree, assert_unchanged};
use super::{damaged, seeded, splits};
use crate::etcd::messages::{KeyValue, ResponseHeader, WatchCreateRequest, WatchEvent, WatchReply, WatchRequest};
use crate::protocol::Side::{App, Member};
use crate::protocol::{Event, Fact, Observer, PREFACE, Protocol, grpc};

const STORY: [&str; 6] = [
    "opened /a/ Prefix",
    "2 events",
    "Cancelled(Compacted)",
    "opened b Key",
    "Cancelled(PermissionDenied)",
    "Watch /a/ Some(NoLeader)",
];
const DENIED: &str = "rpc error: code = PermissionDenied desc = etcdserver: permission denied";

fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, stream], payload].concat()
}

fn headers(flags: u8, fields: &[(&str, &str)]) -> Vec<u8> {
    let literal = |(name, value): &(&str, &str)| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    frame(1, 4 | flags, 1, &fields.iter().flat_map(literal).collect::<Vec<_>>())
}

fn data(messages: &[Vec<u8>]) -> Vec<u8> {
    let body: Vec<_> = messages.iter().flat_map(|message| grpc::frame(false, message)).collect();
    body.chunks(1000).flat_map(|piece| frame(0, 0, 1, piece)).collect()
}

fn grpc_watch(value_length: usize) -> Script {
    let create = |key: &str, range_end: &str| {
        WatchRequest::create(WatchCreateRequest { key: key.into(), range_end: range_end.into(), ..Default::default() })
            .encode_to_vec()
    };
    let plain = WatchReply {
        header: ResponseHeader { cluster_id: 9, member_id: 7, revision: 5, raft_term: 2 },
        ..Default::default()
    };
    let created = |reply: &WatchReply| [reply.encode_to_vec(), vec![0x18, 1]].concat();
    let event = WatchEvent {
        kv: KeyValue { value: vec![0x5a; value_length].into(), ..Default::default() },
        ..Default::default()
    };
    let cancelled = WatchReply { canceled: true, ..plain.clone() };
    let replies = [
        created(&plain),
        WatchReply { events: vec![event; 2], ..plain.clone() }.encode_to_vec(),
        WatchReply { compact_revision: 3, ..cancelled.clone() }.encode_to_vec(),
        cancelled.encode_to_vec(),
        created(&WatchReply { cancel_reason: DENIED.into(), ..cancelled }),
    ];
    let (settings, request) =
        (frame(4, 0, 0, &[]), [(":path", "/etcdserverpb.Watch/Watch"), ("content-type", "application/grpc")]);
    vec![
        (App, [PREFACE, &settings, &headers(0, &request), &data(&[create("/a/", "/a0"), create("b", "")])].concat()),
        (Member, [settings, headers(0, &[(":status", "200")]), data(&replies)].concat()),
        (Member, headers(1, &[("grpc-status", "14"), ("grpc-message", "etcdserver: no leader")])),
    ]
}

fn json_watch() -> Script {
    let requests = r#"{"create_request":{"key":"L2Ev","range_end":"L2Ew"}} {"create_request": {"key": "Yg=="}}"#;
    let line = |rest: &str| {
        format!(r#"{{"result":{{"header":{{"cluster_id":"9", "member_id":"7","revision":"5"}},{rest}}}}}"#) + "\n"
    };
    let event = format!(r#"{{"kv":{{"value":"{}"}},"prev_kv":{{}}}}"#, "A".repeat(900));
    let replies = [
        line(r#""created":true"#),
        line(&format!(r#""events":[{event},{event}]"#)),
        line(r#""canceled":true,"compact_revision":"3""#),
        line(r#""canceled": true"#),
        line(&format!(r#""watch_id":"-1","created":true,"canceled":true,"cancel_reason":"{DENIED}""#)),
        r#"{"error":{"grpc_code":14,"message":"etcdserver: no leader"}}"#.to_owned(),
    ];
    vec![
        (App, format!("POST /v3/watch HTTP/1.1\r\nContent-Length: {}\r\n\r\n{requests}", requests.len()).into()),
        (Member, format!("HTTP/1.1 200 OK\r\n\r\n{}", replies.concat()).into()),
    ]
}

fn story(events: &[Event]) -> Vec<String> {
    let line = |event: &Event| match event {
        Event::Fact(Fact::WatchOpened { key: Some(key), .. }) => {
            Some(format!("opened {} {:?}", key.bytes.escape_ascii(), key.scope))
        }
        Event::Fact(Fact::WatchEvents(count)) => Some(format!("{count} events")),
        Event::Fact(Fact::WatchEnded(_, end)) => Some(format!("{end:?}")),
        Event::Finished(call) => {
            Some(format!("{} {} {:?}", call.operation.label(), call.key.as_ref()?.bytes.escape_ascii(), call.error))
        }
        _ => None,
    };
    events.iter().filter_map(line).collect()
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_watch_tells_the_same_story_in_both_encodings_at_any_split(sizes in splits()) {
        for (protocol, script) in [(Protocol::Http2, grpc_watch(1500)), (Protocol::Http1, json_watch())] {
            let transcript = assert_splits_agree(|| Observer::new(protocol, false), &script, &sizes).unwrap();
            assert_unchanged(&script, &transcript);
            prop_assert_eq!(story(&transcript.events), STORY);
        }
    }

    #[test]
    fn damage_changes_no_byte_and_no_split_matters(grpc in damaged(grpc_watch(40)), json in damaged(json_watch()), sizes in splits()) {
        for (protocol, script) in [(Protocol::Http2, grpc), (Protocol::Http1, json)] {
            assert_unchanged(&script, &assert_splits_agree(|| Observer::new(protocol, false), &script, &sizes).unwrap());
        }
    }
}

#[test]
fn a_large_event_need_not_be_seen() {
    let (script, mut harness) = (grpc_watch(100_000), Harness::new(Observer::new(Protocol::Http2, false)));
    harness.send(App, &script[0].1).unwrap();
    let (mut rest, mut seen) = (&script[1].1[..], 0);
    while !rest.is_empty() {
        let opaque = harness.observer.opaque(Member);
        harness.observer.skip(Member, opaque);
        harness.send(Member, if opaque == 0 { &rest[..1] } else { &[] }).unwrap();
        (rest, seen) = (&rest[opaque.max(1)..], seen + usize::from(opaque == 0));
    }
    assert_eq!(story(&harness.transcript.events), STORY[..5]);
    assert!(seen < 3000, "{seen}");
}

#[test]
fn a_compressed_message_ends_the_reading_and_not_the_call() {
    let mut script = grpc_watch(1);
    script[1].1 =
        [frame(4, 0, 0, &[]), headers(0, &[(":status", "200")]), frame(0, 0, 1, &grpc::frame(true, &[0x18, 1]))]
            .concat();
    let transcript = Harness::new(Observer::new(Protocol::Http2, false)).play(&script, &[]).unwrap();
    assert_eq!(story(&transcript.events), STORY[5..]);
}
