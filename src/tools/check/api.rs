//! The cluster's API, through `kubectl proxy`, so that every kind of kubeconfig works as it does for kubectl.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use http::{Method, Request, StatusCode, header};
use serde_json::Value;
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::net::http::{Error as HttpError, Reply, send};

const MAX_REPLY: usize = 256 * 1024 * 1024;
const PAGE: usize = 250;
const TIMEOUT: Duration = Duration::from_secs(30);
const SOCKET: &str = "api.sock";

pub struct Api {
    proxy: Child,
    /// Private, because whoever can open the socket in it has the user's credentials.
    folder: TempDir,
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error(transparent)]
    TempDir(io::Error),
    #[error("check needs kubectl, which cannot be run: {0}")]
    NoKubectl(io::Error),
    #[error("kubectl: {0}")]
    Kubectl(String),
    #[error("kubectl proxy: {0}")]
    Proxy(io::Error),
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error("no reply in {TIMEOUT:?}")]
    Timeout,
    #[error("the API server cannot be reached with this kubeconfig: HTTP {status} {}", body.trim())]
    Unreachable { status: StatusCode, body: String },
    /// These two are in the API server's own words.
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Refused(String),
}

impl Api {
    pub fn start(context: Option<&str>) -> Result<Self, ApiError> {
        let folder = tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
            .map_err(ApiError::TempDir)?;
        let mut command = Command::new("kubectl");
        command
            .args(context.map(|context| format!("--context={context}")))
            .args(["proxy", "--unix-socket"])
            .arg(folder.path().join(SOCKET));
        // kubectl's default pattern would also refuse a pod that is named `exec`.
        command.arg("--reject-paths=^$").stdout(Stdio::piped()).stderr(Stdio::piped());
        let proxy = command.spawn().map_err(ApiError::NoKubectl)?;
        let mut api = Self { proxy, folder };
        let (mut line, mut stderr) = (String::new(), api.proxy.stderr.take());
        let complaints = std::thread::spawn(move || {
            let mut text = String::new();
            _ = stderr.as_mut().map(|stderr| stderr.read_to_string(&mut text));
            text
        });
        _ = api.proxy.stdout.as_mut().map(|stdout| BufReader::new(stdout).read_line(&mut line));
        match line.is_empty() {
            true => Err(ApiError::Kubectl(
                complaints.join().unwrap_or_default().lines().next().unwrap_or_default().to_owned(),
            )),
            false => Ok(api),
        }
    }

    pub async fn request(&self, method: Method, path: &str, body: String) -> Result<Reply, ApiError> {
        let request = Request::builder().method(method).uri(path).header(header::HOST, "localhost");
        let request = request.header(header::CONTENT_TYPE, "application/json").body(body).map_err(HttpError::from)?;
        let socket = UnixStream::connect(self.folder.path().join(SOCKET)).await.map_err(ApiError::Proxy)?;
        Ok(timeout(TIMEOUT, send(socket, request, MAX_REPLY)).await.map_err(|_| ApiError::Timeout)??)
    }

    pub async fn object(&self, method: Method, path: &str, body: String) -> Result<Value, ApiError> {
        let Reply { status, body } = self.request(method, path, body).await?;
        match serde_json::from_str::<Value>(&body) {
            Ok(object) if status.is_success() && object.is_object() => Ok(object),
            Ok(refusal) => {
                let message = refusal["message"].as_str().unwrap_or(&body).to_owned();
                Err(if status == StatusCode::NOT_FOUND {
                    ApiError::NotFound(message)
                } else {
                    ApiError::Refused(message)
                })
            }
            Err(_) => Err(ApiError::Unreachable { status, body }),
        }
    }

    /// The `wanted` items, page by page. `query` is empty, or ends in `&`.
    pub async fn list(&self, path: &str, query: &str, wanted: impl Fn(&Value) -> bool) -> Result<Vec<Value>, ApiError> {
        let (mut kept, mut token) = (Vec::new(), String::new());
        loop {
            let mut page = self
                .object(Method::GET, &format!("{path}?{query}limit={PAGE}&continue={token}"), String::new())
                .await?;
            if let Value::Array(items) = page["items"].take() {
                kept.extend(items.into_iter().filter(&wanted));
            }
            token =
                form_urlencoded::byte_serialize(page["metadata"]["continue"].as_str().unwrap_or_default().as_bytes())
                    .collect();
            if token.is_empty() {
                return Ok(kept);
            }
        }
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        _ = self.proxy.kill();
        _ = self.proxy.wait();
    }
}

/// As in `apps/web-0`.
pub fn title(object: &Value) -> String {
    format!("{}/{}", text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
