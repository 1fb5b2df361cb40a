//! The cluster's API, through `kubectl proxy`, so that every kind of kubeconfig works as it does for kubectl.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::pin::pin;
use std::process::{Child, ChildStderr, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::{Method, Request, StatusCode, header};
use serde_json::Value;
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::net::http::{Error as HttpError, Reply, send};
use crate::tools::kubectl::{KubectlSettings, NoKubectl};

const MAX_REPLY: usize = 256 * 1024 * 1024;
const PAGE: usize = 250;
const TIMEOUT: Duration = Duration::from_secs(30);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(300);
const SOCKET: &str = "api.sock";

pub struct Api {
    proxy: Child,
    /// Private, because whoever can open the socket in it has the user's credentials.
    folder: TempDir,
    /// Whether a credential plugin has spoken to the user, who then needs time to log in.
    has_prompted: Arc<AtomicBool>,
}

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error(transparent)]
    TempDir(io::Error),
    #[error(transparent)]
    NoKubectl(#[from] NoKubectl),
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
    pub fn start(kubectl: &KubectlSettings) -> Result<Self, ApiError> {
        let folder = tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
            .map_err(ApiError::TempDir)?;
        let mut command = kubectl.command();
        // Behind a gateway such as Rancher's, the server's path picks the cluster.
        command.args(["proxy", "--append-server-path", "--unix-socket"]).arg(folder.path().join(SOCKET));
        // kubectl's default pattern would also refuse a pod that is named `exec`.
        command.arg("--reject-paths=^$").stdout(Stdio::piped()).stderr(Stdio::piped());
        let proxy = command.spawn().map_err(NoKubectl)?;
        let mut api = Self { proxy, folder, has_prompted: Arc::default() };
        let (mut line, stderr) = (String::new(), api.proxy.stderr.take());
        _ = api.proxy.stdout.as_mut().map(|stdout| BufReader::new(stdout).read_line(&mut line));
        if line.is_empty() {
            let complaint = stderr.and_then(|stderr| BufReader::new(stderr).lines().next()?.ok());
            return Err(ApiError::Kubectl(complaint.unwrap_or_default()));
        }
        let has_prompted = api.has_prompted.clone();
        std::thread::spawn(move || stderr.map(|stderr| show_prompts(stderr, &has_prompted)));
        Ok(api)
    }

    pub async fn request(&self, method: Method, path: &str, body: String) -> Result<Reply, ApiError> {
        let request = Request::builder().method(method).uri(path).header(header::HOST, "localhost");
        let request = request.header(header::CONTENT_TYPE, "application/json").body(body).map_err(HttpError::from)?;
        let socket = UnixStream::connect(self.folder.path().join(SOCKET)).await.map_err(ApiError::Proxy)?;
        let mut reply = pin!(send(socket, request, MAX_REPLY));
        let reply = match timeout(TIMEOUT, &mut reply).await {
            Err(_) if self.has_prompted.load(Ordering::Relaxed) => timeout(LOGIN_TIMEOUT, reply).await,
            in_time => in_time,
        };
        self.has_prompted.store(false, Ordering::Relaxed);
        Ok(reply.map_err(|_| ApiError::Timeout)??)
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
    pub async fn list(
        &self,
        path: &str,
        query: &str,
        mut wanted: impl FnMut(&Value) -> bool,
    ) -> Result<Vec<Value>, ApiError> {
        let (mut kept, mut token) = (Vec::new(), String::new());
        loop {
            let mut page = self
                .object(Method::GET, &format!("{path}?{query}limit={PAGE}&continue={token}"), String::new())
                .await?;
            if let Value::Array(items) = page["items"].take() {
                kept.extend(items.into_iter().filter(&mut wanted));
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

/// Passes on what a credential plugin says, also a prompt with no line end. kubectl's own log lines, which start like
/// `E0102 `, are left out, since each of its errors also comes as a reply.
fn show_prompts(stderr: ChildStderr, has_prompted: &AtomicBool) -> io::Result<()> {
    let mut stderr = BufReader::new(stderr);
    while let text @ [_, ..] = stderr.fill_buf()? {
        let is_log = |line: &[u8]| matches!(line, [b'I' | b'W' | b'E', b'0' | b'1', _, _, b'0'..=b'9', b' ', ..]);
        for line in text.split_inclusive(|byte| *byte == b'\n').filter(|line| !is_log(line)) {
            has_prompted.store(true, Ordering::Relaxed);
            _ = io::stderr().write_all(line);
        }
        let length = text.len();
        stderr.consume(length);
    }
    Ok(())
}

/// As in `apps/web-0`.
pub fn title(object: &Value) -> String {
    format!("{}/{}", text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
