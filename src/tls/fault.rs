//! What can break a connection, with or without TLS.

use std::fmt::Debug;
use std::io;

use heck::ToSnakeCase;
use rustls::Error;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{}", in_words(.0))]
    Tls(Error),
    #[error("the kernel refused the new key")]
    KeyUpdateUnsupported,
    #[error("no more records may be sent with this key")]
    KeyUsageLimit,
}

/// Words for an error, since rustls prints most of its errors as Rust values.
fn in_words(error: &Error) -> String {
    match error {
        Error::AlertReceived(alert) => format!("it sent the alert \"{}\"", words(alert)),
        Error::InvalidMessage(problem) => format!("it sent something that is not TLS: {}", words(problem)),
        Error::InvalidCertificate(problem) => format!("its certificate is unusable: {}", words(problem)),
        Error::PeerIncompatible(problem) => words(problem),
        Error::PeerMisbehaved(problem) => format!("it broke the rules of TLS: {}", words(problem)),
        Error::InappropriateMessage { .. } | Error::InappropriateHandshakeMessage { .. } => {
            "it sent a TLS message out of turn".to_owned()
        }
        Error::DecryptError => "one of its records cannot be decrypted".to_owned(),
        Error::General(problem) => problem.clone(),
        other => words(other),
    }
}

/// A variant's name, without its fields.
fn words(variant: &impl Debug) -> String {
    let text = format!("{variant:?}");
    text.split(['(', ' ']).next().unwrap_or_default().to_snake_case().replace('_', " ")
}

impl Fault {
    /// If an ICMP error came earlier, the kernel reports a timeout as that error.
    pub fn is_timeout(&self) -> bool {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        matches!(self, Self::Io(error) if matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable))
    }
}

#[cfg(test)]
mod tests {
    use rustls::{AlertDescription, CertificateError, InvalidMessage};

    use super::*;

    #[test]
    fn no_rust_value_is_shown() {
        for (error, words) in [
            (Error::AlertReceived(AlertDescription::UnknownCA), "it sent the alert \"unknown ca\""),
            (InvalidMessage::MissingData("u8").into(), "it sent something that is not TLS: missing data"),
            (CertificateError::BadEncoding.into(), "its certificate is unusable: bad encoding"),
        ] {
            assert_eq!(Fault::Tls(error).to_string(), words);
        }
    }
}
