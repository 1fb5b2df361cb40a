//! Makes calls of a log's lines, and leaves out those that etcd itself has refused.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::log::{self, Line, LogError, Totals};
use crate::etcd::Method;
use crate::etcd::access::{Need, Verdict};
use crate::etcd::needs::is_health_probe;

/// Past this much memory, the calls that await their outcome count as accepted.
const MAX_UNDECIDED: usize = 16 * 1024 * 1024;
/// The length of a gRPC request that has no fields.
const EMPTY_REQUEST: u64 = 5;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub uid: Option<u32>,
    pub method: Option<Method>,
    pub is_json: bool,
    /// By the policy that was in force.
    pub is_denied: bool,
    /// It passes under any policy, so it has no needs.
    pub is_health_probe: bool,
    pub needs: Vec<Need>,
}

/// A watch, and a call that stays open, has a line before etcd has answered. Its refusal is a later line.
#[derive(Default)]
pub struct Outcomes {
    /// With how many there are of each.
    undecided: BTreeMap<Call, u64>,
    size: usize,
    pub refused: u64,
}

/// Gives `each` every call with the number of times that it stands for, in no order. Also returns how many etcd refused.
pub fn read(files: &[PathBuf], mut each: impl FnMut(&Call, u64)) -> Result<(Totals, u64), LogError> {
    let mut outcomes = Outcomes::default();
    let totals = log::read(files, |line, needs| outcomes.add(line, needs, &mut each))?;
    outcomes.flush(&mut each);
    Ok((totals, outcomes.refused))
}

impl Outcomes {
    pub fn add(&mut self, line: &Line, needs: &[Need], each: &mut impl FnMut(&Call, u64)) {
        let call = Call::new(line, needs);
        let is_refused = !call.is_denied && !call.needs.is_empty() && is_refusal(line);
        if line.is_closing() {
            if is_refused && let Some(count @ 1..) = self.undecided.get_mut(&call) {
                *count -= 1;
                self.refused += 1;
            }
        } else if is_refused {
            self.refused += 1;
        } else if line.state == "open" || call.method == Some(Method::Watch) {
            self.hold(call);
            if self.size > MAX_UNDECIDED {
                self.flush(each);
            }
        } else {
            each(&call, 1);
        }
    }

    pub fn flush(&mut self, each: &mut impl FnMut(&Call, u64)) {
        self.size = 0;
        for (call, count) in std::mem::take(&mut self.undecided) {
            if count > 0 {
                each(&call, count);
            }
        }
    }

    fn hold(&mut self, call: Call) {
        if !self.undecided.contains_key(&call) {
            self.size += size_of::<Call>() + call.needs.iter().map(Need::size).sum::<usize>();
        }
        *self.undecided.entry(call).or_default() += 1;
    }
}

impl Call {
    fn new(line: &Line, needs: &[Need]) -> Self {
        let method = line.method();
        let is_grpc = line.api == "grpc";
        let is_health_probe = is_grpc && is_health_probe(method, needs);
        // 0.3.0 logged a right for listing the alarms too.
        let lists_alarms = is_grpc && method == Some(Method::Alarm) && line.request_bytes == EMPTY_REQUEST;
        Self {
            uid: line.uid,
            method,
            is_json: line.api == "json",
            is_denied: line.verdict == Verdict::Denied,
            is_health_probe,
            needs: if is_health_probe || lists_alarms { Vec::new() } else { needs.to_vec() },
        }
    }
}

/// A client that had only to log in first sends the call again, and that has a line of its own.
fn is_refusal(line: &Line) -> bool {
    matches!(line.error.as_deref(), Some("permission_denied" | "no_user" | "invalid_auth_token"))
        || matches!(&*line.code, "PermissionDenied" | "Unauthenticated" | "401" | "403") && !line.is_closing()
}
