//! The cipher suites for members and for apps: rustls's defaults, with the changes below.

use std::sync::LazyLock;

use rustls::crypto::{CipherSuiteCommon, aws_lc_rs};
use rustls::{SupportedCipherSuite, Tls12CipherSuite};

pub static CIPHER_SUITES: LazyLock<Vec<SupportedCipherSuite>> =
    LazyLock::new(|| aws_lc_rs::DEFAULT_CIPHER_SUITES.iter().copied().map(without_record_limit).collect());

/// rustls counts every record as a full one, and so would end a TLS 1.2 connection after four hours of 1,000 small
/// calls a second. [`super::key_usage::KeyUsage`] keeps the real limit.
fn without_record_limit(suite: SupportedCipherSuite) -> SupportedCipherSuite {
    let SupportedCipherSuite::Tls12(suite) = suite else { return suite };
    let common = CipherSuiteCommon { confidentiality_limit: u64::MAX, ..suite.common };
    SupportedCipherSuite::Tls12(Box::leak(Box::new(Tls12CipherSuite { common, ..*suite })))
}
