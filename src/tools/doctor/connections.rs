//! What the running sidecar is doing to apps' connections: steering them, or moving them to a new user.

use crate::admin::Status;
use crate::telemetry::Diagnosis;
use crate::tools::report::{Check, Topic};

pub fn checks(status: &Status) -> Vec<Check> {
    let mut checks = Vec::new();
    for (member, reason) in &status.avoided {
        let check = Check::new(Topic::Steering, member, format!("avoided for {reason}"));
        checks.push(Check { is_member_down: true, ..check.warning(Diagnosis::MemberAvoided.cause()) });
    }
    if status.avoided.is_empty() {
        checks.push(Check::new(Topic::Steering, "", "no member is avoided"));
    }
    checks.push(match status.old_identity_connections {
        0 => Check::new(Topic::Rotation, "", "every connection has the current user"),
        count => Check::new(Topic::Rotation, "", format!("connections with the old user: {count}"))
            .warning(Diagnosis::OldIdentity.cause()),
    });
    checks
}
