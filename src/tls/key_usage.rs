//! Tracks how much a TLS key has encrypted. Kernel TLS enforces no limit, and with TLS 1.2 rustls would close the
//! connection in the middle of a call.

use rustls::SupportedCipherSuite;
use rustls::crypto::aws_lc_rs;

pub const MAX_RECORD: usize = 16 * 1024;
const BLOCK: usize = 16;
/// In full records: room for the write that crosses the limit, and for a key update.
const MARGIN: u64 = 64;

/// In blocks of 16 bytes, which is what AES-GCM's bound is about: 2²⁴ full records are 2³⁴ of them.
pub struct KeyUsage {
    used: u64,
    limit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyState {
    Fresh,
    /// An eighth or less is left. The connection is closed at the next moment with no call in flight.
    NearLimit,
    Exhausted,
}

impl KeyUsage {
    pub fn new(suite: SupportedCipherSuite) -> Self {
        let original = aws_lc_rs::DEFAULT_CIPHER_SUITES.iter().find(|original| original.suite() == suite.suite());
        let records = match original.unwrap_or(&suite) {
            SupportedCipherSuite::Tls12(suite) => suite.common.confidentiality_limit,
            SupportedCipherSuite::Tls13(suite) => suite.common.confidentiality_limit,
        };
        let records = lowered_limit().unwrap_or(records.saturating_sub(MARGIN));
        Self { used: 0, limit: records.saturating_mul((MAX_RECORD / BLOCK) as u64) }
    }

    pub fn count_write(&mut self, length: usize) {
        // A record's last block may be part full, and its tag takes one more.
        self.used += (length / BLOCK + 2 * length.div_ceil(MAX_RECORD)) as u64;
    }

    pub fn key_state(&self) -> KeyState {
        match self.limit.saturating_sub(self.used) {
            0 => KeyState::Exhausted,
            left if left <= self.limit / 8 => KeyState::NearLimit,
            _ => KeyState::Fresh,
        }
    }

    pub fn key_changed(&mut self) {
        self.used = 0;
    }
}

/// A lower limit, in full records, so that tests can reach it. A release build has no such variable.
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
        let key_state = |suite, gib| {
            let mut usage = KeyUsage::new(suite);
            (0..gib).for_each(|_| usage.count_write(GIB));
            usage.key_state()
        };
        assert_eq!(
            [223, 224, 256].map(|gib| key_state(TLS13_AES_128_GCM_SHA256, gib)),
            [KeyState::Fresh, KeyState::NearLimit, KeyState::Exhausted]
        );
        assert_eq!(key_state(TLS13_CHACHA20_POLY1305_SHA256, 100_000), KeyState::Fresh);
    }

    #[test]
    fn with_tls_1_2_the_limit_is_kept_here_and_not_by_rustls() {
        let id = rustls::CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256;
        let suite = *crate::tls::cipher_suites::CIPHER_SUITES.iter().find(|suite| suite.suite() == id).unwrap();
        assert!(matches!(suite, SupportedCipherSuite::Tls12(suite) if suite.common.confidentiality_limit == u64::MAX));
        assert_eq!(KeyUsage::new(suite).limit, KeyUsage::new(TLS13_AES_128_GCM_SHA256).limit);
    }

    #[test]
    fn a_small_write_counts_as_its_own_blocks() {
        let mut usage = KeyUsage::new(TLS13_AES_128_GCM_SHA256);
        usage.count_write(100);
        assert_eq!(usage.used, 8);
    }
}
