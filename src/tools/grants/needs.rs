//! Gathers what one app has needed, and will need.

use std::collections::{BTreeMap, BTreeSet};

use super::calls::Call;
use super::fold::{KeySets, Keys};
use super::patterns;
use super::reason::{Reason, Widening};
use crate::etcd::Method;
use crate::etcd::access::{Need, Right};

/// An app that joins more clusters than this is not Patroni.
const MAX_PATRONI_SCOPES: usize = 64;

pub struct Needs {
    pub keyed: KeySets,
    /// The keys that the app attaches to leases, as the right to read them. etcd's own roles ask for that.
    pub leased: KeySets,
    pub keyless: BTreeMap<Right, Widening>,
    pub methods: BTreeSet<Method>,
    /// Set if a read of the key `health` has been taken for a probe's.
    pub has_health_probe: bool,
    patroni_scopes: BTreeSet<Vec<u8>>,
}

impl Needs {
    /// With a `depth`, keys are cut after that many folders, and are otherwise left as they are.
    pub fn new(depth: Option<usize>) -> Self {
        Self {
            keyed: KeySets::new(depth),
            leased: KeySets::new(depth),
            keyless: BTreeMap::new(),
            methods: BTreeSet::new(),
            has_health_probe: false,
            patroni_scopes: BTreeSet::new(),
        }
    }

    pub fn add(&mut self, call: &Call) {
        self.methods.extend(call.method);
        self.has_health_probe |= call.is_health_probe;
        for need in &call.needs {
            match call.method {
                // An app that only looks at leases gets only that call.
                Some(method) if need.op == Right::Lease && method.service() == "Lease" => {
                    self.add_need(&Need::keyless(Right::Call(method)), None)
                }
                _ => self.add_need(need, None),
            }
        }
        for (need, reason) in patterns::implied_by(call) {
            self.add_need(&need, Some(reason));
        }
        for key in patterns::leased_keys(call) {
            self.leased.add(&Need::new(Right::Read, key, &[]), None);
        }
        if self.patroni_scopes.len() < MAX_PATRONI_SCOPES {
            self.patroni_scopes.extend(patterns::patroni_scope(call).map(Vec::from));
        }
    }

    /// Call it after the last call.
    pub fn finish(&mut self) {
        for scope in std::mem::take(&mut self.patroni_scopes) {
            if self.keyed.covers(Right::Watch, &Keys { bytes: scope.clone(), is_prefix: true }) {
                self.add_need(&Need::prefix(Right::Write, &scope), Some(Reason::Patroni));
                self.add_need(&Need::prefix(Right::Delete, &scope), Some(Reason::Patroni));
            }
        }
        // An app that writes this key means its reads of it too.
        if self.has_health_probe && self.keyed.covers(Right::Write, &Keys { bytes: b"health".into(), is_prefix: false })
        {
            self.add_need(&Need::new(Right::Read, b"health", &[]), None);
            self.has_health_probe = false;
        }
        self.keyed.fold();
        self.leased.widen_generated(|_| true);
    }

    /// `reason` is set if no call has had this need.
    fn add_need(&mut self, need: &Need, reason: Option<Reason>) {
        if need.op.has_keys() {
            return self.keyed.add(need, reason);
        }
        let widening = Widening { right: reason, keys: None };
        self.keyless.entry(need.op).or_insert(widening).merge(widening);
    }
}
