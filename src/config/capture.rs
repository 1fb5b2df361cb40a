//! Which traffic is captured, and how the rules are installed.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::Conflict;
use super::shared::as_text;
use crate::net::{BadValue, ProxyAddress, port};

/// The uid that the rules exempt unless told otherwise.
pub const DEFAULT_PROXY_UID: u32 = 2379;

/// Shared by `init`, `run` and `doctor`, which must be given the same values.
#[derive(Clone, Debug, PartialEq, clap::Args, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "Capture")]
pub struct CaptureSettings {
    /// Destination ports that are etcd's
    #[arg(long, value_name = "PORT,…", value_delimiter = ',', default_value = "2379", value_parser = port)]
    pub etcd_ports: Vec<u16>,

    /// Capture only these destinations [default: all]
    #[arg(long, value_name = "CIDR,…", value_delimiter = ',', value_parser = CaptureSettings::cidr)]
    #[serde(with = "as_text")]
    pub include_cidrs: Vec<IpNet>,

    /// Never capture these destinations
    #[arg(long, value_name = "CIDR,…", value_delimiter = ',', value_parser = CaptureSettings::cidr)]
    #[serde(with = "as_text")]
    pub exclude_cidrs: Vec<IpNet>,

    /// Loopback port that captured connections arrive on; the port below it is reserved for testing the rules
    #[arg(long, value_name = "PORT", default_value_t = 15379, value_parser = clap::value_parser!(u16).range(2..))]
    pub capture_port: u16,

    /// Also capture loopback and the pod's own addresses, for a pod that holds etcd itself
    #[arg(long)]
    pub capture_local: bool,

    /// HTTP proxies that the app uses: requests for etcd are taken out of their traffic
    #[arg(long, value_name = "URL,…", value_delimiter = ',', value_parser = ProxyAddress::parse)]
    #[serde(with = "as_text")]
    pub http_proxy: Vec<ProxyAddress>,
}

impl CaptureSettings {
    /// Reads a network, or one address.
    pub fn cidr(text: &str) -> Result<IpNet, BadValue> {
        let text = text.trim();
        text.parse::<IpNet>()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
            .map(|net| net.trunc())
            .map_err(|_| BadValue::Expected("a network such as 10.0.0.0/8, or an address"))
    }

    /// Refuses flags that contradict each other.
    pub fn check(&self) -> Result<(), Conflict> {
        let own = [self.capture_port, self.canary_port()];
        if let Some(port) = self.etcd_ports.iter().find(|port| own.contains(port)) {
            return Err(Conflict::CapturePort { port: *port, capture_port: self.capture_port });
        }
        let clashes = |port| self.etcd_ports.contains(port) || own.contains(port);
        match self.http_proxy.iter().find(|proxy| clashes(&proxy.0.port)) {
            Some(ProxyAddress(proxy)) => Err(Conflict::ProxyPort(proxy.clone())),
            None => Ok(()),
        }
    }

    /// Nothing listens here: a connection to it succeeds only through the rules.
    pub fn canary_port(&self) -> u16 {
        self.capture_port.saturating_sub(1)
    }

    /// A checksum of these flags, as a loopback address. `init` adds a canary rule for that address, so an unprivileged
    /// process can connect to it to tell whether `init` was given the same flags.
    pub fn fingerprint(&self) -> Ipv4Addr {
        let mut flags = BTreeSet::from([format!("local {}", self.capture_local)]);
        flags.extend(self.etcd_ports.iter().map(|port| format!("port {port}")));
        flags.extend(self.include_cidrs.iter().map(|net| format!("include {net}")));
        flags.extend(self.exclude_cidrs.iter().map(|net| format!("exclude {net}")));
        flags.extend(self.http_proxy.iter().map(|proxy| format!("proxy {}", proxy.0)));
        loopback_for(flags)
    }
}

/// A loopback address that is made from a checksum of the words.
pub fn loopback_for(words: impl IntoIterator<Item = String>) -> Ipv4Addr {
    let mut crc = flate2::Crc::new();
    words.into_iter().for_each(|word| crc.update(word.as_bytes()));
    let [_, a, b, c] = crc.sum().to_be_bytes();
    // Never in 127.0.0.0/16, where the fixed canaries are, or the broadcast address.
    Ipv4Addr::new(127, 1 + a % 254, b, c)
}

#[derive(Clone, Debug, clap::Args)]
pub struct InitSettings {
    /// The uid that `run` has; its connections are not captured
    #[arg(long, value_name = "UID", default_value_t = DEFAULT_PROXY_UID)]
    pub proxy_uid: u32,

    /// Capture only these users' connections [default: all others]
    #[arg(long, value_name = "UID,…", value_delimiter = ',')]
    pub capture_uids: Vec<u32>,

    /// Never capture these users' connections, such as a mesh proxy's
    #[arg(long, value_name = "UID,…", value_delimiter = ',')]
    pub exempt_uids: Vec<u32>,

    /// Never capture sockets with these marks, such as 0x539/0xfff for Istio's ambient mode
    #[arg(long, value_name = "MARK[/MASK],…", value_delimiter = ',', value_parser = Mark::parse)]
    pub exempt_marks: Vec<Mark>,

    /// Where the rules go: nftables needs no other program, and nft and legacy are iptables' two backends; auto prefers nftables
    #[arg(long, value_enum, default_value_t = Backend::Auto)]
    pub backend: Backend,

    /// Print the rules and change nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Take the rules out, and stop any `init --watch`
    #[arg(long)]
    pub remove: bool,

    /// Keep running, and keep capture in effect when a firewall flushes the rules
    #[arg(long)]
    pub watch: bool,

    #[command(flatten)]
    pub capture: CaptureSettings,
}

impl InitSettings {
    pub fn check(&self) -> Result<(), Conflict> {
        if self.capture_uids.contains(&self.proxy_uid) {
            return Err(Conflict::ProxyUidCaptured(self.proxy_uid));
        }
        if let Some(uid) = self.capture_uids.iter().find(|uid| self.exempt_uids.contains(uid)) {
            return Err(Conflict::UidCapturedAndExempt(*uid));
        }
        self.capture.check()
    }
}

/// A socket has it if its own mark, masked, is `value`.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub value: u32,
    pub mask: u32,
}

impl Mark {
    fn parse(text: &str) -> Result<Self, BadValue> {
        let number = |text: &str| text.strip_prefix("0x").map_or(text.parse(), |hex| u32::from_str_radix(hex, 16)).ok();
        let (value, mask) = text.trim().split_once('/').unwrap_or((text.trim(), "0xffffffff"));
        // Every ordinary socket has the mark 0.
        let mark = number(value).zip(number(mask)).filter(|(value, mask)| *value != 0 && value & mask == *value);
        mark.map(|(value, mask)| Self { value, mask })
            .ok_or(BadValue::Expected("a mark above 0, such as 0x539 or 0x539/0xfff"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Backend {
    Auto,
    Nftables,
    Nft,
    Legacy,
}
