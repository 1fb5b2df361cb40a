//! Chooses, for each client URL in a member list, one that leads back through the sidecar.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{self, Instant, timeout_at};

use super::probe::BRIEFLY;
use super::{Directory, roster};
use crate::capture::own_addresses;
use crate::net::HostPort;
use crate::protocol::{ClientUrls, Member};
use crate::telemetry::Finding;
use crate::upstream::Age;

/// How long a reply waits for DNS and for members to say who they are.
const TIMEOUT: Duration = Duration::from_millis(700);
/// How much longer it waits for new aliases to reach the disk.
const SAVE_TIMEOUT: Duration = Duration::from_millis(200);

/// What is the same for every URL of one list.
struct Job<'a> {
    list: &'a [Member],
    own_addresses: Vec<IpAddr>,
    deadline: Instant,
}

impl Directory {
    /// The URLs to put in a list that an app got from `via`.
    pub async fn client_urls(self: Arc<Self>, mut list: Vec<Member>, via: SocketAddr) -> ClientUrls {
        let deadline = Instant::now() + TIMEOUT;
        let anonymous = list.iter().any(|member| member.id == 0);
        if anonymous || !self.is_current(&list) {
            let probe = self.probe(via, None, if anonymous { BRIEFLY } else { Duration::ZERO });
            if anonymous && let Ok(Ok(answer)) = timeout_at(deadline, probe).await {
                identify(&mut list, self.roster.lock().members(answer.responder.cluster));
            }
        }
        let job = Job { list: &list, own_addresses: own_addresses(), deadline };
        let of_member = |member| join_all(Member::urls(member).map(|url| self.client_url(url, member, &job)));
        let urls = join_all(list.iter().map(of_member)).await;
        _ = time::timeout(SAVE_TIMEOUT, self.aliases.save()).await;
        urls
    }

    /// Whether the roster agrees with a list. A reply may hold a single member, as for the leader.
    fn is_current(&self, list: &[Member]) -> bool {
        let roster = self.roster.lock();
        list.iter().all(|member| {
            roster.member(member.id).is_some_and(|(cluster, known)| {
                known.client_urls == member.client_urls
                    && (list.len() == 1 || roster.members(cluster).len() <= list.len())
            })
        })
    }

    async fn client_url(self: &Arc<Self>, url: &str, member: &Member, job: &Job<'_>) -> String {
        let (Some(place), Some((_, rest))) = (HostPort::from_url(url), url.split_once("://")) else {
            return url.to_owned();
        };
        if self.leads_to(&place, member, job).await {
            let same = format!("http://{rest}");
            // Without a port, the scheme was what chose it.
            return if HostPort::from_url(&same).as_ref() == Some(&place) { same } else { format!("http://{place}") };
        }
        match self.aliases.assign(member) {
            Ok(alias) => format!("http://{alias}"),
            // As it is, the URL fails or uses TLS; as `http` it could carry plaintext out of the pod.
            Err(problem) => {
                self.telemetry.finding(Finding::MemberListUnchanged, &problem);
                url.to_owned()
            }
        }
    }

    /// Whether an app that dials `place` is captured and reaches `member`.
    async fn leads_to(self: &Arc<Self>, place: &HostPort, member: &Member, job: &Job<'_>) -> bool {
        let Ok(addresses) = timeout_at(job.deadline, self.upstream.dns.addresses(place, Age::Recent)).await else {
            return false;
        };
        let unresolvable = |problem: &str| {
            self.telemetry
                .finding(Finding::UnresolvableMember, &format!("{} advertises {place}, which {problem}", member.name));
            false
        };
        if addresses.is_empty() {
            return unresolvable("does not resolve");
        }
        let local = addresses.iter().any(|address| address.ip().is_loopback() || address.ip().is_unspecified());
        let captured = addresses.iter().all(|address| self.is_captured(*address, job));
        if !local && !(captured && (member.id == 0 || roster::own_places(member, job.list).contains(place))) {
            return false;
        }
        let probes = addresses.iter().map(|address| timeout_at(job.deadline, self.recent_probe(*address, member)));
        let ids: Vec<_> =
            join_all(probes).await.into_iter().flatten().flatten().map(|answer| answer.responder.member).collect();
        let contradicted = member.id != 0 && ids.iter().any(|id| *id != member.id);
        match (local, contradicted) {
            // A member that is down keeps its URL: nothing says that it is wrong.
            (false, false) => true,
            (false, true) => unresolvable("leads to another member"),
            (true, false) if !ids.is_empty() => captured,
            (true, _) => unresolvable("is this pod"),
        }
    }

    fn is_captured(&self, address: SocketAddr, job: &Job<'_>) -> bool {
        let (capture, ip) = (&self.settings.capture, address.ip());
        !self.settings.no_capture
            && capture.etcd_ports.contains(&address.port())
            && capture.covers(ip)
            && !ip.is_unspecified()
            && (capture.capture_local || !ip.is_loopback() && !job.own_addresses.contains(&ip))
    }
}

impl Member {
    fn urls(&self) -> impl Iterator<Item = &str> {
        self.client_urls.iter().map(String::as_str)
    }
}

/// Gives bare URLs their members. Where several advertise the same one, each gets a turn.
fn identify(list: &mut [Member], known: &[Member]) {
    let mut unused: Vec<_> = known.iter().flat_map(|member| member.urls().map(move |url| (url, member))).collect();
    for entry in list.iter_mut().filter(|entry| entry.id == 0) {
        if let Some(position) = unused.iter().position(|(url, _)| entry.urls().any(|own| own == *url)) {
            *entry =
                Member { client_urls: std::mem::take(&mut entry.client_urls), ..unused.remove(position).1.clone() };
        }
    }
}
