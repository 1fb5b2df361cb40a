//! What a policy allows, arranged so that a check takes about as long with ten thousand rules as with ten.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use super::ranges::{Range, Ranges, cover};
use crate::etcd::Method;
use crate::etcd::access::{Need, Right};

#[derive(Debug, PartialEq, Eq)]
pub struct Policy {
    pub mode: Mode,
    pub limits: Limits,
    pub rule_count: usize,
    /// What the file seems to allow and does not, each with its line.
    pub warnings: Vec<String>,
    /// By uid, which is `None` for every process. A right that has no keys has no ranges.
    rights: BTreeMap<(Option<u32>, Right), Ranges>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    /// Counts what would be denied, and changes nothing for the app.
    Audit,
}

/// For the whole pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub in_flight: Option<NonZeroU32>,
    pub per_second: Option<NonZeroU32>,
    pub watches: Option<NonZeroU32>,
}

pub(super) struct Rule {
    pub allow: Vec<Right>,
    pub keys: Option<Keys>,
    /// `None` stands for every process.
    pub uids: Vec<Option<u32>>,
}

pub(super) enum Keys {
    One(Vec<u8>),
    Prefix(Vec<u8>),
}

impl Policy {
    pub(super) fn new(mode: Mode, limits: Limits, rules: &[Rule]) -> Self {
        let mut rights = BTreeMap::<_, Vec<Range>>::new();
        for Rule { allow, keys, uids } in rules {
            // Whoever may delete a range may delete each key in it.
            let implied = allow.contains(&Right::DeleteRange).then_some(&Right::Delete);
            for (uid, right) in uids.iter().flat_map(|uid| allow.iter().chain(implied).map(move |right| (*uid, *right)))
            {
                rights.entry((uid, right)).or_default().extend(keys.iter().flat_map(|keys| keys.ranges(right)));
            }
        }
        let rights = rights.into_iter().map(|(holder, ranges)| (holder, ranges.into_iter().collect())).collect();
        Self { mode, limits, rule_count: rules.len(), warnings: Vec::new(), rights }
    }

    /// `uid` is `None` if it is not known. `method` is the call that has this need.
    pub fn allows(&self, uid: Option<u32>, method: Option<Method>, need: &Need) -> bool {
        let held =
            |right| [None].into_iter().chain(uid.map(Some)).filter_map(move |uid| self.rights.get(&(uid, right)));
        // Whoever may write a key may attach it to a lease that runs out, and `lock` allows unlocking.
        if method == Some(Method::LeaseRevoke) && need.op.has_keys() {
            let sets = [Right::Write, Right::Delete, Right::Lock].into_iter().flat_map(held);
            return cover(sets, &need.key.0, need.end().as_deref());
        }
        if need.op.has_keys() {
            return cover(held(need.op), &need.key.0, need.end().as_deref());
        }
        // A call of the Lease service may also be allowed by its own name.
        let by_name = method.filter(|method| need.op == Right::Lease && method.service() == "Lease").map(Right::Call);
        [need.op].into_iter().chain(by_name).any(|right| held(right).next().is_some())
    }

    /// The limits that apply now.
    pub fn enforced_limits(&self) -> Limits {
        if self.mode == Mode::Enforce { self.limits } else { Limits::default() }
    }
}

impl Mode {
    pub fn label(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Audit => "audit",
        }
    }
}

impl Keys {
    fn ranges(&self, right: Right) -> Vec<Range> {
        let needs = match self {
            _ if !right.has_keys() => Vec::new(),
            Self::Prefix(prefix) => vec![Need::prefix(right, prefix)],
            // A lock's keys are beneath its name.
            Self::One(name) if right == Right::Lock => vec![Need::prefix(right, &[name, &b"/"[..]].concat())],
            Self::One(key) => vec![Need::new(right, key, &[])],
        };
        needs.into_iter().map(|need| (need.key.0.clone(), need.end())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(rules: &str) -> Policy {
        Policy::parse(format!("rules: [{rules}]").as_bytes()).unwrap()
    }

    #[test]
    fn rules_may_cover_a_range_between_them_and_no_key_beyond() {
        let policy = policy("{allow: read, prefix: a}, {allow: read, prefix: b, uids: [7]}, {allow: read, key: c}");
        let reads = |uid, key: &str, end: &str| {
            policy.allows(uid, None, &Need::new(Right::Read, key.as_bytes(), end.as_bytes()))
        };
        assert!(reads(Some(7), "a1", "c\0") && reads(None, "a", "b") && reads(None, "c", ""));
        assert!(!reads(Some(8), "a1", "c") && !reads(None, "b", "") && !reads(Some(7), "a", "c\x01"));
        assert!(!reads(Some(7), "a", "\0") && !reads(None, "c0", "") && !reads(None, "z", "a"));
        assert!(!policy.allows(None, None, &Need::new(Right::Write, b"a", b"")));
    }

    #[test]
    fn a_revoke_may_delete_the_keys_that_may_be_changed() {
        let policy = policy(
            "{allow: write, key: w}, {allow: delete, key: d}, {allow: lock, key: l}, {allow: [read, watch], key: r}",
        );
        for (key, is_allowed) in [("w", true), ("d", true), ("l/7", true), ("r", false), ("x", false)] {
            let need = Need::new(Right::Delete, key.as_bytes(), &[]);
            assert_eq!(policy.allows(None, Some(Method::LeaseRevoke), &need), is_allowed, "{key}");
        }
        assert!(!policy.allows(None, Some(Method::DeleteRange), &Need::new(Right::Delete, b"w", &[])));
    }

    #[test]
    fn a_lease_call_is_allowed_by_the_word_or_by_its_name() {
        let allows = |rules, method| policy(rules).allows(None, Some(method), &Need::keyless(Right::Lease));
        assert!(allows("{allow: lease}", Method::Put) && allows("{allow: Lease.*}", Method::Put));
        assert!(allows("{allow: Lease.LeaseKeepAlive}", Method::LeaseKeepAlive));
        assert!(!allows("{allow: Lease.LeaseKeepAlive}", Method::LeaseRevoke));
    }
}
