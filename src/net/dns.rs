//! Name look-ups through the system's resolver, as the app would make them.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use dns_lookup::{LookupError, LookupErrorKind};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;

use super::{Cache, HostPort};

/// How soon a pod's new address is seen.
const REFRESH_AFTER: Duration = Duration::from_secs(5);
/// How often an answer may be fetched again for a caller that found it wrong.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Whether a stale answer may be returned while a new one is fetched.
#[derive(Clone, Copy)]
pub enum Age {
    Recent,
    Fresh,
    /// No stored answer will do. Callers that ask at the same time still share one look-up.
    New,
}

/// Shared by every [`Dns`], because `/checkup` has its own and uses the same pool of blocking threads.
static THREADS: Semaphore = Semaphore::const_new(Dns::MAX_THREADS);

#[derive(Default)]
pub struct Dns {
    forward: Cache<String, Answer<Arc<[IpAddr]>>>,
    reverse: Cache<IpAddr, Answer<Option<String>>>,
    full_names: Cache<String, Answer<Option<String>>>,
}

#[derive(Clone)]
struct Answer<V> {
    value: V,
    /// The resolver failed, and this is an earlier answer.
    is_stale: bool,
}

impl Dns {
    /// A look-up blocks a thread. These are enough that a hung resolver leaves room for other names,
    /// and the runtime needs more than these, or it could not write a file or render a scrape meanwhile.
    pub const MAX_THREADS: usize = 128;

    /// Empty if the name does not resolve.
    pub async fn resolve(&self, host: &str, age: Age) -> Arc<[IpAddr]> {
        if let Ok(ip) = host.parse::<IpAddr>() {
            return [ip.to_canonical()].into();
        }
        self.look_up(&self.forward, host.to_owned(), age, |name| {
            Ok(dns_lookup::lookup_host(&name)?.map(|ip| ip.to_canonical()).collect())
        })
        .await
    }

    pub async fn addresses(&self, endpoint: &HostPort, age: Age) -> Vec<SocketAddr> {
        self.resolve(&endpoint.host, age).await.iter().map(|ip| SocketAddr::new(*ip, endpoint.port)).collect()
    }

    /// Recent addresses, or fresh ones if the name did not resolve last time.
    pub async fn addresses_to_dial(&self, endpoint: &HostPort) -> Vec<SocketAddr> {
        match self.addresses(endpoint, Age::Recent).await {
            addresses if addresses.is_empty() => self.addresses(endpoint, Age::Fresh).await,
            addresses => addresses,
        }
    }

    /// Whether the cached answer for `endpoint` has this address. Makes no look-up.
    pub fn is_known_at(&self, endpoint: &HostPort, address: SocketAddr) -> bool {
        endpoint.port == address.port()
            && self.forward.last_ever(&endpoint.host).is_some_and(|answer| answer.value.contains(&address.ip()))
    }

    /// Whether the last look-up of a name failed, so that its cached addresses may have been reused by other hosts.
    pub fn is_stale(&self, host: &str) -> bool {
        self.forward.last_ever(&host.to_owned()).is_some_and(|answer| answer.is_stale)
    }

    /// The name with the first search domain under which it exists, as in `etcd.db.svc.cluster.local` for `etcd`.
    /// Unlike the resolver's canonical name, no CNAME can make this someone else's.
    pub async fn full_name(&self, host: &str) -> Option<String> {
        self.look_up(&self.full_names, host.to_owned(), Age::Recent, |host| {
            let (config, _) = resolv_conf::Config::parse_with_errors(&std::fs::read("/etc/resolv.conf")?);
            for domain in config.get_last_search_or_domain() {
                let full = format!("{host}.{}", domain.trim_end_matches('.').to_ascii_lowercase());
                match dns_lookup::lookup_host(&full) {
                    Err(error) if is_no_such_name(&error) => {}
                    found => return found.map(|_| Some(full.clone())),
                }
            }
            Ok(None)
        })
        .await
    }

    /// The PTR name, not yet confirmed.
    pub async fn name_of(&self, ip: IpAddr, age: Age) -> Option<String> {
        self.look_up(&self.reverse, ip, age, |ip| Ok(Some(dns_lookup::lookup_addr(&ip)?.to_ascii_lowercase()))).await
    }

    fn look_up<K, V>(
        &self,
        cache: &Cache<K, Answer<V>>,
        key: K,
        age: Age,
        ask: fn(K) -> Result<V, LookupError>,
    ) -> BoxFuture<'static, V>
    where
        K: Clone + Eq + std::hash::Hash + Send + 'static,
        V: Clone + Default + Send + Sync + 'static,
    {
        let (question, last) = (key.clone(), cache.last_ever(&key));
        let ask = move || async move {
            let _thread = THREADS.acquire().await;
            match tokio::task::spawn_blocking(move || ask(question)).await {
                Ok(Ok(value)) => Answer { value, is_stale: false },
                Ok(Err(error)) if is_no_such_name(&error) => Answer { value: V::default(), is_stale: false },
                // A resolver that is down or failing does not make the last answer wrong.
                _ => Answer { value: last.map(|last| last.value).unwrap_or_default(), is_stale: true },
            }
        };
        let answer = match age {
            Age::Recent => cache.recent(key, REFRESH_AFTER, ask),
            Age::Fresh => cache.fresh(key, RETRY_AFTER, ask),
            Age::New => cache.fresh(key, Duration::ZERO, ask),
        };
        answer.map(|answer| answer.value).boxed()
    }
}

fn is_no_such_name(error: &LookupError) -> bool {
    matches!(error.kind(), LookupErrorKind::NoName | LookupErrorKind::NoData)
}
