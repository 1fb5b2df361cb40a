//! Reads what a relayed JSON call needs, for the access log. The call itself goes to etcd's own gateway unchanged.

use crate::etcd::access::{Access, Need, Verdict};
use crate::etcd::json::{Objects, Signature};
use crate::etcd::{Method, Operation, needs};

/// A request is copied until it is whole. etcd takes 1.5 MiB by default, which is 2 MiB in base64.
const MAX_COPIED: usize = 4 * 1024 * 1024;

pub struct JsonNeeds {
    method: Method,
    signature: &'static Signature,
    /// For each request that needs anything.
    verdict: Verdict,
    /// `None` once the body has turned out to be unreadable.
    objects: Option<Objects>,
}

impl JsonNeeds {
    /// `None` for a call whose body says nothing.
    pub fn of(operation: Operation, verb: &[u8], verdict: Verdict) -> Option<Self> {
        let Operation::Json(Some(method)) = operation else { return None };
        let signature = Signature::of(method).filter(|_| verb == b"POST")?;
        Some(Self { method, signature, verdict, objects: Some(Objects::default()) })
    }

    /// Returns one result for each request that these bytes have ended.
    pub fn read(&mut self, bytes: &[u8]) -> Vec<Access> {
        let mut found = Vec::new();
        let Some(mut objects) = self.objects.take() else { return found };
        objects.push(bytes);
        loop {
            match objects.next() {
                Ok(Some(object)) => found.push(self.access(self.needs_of(&object.json))),
                Ok(None) if objects.buffered() <= MAX_COPIED => {
                    self.objects = Some(objects);
                    return found;
                }
                Ok(None) | Err(_) => {
                    found.push(self.access(None));
                    return found;
                }
            }
        }
    }

    /// For a call that has ended with no request. etcd takes an empty body for an empty object.
    pub fn finish(self) -> Option<Access> {
        let is_empty = self.objects.as_ref()?.buffered() == 0;
        (is_empty && self.method != Method::Watch).then(|| self.access(self.needs_of(b"{}")))
    }

    fn needs_of(&self, json: &[u8]) -> Option<Vec<Need>> {
        let message = self.signature.request(json).ok()?;
        Some(needs::read(self.method, &message).ok()?.needs)
    }

    fn access(&self, needs: Option<Vec<Need>>) -> Access {
        let operations = needs.unwrap_or_else(needs::unknown);
        let verdict = if operations.is_empty() { Verdict::Allowed } else { self.verdict };
        Access { operations, verdict }
    }
}
