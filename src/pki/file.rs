//! One identity file: its bytes, and the certificates or the key in them.

use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use ::pem::Pem;
use rustls::pki_types::PrivateKeyDer;

use super::{Certificate, pem};
use crate::telemetry::{Phrase, phrase};

/// Several times the largest public CA bundle.
const MAX_FILE: u64 = 1024 * 1024;

const MISSING: &str = "there is no such file";
pub(super) const MOUNT_IT: Phrase = phrase!([
    "mount the Secret there, or correct ",
    { host: "the path", pod: "the annotations etcd-sidecar/secret-cacert, secret-cert and secret-key" },
]);

/// Why a file cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{flag} {path:?}: {cause}; {fix}")]
pub struct IdentityError {
    pub flag: &'static str,
    pub path: PathBuf,
    pub cause: String,
    pub fix: Phrase,
}

impl IdentityError {
    pub fn is_missing(&self) -> bool {
        self.cause == MISSING
    }
}

/// Not `Debug`, since it may hold a key.
#[derive(Clone, PartialEq, Eq)]
pub struct IdentityFile {
    flag: &'static str,
    path: PathBuf,
    bytes: Vec<u8>,
}

impl IdentityFile {
    /// `flag` is the option that named the file.
    pub fn read(flag: &'static str, path: &Path) -> Result<Self, IdentityError> {
        let mut file = Self { flag, path: path.to_owned(), bytes: Vec::new() };
        // Non-blocking, so that a named pipe with no writer cannot hang the sidecar.
        let opened = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        match opened.and_then(|opened| opened.take(MAX_FILE + 1).read_to_end(&mut file.bytes)) {
            Ok(length) if length as u64 <= MAX_FILE => Ok(file),
            Ok(_) => Err(file.error("the file is larger than 1 MiB", "name a PEM file")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(file.error(MISSING, MOUNT_IT)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(file.error(
                format!("uid {} may not read it", nix::unistd::geteuid()),
                "let that user read the file and enter its directory",
            )),
            Err(error) => Err(file.error(error, "name a regular file that can be read")),
        }
    }

    /// Fails if the file holds no certificate.
    pub fn certificates(&self) -> Result<Vec<Certificate>, IdentityError> {
        let blocks = self.blocks()?;
        let mut certificates = Vec::new();
        for block in blocks.iter().filter(|block| block.tag().ends_with("CERTIFICATE")) {
            let Some(certificate) = Certificate::parse(block.contents()) else {
                let cause = format!("certificate {} is not valid X.509", certificates.len() + 1);
                return Err(self.error(cause, "copy the file again, whole"));
            };
            certificates.push(certificate);
        }
        match certificates.as_slice() {
            [_, ..] => Ok(certificates),
            [] if blocks.iter().any(is_key) => {
                Err(self.error("it holds a private key and no certificate", "check whether the arguments are swapped"))
            }
            [] => Err(self.holds_only(&blocks, "name the file with the signed CERTIFICATE")),
        }
    }

    pub fn private_key(&self) -> Result<PrivateKeyDer<'static>, IdentityError> {
        let blocks = self.blocks()?;
        let Some(block) = blocks.iter().find(|block| is_key(block)) else {
            return Err(self.holds_only(
                &blocks,
                "name the file with the PRIVATE KEY, and check whether the arguments are swapped",
            ));
        };
        if block.headers().get("DEK-Info").is_some() || block.tag() == "ENCRYPTED PRIVATE KEY" {
            return Err(self.error("the key is encrypted", "decrypt it with `openssl pkey -in FILE -out NEW`"));
        }
        // Like Go, detect the format from the bytes: some tools write the wrong PEM label.
        PrivateKeyDer::try_from(block.contents().to_vec())
            .map_err(|_| self.error("the key is not PKCS#8, PKCS#1 or SEC1", "convert it with `openssl pkey`"))
    }

    pub fn error(&self, cause: impl ToString, fix: impl Into<Phrase>) -> IdentityError {
        IdentityError { flag: self.flag, path: self.path.clone(), cause: cause.to_string(), fix: fix.into() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn blocks(&self) -> Result<Vec<Pem>, IdentityError> {
        pem::parse(&self.bytes).map_err(|error| self.error(&error, error.fix()))
    }

    fn holds_only(&self, blocks: &[Pem], fix: &'static str) -> IdentityError {
        let label: String = blocks.iter().take(1).flat_map(|block| block.tag().chars()).take(40).collect();
        self.error(format!("it holds a {label:?} instead"), fix)
    }
}

fn is_key(block: &Pem) -> bool {
    block.tag().ends_with("PRIVATE KEY")
}
