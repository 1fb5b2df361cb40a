//! Reaches a cluster through kubectl, so that every kind of kubeconfig works as it does there.

use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use clap::ArgMatches;
use clap::parser::ValueSource;

use crate::kubernetes::inject::{SIDECAR, secret_name};

#[derive(Clone, Debug, clap::Args)]
pub struct KubectlSettings {
    /// The kubeconfig file [default: the one that kubectl uses]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

/// Lets a command run in a pod's sidecar, from a workstation.
#[derive(Clone, Debug, clap::Args)]
pub struct PodSettings {
    /// Run in this pod's sidecar, through kubectl [default: here]
    #[arg(value_name = "POD", value_parser = pod_name)]
    pod: Option<String>,

    /// The pod's namespace [default: the context's]
    #[arg(long, short, value_name = "NAME", value_parser = secret_name, requires = "pod")]
    namespace: Option<String>,

    #[command(flatten)]
    kubectl: KubectlSettings,
}

#[derive(Debug, thiserror::Error)]
#[error("this needs kubectl, which cannot be run: {0}")]
pub struct NoKubectl(pub io::Error);

impl KubectlSettings {
    pub fn command(&self) -> Command {
        let mut command = Command::new("kubectl");
        command.args(self.kubeconfig.iter().flat_map(|file| ["--kubeconfig".as_ref(), file.as_os_str()]));
        command.args(self.context.iter().map(|context| format!("--context={context}")));
        command
    }
}

impl PodSettings {
    /// If a pod is named, this process becomes a `kubectl exec` of the same command with its other flags.
    pub fn hand_over(&self, command: &clap::Command, matches: &ArgMatches) -> Result<(), NoKubectl> {
        let Some(pod) = &self.pod else { return Ok(()) };
        let mut kubectl = self.kubectl.command();
        kubectl.args(self.namespace.iter().map(|namespace| format!("--namespace={namespace}")));
        kubectl.args(["exec", pod, "--container", SIDECAR]);
        // With a terminal, `top` can draw, and Ctrl-C reaches the command in the pod.
        if io::stdin().is_terminal() && io::stdout().is_terminal() {
            kubectl.args(["--stdin", "--tty"]);
        }
        kubectl.args(["--", "etcd-sidecar", command.get_name()]);
        for flag in command.get_arguments() {
            let id = flag.get_id().as_str();
            let is_for_pod = !["namespace", "kubeconfig", "context"].contains(&id);
            let (Some(name), true) =
                (flag.get_long(), is_for_pod && matches.value_source(id) == Some(ValueSource::CommandLine))
            else {
                continue;
            };
            for value in matches.get_raw(id).into_iter().flatten() {
                match flag.get_action().takes_values() {
                    true => kubectl.arg([format!("--{name}=").as_ref(), value].join("".as_ref() as &std::ffi::OsStr)),
                    false => kubectl.arg(format!("--{name}")),
                };
            }
        }
        Err(NoKubectl(kubectl.exec()))
    }
}

/// A name, or `KIND/NAME` as in `deploy/web`.
fn pod_name(text: &str) -> Result<String, crate::net::BadValue> {
    text.splitn(2, '/').try_for_each(|part| secret_name(part).map(drop)).map(|()| text.to_owned())
}
