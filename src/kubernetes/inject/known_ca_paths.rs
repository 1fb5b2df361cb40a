//! Finds the CA file that a container names in the variables and flags of well-known etcd clients.

use serde_json::Value;

use super::annotations::file_path;
use super::app_ca;
use crate::kubernetes::json::{items, variable_of};

const VARIABLES: [&str; 6] = [
    "ETCDCTL_CACERT",
    "ETCDCTL_CA_FILE",
    "PATRONI_ETCD3_CACERT",
    "PATRONI_ETCD_CACERT",
    "ETCD_CA_CERT_FILE",
    "CONFD_CLIENT_CAKEYS",
];
/// Of kube-apiserver, flannel, Vitess and confd.
const FLAGS: [&str; 4] = ["etcd-cafile", "topo_etcd_tls_ca", "topo-etcd-tls-ca", "client-ca-keys"];
/// Other programs, such as curl, have these too, for servers that the sidecar's CAs must not vouch for.
const ETCDCTL_FLAGS: [&str; 2] = ["cacert", "ca-file"];

#[derive(Debug, PartialEq)]
pub struct NamedPath {
    /// The variable or the flag.
    pub source: String,
    pub path: String,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unclear {
    #[error("its {0} is not an absolute path that is known before the pod starts")]
    NotLiteral(String),
    #[error("its {0} and {1} name different files")]
    Several(String, String),
}

/// `None` if the container names no file, or the one that every container has.
pub fn find(container: &Value) -> Result<Option<NamedPath>, Unclear> {
    let mut found: Option<NamedPath> = None;
    for (source, text) in in_variables(container).chain(in_command(container)) {
        if text.starts_with(app_ca::DIR) {
            continue;
        }
        let path = file_path(text).ok().filter(|path| !path.contains('$'));
        match (path, &found) {
            (None, _) => return Err(Unclear::NotLiteral(source)),
            (Some(path), Some(first)) if path != first.path => {
                return Err(Unclear::Several(first.source.clone(), source));
            }
            (Some(path), None) => found = Some(NamedPath { source, path }),
            _ => {}
        }
    }
    Ok(found)
}

fn in_variables(container: &Value) -> impl Iterator<Item = (String, &str)> {
    VARIABLES.into_iter().filter_map(|name| {
        let variable = variable_of(container, name)?;
        let value = variable["value"].as_str().unwrap_or_default();
        (!value.is_empty() || !variable["valueFrom"].is_null()).then(|| (name.to_owned(), value))
    })
}

/// Splits each argument into words, since it may be a shell's script.
fn in_command(container: &Value) -> Vec<(String, &str)> {
    let arguments = items(&container["command"]).iter().chain(items(&container["args"])).filter_map(Value::as_str);
    let mut words =
        arguments.flat_map(|argument| argument.split_inclusive(['\n', ';', '|', '&'])).flat_map(|command| {
            // An empty word marks the end of one of a script's commands.
            let ends = command.ends_with([';', '|', '&']) || command.ends_with('\n') && !command.ends_with("\\\n");
            let words = command.trim_end_matches([';', '|', '&']).split_whitespace().filter(|word| *word != "\\");
            words.chain(ends.then_some(""))
        });
    let (mut found, mut is_etcdctl) = (Vec::new(), false);
    while let Some(word) = words.next() {
        is_etcdctl = !word.is_empty() && (is_etcdctl || word.rsplit('/').next() == Some("etcdctl"));
        let (flag, value) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
        let name = flag.trim_start_matches('-');
        if name != flag && (FLAGS.contains(&name) || is_etcdctl && ETCDCTL_FLAGS.contains(&name)) {
            found.extend(value.or_else(|| words.next()).map(|path| (flag.to_owned(), path.trim_matches(['"', '\'']))));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of_script(script: &str) -> Result<Option<String>, Unclear> {
        find(&json!({"command": ["sh", "-c"], "args": [script]})).map(|found| found.map(|found| found.path))
    }

    #[test]
    fn only_an_etcd_clients_flag_counts() {
        for script in [
            "kube-apiserver --client-ca-file=/other --etcd-cafile=/ca.pem",
            "confd -client-ca-keys /ca.pem",
            "curl --cacert /other; /bin/etcdctl \\\n --cacert '/ca.pem' get a | curl --cacert /other",
            "etcdctl --cacert=/ca.pem get a;etcdctl --cacert /ca.pem get b\ncurl --cacert /other",
        ] {
            assert_eq!(of_script(script), Ok(Some("/ca.pem".into())), "{script}");
        }
        for script in ["curl --cacert /other", "etcdctl --cacert /var/run/etcd-sidecar/ca.crt", "etcdctl --cacert"] {
            assert_eq!(of_script(script), Ok(None), "{script}");
        }
        for script in ["etcdctl --cacert ca.pem", "etcdctl --cacert /$DIR/ca", "etcdctl --cacert /a --ca-file /b"] {
            assert!(of_script(script).is_err(), "{script}");
        }
    }
}
