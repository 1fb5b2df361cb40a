//! Everything that a request can touch or reveal.

use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor, Value};

use super::access::{Need, Right};
use super::json::Signature;
use super::messages::*;
use super::{Method, messages};

/// A field of two bytes can take a hundred in memory. etcd itself allows 128 operations in a transaction by default.
const MAX_FIELDS: usize = 100_000;
/// As in prost.
const MAX_DEPTH: usize = 100;

/// A request that has been read in full.
pub struct Decoded {
    pub needs: Vec<Need>,
    /// The message that was judged. Protobuf has other ways to write it, which another decoder might read differently.
    pub encoded: Vec<u8>,
}

/// `None` if the message is malformed, has too many fields, or has one that the sidecar does not know.
pub fn decode(method: Method, message: &[u8]) -> Option<Decoded> {
    use Method::*;
    if message.len() > MAX_FIELDS && count_fields(&descriptor(method)?, message, MAX_DEPTH)? > MAX_FIELDS {
        return None;
    }
    let lock = |name: &[u8]| Need::prefix(Right::Lock, &[name, b"/"].concat());
    let leader =
        |leader: &Option<LeaderKey>| Need::new(Right::Lock, leader.as_ref().map_or(&[], |leader| &leader.key), &[]);
    let mut decoded = match method {
        Range | RangeStream => typed(message, range),
        Put => typed(message, put),
        DeleteRange => typed(message, delete),
        Txn => typed(message, transaction),
        Watch => typed(message, watch),
        LeaseKeepAlive => typed(message, |_: &LeaseId, needs| needs.extend(keyless(method))),
        Lock => typed(message, |request: &LockRequest, needs| needs.push(lock(&request.name))),
        Campaign => typed(message, |request: &CampaignRequest, needs| needs.push(lock(&request.name))),
        Leader | Observe => typed(message, |request: &Election, needs| needs.push(lock(&request.name))),
        // These act on any key that they are given.
        Unlock => {
            typed(message, |request: &messages::Key, needs| needs.push(Need::new(Right::Lock, &request.key, &[])))
        }
        Proclaim => typed(message, |request: &ProclaimRequest, needs| needs.push(leader(&request.leader))),
        Resign => typed(message, |request: &ResignRequest, needs| needs.push(leader(&request.leader))),
        _ => Some(Decoded {
            needs: keyless(method).into_iter().collect(),
            encoded: known(method, message)?.encode_to_vec(),
        }),
    }?;
    // An unknown field is dropped in decoding, so only a message that has changed can have one.
    if decoded.encoded != message {
        known(method, message)?;
    }
    decoded.needs.sort();
    decoded.needs.dedup();
    Some(decoded)
}

/// What a call with no keys needs. `None` for those that clients cannot do without, and that change nothing.
pub fn keyless(method: Method) -> Option<Need> {
    match method {
        Method::MemberList | Method::Status | Method::Authenticate => None,
        _ if method.service() == "Lease" => Some(Need::keyless(Right::Lease)),
        _ => Some(Need::keyless(Right::Call(method))),
    }
}

fn typed<R: Message + Default>(message: &[u8], add_needs: impl FnOnce(&R, &mut Vec<Need>)) -> Option<Decoded> {
    let (request, mut needs) = (R::decode(message).ok()?, Vec::new());
    add_needs(&request, &mut needs);
    Some(Decoded { needs, encoded: request.encode_to_vec() })
}

/// The message, unless it has an unknown field at any depth.
fn known(method: Method, message: &[u8]) -> Option<DynamicMessage> {
    fn is_known(value: &Value) -> bool {
        match value {
            Value::Message(message) => {
                message.unknown_fields().next().is_none() && message.fields().all(|(_, value)| is_known(value))
            }
            Value::List(items) => items.iter().all(is_known),
            _ => true,
        }
    }
    let message = Value::Message(DynamicMessage::decode(descriptor(method)?, message).ok()?);
    is_known(&message).then(|| message.as_message().cloned())?
}

fn descriptor(method: Method) -> Option<MessageDescriptor> {
    Some(Signature::of(if method == Method::RangeStream { Method::Range } else { method })?.input())
}

/// At any depth, and with no allocation. Each byte of a packed list counts as one.
fn count_fields(descriptor: &MessageDescriptor, mut message: &[u8], depth: usize) -> Option<usize> {
    let mut count = 0;
    while !message.is_empty() && count <= MAX_FIELDS {
        let (tag, wire_type) = decode_key(&mut message).ok()?;
        count += 1;
        if wire_type != WireType::LengthDelimited {
            skip_field(wire_type, tag, &mut message, DecodeContext::default()).ok()?;
            continue;
        }
        let length = usize::try_from(decode_varint(&mut message).ok()?).ok()?;
        let content = message.split_off(..length)?;
        count += match descriptor.get_field(tag)?.kind() {
            Kind::Message(inner) => count_fields(&inner, content, depth.checked_sub(1)?)?,
            Kind::Bytes | Kind::String => 0,
            _ => length,
        };
    }
    Some(count)
}

fn range(request: &RangeRequest, needs: &mut Vec<Need>) {
    needs.push(Need::new(Right::Read, &request.key, &request.range_end));
}

fn put(request: &PutRequest, needs: &mut Vec<Need>) {
    needs.push(Need::new(Right::Write, &request.key, &[]));
    needs.extend(request.prev_kv.then(|| Need::new(Right::Read, &request.key, &[])));
    needs.extend((request.lease != 0).then(|| Need::keyless(Right::Lease)));
}

fn delete(DeleteRequest { key, range_end, prev_kv }: &DeleteRequest, needs: &mut Vec<Need>) {
    needs.push(Need::new(if range_end.is_empty() { Right::Delete } else { Right::DeleteRange }, key, range_end));
    needs.extend(prev_kv.then(|| Need::new(Right::Read, key, range_end)));
}

/// A comparison reveals what it compares. Both branches count, since either may run.
fn transaction(request: &TxnRequest, needs: &mut Vec<Need>) {
    needs.extend(request.compare.iter().map(|compare| Need::new(Right::Read, &compare.key, &compare.range_end)));
    for operation in request.success.iter().chain(&request.failure).filter_map(|operation| operation.request.as_ref()) {
        match operation {
            operation::Request::RequestRange(request) => range(request, needs),
            operation::Request::RequestPut(request) => put(request, needs),
            operation::Request::RequestDeleteRange(request) => delete(request, needs),
            operation::Request::RequestTxn(request) => transaction(request, needs),
        }
    }
}

fn watch(request: &WatchRequest, needs: &mut Vec<Need>) {
    if let Some(watch_request::Request::CreateRequest(create)) = &request.request {
        // etcd takes an empty key for the lowest one.
        needs.push(Need::new(Right::Watch, if create.key.is_empty() { &[0] } else { &create.key }, &create.range_end));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn needs(method: Method, json: &str) -> String {
        let message = Signature::of(method).unwrap().request(json.as_bytes()).unwrap();
        Vec::from_iter(decode(method, &message).unwrap().needs.iter().map(Need::to_string)).join("; ")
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
            (Method::Alarm, "{}", "Maintenance.Alarm"),
            (Method::Status, "{}", ""),
        ] {
            assert_eq!(needs(method, json), expected);
        }
    }

    #[test]
    fn a_method_has_keys_exactly_if_its_needs_do() {
        for method in Method::ALL.iter().copied().filter(|method| ![Method::Txn, Method::Watch].contains(method)) {
            assert_eq!(
                decode(method, &[]).unwrap().needs.iter().any(|need| need.op.has_keys()),
                method.has_keys(),
                "{method:?}"
            );
        }
    }

    #[test]
    fn a_large_value_is_read_and_a_flood_of_fields_is_not() {
        let put = PutRequest { key: "a".into(), value: vec![0; 2 * MAX_FIELDS], ..Default::default() };
        assert!(decode(Method::Put, &put.encode_to_vec()).is_some());
        assert!(decode(Method::Txn, &b"\x0a\x00".repeat(MAX_FIELDS)).is_some());
        assert!(decode(Method::Txn, &b"\x0a\x00".repeat(MAX_FIELDS + 1)).is_none());
    }

    #[test]
    fn a_field_that_comes_twice_is_sent_once_and_an_unknown_one_is_refused() {
        let twice = decode(Method::Put, b"\x0a\x01a\x0a\x01b").unwrap();
        assert_eq!((twice.needs, twice.encoded), (vec![Need::new(Right::Write, b"b", b"")], b"\x0a\x01b".to_vec()));
        assert!(decode(Method::Put, b"\x0a\x01a\x78\x01").is_none());
        assert!(decode(Method::Txn, b"\x12\x04\x12\x02\x78\x01").is_none());
        assert!(decode(Method::Status, b"\x08\x01").is_none());
    }
}
