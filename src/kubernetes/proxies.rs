//! The HTTP proxies that the app's variables name.

use serde_json::Value;

use super::json::items;
use super::keys::PREFIX;
use crate::net::ProxyAddress;

/// In either case. gRPC clients read the `https` one even for a plaintext endpoint.
const VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "grpc_proxy"];

/// Warns of each proxy that cannot be captured, since etcd requests sent to it leave in plaintext.
pub fn find(containers: &[&Value], warnings: &mut Vec<String>) -> Vec<ProxyAddress> {
    let mut proxies = Vec::new();
    for container in containers {
        for variable in items(&container["env"]) {
            let name = variable["name"].as_str().unwrap_or_default();
            if !VARIABLES.iter().any(|known| known.eq_ignore_ascii_case(name)) {
                continue;
            }
            match read(variable) {
                Ok(proxy) => proxies.extend(proxy.filter(|proxy| !proxies.contains(proxy))),
                Err(problem) => warnings.push(format!(
                    "the proxy in {name} of container {} is not captured ({problem}): \
                     set the annotation {PREFIX}http-proxy, or add etcd's hosts to NO_PROXY",
                    container["name"]
                )),
            }
        }
    }
    proxies
}

fn read(variable: &Value) -> Result<Option<ProxyAddress>, String> {
    let url = variable["value"].as_str().unwrap_or_default().trim();
    // Credentials may well come from other variables; only the address matters here.
    let address = url.rsplit('@').next().unwrap_or(url);
    if !variable["valueFrom"].is_null() || address.contains("$(") {
        return Err("its value is not literal".to_owned());
    }
    Some(url).filter(|url| !url.is_empty()).map(ProxyAddress::parse).transpose()
}
