use prost::Message;
use prost::encoding::encode_varint;

use super::oracle::assert_reader_agrees;
use super::shape::{self, Kind, Shape};
use super::*;
use crate::etcd::json::Signature;
use crate::etcd::messages::PutRequest;

fn needs(method: Method, json: &str) -> String {
    let message = Signature::of(method).unwrap().request(json.as_bytes()).unwrap();
    Vec::from_iter(read(method, &message).unwrap().needs.iter().map(Need::to_string)).join("; ")
}

#[test]
fn a_call_needs_a_right_for_all_that_it_can_touch_or_reveal() {
    // YQ== is a, and Yg== is b.
    for (method, json, expected) in [
        (
            Method::Put,
            r#"{"key":"YQ==","prev_kv":true,"lease":1}"#,
            r#"read of the key "a"; write of the key "a"; lease"#,
        ),
        (
            Method::DeleteRange,
            r#"{"key":"YQ==","range_end":"Yg==","prev_kv":true}"#,
            r#"read of the prefix "a"; deleteRange of the prefix "a""#,
        ),
        (Method::Txn, r#"{"compare":[{"key":"YQ==","range_end":"AA=="}]}"#, r#"read of all keys from "a" on"#),
        (
            Method::Txn,
            r#"{"failure":[{"request_txn":{"failure":[{"request_delete_range":{"key":"Yg=="}}]}}]}"#,
            r#"delete of the key "b""#,
        ),
        (Method::Watch, r#"{"create_request":{"range_end":"AA=="}}"#, "watch of all keys"),
        (Method::Watch, r#"{"cancel_request":{}}"#, ""),
        (Method::Campaign, r#"{"name":"YQ=="}"#, r#"lock of the prefix "a/""#),
        (Method::Proclaim, r#"{"leader":{"name":"YQ==","key":"Yg=="}}"#, r#"lock of the key "b""#),
        (Method::LeaseLeases, "{}", "lease"),
        (Method::Alarm, "{}", ""),
        (Method::Alarm, r#"{"action":"DEACTIVATE"}"#, "Maintenance.Alarm"),
        (Method::Status, "{}", ""),
    ] {
        assert_eq!(needs(method, json), expected);
    }
}

#[test]
fn a_method_has_keys_exactly_if_its_needs_do() {
    for method in Method::ALL.iter().copied().filter(|method| ![Method::Txn, Method::Watch].contains(method)) {
        assert_eq!(
            read(method, &[]).unwrap().needs.iter().any(|need| need.op.has_keys()),
            method.has_keys(),
            "{method:?}"
        );
    }
}

#[test]
fn a_value_is_never_held_and_a_flood_of_fields_is_refused() {
    let put = PutRequest { key: "a".into(), value: vec![0; 200_000], prev_kv: true, ..Default::default() };
    let message = put.encode_to_vec();
    let mut reader = NeedsReader::new(Method::Put);
    reader.feed(&message[..7]);
    assert_eq!((reader.opaque(), reader.size()), (200_000, 1));
    reader.skip(200_000);
    reader.feed(&message[200_007..]);
    assert_eq!(reader.finish().unwrap().needs.len(), 2);
    assert!(read(Method::Txn, &b"\x0a\x00".repeat(100_000)).is_ok());
    assert!(read(Method::Txn, &b"\x0a\x00".repeat(100_001)).is_err());
}

#[test]
fn what_decoders_may_read_in_different_ways_is_refused() {
    for (method, message, problem) in [
        (Method::Put, &b"\x0a\x01a\x0a\x01b"[..], "twice"),
        (Method::Txn, b"\x12\x04\x0a\x00\x12\x00", "twice"),
        (Method::Put, b"\x0a\x01a\x78\x01", "does not know"),
        (Method::Txn, b"\x12\x04\x12\x02\x78\x01", "does not know"),
        (Method::Status, b"\x08\x01", "does not know"),
        // Go cuts a field's number to 32 bits, which would make this the key.
        (Method::Put, b"\x8a\x80\x80\x80\x80\x01\x01a", "does not know"),
        (Method::Put, b"\x20\x80\x80\x80\x80\x80\x80\x80\x80\x80\x02", "not valid"),
        (Method::Put, b"\x08\x01", "not valid"),
        (Method::Txn, b"\x0a\x02\x1a\x02ab", "not valid"),
        (Method::Put, b"\x0a\x02a", "not valid"),
    ] {
        assert!(read(method, message).unwrap_err().0.contains(problem), "{message:?}");
    }
}

#[test]
fn a_read_whose_range_end_is_written_out_but_empty_needs_every_later_key() {
    for (method, message, expected) in [
        (Method::Range, &b"\x0a\x01a\x12\x00"[..], Need::new(Right::Read, b"a", &[0])),
        (Method::Txn, b"\x0a\x06\x1a\x01a\x82\x04\x00", Need::new(Right::Read, b"a", &[0])),
        (Method::Range, b"\x0a\x01a", Need::new(Right::Read, b"a", &[])),
        (Method::DeleteRange, b"\x0a\x01a\x12\x00", Need::new(Right::Delete, b"a", &[])),
    ] {
        assert_eq!(read(method, message).unwrap().needs, [expected]);
    }
}

/// Mostly a valid message, with now and then an unknown field, a repeated one or a damaged byte.
fn random_message(shape: Shape, depth: usize, rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut numbers: Vec<u64> = (1..=64).filter(|number| shape::field(shape, *number).is_some()).collect();
    rng.shuffle(&mut numbers);
    let most = if matches!(shape, Shape::Operation | Shape::WatchRequest) { 1 } else { 4 };
    numbers.truncate(rng.usize(..=most));
    if rng.u8(..) < 20 {
        numbers.push(rng.u64(1..5));
    }
    let mut message = Vec::new();
    for number in numbers {
        let content = match shape::field(shape, number).map(|field| field.kind) {
            None | Some(Kind::Number) => {
                encode_varint(number << 3, &mut message);
                encode_varint(rng.choice([0, 1, 1 << 32, u64::MAX]).unwrap(), &mut message);
                continue;
            }
            Some(Kind::Message(inner)) if depth < 6 => random_message(inner, depth + 1, rng),
            Some(Kind::Message(_)) => Vec::new(),
            Some(Kind::Bytes) => (0..rng.usize(..4)).map(|_| rng.choice([0, 0x0a, b'a', 0xff]).unwrap()).collect(),
        };
        prost::encoding::bytes::encode(number as u32, &content, &mut message);
    }
    if rng.u8(..) < 20 && !message.is_empty() {
        let position = rng.usize(..message.len());
        message[position] = rng.u8(..);
    }
    message
}

#[test]
fn for_any_bytes_the_reader_finds_what_the_generated_decoder_does_or_refuses() {
    let mut rng = fastrand::Rng::with_seed(2379);
    let mut accepted = 0;
    for round in 0..30_000 {
        let method = if round % 2 == 0 { Method::Txn } else { *rng.choice(Method::ALL).unwrap() };
        let message = random_message(shape::of_request(method), 0, &mut rng);
        accepted += usize::from(assert_reader_agrees(method, &message, rng.usize(1..8)));
    }
    assert!((10_000..29_000).contains(&accepted), "{accepted} were read");
}
