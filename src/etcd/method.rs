//! The methods of etcd's v3 API, and their paths over gRPC and through the JSON gateway.

macro_rules! methods {
    ($($service:literal { $($method:ident = $($gateway:literal)|+,)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Method { $($($method,)*)* }

        impl Method {
            pub const ALL: &[Self] = &[$($(Self::$method,)*)*];

            pub fn name(self) -> &'static str {
                match self { $($(Self::$method => stringify!($method),)*)* }
            }

            pub fn grpc_path(self) -> &'static str {
                match self { $($(Self::$method => concat!("/", $service, "/", stringify!($method)),)*)* }
            }

            /// Without its package.
            pub fn service(self) -> &'static str {
                let full = match self { $($(Self::$method => $service,)*)* };
                full.split_once('.').map_or(full, |(_, service)| service)
            }

            /// What follows `/v3/`.
            pub fn gateway_paths(self) -> &'static [&'static str] {
                match self { $($(Self::$method => &[$($gateway),+],)*)* }
            }
        }
    };
}

// The busiest come first.
methods! {
    "etcdserverpb.KV" {
        Range = "kv/range",
        Txn = "kv/txn",
        Put = "kv/put",
        DeleteRange = "kv/deleterange",
        Compact = "kv/compaction",
        RangeStream = "kv/rangestream",
    }
    "etcdserverpb.Watch" {
        Watch = "watch",
    }
    "etcdserverpb.Lease" {
        LeaseGrant = "lease/grant",
        LeaseKeepAlive = "lease/keepalive",
        LeaseRevoke = "lease/revoke" | "kv/lease/revoke",
        LeaseTimeToLive = "lease/timetolive" | "kv/lease/timetolive",
        LeaseLeases = "lease/leases" | "kv/lease/leases",
    }
    "etcdserverpb.Cluster" {
        MemberList = "cluster/member/list",
        MemberAdd = "cluster/member/add",
        MemberRemove = "cluster/member/remove",
        MemberUpdate = "cluster/member/update",
        MemberPromote = "cluster/member/promote",
    }
    "etcdserverpb.Maintenance" {
        Status = "maintenance/status",
        Alarm = "maintenance/alarm",
        Defragment = "maintenance/defragment",
        Hash = "maintenance/hash",
        HashKV = "maintenance/hashkv",
        Snapshot = "maintenance/snapshot",
        MoveLeader = "maintenance/transfer-leadership",
        Downgrade = "maintenance/downgrade",
    }
    "v3lockpb.Lock" {
        Lock = "lock/lock",
        Unlock = "lock/unlock",
    }
    "v3electionpb.Election" {
        Campaign = "election/campaign",
        Proclaim = "election/proclaim",
        Leader = "election/leader",
        Observe = "election/observe",
        Resign = "election/resign",
    }
    "etcdserverpb.Auth" {
        Authenticate = "auth/authenticate",
        AuthEnable = "auth/enable",
        AuthDisable = "auth/disable",
        AuthStatus = "auth/status",
        UserAdd = "auth/user/add",
        UserGet = "auth/user/get",
        UserList = "auth/user/list",
        UserDelete = "auth/user/delete",
        UserChangePassword = "auth/user/changepw",
        UserGrantRole = "auth/user/grant",
        UserRevokeRole = "auth/user/revoke",
        RoleAdd = "auth/role/add",
        RoleGet = "auth/role/get",
        RoleList = "auth/role/list",
        RoleDelete = "auth/role/delete",
        RoleGrantPermission = "auth/role/grant",
        RoleRevokePermission = "auth/role/revoke",
    }
}

impl Method {
    pub fn at_grpc_path(path: &[u8]) -> Option<Self> {
        Self::ALL.iter().copied().find(|method| method.grpc_path().as_bytes() == path)
    }

    pub fn at_gateway_path(path: &[u8]) -> Option<Self> {
        Self::ALL.iter().copied().find(|method| method.gateway_paths().iter().any(|own| own.as_bytes() == path))
    }

    /// A stream, or a call that blocks by design: its duration says nothing about the member.
    pub fn is_long_lived(self) -> bool {
        use Method::*;
        matches!(self, Watch | LeaseKeepAlive | Snapshot | Observe | Lock | Campaign)
    }

    pub fn streams_requests(self) -> bool {
        matches!(self, Self::Watch | Self::LeaseKeepAlive)
    }

    /// Whether it reads or changes the keys that it names.
    pub fn has_keys(self) -> bool {
        matches!(self.service(), "KV" | "Watch" | "Lock" | "Election") && self != Self::Compact
    }

    pub fn lists_members(self) -> bool {
        use Method::*;
        matches!(self, MemberList | MemberAdd | MemberRemove | MemberUpdate | MemberPromote)
    }
}
