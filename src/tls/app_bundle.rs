//! Writes `--app-ca-file`: the local CA, followed by every identity's CA bundle.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use tokio::sync::watch;

use super::Identities;
use crate::state;

#[derive(Clone)]
pub struct AppBundle {
    pub path: PathBuf,
    pub local_ca: String,
}

impl AppBundle {
    pub fn write(&self, identities: &Identities) -> Result<(), String> {
        let lf = ::pem::EncodeConfig::new().set_line_ending(::pem::LineEnding::LF);
        let mut text = self.local_ca.clone();
        text.extend(
            (identities.iter().flat_map(|identity| &identity.bundle))
                .map(|ca| ::pem::encode_config(&::pem::Pem::new("CERTIFICATE", ca.der.to_vec()), lf)),
        );
        self.put(text.as_bytes()).map_err(|error| {
            format!(
                "--app-ca-file {:?} cannot be written: {error}; name a file that uid {} can write",
                self.path,
                nix::unistd::geteuid()
            )
        })
    }

    /// Writes it again whenever the identity changes.
    pub async fn follow(self, mut identity: watch::Receiver<Identities>) {
        while identity.changed().await.is_ok() {
            let (bundle, identity) = (self.clone(), identity.borrow_and_update().clone());
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || bundle.write(&identity)).await {
                tracing::error!(error, "apps keep the last --cacert");
            }
        }
    }

    /// In place, since a container that has the file mounted would never see one that replaced it.
    fn put(&self, text: &[u8]) -> io::Result<()> {
        match fs::read(&self.path) {
            Ok(current) if current == text => Ok(()),
            Ok(_) => {
                let file = File::options().write(true).open(&self.path)?;
                file.write_all_at(text, 0)?;
                file.set_len(text.len() as u64)
            }
            Err(_) => state::replace(&self.path, text, 0o644),
        }
    }
}
