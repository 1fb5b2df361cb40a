//! Checks whether gRPC, the JSON gateway and v2 accept this identity.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::time::{Instant, timeout_at};

use super::counters;
use crate::admin;
use crate::client::{CallError, Channel, Connector, Leader, Target};
use crate::config::Translate;
use crate::etcd::errors::{EtcdError, HttpError};
use crate::etcd::messages::{RangeReply, RangeRequest};
use crate::gateway::json_is_refused;
use crate::net::http::Reply;
use crate::telemetry::{Finding, Setting};
use crate::tools::report::{Check, Status, Topic};

/// Only ever read, and it need not exist.
const KEY: &str = "/etcd-sidecar-doctor";
const MAX_REPLY: usize = 64 * 1024;

/// One member's answers.
pub struct Apis {
    pub version: Option<String>,
    grpc: Result<RangeReply, CallError>,
    gateway: Result<Reply, CallError>,
    v2: Result<Reply, CallError>,
}

/// One line for each API, and more only where the members differ.
pub fn checks(members: &[(String, &Apis)], sidecar: Option<&admin::Status>) -> Vec<Check> {
    if members.is_empty() {
        return [Topic::Grpc, Topic::Gateway, Topic::V2]
            .map(|api| Check::new(api, "", "no member answered").not_checked())
            .into();
    }
    let counted = |finding| sidecar.is_some_and(|sidecar| counters::is_current(&sidecar.counted, finding));
    let translated = |api, topic| {
        let translates = sidecar.is_some_and(|sidecar| sidecar.settings.translate.contains(&api));
        translates.then(|| Check::new(topic, "", "translated by the sidecar, so it works as gRPC does"))
    };
    let gateway = |apis: &Apis| {
        // This check asks what `--translate auto` asks, so its choice can be told from the result.
        let serves_grpc = matches!(apis.grpc, Ok(_) | Err(CallError::Status { .. }));
        let is_refused = apis.gateway.as_ref().is_ok_and(json_is_refused);
        let by_auto = translated(Translate::Auto, Topic::Gateway).filter(|_| is_refused && serves_grpc);
        translated(Translate::Json, Topic::Gateway).or(by_auto).unwrap_or_else(|| apis.gateway_check(&counted))
    };
    let v2 = |apis: &Apis| match translated(Translate::V2, Topic::V2) {
        Some(check) => check,
        None if sidecar.is_some_and(|sidecar| sidecar.enforces_policy) => {
            let detail =
                format!("the policy denies every v2 call, unless it is translated by {}", Setting::TranslateV2);
            Check::new(Topic::V2, "", detail).not_checked()
        }
        None => apis.v2_check(&counted),
    };
    let judges: [&dyn Fn(&Apis) -> Check; 3] = [&Apis::grpc_check, &gateway, &v2];
    let mut checks = Vec::new();
    for judge in judges {
        let mut each: Vec<_> =
            members.iter().map(|(name, apis)| Check { subject: name.clone(), ..judge(apis) }).collect();
        if each.len() > 1 && each.iter().all(|check| check.detail == each[0].detail) {
            each.truncate(1);
            each[0].subject = "all reached".to_owned();
        }
        checks.extend(each);
    }
    checks
}

impl Apis {
    pub async fn probe(connector: &Connector, target: &Target, channel: &Channel, deadline: Instant) -> Self {
        let late = || CallError::broken("doctor's time ran out");
        let request = async |path: &str, body: &str| {
            timeout_at(deadline, connector.request(target, path, body, MAX_REPLY)).await.unwrap_or_else(|_| Err(late()))
        };
        let count = RangeRequest::count(KEY.into(), Vec::new());
        let json = format!(r#"{{"key":"{}","serializable":true,"count_only":true}}"#, STANDARD.encode(KEY));
        let v2_path = format!("/v2/keys{KEY}");
        let (grpc, gateway, v2, version) = tokio::join!(
            timeout_at(deadline, channel.call(&count, Leader::Optional)),
            request("/v3/kv/range", &json),
            request(&v2_path, ""),
            request("/version", ""),
        );
        let version = version.ok().and_then(|reply| json_text(&reply, "etcdserver"));
        Self { version, grpc: grpc.unwrap_or_else(|_| Err(late())), gateway, v2 }
    }

    fn grpc_check(&self) -> Check {
        let check = |detail: &str| Check::new(Topic::Grpc, "", detail);
        match &self.grpc {
            Ok(_) => check("takes this identity, and lets it read"),
            Err(error) if error.etcd_error() == Some(EtcdError::PermissionDenied) => {
                check("auth is on; what etcd lets this identity do cannot be seen").not_checked()
            }
            Err(error) if error.etcd_error() == Some(EtcdError::NoUser) => check("auth is on: apps must send a token"),
            Err(error) => check(&error.to_string()).not_checked(),
        }
    }

    /// A refusal is a failure only if the sidecar has seen the app run into it. Otherwise it is a warning.
    fn gateway_check(&self, app_has_hit: &dyn Fn(Finding) -> bool) -> Check {
        let check = |detail: &str| Check::new(Topic::Gateway, "", detail);
        let reply = match &self.gateway {
            Ok(reply) => reply,
            Err(problem) => return no_http(Topic::Gateway, problem, app_has_hit),
        };
        let message = json_text(reply, "message").unwrap_or_default();
        match reply.status.as_u16() {
            200 => check("takes this identity"),
            400 if http_error(reply) == Some(HttpError::GatewayCommonName) => {
                match app_has_hit(Finding::GatewayCommonName) {
                    true => check("refuses this identity, and the app uses it")
                        .because(Status::Fail, Finding::GatewayCommonName.cause()),
                    false => check("refuses this identity; gRPC clients are not affected")
                        .warning(Finding::GatewayCommonName.cause()),
                }
            }
            _ if EtcdError::of(&message) == Some(EtcdError::NoUser) => check("takes this identity, with a token"),
            403 => check("takes this identity"),
            404 if app_has_hit(Finding::GatewayDisabled) => {
                check("not served, and the app uses it").failing(Finding::GatewayDisabled.cause())
            }
            404 => check("not served"),
            // A learner refuses calls with the same status, but in etcd's own words.
            503 if EtcdError::of(&message).is_none() => match app_has_hit(Finding::GatewayBroken) {
                true => check("HTTP 503 for every call, and the app uses it").failing(Finding::GatewayBroken.cause()),
                false => check("HTTP 503 for every call; gRPC clients are not affected")
                    .warning(Finding::GatewayBroken.cause()),
            },
            status => check(&format!("HTTP {status} {message}")).not_checked(),
        }
    }

    fn v2_check(&self, app_has_hit: &dyn Fn(Finding) -> bool) -> Check {
        let check = |detail: &str| Check::new(Topic::V2, "", detail);
        match &self.v2 {
            Ok(reply) if http_error(reply) == Some(HttpError::NotServed) => match app_has_hit(Finding::V2Disabled) {
                true => check("not served, and the app uses it").failing(Finding::V2Disabled.cause()),
                false => check("not served, as is etcd's default"),
            },
            Ok(reply)
                if reply.status.is_success()
                    || matches!(http_error(reply), Some(HttpError::V2KeyNotFound | HttpError::V2Other)) =>
            {
                check("served, from a store that is apart from v3's")
            }
            Ok(reply) => check(&format!("HTTP {}", reply.status)).not_checked(),
            Err(problem) => no_http(Topic::V2, problem, app_has_hit),
        }
    }
}

fn no_http(topic: Topic, problem: &CallError, app_has_hit: &dyn Fn(Finding) -> bool) -> Check {
    match app_has_hit(Finding::GrpcOnlyPort) {
        true => Check::new(topic, "", "this port serves only gRPC, and the app sends it HTTP")
            .failing(Finding::GrpcOnlyPort.cause()),
        false => Check::new(topic, "", format!("no HTTP answer, as on a port that serves only gRPC: {problem}"))
            .not_checked(),
    }
}

fn http_error(reply: &Reply) -> Option<HttpError> {
    HttpError::of(reply.body.as_bytes())
}

fn json_text(reply: &Reply, field: &str) -> Option<String> {
    Some(serde_json::from_str::<serde_json::Value>(&reply.body).ok()?.get(field)?.as_str()?.to_owned())
}
