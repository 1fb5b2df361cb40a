//! Checks a member's alarms, database size against the quota, term and revision. None of it needs etcd's root user.
//!
//! It does not use the Alarm call, since even a request to list the alarms is written to the raft log.

use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use crate::client::probe::WATCHED_KEY;
use crate::client::{Channel, Connector, Leader, Target};
use crate::etcd::messages::{ResponseHeader, StatusReply, WatchCreateRequest, WatchRequest};
use crate::telemetry::Diagnosis;
use crate::tools::report::{Check, Topic};

const MAX_METRICS: usize = 8 * 1024 * 1024;
const NEAR_QUOTA: f64 = 0.8;
const ALARMS: [&str; 2] = ["NOSPACE", "CORRUPT"];

pub struct Database {
    alarms: Vec<&'static str>,
    size: Option<f64>,
    quota: Option<f64>,
    header: Option<ResponseHeader>,
}

impl Database {
    pub async fn probe(
        connector: &Connector,
        target: &Target,
        channel: &Channel,
        status: Option<&StatusReply>,
        deadline: Instant,
    ) -> Self {
        let page = |path| {
            timeout_at(deadline, connector.request(target, path, "", MAX_METRICS))
                .map(|reply| Some(reply.ok()?.ok()?.body))
        };
        // Even a watch that is refused gets a header.
        let watch = WatchRequest::create(WatchCreateRequest { key: WATCHED_KEY.into(), ..Default::default() });
        let errors = async {
            match status {
                Some(status) => status.errors.concat(),
                // Some releases allow Status only to root.
                None => page("/health?serializable=true").await.unwrap_or_default(),
            }
        };
        let (errors, watched, metrics) =
            tokio::join!(errors, timeout_at(deadline, channel.call(&watch, Leader::Optional)), page("/metrics"));
        let alarms = ALARMS.into_iter().filter(|alarm| errors.contains(alarm)).collect();
        let gauge = |name: &str| {
            metrics.as_ref()?.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        };
        Self {
            alarms,
            size: gauge("etcd_mvcc_db_total_size_in_bytes"),
            quota: gauge("etcd_server_quota_backend_bytes"),
            header: watched.ok().and_then(Result::ok).map(|reply| reply.header),
        }
    }

    pub fn check(&self, subject: &str, status: Option<&StatusReply>) -> Check {
        let told =
            |figure: fn(&StatusReply) -> i64| status.map(figure).filter(|bytes| *bytes > 0).map(|bytes| bytes as f64);
        let (size, quota) =
            (told(|status| status.db_size).or(self.size), told(|status| status.db_size_quota).or(self.quota));
        let (mib, quota) = (|bytes: f64| bytes / 1_048_576.0, quota.filter(|quota| *quota > 0.0));
        let mut parts = vec![match (size, quota) {
            (Some(size), Some(quota)) => {
                format!("{:.1} MiB, {:.0}% of its quota of {:.1} MiB", mib(size), size / quota * 100.0, mib(quota))
            }
            (Some(size), None) => format!("{:.1} MiB, of a quota that cannot be seen", mib(size)),
            (None, _) => "its size cannot be seen".to_owned(),
        }];
        let header = self.header.or(status.map(|status| status.header));
        parts.extend(header.map(|header| format!("term {}, revision {}", header.raft_term, header.revision)));
        parts.extend(self.alarms.iter().map(|alarm| format!("alarm {alarm}")));
        let check = Check::new(Topic::Database, subject, parts.join("; "));
        match size.zip(quota) {
            _ if !self.alarms.is_empty() => check.failing(Diagnosis::Alarm.cause()),
            Some((size, quota)) if size > quota * NEAR_QUOTA => check.warning(Diagnosis::NearQuota.cause()),
            Some(_) => check,
            None => check.not_checked(),
        }
    }
}
