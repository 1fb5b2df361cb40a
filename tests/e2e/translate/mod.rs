//! `--translate`: JSON and v2 clients, served over gRPC.

mod against_gateway;
mod auto;
mod http2;
mod json;
mod load;
mod patroni;
mod stalled_watchers;
mod v2;
mod v2_waits;

use crate::lab::ClusterPlan;

/// One member that serves nothing but gRPC, `/version` and the like.
fn grpc_only() -> ClusterPlan {
    ClusterPlan { size: 1, flags: "--enable-v2=false --enable-grpc-gateway=false", ..ClusterPlan::default() }
}
