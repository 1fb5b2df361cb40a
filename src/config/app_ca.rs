//! The further CA bundles that a pod's containers are given, each in place of a file of their own.

use std::path::PathBuf;

use crate::net::BadValue;

#[derive(Clone, Debug, clap::Args)]
pub struct AppCaSettings {
    /// More bundles to write beside --app-ca-file, each with the certificates of an app's FILE; set by injection
    #[arg(long, value_name = "NAME[:FILE],…", value_delimiter = ',', value_parser = ContainerBundle::parse)]
    pub app_ca_bundles: Vec<ContainerBundle>,

    /// Copy this binary beside --app-ca-file, for init containers that fill those bundles; set by injection
    #[arg(long)]
    pub app_ca_copier: bool,
}

#[derive(Clone, Debug)]
pub struct ContainerBundle {
    pub name: String,
    /// The app's own file, if the sidecar can see it.
    pub original: Option<PathBuf>,
}

impl ContainerBundle {
    fn parse(text: &str) -> Result<Self, BadValue> {
        let (name, original) = text.split_once(':').map_or((text, None), |(name, file)| (name, Some(file.into())));
        let is_valid = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        is_valid
            .then(|| Self { name: name.to_owned(), original })
            .ok_or(BadValue::Expected("NAME or NAME:FILE, with a NAME of letters, digits and `-`"))
    }
}
