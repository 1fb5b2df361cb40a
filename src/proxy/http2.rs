//! Serves an HTTP/2 connection. Its first call is held until it has shown the connection's API, and whom the app meant.
//!
//! A gRPC client makes no call before a server has greeted it, so the sidecar has to connect on a guess. If the call
//! shows that the guess was wrong, another server takes the connection over, and the app notices nothing.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::connection::{Outcome, observer};
use super::destination::{Destination, Route};
use super::first_bytes::{linger, read_until};
use super::plan::Plan;
use super::recorder::Recorder;
use super::setback::{Obstacle, Setback};
use super::steering::Detour;
use super::supervisor::{Pause, Supervisor};
use super::upstream::{Peer, ReachedMember, Upstream};
use super::{Proxy, translated};
use crate::capture::app_socket;
use crate::config::Steer;
use crate::etcd::Api;
use crate::gateway::Opening;
use crate::net::Work;
use crate::protocol::{FirstCall, Protocol, Sides, Takeover, empty_settings, go_away};
use crate::relay::{DataPath, Link, Relay};
use crate::routing::{Candidate, Intent, STAGGER, UnnamedClient};
use crate::telemetry::Refusal;

/// How long an app that the sidecar itself has greeted may take to make a call.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// What the app has sent so far.
enum Start {
    Fresh(Vec<u8>),
    /// It has been greeted by another server, and its first call is among these bytes.
    Takeover(Box<Takeover>),
}

/// How one member's part in the connection has ended.
enum Turn {
    Done(Outcome),
    Redial(Redial, Box<Takeover>),
}

/// The first call needs another handshake.
struct Redial {
    dialled: SocketAddr,
    intent: Intent,
    /// Such a call is never steered: some clients give their first endpoint's name with it, whichever member they mean.
    is_about_member: bool,
}

/// What is done with the first call.
enum Course {
    Send,
    Gateway(Box<ReachedMember>),
    Redial(Redial),
}

/// For a plaintext connection that the rules have brought here.
pub async fn serve_captured(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    route: Route<'_>,
    client: UnnamedClient,
    first_bytes: Vec<u8>,
) -> Result<Outcome, Setback> {
    match Box::pin(Work::Handshakes.in_turns(route.connect_on_guess(client))).await {
        Ok(upstream) => serve(proxy, app, upstream, client, first_bytes).await,
        Err(Setback::NoServer(obstacle)) => Box::pin(serve_by_name(proxy, app, client, obstacle, first_bytes)).await,
        Err(setback) => Err(setback),
    }
}

pub async fn serve(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    upstream: Upstream,
    client: UnnamedClient,
    first_bytes: Vec<u8>,
) -> Result<Outcome, Setback> {
    match take_turn(proxy, app, upstream, client, Start::Fresh(first_bytes)).await? {
        Turn::Done(outcome) => Ok(outcome),
        Turn::Redial(Redial { dialled, intent, is_about_member }, takeover) => {
            let mut route = Route::new(proxy, Destination::Address(dialled));
            if is_about_member {
                route.forgo_steering();
            }
            Box::pin(redial(proxy, app, route, client, intent, takeover)).await
        }
    }
}

/// For a connection that no server has taken. With its name, the app's own dialler might have tried another address, or
/// got through a router. The only way to learn that name is to greet the app in a member's place.
async fn serve_by_name(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    client: UnnamedClient,
    obstacle: Obstacle,
    mut bytes: Vec<u8>,
) -> Result<Outcome, Setback> {
    let dialled = client.dialled;
    if obstacle == Obstacle::Other || !proxy.router.is_name_worth_asking(client) {
        return Err(Setback::NoServer(obstacle));
    }
    // A client with other endpoints is connected to those first.
    sleep(STAGGER).await;
    let mut first_call = FirstCall::default();
    first_call.note_member_bytes(&empty_settings());
    app.write(&empty_settings()).await.map_err(|_| Setback::Harmless)?;
    let reading = async {
        loop {
            first_call.push(&std::mem::take(&mut bytes));
            if let Some(authority) = first_call.authority() {
                return Ok(Intent::of_authority(&authority));
            }
            read_until(app, &mut bytes, Duration::MAX, |bytes| (!bytes.is_empty()).then_some(())).await?;
        }
    };
    let intent = timeout(FIRST_CALL_TIMEOUT, reading).await.unwrap_or(Err(Setback::Harmless))?;
    let _open = proxy.router.note_first_call(client, &intent);
    let is_grpc = first_call.api() == Some(Api::Grpc);
    let takeover = match first_call.into_takeover() {
        Some(takeover) if is_grpc && proxy.router.leads_to(&intent, dialled).await => takeover,
        _ => return Err(turn_away(app, Setback::NoServer(obstacle)).await),
    };
    let mut route = Route::new(proxy, Destination::Address(dialled));
    if obstacle == Obstacle::Unreachable {
        route.skip(dialled);
    }
    redial(proxy, app, route, client, intent, takeover.into()).await
}

async fn redial(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    route: Route<'_>,
    client: UnnamedClient,
    intent: Intent,
    takeover: Box<Takeover>,
) -> Result<Outcome, Setback> {
    let upstream = match Box::pin(route.connect_for_call(intent)).await {
        Ok(upstream) => upstream,
        Err(setback) => return Err(turn_away(app, setback).await),
    };
    match take_turn(proxy, app, upstream, client, Start::Takeover(takeover)).await? {
        Turn::Done(outcome) => Ok(outcome),
        // Only a connection that awaits its name is dialled again.
        Turn::Redial(..) => Err(Setback::Harmless),
    }
}

async fn take_turn(
    proxy: &Arc<Proxy>,
    app: &mut Link,
    upstream: Upstream,
    client: UnnamedClient,
    start: Start,
) -> Result<Turn, Setback> {
    // The gate must hear the greetings, so the connection counts as gRPC's until its first call.
    let plan = proxy.plan(Protocol::Http2, Api::Grpc, None).await;
    let (mut supervisor, mut recorder) = Supervisor::start(proxy, app, &upstream, plan)?;
    supervisor.allow_steering(client, &mut recorder);
    let turn = relay(&mut supervisor, &mut recorder, app, upstream, start, plan).await;
    supervisor.finish(recorder);
    match turn {
        Err(Unserved::BeforeFirstCall(setback)) => Err(Box::pin(turn_away(app, setback)).await),
        Err(Unserved::Later(setback)) => Err(setback),
        Ok(turn) => Ok(turn),
    }
}

/// When a setback came.
enum Unserved {
    /// No call has been sent, so the client may be told to send it elsewhere.
    BeforeFirstCall(Setback),
    Later(Setback),
}

async fn relay(
    supervisor: &mut Supervisor<'_>,
    recorder: &mut Recorder,
    app: &mut Link,
    upstream: Upstream,
    start: Start,
    plan: Plan,
) -> Result<Turn, Unserved> {
    let Upstream { mut connected, peer, .. } = upstream;
    let Peer::Member(member) = peer else { return Err(Unserved::Later(Setback::Harmless)) };
    let (first_bytes, filters) = match start {
        Start::Fresh(bytes) => (bytes, None),
        Start::Takeover(takeover) => (takeover.replay, Some(takeover.filters)),
    };
    let observer = observer(supervisor.proxy, Protocol::Http2, None);
    let links = Sides { app: &mut *app, member: &mut connected.link };
    let mut relay = Relay::new(links, first_bytes, observer, &mut *recorder);
    supervisor.follow_plan(plan, &mut relay);
    relay.hold_first_call(filters);
    let ending = match supervisor.run(&mut relay).await {
        Pause::Ended(ending) => ending,
        Pause::FirstCall(authority) => {
            let course = Box::pin(choose_course(supervisor, &mut relay, member, &authority)).await;
            let too_much = || Unserved::BeforeFirstCall(Setback::Harmless);
            match course.map_err(Unserved::BeforeFirstCall)? {
                Course::Send => supervisor.run_to_end(&mut relay).await,
                Course::Redial(redial) => {
                    return Ok(Turn::Redial(redial, relay.hand_over().ok_or_else(too_much)?.into()));
                }
                Course::Gateway(member) => {
                    // A member that has had the app's SETTINGS cannot be given the sidecar's own preface.
                    let is_unused = relay.member_is_unused();
                    let opening = Opening::Http2(relay.hand_over().ok_or_else(too_much)?);
                    drop(relay);
                    let unused = is_unused.then_some(connected);
                    let served = Box::pin(translated::serve(supervisor, recorder, app, opening, *member, unused)).await;
                    return served.map(Turn::Done).map_err(Unserved::Later);
                }
            }
        }
    };
    drop(relay);
    supervisor.conclude_relay(ending, &connected, recorder).map(Turn::Done).map_err(Unserved::Later)
}

/// With [`Course::Send`], the call is on its way.
async fn choose_course(
    supervisor: &mut Supervisor<'_>,
    relay: &mut Relay<'_, Recorder>,
    mut member: Box<ReachedMember>,
    authority: &str,
) -> Result<Course, Setback> {
    let proxy = supervisor.proxy;
    // Headers that cannot be read are the gate's to deny.
    let api = relay.first_call_api().unwrap_or(Api::Grpc);
    let address = member.dialer.target.at.address;
    if let Some(client) = member.awaits_name {
        let dialled = client.dialled;
        let intent = Intent::of_authority(authority);
        supervisor.open_mark = Some(proxy.router.note_first_call(client, &intent));
        let candidate = Candidate { target: &member.dialer.target, server: &member.server };
        if dialled != address && !proxy.router.may_move(client, address, &intent).await {
            return Err(Setback::refused(Refusal::MemberDown, dialled));
        }
        let is_about_member = relay.first_call_is_about_member();
        let is_avoided = proxy.settings.steer == Steer::On && proxy.health.avoids_address(dialled);
        let needs_redial = if api != Api::Grpc {
            false
        } else if dialled != address {
            is_avoided && is_about_member
        } else if proxy.router.needs_own_handshake(&intent, candidate).await {
            true
        } else if is_avoided && !is_about_member {
            proxy.steering.detour(&address.into(), intent.names()).await == Some(Detour::OtherAddress)
        } else {
            false
        };
        if needs_redial {
            return Ok(Course::Redial(Redial { dialled, intent, is_about_member }));
        }
        let admitted = proxy.router.admit_first_call(&intent, candidate).await;
        admitted.map_err(|failure| Setback::failed(address, failure))?;
        supervisor.note_name(&intent, &member.server, relay.sink());
        member.dialer.intent = intent;
    }
    let plan = proxy.plan(Protocol::Http2, api, Some(&member.dialer)).await;
    supervisor.note_authority(authority);
    supervisor.note_api(api, &member.dialer);
    if app_socket::has_left(relay.app().socket()) {
        return Err(Setback::refused(Refusal::AppLeft, address));
    }
    if plan == Plan::Gateway {
        return Ok(Course::Gateway(member));
    }
    if api != Api::Grpc {
        supervisor.follow_plan(plan, relay);
    }
    if relay.send_first_call() { Ok(Course::Send) } else { Err(Setback::refused(Refusal::AppLeft, address)) }
}

/// Tells the client that none of its calls was sent, and why. Returns the setback.
async fn turn_away(app: &mut Link, setback: Setback) -> Setback {
    let cause = setback.cause();
    linger(app, &go_away(&format!("etcd-sidecar: {}: {}", cause.label, cause.cause))).await;
    setback
}
