//! Chooses, for each client URL in a member list, one that leads back through the sidecar.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout, timeout_at};

use super::Aliases;
use crate::capture::{Monitor, Observed, Verdict};
use crate::etcd::{ClientUrls, Member, MemberId, MemberList};
use crate::membership::{ANSWER_TTL, Cluster, ClusterKey, Event, MemberKey, Membership, ServerNames};
use crate::net::{self, Age, HostPort, NamedAddress};
use crate::telemetry::{Finding, Telemetry};

/// How long a reply waits for DNS and for members to say who they are.
const TIMEOUT: Duration = Duration::from_millis(700);
/// How much longer it waits for new aliases to reach the disk.
const SAVE_TIMEOUT: Duration = Duration::from_millis(200);

pub struct UrlChooser {
    pub membership: Arc<Membership>,
    pub aliases: Arc<Aliases>,
    /// The first `--listen` address, if there is one.
    pub listener: Option<SocketAddr>,
    pub telemetry: Arc<Telemetry>,
    /// `None` with `--no-capture`.
    pub capture: Option<Monitor>,
}

/// The connection that a list came by.
#[derive(Clone)]
pub struct Origin {
    pub at: NamedAddress,
    pub responder: Option<MemberKey>,
    /// The `--listen` address or the alias that the app dialled, unless it was captured.
    pub listener: Option<SocketAddr>,
    /// `https` if the app's own TLS was ended here, else `http`.
    pub scheme: &'static str,
}

/// What is the same for every URL of one list.
struct ListContext<'a> {
    /// `None` if it is not known whose list this is.
    cluster: Option<ClusterKey>,
    list: &'a [Member],
    origin: Origin,
    /// Set if it is known what they do to this app's connections.
    rules: Option<Observed>,
    deadline: Instant,
}

impl UrlChooser {
    pub async fn choose(&self, list: MemberList, origin: Origin) -> ClientUrls {
        let deadline = Instant::now() + TIMEOUT;
        // Only all the names together show whether members share an address.
        let endpoints: Vec<_> = list.members.iter().flat_map(Member::client_endpoints).collect();
        let resolving =
            join_all(endpoints.iter().map(|endpoint| self.membership.connector.dns.addresses(endpoint, Age::Recent)));
        let (cluster, rules, _) = tokio::join!(
            self.cluster_of(&list, &origin, deadline),
            self.rules(&origin, deadline),
            timeout(TIMEOUT / 2, resolving)
        );
        let mut list = list.members;
        if let Some(key) = cluster {
            identify(&mut list, self.membership.snapshot().members(key));
        }
        let context = ListContext { cluster, list: &list, origin, rules, deadline };
        let mut members = Vec::new();
        for member in &list {
            members.push(join_all(member.client_urls.iter().map(|url| self.client_url(url, member, &context))));
        }
        join_all(members).await
    }

    /// If the app's list is news, the sidecar reads it too. Where etcd keeps it from the sidecar, the app's will do.
    async fn cluster_of(&self, list: &MemberList, origin: &Origin, deadline: Instant) -> Option<ClusterKey> {
        let agrees = |cluster: &&Cluster| {
            origin.responder.is_none_or(|responder| responder.cluster == cluster.key)
                && !list.members.is_empty()
                && cluster.agrees_with(&list.members, list.is_complete)
        };
        if let Some(cluster) = self.membership.snapshot().clusters().find(agrees) {
            return Some(cluster.key);
        }
        let has_ids = list.members.iter().all(|member| member.id != MemberId::NONE);
        let probe = self.membership.probe(&origin.at, if has_ids { Duration::ZERO } else { ANSWER_TTL });
        let membership = self.membership.clone();
        let list = list.clone();
        let responder = origin.responder;
        let probing = tokio::spawn(async move {
            let answer = probe.await.ok()?;
            let cluster = responder.or(answer.responder)?.cluster;
            if answer.refusal.is_some() && has_ids && list.is_complete {
                membership.apply(Event::Listed(cluster, answer.list(list.members))).await;
            }
            Some(answer.cluster().unwrap_or(cluster))
        });
        let probed = timeout_at(deadline, probing).await.ok().and_then(|probed| probed.ok()?);
        let replied = origin.responder.map(|responder| responder.cluster);
        // The reply's ids are those of this connection, but only the probe's list can show that it is a twin's.
        probed.filter(|probed| replied.is_none_or(|replied| replied.id == probed.id)).or(replied)
    }

    async fn rules(&self, origin: &Origin, deadline: Instant) -> Option<Observed> {
        let rules = timeout_at(deadline, self.capture.as_ref()?.observe()).await.ok()?.ok()?;
        if !rules.flags_match {
            self.telemetry.finding(Finding::CaptureFlagsDiffer, "");
            return None;
        }
        // An app that came by a listener may be one of those that the rules leave alone.
        if rules.some_uids_are_exempt && origin.listener.is_some() {
            return None;
        }
        Some(rules)
    }

    async fn client_url(&self, url: &str, member: &Member, context: &ListContext<'_>) -> String {
        let Some(endpoint) = HostPort::from_url(url) else { return url.to_owned() };
        let Some((_, rest)) = url.split_once("://") else { return url.to_owned() };
        let scheme = context.origin.scheme;
        // A server with no id can have no alias, but the way that the app came still leads to it.
        if member.id == MemberId::NONE
            && let Some(listener) = context.origin.listener
        {
            return format!("{scheme}://{listener}");
        }
        // A connection that was open when --endpoints moved must not teach its app the way back.
        if context.origin.listener.is_some()
            && let Some(listener) = self.listener
            && context.cluster.is_some_and(|cluster| self.aliases.is_former_default(cluster))
        {
            return format!("{scheme}://{listener}");
        }
        if self.leads_to(&endpoint, member, context).await {
            let same = format!("{scheme}://{rest}");
            // Without a port, the scheme was what chose it.
            return if HostPort::from_url(&same).as_ref() == Some(&endpoint) {
                same
            } else {
                format!("{scheme}://{endpoint}")
            };
        }
        match self.aliases.assign(context.cluster, member) {
            Ok(alias) => {
                _ = timeout(SAVE_TIMEOUT, self.aliases.saved(alias)).await;
                format!("{scheme}://{alias}")
            }
            // As it is, the URL fails or uses TLS; as `http` it could carry plaintext out of the pod.
            Err(problem) => {
                self.telemetry.finding(Finding::MemberListUnchanged, &problem.to_string());
                url.to_owned()
            }
        }
    }

    /// Whether an app that dials `endpoint` is captured and reaches `member`.
    async fn leads_to(&self, endpoint: &HostPort, member: &Member, context: &ListContext<'_>) -> bool {
        let dns = &self.membership.connector.dns;
        let Ok(addresses) = timeout_at(context.deadline, dns.addresses(endpoint, Age::Recent)).await else {
            return false;
        };
        if addresses.is_empty() {
            self.report_unresolvable(member, endpoint, "does not resolve");
            return false;
        }
        let is_local = addresses.iter().any(|address| net::is_local(address.ip()));
        let is_captured = addresses.iter().all(|address| {
            !address.ip().is_unspecified()
                && context.rules.as_ref().is_some_and(|rules| rules.verdict(*address) == Verdict::Etcd)
        });
        let has_id = member.id != MemberId::NONE;
        if !is_local && !(is_captured && (!has_id || member.own_endpoints(context.list).contains(endpoint))) {
            return false;
        }
        let names: Vec<_> = addresses.iter().map(|address| self.membership.names_at(*address)).collect();
        let probe = |names: &ServerNames| {
            timeout_at(
                context.deadline,
                self.membership.probe_member(context.cluster, member, &names.by(endpoint), Age::Recent),
            )
        };
        let answers: Vec<_> = join_all(names.iter().map(probe)).await.into_iter().flatten().flatten().collect();
        let mut responders = answers.iter().filter_map(|answer| answer.responder);
        let is_anothers = has_id && responders.any(|responder| responder.member != member.id);
        if is_local {
            if is_anothers || answers.is_empty() {
                self.report_unresolvable(member, endpoint, "is this pod");
                return false;
            }
            return is_captured;
        }
        if is_anothers {
            self.report_unresolvable(member, endpoint, "leads to another member");
            return false;
        }
        // A member that is down keeps its URL: nothing says that it is wrong. A router's address does not
        // tell the sidecar which member is meant.
        !names.iter().any(ServerNames::is_ambiguous)
    }

    fn report_unresolvable(&self, member: &Member, endpoint: &HostPort, problem: &str) {
        let detail = format!("{} advertises {endpoint}, which {problem}", member.name);
        self.telemetry.finding(Finding::UnresolvableMember, &detail);
    }
}

/// Gives bare URLs their members. Where several advertise the same one, each gets a turn.
fn identify(list: &mut [Member], known: &[Member]) {
    let mut unused: Vec<_> =
        known.iter().flat_map(|member| member.client_urls.iter().map(move |url| (url, member))).collect();
    for entry in list.iter_mut().filter(|entry| entry.id == MemberId::NONE) {
        if let Some(position) = unused.iter().position(|(url, _)| entry.client_urls.contains(url)) {
            let (_, member) = unused.remove(position);
            let client_urls = std::mem::take(&mut entry.client_urls);
            *entry = Member { client_urls, ..member.clone() };
        }
    }
}
