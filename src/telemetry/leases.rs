//! Tracks when each of the pod's leases was last renewed. Does no I/O and reads no clock.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Further leases are not followed until some have expired.
const MAX_LEASES: usize = 10_000;
const PRUNE_INTERVAL: Duration = Duration::from_secs(10);

/// `H` identifies a lease's holder. A lease outlives the connection that it was granted on.
pub struct Leases<H> {
    known: HashMap<i64, Lease<H>>,
    pruned: Option<Instant>,
}

pub struct Lease<H> {
    pub holder: H,
    pub ttl: Duration,
    pub renewed: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Renewal {
    Ok,
    /// Renewed after more than two thirds of the TTL had passed.
    Late,
    Expired,
}

impl<H> Default for Leases<H> {
    fn default() -> Self {
        Self { known: HashMap::new(), pruned: None }
    }
}

impl<H> Leases<H> {
    /// Records a renewal or a grant. `ttl` is from etcd's reply, in seconds.
    pub fn renew(&mut self, id: i64, ttl: i64, holder: H, now: Instant) -> Renewal {
        let last = self.known.remove(&id);
        let Ok(ttl @ 1..) = u64::try_from(ttl) else { return Renewal::Expired };
        if self.pruned.is_none_or(|pruned| now >= pruned + PRUNE_INTERVAL) {
            // After an election, etcd gives every lease its TTL anew.
            self.known.retain(|_, lease| now.saturating_duration_since(lease.renewed) / 3 < lease.ttl);
            self.pruned = Some(now);
        }
        if self.known.len() < MAX_LEASES {
            self.known.insert(id, Lease { holder, ttl: Duration::from_secs(ttl), renewed: now });
        }
        let is_late = last.is_some_and(|last| now.saturating_duration_since(last.renewed) > last.ttl / 3 * 2);
        if is_late { Renewal::Late } else { Renewal::Ok }
    }

    pub fn revoke(&mut self, id: i64) {
        self.known.remove(&id);
    }

    pub fn live(&self, now: Instant) -> impl Iterator<Item = (i64, &Lease<H>)> {
        self.known
            .iter()
            .filter(move |(_, lease)| now.saturating_duration_since(lease.renewed) < lease.ttl)
            .map(|(id, lease)| (*id, lease))
    }
}

impl Renewal {
    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Late => "late",
            Self::Expired => "expired",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renewal_is_late_past_two_thirds_of_the_ttl_since_the_last() {
        let (mut leases, start) = (Leases::default(), Instant::now());
        let mut renew = |ttl, millis| leases.renew(1, ttl, (), start + Duration::from_millis(millis));
        assert_eq!(
            [renew(9, 0), renew(9, 6000), renew(9, 12_001), renew(0, 13_000)],
            [Renewal::Ok, Renewal::Ok, Renewal::Late, Renewal::Expired]
        );
        assert_eq!(leases.live(start).count(), 0);
    }

    #[test]
    fn leases_are_bounded_and_old_ones_make_room() {
        let (mut leases, start) = (Leases::default(), Instant::now());
        (0..20_000).for_each(|id| _ = leases.renew(id, 5, (), start));
        assert_eq!(leases.live(start).count(), MAX_LEASES);
        leases.renew(-1, i64::MAX, (), start + Duration::from_secs(15));
        assert_eq!(leases.known.len(), 1);
    }
}
