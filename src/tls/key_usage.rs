//! How much one key may encrypt. The kernel never watches that, and with TLS 1.2 rustls closes in mid-call.

use rustls::SupportedCipherSuite;

pub const MAX_RECORD: usize = 16 * 1024;
const BLOCK: usize = 16;
/// In full records: room for the write that crosses the limit, and for a key update.
const MARGIN: u64 = 64;

pub struct KeyUsage {
    unit: Unit,
    used: u64,
    limit: u64,
}

#[derive(Clone, Copy)]
pub enum Unit {
    /// As rustls counts, however short they are.
    Records,
    /// What AES-GCM's bound is about: 2²⁴ full records are 2³⁴ of these.
    Blocks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wear {
    Fresh,
    /// The last eighth is left to find a good moment in.
    Worn,
    Spent,
}

impl KeyUsage {
    pub fn new(suite: SupportedCipherSuite, unit: Unit) -> Self {
        let records = match suite {
            SupportedCipherSuite::Tls12(suite) => suite.common.confidentiality_limit,
            SupportedCipherSuite::Tls13(suite) => suite.common.confidentiality_limit,
        };
        let records = lowered_limit().unwrap_or(records.saturating_sub(MARGIN));
        let limit = match unit {
            Unit::Records => records,
            Unit::Blocks => records.saturating_mul((MAX_RECORD / BLOCK) as u64),
        };
        Self { unit, used: 0, limit }
    }

    pub fn count_write(&mut self, length: usize) {
        let records = length.div_ceil(MAX_RECORD);
        self.used += match self.unit {
            Unit::Records => records,
            // A record's last block may be part full, and its tag takes one more.
            Unit::Blocks => length / BLOCK + 2 * records,
        } as u64;
    }

    pub fn wear(&self) -> Wear {
        match self.limit.saturating_sub(self.used) {
            0 => Wear::Spent,
            left if left <= self.limit / 8 => Wear::Worn,
            _ => Wear::Fresh,
        }
    }

    pub fn key_changed(&mut self) {
        self.used = 0;
    }
}

/// In full records, for the tests. A release build has no such variable.
fn lowered_limit() -> Option<u64> {
    cfg!(debug_assertions).then(|| std::env::var("LAB_KEY_LIMIT").ok()?.parse().ok())?
}

#[cfg(test)]
mod tests {
    use rustls::crypto::aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_CHACHA20_POLY1305_SHA256};

    use super::*;

    const GIB: usize = 1 << 30;

    #[test]
    fn an_aes_key_lasts_for_256_gib_and_a_chacha_key_for_ever() {
        let wear = |suite, gib| {
            let mut usage = KeyUsage::new(suite, Unit::Blocks);
            (0..gib).for_each(|_| usage.count_write(GIB));
            usage.wear()
        };
        assert_eq!(
            [223, 224, 256].map(|gib| wear(TLS13_AES_128_GCM_SHA256, gib)),
            [Wear::Fresh, Wear::Worn, Wear::Spent]
        );
        assert_eq!(wear(TLS13_CHACHA20_POLY1305_SHA256, 100_000), Wear::Fresh);
    }

    #[test]
    fn a_small_write_counts_as_its_own_blocks() {
        let mut usage = KeyUsage::new(TLS13_AES_128_GCM_SHA256, Unit::Blocks);
        usage.count_write(100);
        assert_eq!(usage.used, 8);
    }
}
