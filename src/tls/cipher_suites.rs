//! The cipher suites for members and for apps: rustls's defaults, with the changes below.

use std::sync::LazyLock;

use rustls::crypto::{CipherSuiteCommon, aws_lc_rs};
use rustls::{SupportedCipherSuite, Tls12CipherSuite};

pub static CIPHER_SUITES: LazyLock<Vec<SupportedCipherSuite>> = LazyLock::new(|| {
    let suites = aws_lc_rs::DEFAULT_CIPHER_SUITES.iter().copied().map(without_record_limit);
    #[cfg(target_arch = "x86_64")]
    let suites = suites.map(with_fastest_aes);
    suites.collect()
});

/// rustls counts every record as a full one, and so would end a TLS 1.2 connection after four hours of 1,000 small
/// calls a second. [`super::key_usage::KeyUsage`] keeps the real limit.
fn without_record_limit(suite: SupportedCipherSuite) -> SupportedCipherSuite {
    let SupportedCipherSuite::Tls12(suite) = suite else { return suite };
    let common = CipherSuiteCommon { confidentiality_limit: u64::MAX, ..suite.common };
    SupportedCipherSuite::Tls12(Box::leak(Box::new(Tls12CipherSuite { common, ..*suite })))
}

/// AWS-LC uses vector AES instructions only together with AVX-512. On processors that have just the former, such as
/// AMD's Zen 3, ring's AES-GCM takes about half the time. So it encrypts TLS 1.3 records there.
#[cfg(target_arch = "x86_64")]
fn with_fastest_aes(suite: SupportedCipherSuite) -> SupportedCipherSuite {
    use rustls::Tls13CipherSuite;
    use rustls::crypto::ring::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384};

    let ring_is_faster = is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f");
    let rings =
        [TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384].into_iter().find(|rings| rings.suite() == suite.suite());
    match (suite.tls13(), rings.and_then(|rings| rings.tls13())) {
        (Some(own), Some(rings)) if ring_is_faster => {
            let common = CipherSuiteCommon { ..own.common };
            SupportedCipherSuite::Tls13(Box::leak(Box::new(Tls13CipherSuite {
                common,
                aead_alg: rings.aead_alg,
                ..*own
            })))
        }
        _ => suite,
    }
}
