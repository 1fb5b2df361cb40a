//! The flags of `tap` and `top`.

use std::path::PathBuf;
use std::time::Duration;

use crate::admin::tap::Request;
use crate::config::{Output, timeout};
use crate::telemetry::activity::{CallRecord, Filter};
use crate::tools::kubectl::PodSettings;

#[derive(Clone, Debug, clap::Args)]
pub struct TapSettings {
    /// The running sidecar's --state-dir
    #[arg(long, value_name = "DIR", default_value = "/var/lib/etcd-sidecar")]
    pub state_dir: PathBuf,

    /// Only these methods, such as Range or Txn
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    pub method: Vec<String>,

    /// Only these members
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    pub member: Vec<String>,

    /// Only calls and watches that may touch a key that starts with this
    #[arg(long, value_name = "KEY")]
    pub prefix: Option<String>,

    /// Only calls that failed
    #[arg(long)]
    pub errors: bool,

    /// Text, or JSON: a line for each call from tap, and one summary from top
    #[arg(long, value_enum, default_value_t = Output::Text)]
    pub output: Output,

    /// Stop after this long [default: never, or 5s for top's summary]
    #[arg(long, value_name = "TIME", value_parser = timeout)]
    pub duration: Option<Duration>,

    #[command(flatten)]
    pub pod: PodSettings,
}

impl TapSettings {
    pub(super) fn wants_call(&self, call: &CallRecord) -> bool {
        let has_method =
            self.method.is_empty() || self.method.iter().any(|method| method.eq_ignore_ascii_case(&call.method));
        has_method && (!self.errors || call.error.is_some())
    }

    pub(super) fn request(&self, wants_open: bool) -> Request {
        Request { wants_open, filter: Filter { prefix: self.prefix.clone(), members: self.member.clone() } }
    }
}
