//! Parses the command line and the environment, and runs the chosen command.

mod run;
mod short_help;
mod supervisor;

use std::error::Error;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser};

use crate::config::{InitSettings, RunSettings, UncapturedProxy, variable_name};
use crate::kubernetes::inject::InjectSettings;
use crate::kubernetes::webhook::WebhookSettings;
use crate::kubernetes::{cni, inject, webhook};
use crate::tools::check::CheckSettings;
use crate::tools::doctor::DoctorSettings;
use crate::tools::grants::{GrantsSettings, PolicyCommand};
use crate::tools::tap::TapSettings;
use crate::tools::{check, doctor, grants, tap};
use crate::{admin, capture, pki, tls};

/// A usage error, as distinct from a failure at work.
const USAGE: u8 = 2;

/// Captures a pod's etcd traffic, originates mTLS and times every call per member
#[derive(Parser)]
#[command(name = "etcd-sidecar", version, max_term_width = 110)]
#[allow(clippy::large_enum_variant, reason = "there is one, once")]
enum Command {
    /// Install the firewall rules that hand etcd traffic to the sidecar (needs CAP_NET_ADMIN)
    Init(InitSettings),
    /// Run the sidecar (needs no privilege)
    Run(RunSettings),
    /// Add the sidecar to Kubernetes manifests
    Inject(InjectSettings),
    /// Add the sidecar to pods at admission
    Webhook(WebhookSettings),
    /// Say what is wrong and how to fix it; only reads from etcd
    Doctor(DoctorSettings),
    /// Print the app's calls as they end, with their keys
    Tap(TapSettings),
    /// Show a live table of the app's calls, watches and leases
    Top(TapSettings),
    /// Make a policy from an access log
    Grants(GrantsSettings),
    /// Work with a policy file
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Check the webhook, the CNI plugin and every pod of a cluster; needs kubectl
    Check(CheckSettings),
    /// Keep this binary on a node as a chained CNI plugin
    CniInstall(cni::InstallSettings),
    /// Print completions for a shell
    Completion { shell: clap_complete::Shell },
    /// Copy the certificates of an app's CA file into the bundle that takes its place; run by injection
    #[command(hide = true)]
    CopyCa { original: PathBuf, bundle: PathBuf },
    /// Exit with 0 if the admin port answers this path with success; run by the kubelet
    #[command(hide = true)]
    Probe { port: u16, path: String },
    /// Write the manual's pages to a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
}

/// Runs the command in this process's arguments.
pub fn main() -> ExitCode {
    if cni::is_called() {
        return cni::plugin();
    }
    let command = match parse() {
        Ok(command) => command,
        Err(problem) => return fail(&problem.to_string(), USAGE),
    };
    let done = match command {
        Command::Init(settings) => init(settings),
        Command::Run(settings) => run::run(settings),
        Command::Inject(settings) => inject::run(&settings).map(|()| ExitCode::SUCCESS),
        Command::Webhook(settings) => webhook::run(settings).map(|()| ExitCode::SUCCESS),
        Command::Doctor(mut settings) => {
            warn(&settings.shared.capture.add_recorded_app_proxies());
            doctor::run(settings)
        }
        Command::Tap(settings) => tap::tap(&settings).map(|()| ExitCode::SUCCESS),
        Command::Grants(settings) => grants::grants(&settings).map(|()| ExitCode::SUCCESS),
        Command::Policy(command) => grants::policy(&command),
        Command::Check(settings) => check::run(&settings),
        Command::CniInstall(settings) => cni::install(&settings).map(|()| ExitCode::SUCCESS),
        Command::CopyCa { original, bundle } => pki::copy_ca(&original, &bundle).map(|()| ExitCode::SUCCESS),
        Command::Probe { port, path } => admin::probe(port, &path).map(|()| ExitCode::SUCCESS),
        Command::Completion { shell } => completion(shell),
        Command::Man { folder } => {
            clap_mangen::generate_to(parser(), folder).map(|()| ExitCode::SUCCESS).map_err(Into::into)
        }
        Command::Top(settings) => tap::top(&settings).map(|()| ExitCode::SUCCESS),
    };
    done.unwrap_or_else(|error| fail(&error.to_string(), 1))
}

fn init(mut settings: InitSettings) -> Result<ExitCode, Box<dyn Error>> {
    warn(&settings.capture.add_app_proxies());
    let report = if settings.dry_run {
        capture::dry_run(&settings)?
    } else if settings.remove {
        capture::stop_watching()?;
        capture::remove(settings.backend)?
    } else if settings.watch {
        tls::load_kernel_tls();
        capture::watch(&settings)?;
        return Ok(ExitCode::SUCCESS);
    } else {
        tls::load_kernel_tls();
        let report = capture::install(&settings)?;
        settings.capture.record_proxies()?;
        report
    };
    // A closed standard output must not fail the command: the rules are already in place.
    _ = writeln!(std::io::stdout(), "{report}");
    Ok(ExitCode::SUCCESS)
}

fn completion(shell: clap_complete::Shell) -> Result<ExitCode, Box<dyn Error>> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut parser(), "etcd-sidecar", &mut script);
    // For bash, the generator spells the name's hyphen in two ways, and then no subcommand matches.
    let script = String::from_utf8(script)?.replace("etcd__subcmd__sidecar", "etcd__sidecar");
    std::io::stdout().write_all(script.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn parser() -> clap::Command {
    let parser = Command::command().mut_subcommands(|command| command.mut_args(with_variable));
    // clap cannot hide a flag's variable and default from the short help alone.
    if std::env::args_os().any(|argument| argument == "-h") {
        return parser.mut_subcommand("run", short_help::shorten);
    }
    parser
}

fn parse() -> Result<Command, Box<dyn Error>> {
    let parsed = parser().try_get_matches().and_then(|matches| Ok((Command::from_arg_matches(&matches)?, matches)));
    let (command, matches) = parsed.map_err(|error| match error.kind() {
        clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => error.exit(),
        _ if error.use_stderr() => one_line(&error.to_string()),
        _ => error.exit(),
    })?;
    match &command {
        Command::Init(settings) => settings.check()?,
        Command::Run(settings) => settings.check()?,
        Command::Doctor(settings) => settings.check()?,
        Command::Inject(settings) => settings.sidecar.check()?,
        Command::Webhook(settings) => settings.check()?,
        _ => {}
    }
    if let Command::Doctor(DoctorSettings { pod, .. })
    | Command::Tap(TapSettings { pod, .. })
    | Command::Top(TapSettings { pod, .. }) = &command
        && let Some((name, matches)) = matches.subcommand()
        && let Some(flags) = Command::command().find_subcommand(name)
    {
        pod.hand_over(flags, matches)?;
    }
    Ok(command)
}

/// Makes `--some-flag` readable from `ETCD_SIDECAR_SOME_FLAG`.
fn with_variable(mut flag: Arg) -> Arg {
    let Some(long) = flag.get_long() else { return flag };
    let variable = variable_name(long);
    // Templates set a variable to nothing when they mean to leave it out.
    if std::env::var_os(&variable).is_some_and(|value| value.is_empty()) {
        return flag;
    }
    if matches!(flag.get_action(), ArgAction::SetTrue) {
        flag = flag.value_parser(BoolishValueParser::new());
    }
    flag.env(variable).hide_env_values(true)
}

/// Shortens clap's error to one line, without the usage text and without a URL's credentials.
fn one_line(complaint: &str) -> String {
    let paragraphs =
        complaint.split("\n\n").filter(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
    let mut line =
        paragraphs.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).collect::<Vec<_>>().join("; ");
    if let (Some(start), Some(end)) = (line.find('\''), line.rfind('@'))
        && start < end
    {
        line.replace_range(start + 1..end, "…");
    }
    line.trim_start_matches("error: ").to_owned()
}

fn warn(uncaptured: &[UncapturedProxy]) {
    uncaptured.iter().for_each(|proxy| _ = writeln!(std::io::stderr(), "etcd-sidecar: warning: {proxy}"));
}

fn fail(problem: &str, status: u8) -> ExitCode {
    _ = writeln!(std::io::stderr(), "etcd-sidecar: {problem}");
    ExitCode::from(status)
}
