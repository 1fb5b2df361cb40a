//! What can break a connection, with or without TLS.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Tls(rustls::Error),
    #[error("the kernel refused the new key")]
    KeyUpdateUnsupported,
    #[error("no more records may be sent with this key")]
    KeyUsageLimit,
}
