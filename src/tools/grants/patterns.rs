//! What an app will need on a bad day, known from the calls that it makes on a quiet one.

use memchr::memmem;

use super::calls::Call;
use super::reason::Reason;
use crate::etcd::Method;
use crate::etcd::access::{Need, Right};

/// kube-apiserver keeps this key outside its prefix.
const COMPACTION_KEY: &[u8] = b"compact_rev_key";
const READ_AND_CHANGE: [Right; 4] = [Right::Read, Right::Watch, Right::Write, Right::Delete];

/// The keys that the call attaches to a lease. The log does not say which of a transaction's puts has it.
pub fn leased_keys(call: &Call) -> impl Iterator<Item = &[u8]> {
    let has_lease = call.needs.iter().any(|need| need.op == Right::Lease);
    call.needs.iter().filter(move |need| has_lease && need.op == Right::Write).map(|need| &need.key.0[..])
}

/// What follows from this call alone.
pub fn implied_by(call: &Call) -> Vec<(Need, Reason)> {
    let mut implied = Vec::new();
    for need in call.needs.iter().filter(|need| need.op == Right::Watch) {
        implied.push((Need { op: Right::Read, ..need.clone() }, Reason::Watched));
    }
    if matches!(call.method, Some(Method::LeaseGrant | Method::LeaseKeepAlive)) {
        implied.push((Need::keyless(Right::Lease), Reason::LeaseHolder));
    }
    for key in leased_keys(call) {
        implied.push((Need::new(Right::Delete, key, &[]), Reason::Leased));
        // A lock or an election compares its key, and puts it only if it is missing.
        if call.method == Some(Method::Txn) && call.needs.contains(&Need::new(Right::Read, key, &[])) {
            implied.push((Need::new(Right::Watch, key, &[]), Reason::Contended));
        }
        if let Some(prefix) = folder_above(key, b"/masterleases/") {
            for right in READ_AND_CHANGE {
                implied.push((Need::prefix(right, prefix), Reason::Kubernetes));
                implied.push((Need::new(right, COMPACTION_KEY, &[]), Reason::Kubernetes));
            }
            implied.push((Need::keyless(Right::Call(Method::Compact)), Reason::Kubernetes));
        }
    }
    implied
}

/// The folder of the cluster that this call may be joining as a member of Patroni's. It is one only if the app also
/// watches that folder. A quiet replica writes no other key.
pub fn patroni_scope(call: &Call) -> Option<&[u8]> {
    leased_keys(call).find_map(|key| folder_above(key, b"/members/")).filter(|_| call.is_json)
}

/// The folder that holds `subfolder`, if the key is directly in that. The root is none.
fn folder_above<'a>(key: &'a [u8], subfolder: &[u8]) -> Option<&'a [u8]> {
    let start = memmem::rfind(key, subfolder).filter(|start| *start > 0)?;
    let name = &key[start + subfolder.len()..];
    (!name.contains(&b'/')).then_some(&key[..=start])
}
