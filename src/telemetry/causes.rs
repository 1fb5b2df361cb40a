//! Everything that can go wrong, each with its label, its cause and its fix.
//!
//! After a change, regenerate docs/reasons.md: `UPDATE_DOCS=1 cargo test --lib reasons_page`.

use serde::{Deserialize, Serialize};

use super::{Phrase, phrase};
use crate::etcd::errors::EtcdError;

/// The words for one kind of problem, shared by the metrics, the log and `doctor`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cause {
    pub label: &'static str,
    pub cause: Phrase,
    pub fix: Phrase,
}

/// Why a member could not be used, with the evidence.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {detail}", .reason.cause().cause)]
pub struct Failure {
    pub reason: Reason,
    pub detail: String,
    /// Set where the reason's usual fix would not help.
    pub fix: Option<Phrase>,
}

impl Failure {
    pub fn tls(reason: TlsReason, detail: impl ToString) -> Self {
        Self { reason: Reason::Tls(reason), detail: detail.to_string(), fix: None }
    }

    pub fn connect(reason: ConnectReason, detail: impl ToString) -> Self {
        Self { reason: Reason::Connect(reason), detail: detail.to_string(), fix: None }
    }

    pub fn with_fix(self, fix: impl Into<Phrase>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn cause(&self) -> Cause {
        let cause = self.reason.cause();
        Cause { fix: self.fix.unwrap_or(cause.fix), ..cause }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Tls(TlsReason),
    Connect(ConnectReason),
}

impl Reason {
    pub fn cause(self) -> Cause {
        match self {
            Self::Tls(reason) => reason.cause(),
            Self::Connect(reason) => reason.cause(),
        }
    }
}

/// Any problem that a running sidecar counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Problem {
    Tls(TlsReason),
    Connect(ConnectReason),
    Lost(Loss),
    Refused(Refusal),
    Finding(Finding),
    Etcd(EtcdError),
    Seen(Diagnosis),
}

impl Problem {
    pub fn all() -> impl Iterator<Item = Self> {
        fn each<T: Copy>(kinds: &'static [T], wrap: fn(T) -> Problem) -> impl Iterator<Item = Problem> {
            kinds.iter().copied().map(wrap)
        }
        each(TlsReason::ALL, Self::Tls)
            .chain(each(ConnectReason::ALL, Self::Connect))
            .chain(each(Loss::ALL, Self::Lost))
            .chain(each(Refusal::ALL, Self::Refused))
            .chain(each(Finding::ALL, Self::Finding))
            .chain(each(EtcdError::ALL, Self::Etcd))
            .chain(each(Diagnosis::ALL, Self::Seen))
    }

    /// The `source` of `problem_info`. It tells apart the reasons that share a label, such as `timeout`.
    pub fn source(self) -> &'static str {
        match self {
            Self::Tls(_) => "tls",
            Self::Connect(_) => "connect",
            Self::Lost(_) => "lost",
            Self::Refused(_) => "refused",
            Self::Finding(_) => "finding",
            Self::Etcd(_) => "etcd",
            Self::Seen(_) => "seen",
        }
    }

    pub fn cause(self) -> Cause {
        match self {
            Self::Tls(reason) => reason.cause(),
            Self::Connect(reason) => reason.cause(),
            Self::Lost(reason) => reason.cause(),
            Self::Refused(reason) => reason.cause(),
            Self::Finding(kind) => kind.cause(),
            Self::Etcd(error) => error.cause(),
            Self::Seen(diagnosis) => diagnosis.cause(),
        }
    }
}

/// A row is a label, a cause and a fix. The last two are written as for [`phrase!`].
macro_rules! causes {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $label:literal, $cause:tt, $fix:tt;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name { $(#[serde(rename = $label)] $variant),* }

        impl $name {
            #[allow(dead_code, reason = "only some of the lists are walked outside the tests")]
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn cause(self) -> Cause {
                match self { $(Self::$variant => Cause { label: $label, cause: phrase!($cause), fix: phrase!($fix) }),* }
            }
        }
    };
}

const NAME_APP_CA: Phrase = phrase!("name the app's CA file in the annotation etcd-sidecar/app-ca-path");
const END_APP_TLS: Phrase = phrase!({ host: ["use ", AppTlsTerminate], pod: (NAME_APP_CA) });
/// In a pod, one annotation reaches both.
const FOR_INIT_AND_RUN: Phrase = phrase!({ host: " for both init and run", pod: "" });
const RUN_AS_PROXY_UID: Phrase = phrase!({
    host: ["run the sidecar as the uid that init was given in ", ProxyUid],
    pod: "keep other webhooks from changing the sidecar's runAsUser",
});
const END_THE_LOOP: Phrase = phrase!([
    (RUN_AS_PROXY_UID),
    { host: ", give init", pod: ", give" },
    " any mesh proxy's uid in ",
    ExemptUids,
    ", and keep the sidecar's own listeners out of ",
    Endpoints,
]);

causes! {
    /// The `reason` of `tls_errors_total`.
    TlsReason {
        ServerUntrusted = "server_untrusted",
            ["the member's certificate does not lead to ", Cacert],
            ["put the CA that signed etcd's server certificates in ", Cacert];
        ServerNameMismatch = "server_name_mismatch",
            "the member's certificate is not valid for any name that belongs to its address",
            ["add the address to the certificate, or name the member by its DNS name in ", Endpoints, ", or give one of the certificate's names in ", ServerName];
        ServerExpired = "server_expired",
            "the member's certificate has expired or is not valid yet",
            "renew the member's certificate, and check both clocks";
        ServerCertInvalid = "server_cert_invalid",
            "the member's certificate cannot serve as a TLS server's",
            "issue it again as X.509 v3 with serverAuth, SHA-256 and a key of at least RSA-2048";
        ServerNotTls = "server_not_tls",
            "the member does not speak TLS on this port",
            ["give etcd https:// in --listen-client-urls, or leave this address out with ", ExcludeCidrs];
        UnknownServerName = "unknown_server_name",
            "the server, or a router in front of it, does not know the name that was asked for",
            ["dial, and give in ", Endpoints, ", a name that the router has a route for"];
        IdentityShadowed = "identity_shadowed",
            "two identities with different etcd users trust the member, so the sidecar cannot know which user is meant",
            ["take that member's CA out of one identity's CA file, or drop one of the two from ", ExtraIdentities];
        ClientCertRejected = "client_cert_rejected",
            "the member refused the client certificate",
            "check that etcd's --trusted-ca-file signed it, that it has clientAuth, and --client-cert-allowed-hostname";
        ClientCertUntrusted = "client_cert_untrusted",
            "the member does not trust the CA of the client certificate",
            ["use a certificate that etcd's --trusted-ca-file signed, and put any intermediates after it in ", Cert];
        ClientCertExpired = "client_cert_expired",
            "the client certificate has expired or is not valid yet",
            ["renew the certificate in ", Cert, ", and check both clocks"];
        ClosedAfterHandshake = "closed_after_handshake",
            "the member closed the connection right after the handshake",
            "check whether etcd's --client-crl-file revokes the client certificate, and read the member's log";
        HandshakeTimeout = "handshake_timeout",
            "the member accepted the connection but did not finish the TLS handshake",
            "check whether the member is stopped, overloaded or still waiting for a quorum, and the path's MTU";
        Incompatible = "incompatible",
            "the member shares no TLS version, cipher suite or ALPN protocol with the sidecar",
            "let etcd use TLS 1.3, or TLS 1.2 with ECDHE and AES-GCM or ChaCha20, in --cipher-suites";
        KeyUpdateUnsupported = "key_update_unsupported",
            "the member changed its TLS keys, and this kernel cannot follow",
            ["use Linux 6.14 or later, or ", KtlsOff];
        KeyUsageLimit = "key_usage_limit",
            "a connection reached its cipher's usage limit and could not change keys",
            ["nothing, if the client reconnects; TLS 1.3 with Linux 6.14 or ", KtlsOff, " avoids it"];
        ProtocolError = "protocol_error",
            "the TLS connection broke",
            "look for something between the pod and the member that alters traffic";
        AppDistrustsCa = "app_distrusts_ca",
            "the app refused the sidecar's certificate, so it does not trust the local CA",
            [{ host: ["have the app trust ", AppCaFile], pod: (NAME_APP_CA) }, "; then restart the app"];
        AppNameMismatch = "app_name_mismatch",
            "the app asked for a name that the member's certificate does not have",
            ["if another cluster has taken the address, correct DNS; otherwise have the app dial one of the member's names, add the app's name to the certificate, or give one of the certificate's names in ", ServerName];
        OtherCluster = "other_cluster",
            "a different cluster now answers at this name or address, and its certificate is not valid for it",
            ["correct DNS or ", Endpoints, "; if the other cluster is the right one, add the name or address to its certificates, give one of their names in ", ServerName, ", or restart the sidecar"];
        AppHandshakeFailed = "app_handshake_failed",
            "the app did not finish its TLS handshake with the sidecar",
            ["read the app's log; it needs TLS 1.3, or TLS 1.2 with ECDHE and AES-GCM or ChaCha20, and must trust ", AppCaFile];
    }
}

causes! {
    /// The `reason` of `connect_errors_total`.
    ConnectReason {
        Refused = "refused",
            "nothing listens at the member's address",
            "start the member, or correct the endpoint";
        Timeout = "timeout",
            "the member's address does not answer",
            "check the member's host, and the firewalls and NetworkPolicies on the way";
        Unreachable = "unreachable",
            "there is no route to the member's address",
            "correct the endpoint, or check the member's host and the pod's routes";
        Dns = "dns",
            "the member's name does not resolve",
            "correct the name, or create its DNS entry";
        MemberNotFound = "member_not_found",
            "none of the addresses known for a member answers as that member",
            ["correct its --advertise-client-urls, or add its own address to ", Endpoints];
        Loop = "loop",
            "the sidecar's own connection came back to it",
            (END_THE_LOOP);
        Local = "local",
            "the sidecar could not open a socket",
            "raise the limit on open files, or widen net.ipv4.ip_local_port_range";
    }
}

causes! {
    /// The `reason` of `connections_lost_total`.
    Loss {
        Reset = "reset",
            "an open connection was reset by the member, or on the way to it",
            "check whether the member restarted, and look for a firewall, NAT or balancer that drops connections";
        Timeout = "timeout",
            "the member stopped acknowledging an open connection",
            "check the member's host, and the network on the way";
        Fenced = "fenced",
            ["the member has no leader while another has, so ", FenceLeaderless, " reset the connection"],
            "repair that member's peer network";
    }
}

causes! {
    /// The `reason` of `connections_refused_total`.
    Refusal {
        MaxConnections = "max_connections",
            ["the open connections have reached ", MaxConnections],
            ["find the client that leaks connections, or raise ", MaxConnections];
        FileDescriptors = "file_descriptors",
            "the sidecar is out of file descriptors",
            ["raise the limit on open files to three times ", MaxConnections, ", and 500 more"];
        Loop = "loop",
            "the sidecar's own connection came back to it",
            (END_THE_LOOP);
        NotRedirected = "not_redirected",
            "a client dialled the capture port itself, so there is no destination",
            ["point the client at etcd's own address, or use ", Listen];
        FirstByteTimeout = "first_byte_timeout",
            ["a client connected and sent nothing within ", FirstByteTimeout],
            ["nothing, if it is a TCP health check; otherwise raise ", FirstByteTimeout];
        Fenced = "fenced",
            ["the member has no leader while another has, so ", FenceLeaderless, " refused the connection"],
            "repair that member's peer network";
        CannotBeJudged = "cannot_be_judged",
            "the policy is enforced, and this connection's calls cannot be read: it has the app's own TLS, or is not HTTP",
            [(END_APP_TLS), ", or have the app dial http://"];
        OtherUser = "other_user",
            "the app showed the certificate of another etcd user than the mounted identity, and would have got that one's rights",
            ["mount the app's certificate as the identity, or use ", AppTlsPass, "; if it is meant to act as the mounted user, give ", AppIdentityReplace];
        UserNotCaptured = "user_not_captured",
            "a user whom the rules do not capture dialled an alias, and would have got the identity",
            ["if that user is meant to have it, add it to ", CaptureUids, ", take it out of ", ExemptUids, ", or give ", Listen];
        MemberDown = "member_down",
            "a gRPC call named one member, which cannot be reached, so it was not sent to another",
            "see connect_errors_total and tls_errors_total for that member";
        AppLeft = "app_left",
            "the app gave up before its member was reached, so its request was dropped and not delivered late",
            "nothing, if it is rare; otherwise find out why the member is slow to reach, or have the app wait for its replies";
        BadClientHello = "bad_client_hello",
            "an app's ClientHello was cut short, oversized or malformed",
            "nothing, if it is a health check; otherwise have the app use TLS 1.2 or later";
    }
}

causes! {
    /// The `kind` of `findings_total`: a diagnosed mistake in the set-up.
    Finding {
        UnresolvableMember = "unresolvable_member",
            "a member advertises a client URL that does not lead to it from this pod, so apps are given an alias",
            "set its --advertise-client-urls to a name that resolves here, or create that DNS entry";
        EtcdViaHttpProxy = "etcd_via_http_proxy",
            "the app sends etcd requests to its HTTP proxy; the sidecar takes them straight to the member",
            "add etcd's hosts to NO_PROXY and no_proxy";
        AppUsesOwnTls = "app_uses_own_tls",
            "the app dials https://, so the mounted identity is not used and its calls are not timed",
            ["nothing, if that is meant; otherwise ", (END_APP_TLS), ", or change the app's endpoints to http://"];
        AppTlsRefused = "app_tls_refused",
            "members refuse the app's own TLS, with \"bad certificate\" or \"certificate required\": it has no client certificate that they accept",
            [(END_APP_TLS), ", or change the app's endpoints to http:// and drop its TLS flags"];
        AppIdentityReplaced = "app_identity_replaced",
            "the app brings a client certificate with another CN, and etcd sees the mounted identity instead",
            ["nothing, if that is meant; otherwise mount the app's certificate as the identity, or use ", AppTlsPass];
        V2KeyInV3 = "v2_key_in_v3",
            "a v2 client was told \"Key not found\" for a key or prefix that the v3 store holds; the two stores are separate",
            ["use ", TranslateV2, r#" if the client only reads, or use a v3 client, or set ENDPOINT to the app's http:// endpoint and KEY to the key, or to the prefix with a / at its end, and run: curl -s "$ENDPOINT/v3/kv/range" -d '{"key":"'$(printf %s "$KEY" | base64 -w0)'","range_end":"'$(printf %s "$KEY" | sed -n 's,/$,0,p' | base64 -w0)'"}'"#];
        PolicyDenied = "policy_denied",
            "the policy has denied a call",
            "find its keys in the access log or with etcd-sidecar tap, and add a rule if the app should have them";
        PolicyWouldDeny = "policy_would_deny",
            "the policy would deny a call, and lets it through since its mode is audit",
            "find its keys in the access log or with etcd-sidecar tap, and add a rule before the policy is enforced";
        PolicyNotReloaded = "policy_not_reloaded",
            "the changed policy cannot be used, so the last good one stays in force, and a new sidecar would not start",
            "run etcd-sidecar policy check on the file, and correct the line that it names";
        V2HidesData = "v2_hides_data",
            "a v2 client has read a folder with a value that v2 cannot show: its key is also a folder, or has an empty name, . or ..",
            "find the read with etcd-sidecar tap, and rename that key";
        V2Disabled = "v2_disabled",
            "a client uses the v2 API, which this member does not serve",
            ["use ", TranslateV2, " if the client only reads, or use a v3 client (ETCDCTL_API=3), or start etcd 3.4 or 3.5 with --enable-v2"];
        GatewayCommonName = "gateway_common_name",
            "with auth on, etcd's JSON gateway refuses every client certificate that has a CN",
            ["use ", TranslateJson, ", or use gRPC, or mount a certificate with no CN and send a token from /v3/auth/authenticate"];
        GatewayDisabled = "gateway_disabled",
            "a client uses the JSON gateway, which this member does not serve",
            ["use ", TranslateJson, ", or start etcd with --enable-grpc-gateway, which a config file turns off unless it is set"];
        GatewayBroken = "gateway_broken",
            "the JSON gateway cannot reach its own member, which it dials with the server's certificate",
            ["use ", TranslateJson, ", or make that certificate valid as a client's: with clientAuth, signed by --trusted-ca-file, within its dates, not in --client-crl-file, and allowed by --client-cert-allowed-hostname"];
        GrpcOnlyPort = "grpc_only_port",
            "a client sent HTTP/1 to a port that serves only gRPC, since etcd has --listen-client-http-urls",
            ["have the client dial the HTTP port, with discovery off, and add that to ", EtcdPorts, "; JSON calls also work here with ", TranslateJson];
        UnparsedTraffic = "unparsed_traffic",
            "traffic could not be parsed: it is relayed untimed inside mTLS, or reset if a policy is enforced or it goes to an HTTP proxy",
            ["check that only etcd clients use ", EtcdPorts, ", and only HTTP/1 clients use the proxy in ", HttpProxy];
        MemberListUnchanged = "member_list_unchanged",
            "a member list went through as it was, so a client that uses its URLs will bypass the identity",
            "give the client fixed http:// endpoints and turn its discovery off";
        ClusterMismatch = "cluster_mismatch",
            "another cluster answers at an address that an app's connection would have gone to, so that address is left out",
            ["correct ", Endpoints, " or DNS if they still name the address; restart the sidecar if the other cluster is the right one"];
        AmbiguousAddress = "ambiguous_address",
            "several members' names lead to one address, and a connection named none of them, so it went to the first",
            ["point the app at an address in ", Listen, ", or have it dial https:// with ", AppTlsTerminate];
        ConnectionChurn = "connection_churn",
            "the app opens connections so fast that it can run out of source ports, of which the sidecar takes a sixteenth",
            "have the app keep its connections, or widen the pod's net.ipv4.ip_local_port_range";
        EtcdctlWouldRefuse = "etcdctl_would_refuse",
            "the sidecar connects, but etcdctl and other Go clients would refuse these certificates",
            "correct the certificate or the file that is named";
        SubpathMount = "subpath_mount",
            "a file of the identity is a subPath or bind mount, which a renewed Secret never reaches",
            "mount the Secret's whole folder, with no subPath";
        SidecarCrashed = "sidecar_crashed",
            "the sidecar crashed and was started again, which reset the app's open connections",
            "if it was ended by SIGKILL, raise its memory limit; otherwise report the crash, with the log lines before this one";
        CaptureFlagsDiffer = "capture_flags_differ",
            "the rules were made from other capture flags than the sidecar's or doctor's",
            {
                host: ["give init and run the same ", EtcdPorts, ", CIDR lists, ", CaptureLocal, " and ", HttpProxy, ", and run init again"],
                pod: ["name the app's proxy in ", HttpProxy, ", and create the pod anew"],
            };
    }
}

causes! {
    /// What `doctor`, `/readyz` and the log report. They have no counter.
    Diagnosis {
        IdentityUnusable = "identity_unusable",
            "the identity cannot be loaded",
            "fix the file that is named";
        IdentityNotReloaded = "identity_not_reloaded",
            "the changed identity cannot be used, so the last good one stays in use, and a new sidecar would not start",
            "fix the file that the sidecar's log names";
        ClientCertUsage = "client_cert_usage",
            "the client certificate, or one of its issuers, lacks the clientAuth key usage",
            "issue it again with clientAuth";
        ClientCertInvalid = "client_cert_invalid",
            "a certificate in the client's chain has a fault that etcd does not accept",
            "issue the named certificate again without that fault";
        CaExpired = "ca_expired",
            ["no certificate in ", Cacert, " is within its dates"],
            ["put the current CA in ", Cacert, ", and check the clock"];
        ExpiresSoon = "expires_soon",
            "a certificate is in the last tenth of its life, with under two weeks left",
            "renew it, or find out why its renewal is stuck";
        NoEndpoints = "no_endpoints",
            "no member is known, so etcd was not checked",
            "give doctor --endpoints, or run it beside a running sidecar";
        NothingSeen = "nothing_seen",
            "no call of an app has been answered through the sidecar",
            ["if the app should have called etcd by now, read its log: the name in its endpoint must resolve, and the port must be in ", EtcdPorts];
        MemberGone = "member_gone",
            "a member is still in the cluster, and its name no longer leads to it",
            "start it again, or take it out with `etcdctl member remove`, and out of the apps' endpoints";
        MemberNotStarted = "member_not_started",
            "a member was added to the cluster and has never started",
            "start it, or take it out with `etcdctl member remove`";
        NoReply = "no_reply",
            "the server does not answer a gRPC call as etcd would",
            "check that this is etcd's gRPC client port, not its peer, metrics or HTTP port, and read the member's log";
        NoLeader = "no_leader",
            "the member has no leader: the cluster lost its quorum, or this member is cut off, with stale reads and silent watches",
            "bring back a majority of the members, and check the network between their peer URLs";
        MemberAvoided = "member_avoided",
            "the member fails a read that another member passes, so apps that can use another are moved there",
            "read the member's log; it may be hung, defragmenting, or cut off from its peers";
        OldIdentity = "old_identity",
            "the identity has a new etcd user, and some connections still have the old one",
            "keep the old user in etcd until this is gone, which takes about 30 s; restart the app if it stays";
        LeaseLate = "lease_late",
            "a lease was renewed with under a third of its TTL left",
            "if lease_renewal_duration_seconds is high, check the leader; otherwise look for pauses in the app, or give it a longer TTL";
        CallsFailed = "calls_failed",
            "calls timed out, or were lost with their connection",
            "look at requests_total by code, and at the member's own checks";
        NearQuota = "near_quota",
            "the database is over 80% of its quota, at which writes stop",
            "compact and defragment, or raise --quota-backend-bytes";
        Alarm = "alarm",
            "the cluster has raised an alarm, and refuses writes",
            "for NOSPACE, compact and defragment, or raise --quota-backend-bytes; for CORRUPT, replace the member; then run `etcdctl alarm disarm`";
        SlowMember = "slow_member",
            "the member took over a second for a call that needs no disk and no quorum",
            "check the member's CPU and memory, and packet loss on the way";
        SidecarDown = "sidecar_down",
            "no sidecar is serving here",
            "start `etcd-sidecar run` and read its log; in a pod, check for the label etcd-sidecar/inject";
        AdminUnreachable = "admin_unreachable",
            "the sidecar's admin port gives no usable answer",
            "give doctor --admin with the sidecar's address, and use the same version of both";
        CaptureMissing = "capture_missing",
            "capture is not in effect",
            {
                host: ["run `etcd-sidecar init` in this pod with the same ", CapturePort, ", or use ", NoCapture],
                pod: "create the pod anew; with the CNI plugin, first see that its installer is Ready on this node",
            };
        CaptureBlocked = "capture_blocked",
            "the rules are in place, but an app's captured connection cannot reach the sidecar",
            "have the pod's firewall track etcd's ports, and allow output and input from the pod's address to the capture port on loopback; keep net.ipv4.tcp_syncookies at 0 or 1";
        SidecarCaptured = "sidecar_captured",
            "the rules capture the sidecar's own uid, so none of its connections can leave the pod",
            (RUN_AS_PROXY_UID);
        NotCaptured = "not_captured",
            "the rules leave out a member's address, so an app that dials it with http:// sends plaintext and fails",
            ["cover it with ", EtcdPorts, ", the CIDR lists or ", CaptureLocal, (FOR_INIT_AND_RUN)];
        ProxyDivertsEtcd = "proxy_diverts_etcd",
            "a proxy variable sends etcd requests to a proxy, past the sidecar and in plaintext",
            ["add etcd's hosts to NO_PROXY and no_proxy, or name the proxy in ", HttpProxy, (FOR_INIT_AND_RUN)];
    }
}

causes! {
    /// What `check` finds in a cluster.
    FleetProblem {
        WebhookBroken = "webhook_broken",
            "the API server cannot get pods injected",
            "check the webhook's pods and their log, and that the API server may reach their port";
        CniMissing = "cni_missing",
            "the CNI plugin is not in place on every node",
            "read the log of that installer, and check cni.binDir and cni.confDir";
        CniNotStarted = "cni_not_started",
            "the CNI plugin's installer has not started",
            "see `kubectl describe` of it, and correct the chart's image, cni.binDir, cni.confDir or cni.nodeSelector";
        CniUninstalled = "cni_uninstalled",
            "a pod relies on the CNI plugin, which nothing keeps on its node any more",
            "create the pod anew, as with `kubectl rollout restart`";
        NotInjected = "not_injected",
            "a pod opted in and has no sidecar: it is older than its label, or was created while the webhook was ignored",
            "create the pod anew, as with `kubectl rollout restart`";
        OptedInWrongly = "opted_in_wrongly",
            "a pod or a namespace asks for a sidecar in a way that the webhook does not match",
            "give it the label etcd-sidecar/inject with the value true, outside the excluded namespaces, and create the pod anew";
        PodSecurity = "pod_security",
            "Pod Security refuses the init container, which needs NET_ADMIN",
            "install the chart with cni.enabled=true, or use the annotation capture: false";
        PodRefused = "pod_refused",
            "a workload's pods are refused at admission",
            "correct what the message names, in the pod template";
        IdentityMissing = "identity_missing",
            "a pod waits for a Secret or a ConfigMap, or for a key in one",
            "create it in the pod's namespace, or name the right one in the annotations secret, secret-cacert, secret-cert and secret-key";
        SidecarFailing = "sidecar_failing",
            "the sidecar, or what installs its rules, cannot start",
            "correct what the message names";
        NotReady = "not_ready",
            "the sidecar is not Ready, so the app cannot start",
            "correct what the message names, and create the pod anew";
        NamespaceAnnotated = "namespace_annotated",
            "a Namespace has etcd-sidecar/ annotations, which do nothing there",
            "move them to the chart's sidecar.namespaces, or to the pods";
        NoPolicy = "no_policy",
            "a pod uses the identity with no policy, though new pods in its namespace get one",
            "take the Secret out of its own containers, and create the pod anew with a sidecar";
        PolicyUnusable = "policy_unusable",
            "a policy's ConfigMap is missing or has a mistake, so no new sidecar can start with it",
            "correct what the message names; running sidecars keep their last good policy";
        PolicyMisleading = "policy_misleading",
            "a policy's ConfigMap loads, and allows less than it seems to",
            "correct the rule that the message names";
        OldImage = "old_image",
            "a pod runs another sidecar image than new pods get",
            "create the pod anew, as with `kubectl rollout restart`";
        CertificateEndsSoon = "certificate_ends_soon",
            "a certificate, or one of its issuers, has under a week left",
            "renew it; certificate_info names the link";
        NotVisible = "not_visible",
            "the API server did not show the events, or a workload whose pods were refused",
            "allow get and list on what the message names, and run check again";
        Unanswered = "unanswered",
            "a sidecar's metrics could not be read through the API server",
            "allow get on pods/proxy, let the API server reach the admin port, or raise --timeout";
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dashboard_explains_every_tls_error_and_finding() {
        let dashboard = include_str!("../../deploy/chart/files/dashboard.json");
        let reasons = TlsReason::ALL.iter().map(|reason| reason.cause());
        for Cause { label, .. } in reasons.chain(Finding::ALL.iter().map(|kind| kind.cause())) {
            assert!(dashboard.contains(&format!(r#""{label}": {{"text": "{label}: "#)), "the dashboard lacks {label}");
        }
    }
}
