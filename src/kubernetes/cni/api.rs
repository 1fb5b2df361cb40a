//! The installer's two requests to the API server.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use http::{Method, Request, StatusCode, header};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::kubernetes::keys::{CNI_NODE_LABEL, TOKEN_DIR};
use crate::net::http::{Reply, send};
use crate::pki::IdentityFile;

const MAX_REPLY: usize = 4 * 1024 * 1024;
const TIMEOUT: Duration = Duration::from_secs(5);

/// Nothing else tells an uninstall from an upgrade or a reboot.
pub async fn is_daemon_set_deleted(name: &str) -> Result<bool, Box<dyn Error>> {
    let path = format!("/apis/apps/v1/namespaces/{}/daemonsets/{name}", account_file("namespace")?);
    let reply = timeout(TIMEOUT, request(Method::GET, &path, String::new())).await??;
    match reply.status {
        StatusCode::OK => Ok(!serde_json::from_str::<Value>(&reply.body)?["metadata"]["deletionTimestamp"].is_null()),
        // An uninstall also deletes the role. A 401 says nothing, since tokens also expire.
        StatusCode::NOT_FOUND | StatusCode::FORBIDDEN => Ok(true),
        status => Err(format!("HTTP {status}").into()),
    }
}

/// Adds or removes the label that pods select their nodes by.
pub async fn label_node(node: &str, has_plugin: bool) -> Result<(), Box<dyn Error>> {
    let patch = json!({"metadata": {"labels": {CNI_NODE_LABEL: has_plugin.then_some("true")}}});
    let reply = timeout(TIMEOUT, request(Method::PATCH, &format!("/api/v1/nodes/{node}"), patch.to_string())).await??;
    if reply.status.is_success() {
        return Ok(());
    }
    let refusal: Value = serde_json::from_str(&reply.body).unwrap_or_default();
    Err(format!("HTTP {} {}", reply.status, refusal["message"].as_str().unwrap_or_default()).into())
}

async fn request(method: Method, path: &str, patch: String) -> Result<Reply, Box<dyn Error>> {
    let mut roots = RootCertStore::empty();
    let bundle = IdentityFile::read("the cluster's CA", format!("{TOKEN_DIR}/ca.crt").as_ref())?.certificates()?;
    roots.add_parsable_certificates(bundle.into_iter().map(|ca| ca.der));
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();

    let host = env::var("KUBERNETES_SERVICE_HOST")?;
    let port: u16 = env::var("KUBERNETES_SERVICE_PORT")?.parse()?;
    let socket = TcpStream::connect((&*host, port)).await?;
    let name = ServerName::try_from(host)?;
    let stream = TlsConnector::from(Arc::new(config)).connect(name, socket).await?;
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(header::HOST, "kubernetes.default.svc")
        .header(header::AUTHORIZATION, format!("Bearer {}", account_file("token")?))
        .header(header::CONTENT_TYPE, "application/merge-patch+json")
        .body(patch)?;
    Ok(send(stream, request, MAX_REPLY).await?)
}

fn account_file(name: &str) -> std::io::Result<String> {
    Ok(fs::read_to_string(format!("{TOKEN_DIR}/{name}"))?.trim().to_owned())
}
