//! The CA files that apps read: what an app trusted before, followed by the local CA and every identity's CA bundle.
//!
//! The sidecar owns only the certificates that it has marked. It never trusts the others itself.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tokio::sync::watch;

use super::{Certificate, Identities, on_change, pem};
use crate::state;
use crate::telemetry::{Health, Setting};

/// The line before each certificate of the sidecar's. PEM readers skip text between blocks.
const MARK: &str = "# Added by etcd-sidecar, which keeps the next certificate up to date.\n";
/// What is copied from an app's file. That may hold a private key too, and every container can read the copy.
const PUBLIC_LABELS: [&str; 4] = ["CERTIFICATE", "TRUSTED CERTIFICATE", "X509 CERTIFICATE", "X509 CRL"];
/// Many times the largest public CA bundle.
const MAX_SIZE: u64 = 4 * 1024 * 1024;

#[derive(Debug, thiserror::Error)]
#[error(
    "{setting} {path:?} cannot be updated: {source}; name a PEM file that uid {} can read and write",
    nix::unistd::geteuid(),
    setting = Setting::AppCaFile
)]
pub struct BundleError {
    path: PathBuf,
    source: io::Error,
}

#[derive(Clone)]
pub struct AppBundle {
    pub path: PathBuf,
    /// The app's own file, if this bundle is mounted in its place.
    pub original: Option<PathBuf>,
    /// The permissions to create the file with.
    pub mode: u32,
}

impl AppBundle {
    /// Writes the bundle now, and again whenever an identity, the original or the file itself changes.
    pub fn keep(
        self,
        local_ca: &str,
        identity: &watch::Receiver<Identities>,
        health: &Health,
    ) -> Result<(), BundleError> {
        self.write(local_ca, &identity.borrow())?;
        let inputs = {
            let (bundle, identity) = (self.clone(), identity.clone());
            move || {
                let trusted: Vec<_> = trusted(&identity.borrow()).map(|ca| ca.fingerprint).collect();
                Some((trusted, version(&bundle.path), bundle.original.as_deref().and_then(version)))
            }
        };
        let (path, local_ca, identity) = (self.path.clone(), local_ca.to_owned(), identity.clone());
        let write = move |_: &_| {
            let identities = identity.borrow().clone();
            if let Err(error) = self.write(&local_ca, &identities) {
                tracing::error!(%error, "apps keep the CAs that the file has now");
            }
        };
        on_change(health, None, inputs, write).map_err(|source| BundleError { path, source })
    }

    /// Puts the certificates of an app's file into a bundle that the sidecar has written.
    pub fn copy_original(original: &[u8], path: &Path) -> Result<(), BundleError> {
        let copy = |current: &[u8]| [public_blocks(original), split(current).1].concat();
        update(path, copy).map_err(|source| BundleError { path: path.to_owned(), source })
    }

    /// Does not wait if the file is a pipe.
    pub fn read_original(path: &Path) -> io::Result<Vec<u8>> {
        read(&File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?)
    }

    fn write(&self, local_ca: &str, identities: &Identities) -> Result<(), BundleError> {
        let lf = ::pem::EncodeConfig::new().set_line_ending(::pem::LineEnding::LF);
        let encoded =
            trusted(identities).map(|ca| ::pem::encode_config(&::pem::Pem::new("CERTIFICATE", ca.der.to_vec()), lf));
        let added: String = [local_ca.to_owned()].into_iter().chain(encoded).map(|ca| format!("{MARK}{ca}")).collect();
        let original = self.original_certificates();
        let merge =
            |current: &[u8]| [original.clone().unwrap_or_else(|| split(current).0), added.clone().into()].concat();
        let written = match update(&self.path, merge) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => state::replace(&self.path, &merge(&[]), self.mode),
            updated => updated,
        };
        written.map_err(|source| BundleError { path: self.path.clone(), source })
    }

    /// `None` leaves the app's part of the bundle as it is.
    fn original_certificates(&self) -> Option<Vec<u8>> {
        let path = self.original.as_ref()?;
        let original = Self::read_original(path).inspect_err(|error| {
            // An init container may be about to write it.
            if error.kind() != io::ErrorKind::NotFound {
                let fix = "let the sidecar's uid read it, for example with an fsGroup";
                tracing::warn!(?path, %error, fix, "the app's CA file cannot be followed, so the app will not see it change");
            }
        });
        original.ok().as_deref().map(public_blocks)
    }
}

/// Leaves out distrusted CAs: the bundle is written without OpenSSL's trust settings, so the app would trust them.
fn trusted(identities: &Identities) -> impl Iterator<Item = &Certificate> {
    identities.iter().flat_map(|identity| &identity.bundle).filter(|ca| !ca.is_distrusted)
}

/// Differs once the file has been changed or replaced.
fn version(path: &Path) -> Option<(u64, u64, i64, i64)> {
    fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

/// Rewrites the file in place, because a container that has it bind-mounted would never see a replacement.
fn update(path: &Path, change: impl Fn(&[u8]) -> Vec<u8>) -> io::Result<()> {
    let current = AppBundle::read_original(path)?;
    if current.contains(&0) {
        return Err(io::Error::other("it is binary, so certificates cannot be added to it"));
    }
    if change(&current) == current {
        return Ok(());
    }
    let file = File::options().read(true).write(true).open(path)?;
    // The sidecar and `copy-ca` each write their own part.
    file.lock()?;
    let text = change(&read(&file)?);
    file.write_all_at(&text, 0)?;
    file.set_len(text.len() as u64)
}

fn read(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match file.take(MAX_SIZE + 1).read_to_end(&mut bytes)? as u64 {
        ..=MAX_SIZE => Ok(bytes),
        _ => Err(io::Error::other("it is larger than 4 MiB")),
    }
}

/// The app's part of a bundle, and the sidecar's.
fn split(bundle: &[u8]) -> (Vec<u8>, Vec<u8>) {
    if is_unmarked_bundle(bundle) {
        return (Vec::new(), bundle.to_vec());
    }
    let (mut own, mut added, mut is_marked) = (Vec::new(), Vec::new(), false);
    for line in lines(bundle) {
        is_marked |= line.trim_ascii() == MARK.trim().as_bytes();
        if is_marked { &mut added } else { &mut own }.extend(line);
        is_marked &= !line.starts_with(b"-----END ");
    }
    if own.last().is_some_and(|last| *last != b'\n') {
        own.push(b'\n');
    }
    (own, added)
}

/// Release 0.2.0 wrote the whole file, with no marks and with the local CA first.
fn is_unmarked_bundle(bundle: &[u8]) -> bool {
    let first_name = || Certificate::parse(pem::parse(bundle).ok()?.first()?.contents())?.common_name;
    !lines(bundle).any(|line| line.trim_ascii() == MARK.trim().as_bytes())
        && first_name().is_some_and(|name| name.starts_with("etcd-sidecar local CA "))
}

/// Copies the blocks as they are written, so that the app accepts and rejects the same ones as before.
fn public_blocks(file: &[u8]) -> Vec<u8> {
    let (mut copied, mut block) = (Vec::new(), None::<Vec<u8>>);
    for line in lines(file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file)) {
        if let Some(label) = line.trim_ascii().strip_prefix(b"-----BEGIN ").and_then(|rest| rest.strip_suffix(b"-----"))
        {
            block = PUBLIC_LABELS.iter().any(|public| public.as_bytes() == label).then(Vec::new);
        } else if line.contains(&0) || memchr::memmem::find(line, b"PRIVATE KEY").is_some() {
            block = None;
        }
        block.iter_mut().for_each(|block| block.extend(line.strip_suffix(b"\n").unwrap_or(line).iter().chain(b"\n")));
        if line.trim_ascii().starts_with(b"-----END ") {
            copied.extend(block.take().unwrap_or_default());
        }
    }
    copied
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(label: &str) -> String {
        format!("-----BEGIN {label}-----\nAAEC\n-----END {label}-----\n")
    }

    #[test]
    fn what_is_not_marked_is_the_apps_wherever_it_stands() {
        let (ca, marked) = (block("CERTIFICATE"), format!("{MARK}{}", block("CERTIFICATE")));
        let (own, added) = split(format!("# first\n{ca}{marked}{marked}{}", ca.trim_end()).as_bytes());
        assert_eq!((own, added), (format!("# first\n{ca}{ca}").into(), marked.repeat(2).into()));
    }

    #[test]
    fn no_key_is_copied_even_after_a_certificate_that_is_cut_off() {
        let (trusted, key) = (block("TRUSTED CERTIFICATE").replace('\n', "\r\n"), block("EC PRIVATE KEY"));
        let cut = "-----BEGIN CERTIFICATE-----\nAA";
        let file = format!("\u{feff}{trusted}password\n{key}{cut}\n{key}{cut}{key}{}", block("X509 CRL").trim_end());
        assert_eq!(String::from_utf8(public_blocks(file.as_bytes())).unwrap(), trusted + &block("X509 CRL"));
    }
}
