//! The memory that all of the gateway's connections share: `--gateway-memory`.
//!
//! Most of what passes is streamed, and needs none of it. A call that must hold a large message takes a [`Charge`] first,
//! and waits its turn if there is no room.

use std::sync::Arc;

use prometheus::IntGauge;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A call may hold this much with no charge, so small calls never wait.
pub const FREE: usize = 64 * 1024;
/// What one permit stands for.
const UNIT: usize = 1024;

/// It has two parts, so that apps which have stopped reading their streams cannot hold up other calls.
pub struct Budget {
    /// For requests while they are converted, and for v2's replies.
    pub(super) calls: Arc<Pool>,
    /// For the messages of streams. Whoever finds no room here has another way to go on.
    pub(super) streams: Arc<Pool>,
}

pub(super) struct Pool {
    size: usize,
    room: Arc<Semaphore>,
    /// One charge at a time may go past the pool's size. So a message larger than the pool gets through, and charges
    /// that wait for more while they hold some cannot block each other for good.
    overdraft: Arc<Semaphore>,
    gauge: IntGauge,
}

/// Memory that is given back when this is dropped.
pub struct Charge {
    pool: Arc<Pool>,
    size: usize,
    permits: Option<OwnedSemaphorePermit>,
    overdraft: Option<OwnedSemaphorePermit>,
}

impl Budget {
    pub fn new(size: usize, gauge: IntGauge) -> Arc<Self> {
        let pool = |size: usize| {
            let (room, overdraft) = (Semaphore::new(size / UNIT).into(), Semaphore::new(1).into());
            Arc::new(Pool { size: size / UNIT * UNIT, room, overdraft, gauge: gauge.clone() })
        };
        Arc::new(Self { calls: pool(size - size / 4), streams: pool(size / 4) })
    }
}

impl Charge {
    pub(super) fn new(pool: &Arc<Pool>) -> Self {
        Self { pool: pool.clone(), size: 0, permits: None, overdraft: None }
    }

    /// Waits, in order, until it covers `size` bytes. Cancelling it loses nothing.
    pub async fn grow_to(&mut self, size: usize) {
        let Some((size, missing)) = self.missing(size) else { return };
        if self.overdraft.is_none() {
            let (Pool { room, overdraft, .. }, fits) = (&*self.pool, size <= self.pool.size);
            tokio::select! {
                biased;
                Ok(permits) = room.clone().acquire_many_owned(missing), if fits => self.add(permits),
                permit = overdraft.clone().acquire_owned(), if !fits || self.size > 0 => self.overdraft = permit.ok(),
            }
        }
        self.set_size(size);
    }

    /// The same, if there is room at once.
    pub fn try_grow_to(&mut self, size: usize) -> bool {
        let Some((size, missing)) = self.missing(size) else { return true };
        let Ok(permits) = self.pool.room.clone().try_acquire_many_owned(missing) else { return false };
        self.add(permits);
        self.set_size(size);
        true
    }

    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    /// Whether `size` bytes need more than it has.
    pub fn falls_short_of(&self, size: usize) -> bool {
        self.missing(size).is_some()
    }

    pub fn shrink_to(&mut self, size: usize) {
        let size = if size <= FREE { 0 } else { size.next_multiple_of(UNIT).min(self.size) };
        let held = self.permits.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        if let Some(spare) = held.checked_sub(size / UNIT) {
            drop((self.permits.as_mut().and_then(|permits| permits.split(spare)), self.overdraft.take()));
        }
        self.set_size(size);
    }

    /// The size in whole units, and how many of them are missing. `None` if none is.
    fn missing(&self, size: usize) -> Option<(usize, u32)> {
        let size = (size > self.size.max(FREE)).then(|| size.next_multiple_of(UNIT))?;
        Some((size, u32::try_from((size - self.size) / UNIT).unwrap_or(u32::MAX)))
    }

    fn add(&mut self, permits: OwnedSemaphorePermit) {
        match &mut self.permits {
            Some(held) => held.merge(permits),
            none => *none = Some(permits),
        }
    }

    fn set_size(&mut self, size: usize) {
        if size != self.size {
            self.pool.gauge.add(size as i64 - std::mem::replace(&mut self.size, size) as i64);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set_size(0);
    }
}

/// Bytes whose charge lasts until the last of them has been sent. Give it to `Bytes::from_owner`.
pub(super) struct Charged<C>(pub Vec<u8>, pub C);

impl<C> AsRef<[u8]> for Charged<C> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const MIB: usize = 1 << 20;

    fn pool() -> (Arc<Pool>, IntGauge) {
        let gauge = IntGauge::new("used", "used").unwrap();
        (Budget::new(4 * MIB, gauge.clone()).calls.clone(), gauge)
    }

    fn charge(pool: &Arc<Pool>, size: usize) -> Option<Charge> {
        let mut charge = Charge::new(pool);
        charge.grow_to(size).now_or_never().map(|()| charge)
    }

    #[test]
    fn large_charges_wait_for_room_and_small_ones_never_do() {
        let (pool, gauge) = pool();
        let mut first = charge(&pool, 3 * MIB).unwrap();
        assert!(charge(&pool, FREE + 1).is_none() && charge(&pool, FREE).is_some());
        first.shrink_to(MIB);
        let second = charge(&pool, 2 * MIB).unwrap();
        assert_eq!(gauge.get(), 3 * MIB as i64);
        drop((first, second));
        assert_eq!((gauge.get(), pool.room.available_permits()), (0, 3 * MIB / UNIT));
    }

    #[test]
    fn one_charge_at_a_time_may_go_past_the_pool() {
        let (pool, _) = pool();
        let huge = charge(&pool, 100 * MIB).unwrap();
        assert!(charge(&pool, 100 * MIB).is_none() && charge(&pool, MIB).is_some());
        drop(huge);

        let [mut one, mut other] = [charge(&pool, 3 * MIB / 2).unwrap(), charge(&pool, 3 * MIB / 2).unwrap()];
        assert!(one.grow_to(2 * MIB).now_or_never().is_some() && other.grow_to(2 * MIB).now_or_never().is_none());
        drop(one);
        assert!(other.grow_to(2 * MIB).now_or_never().is_some());
    }
}
