//! The words for each of etcd's errors.

use super::{Cause, phrase};
use crate::etcd::errors::EtcdError;

macro_rules! words {
    ($($variant:ident = $label:literal, $cause:tt, $fix:tt;)*) => {
        impl EtcdError {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn cause(self) -> Cause {
                match self { $(Self::$variant => Cause { label: $label, cause: phrase!($cause), fix: phrase!($fix) }),* }
            }
        }
    };
}

words! {
    NoLeader = "no_leader",
        "the member has no leader: the cluster lost its quorum, or this member is cut off and serves stale reads",
        "compare member_has_leader across members; bring back a majority, or repair this member's peer network";
    LeaderChanged = "leader_changed",
        "an election took place during the call",
        "retry; if member_raft_term keeps rising, check the members' disks, CPU and peer network";
    Timeout = "timeout",
        "etcd could not commit or confirm the call in time; a write may still have happened",
        "check for an election, a slow disk on the leader, or a lost quorum";
    NoSpace = "no_space",
        "the database is at its quota, and the NOSPACE alarm refuses writes",
        "compact and defragment, or raise --quota-backend-bytes; then run `etcdctl alarm disarm`";
    Corrupt = "corrupt",
        "the CORRUPT alarm is raised",
        "replace the member that `etcdctl alarm list` names, then run `etcdctl alarm disarm`";
    TooManyRequests = "too_many_requests",
        "the member is too far behind in applying writes",
        "find the busiest writer with `etcd-sidecar top`, and check the member's disk";
    TooLarge = "too_large",
        "the request is above etcd's limit on bytes or on operations",
        "send less at a time, or raise --max-request-bytes or --max-txn-ops";
    Learner = "learner",
        "the member is a learner, which serves only serializable reads",
        "take it out of the app's endpoints, or promote it";
    Stopped = "stopped",
        "the member is shutting down",
        "nothing, if it is being restarted";
    NoUser = "no_user",
        "auth is on, the call had no token, and etcd did not accept the certificate's CN as a user",
        "log in, or mount a certificate with a CN and give etcd --client-cert-auth";
    InvalidAuthToken = "invalid_auth_token",
        "the app's token has expired, or is from before a change to users or roles",
        "have the app log in again, raise --auth-token-ttl, or drop its password and let the CN be the user";
    AuthFailed = "auth_failed",
        "the app's user name or password is wrong",
        "correct the app's credentials";
    PermissionDenied = "permission_denied",
        "the user's roles do not allow the call",
        "find the call with `etcd-sidecar tap --errors`; if it has a key, grant that with `etcdctl role grant-permission`; a call with no key, such as Status or Defragment, needs the root role";
    Compacted = "compacted",
        "a read or a watch asked for a revision that has been compacted",
        "have the app list again and watch from there, or keep more with --auto-compaction-retention";
    FutureRevision = "future_revision",
        "the call asked for a revision that the member has not reached",
        "check whether the member lags, or the cluster was restored from a backup";
    LeaseNotFound = "lease_not_found",
        "the lease has expired or was revoked, and its keys are gone",
        "have the app take a new one; if renewals were late, give it a longer TTL";
    Other = "other",
        "etcd refused the call for another reason",
        "read the app's own log, which has etcd's words";
}
