//! `doctor`'s flags.

use std::net::SocketAddr;

use clap::parser::ValueSource;
use clap::{ArgMatches, Command};

use crate::config::{Conflict, Output, Published, RunSettings, SharedSettings};
use crate::tools::kubectl::PodSettings;

#[derive(Clone, Debug, clap::Args)]
pub struct DoctorSettings {
    // First, because the other fields take their flags out of the matches.
    #[command(flatten)]
    given: Given,

    /// Text, or every check as JSON
    #[arg(long, value_enum, default_value_t = Output::Text)]
    pub output: Output,

    /// Also show the checks that found nothing wrong
    #[arg(long, short)]
    pub verbose: bool,

    /// Fail unless an app's call has been answered through the sidecar
    #[arg(long)]
    pub require_calls: bool,

    /// The running sidecar's admin port, which tells doctor every setting that it is not given
    #[arg(long, value_name = "ADDR", default_value = "15380", value_parser = RunSettings::bind_address)]
    pub admin: SocketAddr,

    /// Expect no capture rules, even in a pod
    #[arg(long)]
    pub no_capture: bool,

    #[command(flatten)]
    pub shared: SharedSettings,

    #[command(flatten)]
    pub pod: PodSettings,
}

/// The names of the fields that a flag or a variable has set, even if to the default value.
#[derive(Clone, Debug)]
struct Given(Vec<String>);

impl DoctorSettings {
    /// Refuses flags that contradict each other.
    pub fn check(&self) -> Result<(), Conflict> {
        self.shared.cluster.check().and(self.shared.capture.check())
    }

    pub(super) fn was_given(&self, field: &str) -> bool {
        self.given.0.iter().any(|name| name == field)
    }

    pub(super) fn filled_from(&self, sidecar: &Published) -> SharedSettings {
        self.shared.filled_from(sidecar, &self.given.0)
    }
}

impl clap::FromArgMatches for Given {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let set = matches.ids().filter(|id| matches.value_source(id.as_str()) != Some(ValueSource::DefaultValue));
        Ok(Self(set.map(|id| id.to_string()).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

impl clap::Args for Given {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
