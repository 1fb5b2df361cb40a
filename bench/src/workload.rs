//! The kinds of work, and how much of each is done.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    Serial,
    Busy,
    Bulk,
    Put,
    Watch,
    Json,
    Translated,
    Connect,
    OwnTls,
    HttpsSerial,
    HttpsBusy,
    StandIn,
    Queued,
    BesideBulk,
    SlowReaders,
    #[value(name = "idle-1k")]
    #[serde(rename = "idle-1k")]
    Idle1k,
    #[value(name = "idle-10k")]
    #[serde(rename = "idle-10k")]
    Idle10k,
    WatchStreams,
    LargeReads,
    ManyLargeReads,
    StalledWatchers,
    ManyStalledWatchers,
    IdleJson,
    BesideConnects,
    BesideWatchers,
    SickMember,
}

/// What the app sends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wire {
    Grpc,
    Json,
    OwnTls,
    /// gRPC in TLS that the proxy ends.
    Https,
}

impl Workload {
    /// These share one process of each proxy, so that its peak RSS covers all three.
    pub const CORE: [Self; 3] = [Self::Serial, Self::Busy, Self::Bulk];

    /// Those that measure the cost of a call to real etcd.
    pub const OF_CALLS: [Self; 11] = [
        Self::Serial,
        Self::Busy,
        Self::Bulk,
        Self::Put,
        Self::Watch,
        Self::Json,
        Self::Translated,
        Self::Connect,
        Self::OwnTls,
        Self::HttpsSerial,
        Self::HttpsBusy,
    ];

    pub fn description(self) -> &'static str {
        match self {
            Self::Serial => "a Range of 256 B, one at a time",
            Self::Busy => "a Range of 256 B, on 4 connections × 16 streams",
            Self::Bulk => "a Range of 1 MiB, on 2 streams",
            Self::Put => "a Put of 1 MiB, on 2 streams",
            Self::Watch => "an event of 256 B, to 4 connections × 4 watch streams",
            Self::Json => "a Range of 256 B as HTTP/1.1 JSON, one at a time",
            Self::Translated => "json, with --translate json",
            Self::Connect => "a Range of 256 B, each on a new connection",
            Self::OwnTls => "a Range of 1 MiB, on 2 streams inside the app's own TLS",
            Self::HttpsSerial => "serial, from an https:// app whose TLS the proxy ends",
            Self::HttpsBusy => "busy, from an https:// app whose TLS the proxy ends",
            Self::StandIn => "bulk with no cipher, through the sidecar's relay and observer",
            Self::Queued => "bulk, with the proxy at idle priority, so that records queue up for it",
            Self::BesideBulk => "serial beside 16 streams of 1 MiB Ranges, on 5% of a core",
            Self::SlowReaders => "200 connections that each read 5 MiB at 40 KiB/s, and leave",
            Self::Idle1k | Self::Idle10k => "idle connections with one watch each",
            Self::WatchStreams => "5,000 idle watch streams on one connection",
            Self::LargeReads => "16 translated Ranges of 15 MiB at once, whose readers start late",
            Self::ManyLargeReads => "160 translated Ranges of 4 MiB at once, whose readers start late",
            Self::StalledWatchers | Self::ManyStalledWatchers => "translated watchers that leave 2 MB of events unread",
            Self::IdleJson => "idle translated watchers",
            Self::BesideConnects => "an open connection beside 1,000 new ones",
            Self::BesideWatchers => "an open connection beside a burst of 150 events to 500 translated watchers",
            Self::SickMember => "calls lost by etcd's Go client while one follower of three is sick",
        }
    }

    pub fn wire(self) -> Wire {
        match self {
            _ if self == Self::Json || self.translates() => Wire::Json,
            Self::OwnTls => Wire::OwnTls,
            Self::HttpsSerial | Self::HttpsBusy => Wire::Https,
            _ => Wire::Grpc,
        }
    }

    pub fn translates(self) -> bool {
        self == Self::Translated || self.presses_gateway()
    }

    /// Only the sidecar takes part in these.
    pub fn presses_gateway(self) -> bool {
        use Workload::*;
        matches!(
            self,
            LargeReads
                | ManyLargeReads
                | StalledWatchers
                | ManyStalledWatchers
                | IdleJson
                | BesideConnects
                | BesideWatchers
        )
    }

    /// For the workloads that open many.
    pub fn connections(self) -> u64 {
        match self {
            Self::LargeReads => 16,
            Self::ManyLargeReads => 160,
            Self::SlowReaders | Self::StalledWatchers => 200,
            Self::BesideWatchers => 500,
            Self::Idle1k | Self::IdleJson | Self::BesideConnects => 1_000,
            Self::ManyStalledWatchers => 2_000,
            Self::Idle10k => 10_000,
            _ => 0,
        }
    }

    /// Those that measure memory or lost calls are slow, and vary little.
    pub fn max_rounds(self, idle_rounds: Option<u32>) -> u32 {
        match self {
            Self::Idle1k | Self::SlowReaders | Self::WatchStreams | Self::SickMember => idle_rounds.unwrap_or(3),
            Self::Idle10k | Self::ManyLargeReads | Self::ManyStalledWatchers => idle_rounds.unwrap_or(1),
            _ if self.presses_gateway() => idle_rounds.unwrap_or(3),
            _ => u32::MAX,
        }
    }

    /// The number and length of a peer's turns in one round. Short turns expose every peer to the same drift of the
    /// machine's speed; `busy` needs longer ones, since each starts with all its streams in step.
    pub fn turns(self, time: Duration) -> (u32, Duration) {
        let time = if Self::CORE.contains(&self) || self == Self::StandIn { time } else { time / 2 };
        let count =
            (time.as_millis() / if matches!(self, Self::Busy | Self::HttpsBusy) { 200 } else { 100 }).max(1) as u32;
        (count, time / count)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no variant is hidden").get_name())
    }
}

impl Wire {
    pub fn alpn(self) -> &'static str {
        if self == Self::Json { "http/1.1" } else { "h2" }
    }
}
