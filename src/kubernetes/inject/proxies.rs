//! The HTTP proxies that the app's variables name.
//!
//! A literal one becomes `--http-proxy`. Any other is known only once the pod starts, so `init` and `run` are
//! given variables that the kubelet fills in from the same keys.

use serde_json::{Value, json};

use crate::config::APP_PROXY_PREFIX;
use crate::kubernetes::json::items;
use crate::kubernetes::keys::PREFIX;
use crate::net::{BadValue, ProxyAddress};

/// gRPC clients read the `https` ones even for a plaintext endpoint.
const VARIABLES: [&str; 8] =
    ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy", "GRPC_PROXY", "grpc_proxy"];
/// Followed by a number. Such a variable holds what a `$(VAR)` in a proxy's URL stands for.
const PART_PREFIX: &str = "ETCD_SIDECAR_APP_VALUE_";
/// Variables can refer to each other so that their expansion grows exponentially.
const MAX_REFERENCES: usize = 16;
const MAX_CANDIDATES: usize = 64;

#[derive(Default)]
pub struct Proxies {
    pub literal: Vec<ProxyAddress>,
    /// For the `env` of `init` and `run`. Each comes after those that it refers to.
    pub variables: Vec<Value>,
}

/// Warns of each proxy that cannot be captured, since etcd requests sent to it leave in plaintext.
pub fn find(containers: &[&Value], warnings: &mut Vec<String>) -> Proxies {
    let mut proxies = Proxies::default();
    for container in containers {
        let env = items(&container["env"]);
        let own = env.iter().filter_map(|variable| variable["name"].as_str());
        let mut names = Vec::new();
        for name in own.chain(VARIABLES) {
            if VARIABLES.iter().any(|known| known.eq_ignore_ascii_case(name)) && !names.contains(&name) {
                names.push(name);
            }
        }
        for name in names {
            let mut resolver = Resolver { env_from: items(&container["envFrom"]), references: 0 };
            let added = resolver.candidates(name, env).and_then(|mut candidates| {
                // Kubernetes makes no proxy variable by itself.
                candidates.retain(|candidate| *candidate != [Part::Inherited(name.to_owned())]);
                candidates.iter().try_for_each(|candidate| proxies.add(name, candidate))
            });
            if let Err(problem) = added {
                warnings.push(format!(
                    "the proxy in {name} of container {} is not captured ({problem}): \
                     set the annotation {PREFIX}http-proxy, or add etcd's hosts to NO_PROXY",
                    container["name"]
                ));
            }
        }
    }
    proxies
}

#[derive(Debug, thiserror::Error)]
enum Uncaptured {
    #[error("{0}")]
    Address(BadValue),
    #[error("only the app's container can read its valueFrom")]
    Source,
    #[error("it is put together from too many other variables")]
    TooComplex,
}

/// One value that a variable may turn out to have.
type Candidate = Vec<Part>;

#[derive(Clone, PartialEq)]
enum Part {
    Text(String),
    /// A `valueFrom` that never keeps a container from starting.
    Source(Value),
    /// A variable that the pod does not define. If it is a Service's, every container has it.
    Inherited(String),
}

impl Proxies {
    fn add(&mut self, name: &str, candidate: &[Part]) -> Result<(), Uncaptured> {
        let texts = candidate.iter().map(|part| if let Part::Text(text) = part { Some(text.as_str()) } else { None });
        if let Some(url) = texts.collect::<Option<String>>() {
            let proxy = Some(url.trim()).filter(|url| !url.is_empty()).map(ProxyAddress::parse);
            let proxy = proxy.transpose().map_err(Uncaptured::Address)?;
            self.literal.extend(proxy.filter(|proxy| !self.literal.contains(proxy)));
        } else if let [Part::Source(source)] = candidate {
            self.define(APP_PROXY_PREFIX, &format!("_{name}"), "valueFrom", source.clone());
        } else {
            let spell = |part: &Part| match part {
                Part::Text(text) => text.replace('$', "$$"),
                Part::Source(source) => format!("$({})", self.define(PART_PREFIX, "", "valueFrom", source.clone())),
                Part::Inherited(name) => format!("$({name})"),
            };
            let url: String = candidate.iter().map(spell).collect();
            self.define(APP_PROXY_PREFIX, &format!("_{name}"), "value", url.into());
        }
        Ok(())
    }

    /// Returns the name of the variable with this definition, which is added unless it is there already.
    fn define(&mut self, prefix: &str, suffix: &str, field: &str, definition: Value) -> String {
        let same = self.variables.iter().filter(|variable| variable[field] == definition);
        if let Some(name) = same.filter_map(|variable| variable["name"].as_str()).find(|name| name.starts_with(prefix))
        {
            return name.to_owned();
        }
        let name = format!("{prefix}{}{suffix}", self.variables.len());
        self.variables.push(json!({"name": name, field: definition}));
        name
    }
}

/// Reads a container's variables in the kubelet's order, without the ConfigMaps and Secrets that they come from.
struct Resolver<'a> {
    env_from: &'a [Value],
    references: usize,
}

impl Resolver<'_> {
    /// There are several if the name may be missing from its source, and then comes from an earlier one.
    fn candidates(&mut self, name: &str, env: &[Value]) -> Result<Vec<Candidate>, Uncaptured> {
        let mut candidates = Vec::new();
        for (position, variable) in env.iter().enumerate().rev().filter(|(_, variable)| variable["name"] == name) {
            let from = &variable["valueFrom"];
            if from.is_null() {
                candidates.extend(self.expand(variable["value"].as_str().unwrap_or_default(), &env[..position])?);
                return Ok(candidates);
            }
            let kinds = ["configMapKeyRef", "secretKeyRef", "fieldRef"];
            let kind = kinds.into_iter().find(|kind| from[kind].is_object()).ok_or(Uncaptured::Source)?;
            let mut source = json!({kind: from[kind]});
            if kind != "fieldRef" {
                source[kind]["optional"] = true.into();
            }
            candidates.push(vec![Part::Source(source)]);
            if from[kind]["optional"] != true {
                return Ok(candidates);
            }
        }
        candidates.extend(self.env_from.iter().filter_map(|from| Some(vec![Part::Source(key_in(from, name)?)])));
        candidates.push(vec![Part::Inherited(name.to_owned())]);
        Ok(candidates)
    }

    /// `$(NAME)` stands for one of the `earlier` variables, and `$$` for `$`.
    fn expand(&mut self, value: &str, earlier: &[Value]) -> Result<Vec<Candidate>, Uncaptured> {
        let value = without_credentials(value);
        let (mut candidates, mut rest) = (vec![Candidate::new()], value.as_str());
        while !rest.is_empty() {
            let (text, name);
            (text, name, rest) = split_at_reference(rest);
            if !text.is_empty() {
                candidates.iter_mut().for_each(|candidate| candidate.push(Part::Text(text.clone())));
            }
            let Some(name) = name else { break };
            self.references += 1;
            if self.references > MAX_REFERENCES {
                return Err(Uncaptured::TooComplex);
            }
            let endings = self.candidates(name, earlier)?;
            if candidates.len() * endings.len() > MAX_CANDIDATES {
                return Err(Uncaptured::TooComplex);
            }
            candidates =
                candidates.iter().flat_map(|start| endings.iter().map(|end| [&start[..], end].concat())).collect();
        }
        Ok(candidates)
    }
}

/// A reference to the one key of an `envFrom` that would become the variable `name`.
fn key_in(from: &Value, name: &str) -> Option<Value> {
    let key = name.strip_prefix(from["prefix"].as_str().unwrap_or_default())?;
    // The API server refuses a pod that refers to any other key.
    let is_valid = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let kinds = [("configMapRef", "configMapKeyRef"), ("secretRef", "secretKeyRef")];
    let (whole, single) = kinds.into_iter().find(|(whole, _)| is_valid && from[whole].is_object())?;
    Some(json!({single: {"name": from[whole]["name"], "key": key, "optional": true}}))
}

/// The sidecar needs only the address, so it is not given the variables that hold a user or a password.
fn without_credentials(url: &str) -> String {
    let Some((before, address)) = url.rsplit_once('@') else { return url.to_owned() };
    before.split_once("://").map_or_else(|| address.to_owned(), |(scheme, _)| format!("{scheme}://{address}"))
}

/// The text before the first `$(NAME)`, that name, and what follows.
fn split_at_reference(mut rest: &str) -> (String, Option<&str>, &str) {
    let mut text = String::new();
    while let Some((before, after)) = rest.split_once('$') {
        text += before;
        if let Some((name, after)) = after.strip_prefix('(').and_then(|inside| inside.split_once(')')) {
            return (text, Some(name), after);
        }
        text.push('$');
        rest = after.strip_prefix('$').unwrap_or(after);
    }
    (text + rest, None, "")
}
