//! What a request needs by the generated decoder, to test the reader against. The fuzz target uses it too.

use prost::Message;

use super::{NeedsReader, keyless, read};
use crate::etcd::access::{Need, Right};
use crate::etcd::messages::*;
use crate::etcd::{Method, messages};

/// Checks that the reader refuses the message, or finds just what the decoder finds. It must not matter that the
/// message comes in pieces of `size`, or that what the reader need not see is skipped. Returns whether it was read.
pub fn assert_reader_agrees(method: Method, message: &[u8], size: usize) -> bool {
    let whole = read(method, message);
    let mut reader = NeedsReader::new(method);
    let mut rest = message;
    while !rest.is_empty() {
        let skipped = reader.opaque().min(rest.len()).min(size);
        if skipped > 0 {
            reader.skip(skipped);
            rest = &rest[skipped..];
        } else {
            let (piece, after) = rest.split_at(size.min(rest.len()));
            reader.feed(piece);
            rest = after;
        }
    }
    assert_eq!(reader.finish(), whole, "{method:?} {message:?}");
    // A message that the decoder refuses, etcd refuses too.
    if let (Ok(request), Some(decoded)) = (&whole, decode(method, message)) {
        let is_same = |own: &Need, other: &Need| own == other || is_widened(message, own, other);
        let has_all = decoded.iter().all(|other| request.needs.iter().any(|own| is_same(own, other)));
        let has_no_more = request.needs.iter().all(|own| decoded.iter().any(|other| is_same(own, other)));
        assert!(has_all && has_no_more, "{method:?} {message:?}: {:?} and {decoded:?}", request.needs);
    }
    if let (Ok(request), Method::LeaseRevoke, Ok(decoded)) = (&whole, method, LeaseId::decode(message)) {
        assert_eq!(request.revokes, Some(decoded.id), "{message:?}");
    }
    whole.is_ok()
}

/// The generated decoder cannot tell an empty `range_end` from a missing one. etcd and the reader can.
fn is_widened(message: &[u8], own: &Need, decoded: &Need) -> bool {
    message.contains(&0)
        && *own == Need::new(Right::Read, &decoded.key.0, &[0])
        && *decoded == Need::new(Right::Read, &decoded.key.0, &[])
}

fn decode(method: Method, message: &[u8]) -> Option<Vec<Need>> {
    use Method::*;
    let lock = |name: &[u8]| Need::prefix(Right::Lock, &[name, b"/"].concat());
    let leader =
        |leader: &Option<LeaderKey>| Need::new(Right::Lock, leader.as_ref().map_or(&[], |leader| &leader.key), &[]);
    match method {
        Range | RangeStream => typed(message, range),
        Put => typed(message, put),
        DeleteRange => typed(message, delete),
        Txn => typed(message, transaction),
        Watch => typed(message, watch),
        Lock => typed(message, |request: &LockRequest, needs| needs.push(lock(&request.name))),
        Campaign => typed(message, |request: &CampaignRequest, needs| needs.push(lock(&request.name))),
        Leader | Observe => typed(message, |request: &Election, needs| needs.push(lock(&request.name))),
        Unlock => {
            typed(message, |request: &messages::Key, needs| needs.push(Need::new(Right::Lock, &request.key, &[])))
        }
        Proclaim => typed(message, |request: &ProclaimRequest, needs| needs.push(leader(&request.leader))),
        Resign => typed(message, |request: &ResignRequest, needs| needs.push(leader(&request.leader))),
        Alarm => typed(message, |request: &AlarmRequest, needs| {
            if request.action != 0 {
                needs.extend(keyless(method));
            }
        }),
        _ => Some(keyless(method).into_iter().collect()),
    }
}

fn typed<R: Message + Default>(message: &[u8], add_needs: impl FnOnce(&R, &mut Vec<Need>)) -> Option<Vec<Need>> {
    let mut needs = Vec::new();
    add_needs(&R::decode(message).ok()?, &mut needs);
    needs.sort();
    needs.dedup();
    Some(needs)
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
