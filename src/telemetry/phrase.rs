//! The sidecar's own words, with the settings in them kept as values until they are shown.

use std::fmt;

use super::{Place, Setting};

/// It displays as it should read where this process runs. Write one with [`phrase!`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phrase {
    /// These name no flag of the sidecar's.
    Words(&'static str),
    Setting(Setting),
    Parts(&'static [Phrase]),
    /// For advice that differs by more than a setting's name.
    ByPlace {
        host: &'static Phrase,
        pod: &'static Phrase,
    },
}

/// Makes a [`Phrase`] of any of these:
///
/// - `"words"`
/// - `Listen`, a variant of [`Setting`]
/// - `["use ", Listen]`, one after the other
/// - `{ host: "this", pod: "that" }`
/// - `(ANOTHER_PHRASE)`
macro_rules! phrase {
    ($words:literal) => { $crate::telemetry::Phrase::Words($words) };
    ($setting:ident) => { $crate::telemetry::Phrase::Setting($crate::telemetry::Setting::$setting) };
    ([$($part:tt),+ $(,)?]) => { $crate::telemetry::Phrase::Parts(&[$($crate::telemetry::phrase!($part)),+]) };
    ({ host: $host:tt, pod: $pod:tt $(,)? }) => {
        $crate::telemetry::Phrase::ByPlace {
            host: &$crate::telemetry::phrase!($host),
            pod: &$crate::telemetry::phrase!($pod),
        }
    };
    (($other:expr)) => { $other };
}
pub(crate) use phrase;

impl Phrase {
    pub fn text_in(self, place: Place) -> String {
        match self {
            Self::Words(words) => words.to_owned(),
            Self::Setting(setting) => setting.name_in(place).to_owned(),
            Self::Parts(parts) => parts.iter().map(|part| part.text_in(place)).collect(),
            Self::ByPlace { host, pod } => match place {
                Place::Host => host.text_in(place),
                Place::Pod => pod.text_in(place),
            },
        }
    }
}

impl From<&'static str> for Phrase {
    fn from(words: &'static str) -> Self {
        Self::Words(words)
    }
}

impl fmt::Display for Phrase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text_in(Place::here()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::Problem;
    use crate::telemetry::setting::real_flags;

    #[test]
    fn a_setting_is_a_flag_on_a_host_and_an_annotation_in_a_pod() {
        let fix = phrase!(["use ", TranslateJson, " or ", Listen, { host: " for run", pod: "" }]);
        assert_eq!(fix.text_in(Place::Host), "use --translate json or --listen for run");
        assert_eq!(
            fix.text_in(Place::Pod),
            "use the annotation etcd-sidecar/translate: \"json\" or the annotation etcd-sidecar/listen"
        );
    }

    #[test]
    fn no_cause_or_fix_names_a_flag_of_the_sidecars_in_a_pod() {
        let flags = real_flags();
        for cause in Problem::all().map(Problem::cause) {
            let text = format!("{} {}", cause.cause.text_in(Place::Pod), cause.fix.text_in(Place::Pod));
            for (start, _) in text.match_indices("--") {
                let name = text[start + 2..].split(|symbol: char| !symbol.is_alphanumeric() && symbol != '-').next();
                let is_the_sidecars = flags.iter().any(|flag| flag.get_long() == name);
                // `doctor` takes flags in a pod too.
                assert!(!is_the_sidecars || text[..start].ends_with("doctor "), "name it by a Setting: {text}");
            }
        }
    }
}
