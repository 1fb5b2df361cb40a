//! Which members the app has a connection to.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::MemberLabel;

/// The number of open connections, by `member` label. A member with none has no entry.
#[derive(Default)]
pub struct MembersInUse(Mutex<BTreeMap<Arc<str>, usize>>);

impl MembersInUse {
    pub fn opened(&self, member: &Arc<str>) {
        // The app's HTTP proxy is no member.
        if **member != *MemberLabel::HttpProxy.as_str() {
            *self.0.lock().entry(member.clone()).or_default() += 1;
        }
    }

    pub fn closed(&self, member: &str) {
        let mut open = self.0.lock();
        let Some(count) = open.get_mut(member) else { return };
        *count -= 1;
        if *count == 0 {
            open.remove(member);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn names(&self) -> Vec<String> {
        self.0.lock().keys().map(|member| member.to_string()).collect()
    }
}
