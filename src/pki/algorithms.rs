//! The signatures and keys that a chain may have. Whatever is not listed is refused.

use x509_parser::public_key::PublicKey;
use x509_parser::signature_algorithm::SignatureAlgorithm;
use x509_parser::x509::{AlgorithmIdentifier, SubjectPublicKeyInfo};

const MIN_RSA_BITS: usize = 2048;
const ED25519: &str = "1.3.101.112";
/// PKCS #1 and ECDSA, each with SHA-256, SHA-384 and SHA-512.
const SIGNATURES: [&str; 6] = [
    "1.2.840.113549.1.1.11",
    "1.2.840.113549.1.1.12",
    "1.2.840.113549.1.1.13",
    "1.2.840.10045.4.3.2",
    "1.2.840.10045.4.3.3",
    "1.2.840.10045.4.3.4",
];
const SHA2: [&str; 3] = ["2.16.840.1.101.3.4.2.1", "2.16.840.1.101.3.4.2.2", "2.16.840.1.101.3.4.2.3"];
/// P-256, P-384 and P-521.
const CURVES: [&str; 3] = ["1.2.840.10045.3.1.7", "1.3.132.0.34", "1.3.132.0.35"];

/// The algorithm's name, if it is weak or unknown.
pub fn unsupported_signature(algorithm: &AlgorithmIdentifier<'_>) -> Option<&'static str> {
    if let Ok(SignatureAlgorithm::RSASSA_PSS(parameters)) = SignatureAlgorithm::try_from(algorithm) {
        let hash = SHA2.iter().position(|sha2| *sha2 == parameters.hash_algorithm_oid().to_id_string());
        let is_supported = hash.is_some_and(|hash| parameters.salt_length() == [32, 48, 64][hash]);
        return (!is_supported).then_some("an RSA-PSS that is not SHA-2 with a salt of the hash's length");
    }
    match algorithm.algorithm.to_id_string().as_str() {
        oid if oid == ED25519 || SIGNATURES.contains(&oid) => None,
        "1.2.840.113549.1.1.5" | "1.2.840.10045.4.1" => Some("SHA-1"),
        "1.2.840.113549.1.1.4" => Some("MD5"),
        _ => Some("an algorithm other than RSA or ECDSA with SHA-256 or stronger, or Ed25519"),
    }
}

/// A description of the key, if it is weak or unknown.
pub fn unsupported_key(key: &SubjectPublicKeyInfo<'_>) -> Option<String> {
    let curve =
        key.algorithm.parameters.as_ref().and_then(|curve| curve.as_oid().ok()).map(|curve| curve.to_id_string());
    match key.parsed() {
        Ok(PublicKey::RSA(key)) => {
            let bits = key.modulus.iter().skip_while(|byte| **byte == 0).count() * 8;
            (bits < MIN_RSA_BITS).then(|| format!("an RSA-{bits} key, which is too weak"))
        }
        Ok(PublicKey::EC(_)) if curve.is_some_and(|curve| CURVES.contains(&curve.as_str())) => None,
        _ if key.algorithm.algorithm.to_id_string() == ED25519 => None,
        _ => Some("a key that is not RSA, P-256, P-384, P-521 or Ed25519".to_owned()),
    }
}
