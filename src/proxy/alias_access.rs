//! Refuses an alias to users whom the rules do not capture. They would otherwise act with the pod's identity.

use tokio::net::TcpStream;

use super::Proxy;
use crate::capture::app_socket;
use crate::net::Owner;
use crate::telemetry::Refusal;

/// Whether this app may use the alias. A refusal is counted here.
pub async fn is_allowed(proxy: &Proxy, app: &TcpStream) -> bool {
    // A listener is open to every user, and so are the aliases that its member lists name.
    let (Some(rules), []) = (&proxy.urls.capture, &proxy.settings.listen[..]) else { return true };
    let uid = app_socket::owner(app).and_then(Owner::uid);
    let is_allowed = uid == Some(nix::unistd::geteuid().as_raw()) || rules.captures(uid).await;
    if !is_allowed {
        let detail = uid.map_or("its uid is not known".to_owned(), |uid| format!("uid {uid}"));
        proxy.telemetry.refused(Refusal::UserNotCaptured, Some(&detail));
    }
    is_allowed
}
