//! Acts on what an observer has noticed.

use futures_util::FutureExt;

use super::{Interruption, Supervisor, Traffic};
use crate::config::Translate;
use crate::etcd::Responder;
use crate::membership::Sighting;
use crate::protocol::Notice;
use crate::proxy::Proxy;
use crate::proxy::recorder::Recorder;
use crate::relay::DataPath;
use crate::routing::Origin;
use crate::telemetry::Finding;

impl Supervisor<'_> {
    pub(super) fn act_on(&mut self, notice: Notice, path: &mut impl DataPath<Sink = Recorder>) {
        let Proxy { telemetry, settings, urls, v2_check, .. } = &**self.proxy;
        match notice {
            Notice::Identified(ids) => self.on_identified(ids, path),
            Notice::MemberList(id, list) => {
                let listener = self.listener.map(|(address, _)| address);
                let origin =
                    Origin { at: self.at.clone(), responder: self.naming.responder, listener, scheme: self.scheme };
                self.rewrites.push(urls.choose(list, origin).map(move |urls| (id, urls)).boxed());
            }
            Notice::ListUnchanged(problem) => telemetry.finding(Finding::MemberListUnchanged, problem.0),
            Notice::Unparsed(problem) => telemetry.finding(Finding::UnparsedTraffic, problem.0),
            Notice::AppTlsRefused => {
                self.is_explained = true;
                telemetry.finding(Finding::AppTlsRefused, "");
            }
            Notice::GrpcOnlyPort => {
                self.is_explained = true;
                telemetry.finding(Finding::GrpcOnlyPort, &self.at.address.to_string());
            }
            Notice::GatewayCommonName => self.on_json_refused(Finding::GatewayCommonName),
            Notice::GatewayDisabled | Notice::GatewayBroken if settings.translates(Translate::Json) => {}
            Notice::GatewayDisabled => self.on_json_refused(Finding::GatewayDisabled),
            Notice::GatewayBroken => self.on_json_refused(Finding::GatewayBroken),
            Notice::V2Disabled | Notice::V2KeyNotFound(_) if settings.translates(Translate::V2) => {}
            Notice::V2Disabled => telemetry.finding(Finding::V2Disabled, ""),
            Notice::V2HidesData => telemetry.finding(Finding::V2HidesData, ""),
            Notice::V2KeyNotFound(key) => v2_check.consider(self.at.clone(), key),
        }
    }

    fn on_identified(&mut self, ids: Responder, path: &mut impl DataPath<Sink = Recorder>) {
        let Proxy { telemetry, membership, .. } = &**self.proxy;
        let Some(trusted) = &self.trusted else { return };
        let server = Sighting { address: self.at.address, certificate: trusted.chain.leaf(), list: &[] };
        let responder = membership.snapshot().identify(ids, server);
        path.sink().label(self.identify(Some(responder)));
        self.join_clients(path.sink());
        // If two clusters share a certificate, only the ids in a reply tell them apart.
        if let Some((_, expected)) = self.listener
            && !expected.is(responder)
        {
            telemetry.finding(Finding::ClusterMismatch, &expected.complaint(self.at.address, Some(responder)));
            membership.ask_again(&self.at);
            path.abort();
        }
    }

    /// With `--translate auto`, the finding is raised only if the next call will not be translated either. That is
    /// settled in a task of its own, since the connection may end first.
    fn on_json_refused(&mut self, finding: Finding) {
        let telemetry = self.proxy.telemetry.clone();
        let Traffic::Http { dialer: Some(dialer), is_http1_relay } = &self.traffic else {
            return telemetry.finding(finding, "");
        };
        let asking = self.proxy.json_check.ask_again(dialer);
        let is_http1_relay = *is_http1_relay;
        let reconsidering = tokio::spawn(async move {
            let is_translated = asking.await == Some(true);
            if !is_translated {
                telemetry.finding(finding, "");
            }
            (is_translated && is_http1_relay).then_some(Interruption::NeedsGateway)
        });
        self.interruptions.push(reconsidering.map(Result::unwrap_or_default).boxed());
    }
}
