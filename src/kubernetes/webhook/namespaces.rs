//! `--namespaces`: settings that apply to one namespace's pods, over those for all.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::kubernetes::inject::{CaptureBy, NoPolicyToLock, SidecarSettings, default_of, image, locked_name};

#[derive(Clone, Debug, Default)]
pub struct Namespaces(BTreeMap<String, Changes>);

/// The settings of each namespace's pods.
pub struct SettingsByNamespace {
    common: SidecarSettings,
    own: BTreeMap<String, SidecarSettings>,
}

#[derive(Debug, thiserror::Error)]
pub enum NamespacesError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Common(#[from] NoPolicyToLock),
    #[error("namespace {name:?}: {problem}")]
    In { name: String, problem: String },
}

/// One of the chart's `sidecar.namespaces`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Written {
    defaults: BTreeMap<String, Value>,
    locked: Vec<String>,
    image: Option<String>,
    capture_by: Option<CaptureBy>,
}

#[derive(Clone, Debug, Default)]
struct Changes {
    defaults: Vec<(String, String)>,
    locked: Vec<String>,
    image: Option<String>,
    capture_by: Option<CaptureBy>,
}

impl Namespaces {
    pub fn parse(json: &str) -> Result<Self, NamespacesError> {
        let mut namespaces = BTreeMap::new();
        for (name, written) in serde_json::from_str::<BTreeMap<String, Written>>(json)? {
            match Changes::read(written) {
                Ok(changes) => namespaces.insert(name, changes),
                Err(problem) => return Err(NamespacesError::In { name, problem }),
            };
        }
        Ok(Self(namespaces))
    }

    pub fn over(&self, common: &SidecarSettings) -> Result<SettingsByNamespace, NamespacesError> {
        common.check()?;
        let mut own = BTreeMap::new();
        for (name, changes) in &self.0 {
            let settings = changes.over(common);
            if let Err(problem) = settings.check() {
                return Err(NamespacesError::In { name: name.clone(), problem: problem.to_string() });
            }
            own.insert(name.clone(), settings);
        }
        Ok(SettingsByNamespace { common: common.clone(), own })
    }
}

impl SettingsByNamespace {
    pub fn of(&self, namespace: &str) -> &SidecarSettings {
        self.own.get(namespace).unwrap_or(&self.common)
    }
}

impl Changes {
    fn read(written: Written) -> Result<Self, String> {
        let mut changes = Self { capture_by: written.capture_by, ..Self::default() };
        for (name, value) in written.defaults {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let default = default_of(&format!("{name}={text}"));
            changes.defaults.push(default.map_err(|problem| format!("default {name:?}: {problem}"))?);
        }
        for name in written.locked {
            changes.locked.push(locked_name(&name).map_err(|problem| format!("lock {name:?}: {problem}"))?);
        }
        if let Some(text) = written.image {
            changes.image = Some(image(&text).map_err(|problem| problem.to_string())?);
        }
        Ok(changes)
    }

    fn over(&self, common: &SidecarSettings) -> SidecarSettings {
        let mut settings = common.clone();
        settings.add_defaults(&self.defaults);
        // Locks only add up, so that locking one more setting in a namespace cannot unlock its policy.
        settings.locked.extend_from_slice(&self.locked);
        settings.image = self.image.clone().unwrap_or(settings.image);
        settings.capture_by = self.capture_by.unwrap_or(settings.capture_by);
        settings
    }
}
