//! Refuses an alias to users whom the rules do not capture. They would otherwise act with the pod's identity.

use tokio::net::TcpStream;

use super::Proxy;
use super::setback::Setback;
use crate::capture::app_socket;
use crate::net::Owner;
use crate::telemetry::Refusal;

pub async fn check(proxy: &Proxy, app: &TcpStream) -> Result<(), Setback> {
    // A listener is open to every user, and so are the aliases that its member lists name.
    let (Some(rules), []) = (&proxy.urls.capture, &proxy.settings.listen[..]) else { return Ok(()) };
    let uid = app_socket::owner(app).and_then(Owner::uid);
    if uid == Some(nix::unistd::geteuid().as_raw()) || rules.captures(uid).await {
        return Ok(());
    }
    let detail = uid.map_or("its uid is not known".to_owned(), |uid| format!("uid {uid}"));
    Err(Setback::refused(Refusal::UserNotCaptured, detail))
}
