//! Asks the API server whether the installer's DaemonSet is being deleted. Nothing else tells an uninstall from an
//! upgrade or a reboot.

use std::error::Error;
use std::sync::Arc;
use std::{env, fs};

use http::{Request, StatusCode, header};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::kubernetes::keys::TOKEN_DIR;
use crate::net::http::send;
use crate::pki::IdentityFile;

const MAX_REPLY: usize = 4 * 1024 * 1024;

pub async fn is_deleted(name: &str) -> Result<bool, Box<dyn Error>> {
    let read = |file: &str| fs::read_to_string(format!("{TOKEN_DIR}/{file}"));
    let mut roots = RootCertStore::empty();
    let bundle = IdentityFile::read("the cluster's CA", format!("{TOKEN_DIR}/ca.crt").as_ref())?.certificates()?;
    roots.add_parsable_certificates(bundle.into_iter().map(|ca| ca.der));
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();

    let (host, port) = (env::var("KUBERNETES_SERVICE_HOST")?, env::var("KUBERNETES_SERVICE_PORT")?.parse::<u16>()?);
    let socket = TcpStream::connect((&*host, port)).await?;
    let stream = TlsConnector::from(Arc::new(config)).connect(ServerName::try_from(host)?, socket).await?;
    let request = Request::get(format!("/apis/apps/v1/namespaces/{}/daemonsets/{name}", read("namespace")?.trim()))
        .header(header::HOST, "kubernetes.default.svc")
        .header(header::AUTHORIZATION, format!("Bearer {}", read("token")?.trim()));
    let reply = send(stream, request.body(String::new())?, MAX_REPLY).await?;
    match reply.status {
        StatusCode::OK => Ok(!serde_json::from_str::<Value>(&reply.body)?["metadata"]["deletionTimestamp"].is_null()),
        // An uninstall also deletes the role. A 401 says nothing, since tokens also expire.
        StatusCode::NOT_FOUND | StatusCode::FORBIDDEN => Ok(true),
        status => Err(format!("HTTP {status}").into()),
    }
}
