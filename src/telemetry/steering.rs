//! What steering shows in the metrics.

use super::{MemberLabel, Telemetry};

/// Why a member is avoided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sickness {
    NoReply,
    NoLeader,
}

impl Sickness {
    pub fn label(self) -> &'static str {
        match self {
            Self::NoReply => "no_reply",
            Self::NoLeader => "no_leader",
        }
    }

    pub fn cause(self) -> &'static str {
        match self {
            Self::NoReply => "it does not answer a read, while another member does",
            Self::NoLeader => "it has no leader, while another member has",
        }
    }
}

impl Telemetry {
    /// A member that is not avoided has no series.
    pub fn set_avoided(&self, member: &MemberLabel, sickness: Option<Sickness>) {
        let family = &self.families.member_avoided;
        let member = self.member_value(member);
        for reason in [Sickness::NoReply, Sickness::NoLeader] {
            let labels = [&*member, reason.label()];
            if sickness == Some(reason) {
                family.with_label_values(&labels).set(1);
            } else {
                _ = family.remove_label_values(&labels);
            }
        }
    }

    pub fn steered(&self, member: &MemberLabel, sickness: Sickness) {
        self.families.connections_steered.with_label_values(&[&*self.member_value(member), sickness.label()]).inc();
    }
}
