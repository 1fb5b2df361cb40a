//! Name look-ups through the system's resolver, as the app would make them.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use dns_lookup::LookupErrorKind;
use futures_util::future::BoxFuture;

use super::{Cache, HostPort};

/// How soon a pod's new address is seen.
const REFRESH_AFTER: Duration = Duration::from_secs(5);
/// An answer that did not fit is asked for again, but not more often than this.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Whether an old answer may stand in while a new one is fetched.
#[derive(Clone, Copy)]
pub enum Age {
    Recent,
    Fresh,
}

#[derive(Default)]
pub struct Dns {
    forward: Cache<String, Arc<[IpAddr]>>,
    reverse: Cache<IpAddr, Option<String>>,
}

impl Dns {
    /// Empty if the name does not resolve.
    pub async fn resolve(&self, host: &str, age: Age) -> Arc<[IpAddr]> {
        if let Ok(ip) = host.parse::<IpAddr>() {
            return [ip.to_canonical()].into();
        }
        let name = host.to_owned();
        let last = self.forward.last(&name);
        look_up(&self.forward, name, age, move |name| match dns_lookup::lookup_host(&name) {
            Ok(ips) => ips.map(|ip| ip.to_canonical()).collect(),
            // A resolver that is down does not make the last answer wrong.
            Err(error) if matches!(error.kind(), LookupErrorKind::Again) => last.unwrap_or_default(),
            Err(_) => Arc::default(),
        })
        .await
    }

    pub async fn addresses(&self, place: &HostPort, age: Age) -> Vec<SocketAddr> {
        self.resolve(&place.host, age).await.iter().map(|ip| SocketAddr::new(*ip, place.port)).collect()
    }

    /// The PTR name, not yet confirmed.
    pub async fn name_of(&self, ip: IpAddr, age: Age) -> Option<String> {
        look_up(&self.reverse, ip, age, |ip| dns_lookup::lookup_addr(&ip).ok().map(|name| name.to_ascii_lowercase()))
            .await
    }
}

fn look_up<K, V>(
    cache: &Cache<K, V>,
    key: K,
    age: Age,
    ask: impl FnOnce(K) -> V + Send + 'static,
) -> BoxFuture<'static, V>
where
    K: Clone + Eq + std::hash::Hash + Send + 'static,
    V: Clone + Default + Send + Sync + 'static,
{
    let question = key.clone();
    let ask = || async { tokio::task::spawn_blocking(|| ask(question)).await.unwrap_or_default() };
    match age {
        Age::Recent => cache.recent(key, REFRESH_AFTER, ask),
        Age::Fresh => cache.fresh(key, RETRY_AFTER, ask),
    }
}
