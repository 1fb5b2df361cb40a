//! What `--translate auto` needs from a connection that the relay would otherwise serve.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::Proxy;
use crate::etcd::{Api, Operation};
use crate::gateway::Dialer;
use crate::protocol::{Protocol, Side};
use crate::relay::{Link, LinkStream};
use crate::telemetry::Finding;

/// How long an app whose TLS is ended here has to start its first request. Until then nobody sees the member close.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// Whether an HTTP/1 connection needs the gateway. It may read the start of the first request into `bytes`.
pub async fn needs_gateway(proxy: &Proxy, app: &mut Link, bytes: &mut Vec<u8>, dialer: &Dialer) -> bool {
    if bytes.is_empty() {
        let mut stream = LinkStream::to(Side::App, app).0;
        _ = timeout(FIRST_REQUEST_TIMEOUT, poll_fn(|cx| stream.poll_ahead(cx))).await;
        *bytes = stream.take_unread().into();
    }
    Protocol::sniff(bytes).is_none_or(|protocol| protocol == Protocol::Http1)
        && proxy.json_check.needs_gateway(first_api(bytes), dialer).await
}

/// A member has refused a JSON request that was not translated. Returns whether the next one will be. If not, this raises
/// the finding, also if the connection has ended by then.
pub fn reconsider(proxy: &Arc<Proxy>, dialer: &Dialer, finding: Finding) -> JoinHandle<bool> {
    let (asking, telemetry) = (proxy.json_check.ask_again(dialer), proxy.telemetry.clone());
    tokio::spawn(async move {
        let is_missing = asking.await == Some(true);
        if !is_missing {
            telemetry.finding(finding, "");
        }
        is_missing
    })
}

fn first_api(bytes: &[u8]) -> Api {
    let mut request = httparse::Request::new(&mut []);
    // It fails at the first header, and has read the request line by then.
    _ = request.parse(bytes);
    // A request that was meant for an HTTP proxy has a whole URL there.
    let target = request.path.and_then(|target| target.parse::<Uri>().ok()).unwrap_or_default();
    Operation::of(b"GET", target.path().as_bytes(), false).api()
}
