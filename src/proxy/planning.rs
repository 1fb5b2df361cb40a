//! Gathers the facts for a connection's plan.

use std::future::poll_fn;
use std::time::Duration;

use http::Uri;
use tokio::time::timeout;

use super::Proxy;
use super::plan::{Oversight, Plan, Situation, Translation, plan};
use crate::client::Target;
use crate::etcd::{Api, Operation};
use crate::gateway::Dialer;
use crate::protocol::{Protocol, Side};
use crate::relay::{Link, LinkStream};

/// How long an app whose TLS is ended here has to start its first request. Until then nobody sees the member close.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

impl Proxy {
    /// Asks the member what the plan needs to know. With no `dialer`, or no answer, the answer is no.
    pub(super) async fn plan(&self, protocol: Protocol, api: Api, dialer: Option<&Dialer>) -> Plan {
        let mut situation = self.situation(protocol, api);
        loop {
            let question = match plan(&situation) {
                Ok(plan) => return plan,
                Err(question) => question,
            };
            let answer = match dialer {
                Some(dialer) => Box::pin(self.json_check.answer(question, dialer)).await,
                None => false,
            };
            situation.note(question, Some(answer));
        }
    }

    /// Whether it is known before the handshake that an HTTP/1 connection takes the gateway. The handshake can then be
    /// for HTTP/2, which saves a second one.
    pub(super) fn foresees_gateway(&self, target: &Target) -> bool {
        let mut situation = self.situation(Protocol::Http1, Api::Http);
        if let Err(question) = plan(&situation) {
            situation.note(question, self.json_check.last_answer(question, target));
        }
        plan(&situation) == Ok(Plan::Gateway)
    }

    /// The protocol and the API that an HTTP/1 connection turns out to have. If the plan depends on them, this reads
    /// the start of the first request into `bytes`.
    pub(super) async fn first_http1_request(&self, app: &mut Link, bytes: &mut Vec<u8>) -> (Protocol, Api) {
        if bytes.is_empty() && plan(&self.situation(Protocol::Http1, Api::Http)).is_err() {
            let (mut stream, _) = LinkStream::to(Side::App, app);
            _ = timeout(FIRST_REQUEST_TIMEOUT, poll_fn(|cx| stream.poll_ahead(cx))).await;
            *bytes = stream.take_unread().into();
        }
        match Protocol::sniff(bytes) {
            None | Some(Protocol::Http1) => (Protocol::Http1, first_api(bytes)),
            Some(_) => (Protocol::Other, Api::Http),
        }
    }

    fn situation(&self, protocol: Protocol, api: Api) -> Situation {
        let oversight = match &self.guard {
            Some(guard) => guard.mode().map_or(Oversight::Log, Oversight::Policy),
            None => Oversight::None,
        };
        let translation = Translation::of(&self.settings);
        Situation { protocol, api, translation, oversight, refuses_json: None, serves_grpc: None }
    }
}

fn first_api(bytes: &[u8]) -> Api {
    let mut request = httparse::Request::new(&mut []);
    // It fails at the first header, and has read the request line by then.
    _ = request.parse(bytes);
    // A request that was meant for an HTTP proxy has a whole URL there.
    let target = request.path.and_then(|target| target.parse::<Uri>().ok()).unwrap_or_default();
    Operation::of(b"GET", target.path().as_bytes(), false).api()
}
