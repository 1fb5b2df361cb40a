//! The settings of the running sidecar.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;

use super::{AppCaSettings, CaptureSettings, ClusterSettings, Conflict};
use crate::net::{BadValue, HostPort, port};

/// 0.15 is where etcd's own alert on slow calls fires.
const LATENCY_BUCKETS: &str = "0.0001,0.00025,0.0005,0.001,0.0025,0.005,0.01,0.025,0.05,0.1,0.15,0.25,0.5,1,2.5,5,10";
pub(super) const MAX_BUCKETS: usize = 64;

#[derive(Clone, Debug, clap::Args)]
pub struct RunSettings {
    /// l7 times every call and rewrites member lists; l4 only relays
    #[arg(long, value_enum, default_value_t = Mode::L7)]
    pub mode: Mode,

    /// Let the kernel encrypt, so that payloads can be spliced; auto does so only for bulk transfers, where it measures that as cheaper
    #[arg(long, value_enum, default_value_t = Ktls::Auto)]
    pub ktls: Ktls,

    /// Loopback address that leads to a healthy member of --endpoints
    #[arg(long, value_name = "ADDR", value_delimiter = ',', value_parser = RunSettings::listen_address)]
    pub listen: Vec<SocketAddr>,

    /// Which healthy member a connection to --listen gets: each in turn, the one with the shortest round trip, or the leader
    #[arg(long, value_enum, default_value_t = Prefer::Any)]
    pub prefer: Prefer,

    /// Run without capture rules; needs --listen
    #[arg(long)]
    pub no_capture: bool,

    /// Leave member lists as etcd sent them
    #[arg(long)]
    pub no_rewrite: bool,

    /// For an app that dials https://: pass its TLS through, or end it here and connect with the mounted identity
    #[arg(long, value_enum, default_value_t = AppTls::Pass)]
    pub app_tls: AppTls,

    /// With --app-tls terminate, refuse (keep) or serve (replace) an app that presents another etcd user's certificate
    #[arg(long, value_enum, default_value_t = AppIdentity::Keep)]
    pub app_identity: AppIdentity,

    /// The CA file that such apps read; the sidecar adds its CAs to those in it [default: app-ca.crt in --state-dir]
    #[arg(long, value_name = "FILE")]
    pub app_ca_file: Option<PathBuf>,

    /// Folders to mirror beside --app-ca-file, each with that bundle in place of one FILE; set by injection
    #[arg(long, value_name = "DIR:FILE,…", value_delimiter = ',', value_parser = Overlay::parse)]
    pub app_ca_overlays: Vec<Overlay>,

    #[command(flatten)]
    pub app_ca: AppCaSettings,

    /// Which JSON and v2 requests the sidecar serves itself, over gRPC: auto for JSON that the member would refuse; json or v2 for all of that API; or none
    #[arg(long, value_enum, value_name = "API,…", value_delimiter = ',', default_value = "auto")]
    pub translate: Vec<Translate>,

    /// The keys and calls that apps may use, and their limits; it is reloaded when it changes
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,

    /// Write a line of JSON for each call, with its keys, to this file; - is standard output
    #[arg(long, value_name = "FILE")]
    pub access_log: Option<PathBuf>,

    /// The memory that the gateway may use for large messages; calls wait their turn for it
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = memory_size)]
    pub gateway_memory: usize,

    /// Move apps off a member that does not serve while another does
    #[arg(long, value_enum, default_value = "on")]
    pub steer: Steer,

    /// Reset and refuse connections to a member that has no leader while another has, so that clients fail over
    #[arg(long)]
    pub fence_leaderless: bool,

    /// Upper bounds of the latency histograms, in seconds
    #[arg(long, value_name = "SECONDS,…", value_delimiter = ',', default_value = LATENCY_BUCKETS, value_parser = bucket)]
    pub latency_buckets: Vec<f64>,

    /// Directory that keeps the members' aliases and the CA for apps across restarts, and has the socket for tap
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// Where /metrics, /healthz, /readyz and /members are served: ADDR:PORT, or a port on all addresses
    #[arg(long, value_name = "ADDR", default_value = "15380", value_parser = RunSettings::bind_address)]
    pub admin: SocketAddr,

    /// The container that writes the identity's files; the sidecar waits for them, where it would otherwise exit
    #[arg(long, value_name = "NAME")]
    pub identity_from: Option<String>,

    /// Serve from a child process, and start that again at once if it crashes
    #[arg(long)]
    pub restart_on_crash: bool,

    /// Exit at the start if capture does not work, instead of running unready
    #[arg(long)]
    pub exit_unless_ready: bool,

    /// Threads that relay
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub threads: u16,

    /// Connections past this number are refused
    #[arg(long, value_name = "N", default_value_t = Self::DEFAULT_MAX_CONNECTIONS, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_connections: u32,

    /// How long a member has to accept a connection, and again to finish the TLS handshake
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = timeout)]
    pub connect_timeout: Duration,

    /// How long a new connection may stay silent
    #[arg(long, value_name = "TIME", default_value = "120s", value_parser = timeout)]
    pub first_byte_timeout: Duration,

    /// How long open connections are served after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = duration)]
    pub drain_timeout: Duration,

    /// Log unary calls that take longer than this
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = timeout)]
    pub slow_request: Duration,

    /// Format of the log on standard error
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,

    #[command(flatten)]
    pub capture: CaptureSettings,

    #[command(flatten)]
    pub cluster: ClusterSettings,
}

impl RunSettings {
    pub const DEFAULT_MAX_CONNECTIONS: u32 = 10_000;

    /// Refuses flags that contradict each other.
    pub fn check(&self) -> Result<(), Conflict> {
        if self.no_capture && self.listen.is_empty() {
            return Err(Conflict::Flags("--no-capture needs --listen, or no connection can arrive"));
        }
        if self.no_capture && !self.capture.http_proxy.is_empty() {
            return Err(Conflict::Flags("--http-proxy needs capture: drop it or --no-capture"));
        }
        if !self.listen.is_empty() && self.cluster.endpoints.is_empty() {
            return Err(Conflict::Flags("--listen needs --endpoints, the members that it leads to"));
        }
        // The port is not captured automatically: a hosted etcd may be on 443, like all other HTTPS traffic.
        let mut endpoints = self.cluster.endpoints.iter().filter(|_| self.listen.is_empty());
        if let Some(endpoint) = endpoints.find(|endpoint| !self.capture.etcd_ports.contains(&endpoint.port)) {
            return Err(Conflict::EndpointNotCaptured(endpoint.clone()));
        }
        if self.app_tls == AppTls::Terminate && self.state_dir.is_none() {
            return Err(Conflict::Flags(
                "--app-tls terminate needs --state-dir, since apps read their CA once and it must outlive restarts",
            ));
        }
        if self.app_tls == AppTls::Pass && (self.app_ca_file.is_some() || !self.app_ca_overlays.is_empty()) {
            return Err(Conflict::Flags("--app-ca-file and --app-ca-overlays need --app-tls terminate"));
        }
        if self.latency_buckets.len() > MAX_BUCKETS || !self.latency_buckets.is_sorted_by(|one, next| one < next) {
            return Err(Conflict::Buckets);
        }
        if self.translate.contains(&Translate::None) && self.translate.len() > 1 {
            return Err(Conflict::Flags("--translate none cannot be combined with another value"));
        }
        if self.mode == Mode::L4 && self.always_translates() {
            return Err(Conflict::Flags("--translate needs --mode l7, since it reads every request"));
        }
        if self.mode == Mode::L4 && self.judges_calls() {
            return Err(Conflict::Flags("--policy and --access-log need --mode l7, since they read every request"));
        }
        if self.policy.as_ref().zip(self.access_log.as_ref()).is_some_and(|(policy, log)| is_same_file(policy, log)) {
            return Err(Conflict::Flags("--access-log is the --policy file, which it would damage: name a new one"));
        }
        let mut files =
            self.cluster.identities().into_iter().flat_map(|source| [source.cacert, source.cert, source.key]);
        if self.app_ca_path().is_some_and(|path| files.any(|file| is_same_file(&file, &path))) {
            return Err(Conflict::Flags(
                "--app-ca-file is a file of the identity, which it would overwrite: name a new one",
            ));
        }
        let is_listener = |endpoint: &&HostPort| {
            self.listen.iter().any(|listen| {
                listen.port() == endpoint.port && endpoint.ip().map_or(endpoint.is_local(), |ip| ip == listen.ip())
            })
        };
        if let Some(endpoint) = self.cluster.endpoints.iter().find(is_listener) {
            return Err(Conflict::EndpointIsListener(endpoint.clone()));
        }
        self.cluster.check().and(self.capture.check())
    }

    /// Whether every call goes through the gateway, to be judged or logged.
    pub fn judges_calls(&self) -> bool {
        self.policy.is_some() || self.access_log.is_some()
    }

    pub fn translates(&self, api: Translate) -> bool {
        self.mode == Mode::L7 && self.translate.contains(&api)
    }

    /// Whether the gateway serves every connection that is not gRPC's, whatever the member could serve itself.
    pub fn always_translates(&self) -> bool {
        self.translate.iter().any(|api| matches!(api, Translate::Json | Translate::V2))
    }

    /// The CA file that apps must trust. `None` unless the sidecar terminates their TLS.
    pub fn app_ca_path(&self) -> Option<PathBuf> {
        let default = || Some(self.state_dir.as_ref()?.join("app-ca.crt"));
        self.app_ca_file.clone().or_else(default).filter(|_| self.app_tls == AppTls::Terminate)
    }

    /// Reads an address to listen on. A port alone means every address, written `[::]`.
    pub fn bind_address(text: &str) -> Result<SocketAddr, BadValue> {
        let text = text.trim();
        if let Ok(port) = port(text.strip_prefix(':').unwrap_or(text)) {
            return Ok((Ipv6Addr::UNSPECIFIED, port).into());
        }
        if let Some(Ok(port)) = text.strip_prefix("localhost:").map(port) {
            return Ok((Ipv4Addr::LOCALHOST, port).into());
        }
        match text.parse::<SocketAddr>() {
            Ok(address) if address.port() != 0 => Ok(address),
            _ => Err(BadValue::Expected("an IP address and a port, such as 127.0.0.1:2379")),
        }
    }

    pub fn listen_address(text: &str) -> Result<SocketAddr, BadValue> {
        match Self::bind_address(text)? {
            address if address.ip().is_loopback() => Ok(address),
            _ => Err(BadValue::Expected(
                "a loopback address such as 127.0.0.1:2379, since whoever connects acts with the pod's identity",
            )),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    L7,
    L4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Steer {
    On,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum AppTls {
    Pass,
    Terminate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum AppIdentity {
    Keep,
    Replace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Translate {
    Auto,
    Json,
    V2,
    None,
}

/// One of an app's volumes, and the file in it that the app takes for its CA.
#[derive(Clone, Debug)]
pub struct Overlay {
    pub volume: PathBuf,
    pub file: PathBuf,
}

impl Overlay {
    fn parse(text: &str) -> Result<Self, BadValue> {
        let is_inside = |file: &str| {
            !file.is_empty() && Path::new(file).components().all(|part| matches!(part, Component::Normal(_)))
        };
        let (volume, file) = text
            .split_once(':')
            .filter(|(_, file)| is_inside(file))
            .ok_or(BadValue::Expected("DIR:FILE, with a FILE inside DIR"))?;
        Ok(Self { volume: volume.into(), file: file.into() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Ktls {
    Auto,
    On,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Prefer {
    Any,
    Nearest,
    Leader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// The output format of `doctor`, `check`, `tap` and `top`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Output {
    Text,
    Json,
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let id = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    id(one).is_some_and(|one| id(other) == Some(one))
}

fn memory_size(text: &str) -> Result<usize, BadValue> {
    let size = text.trim().parse().ok().filter(|size| (ByteSize::mb(8)..=ByteSize::gib(64)).contains(size));
    size.and_then(|size| size.as_u64().try_into().ok())
        .ok_or(BadValue::Expected("a size from 8MiB to 64GiB, such as 64MiB"))
}

fn bucket(text: &str) -> Result<f64, BadValue> {
    let seconds = text.trim().parse().ok().or_else(|| Some(duration(text).ok()?.as_secs_f64()));
    seconds
        .filter(|seconds: &f64| seconds.is_finite() && *seconds > 0.0)
        .ok_or(BadValue::Expected("seconds above zero, such as 0.05"))
}

/// A day at most, so that adding it to a clock cannot overflow.
fn duration(text: &str) -> Result<Duration, BadValue> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= Duration::from_secs(86_400) => Ok(duration),
        _ => Err(BadValue::Expected("a duration of at most 24h, such as 500ms or 30s")),
    }
}

pub fn timeout(text: &str) -> Result<Duration, BadValue> {
    match duration(text)? {
        Duration::ZERO => Err(BadValue::Expected("a duration above zero")),
        duration => Ok(duration),
    }
}
