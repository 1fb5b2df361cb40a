//! Why a pod is refused.

use serde_json::Value;

use super::annotations::AnnotationError;
use super::app_ca::MountError;
use super::locks::Locked;
use crate::kubernetes::flags::FlagError;
use crate::kubernetes::keys::{INJECT_LABEL, PREFIX};

/// Names that come from the pod are `String`s of JSON, so they print quoted and escaped.
#[derive(Debug, thiserror::Error)]
pub enum PodError {
    #[error("{0}; label the pod {INJECT_LABEL}: \"false\" to leave it alone")]
    Unsupported(&'static str),
    #[error(transparent)]
    Label(#[from] BadLabel),
    #[error(transparent)]
    Locked(#[from] Locked),

    #[error("the pod has no list of spec.containers")]
    NoContainers,
    #[error("one of the pod's containers, or of their volumeMounts, is not a mapping")]
    MalformedContainer,
    #[error("the pod's {field} is not a {shape}")]
    MalformedField { field: String, shape: &'static str },

    #[error("annotation {0:?} is not text: put its value in quotes")]
    AnnotationNotText(String),
    #[error("annotation {key:?}: {problem}")]
    Annotation { key: String, problem: AnnotationError },
    #[error("{PREFIX}capture is \"false\", so {PREFIX}endpoints must name etcd's members")]
    NoEndpoints,
    #[error("{PREFIX}app-ca-path is for an app whose TLS is ended, but {PREFIX}app-tls is pass: take one of them out")]
    AppCaWithoutTerminate,
    #[error("{PREFIX}admin must be a port alone, since the kubelet probes the pod's address")]
    AdminAddress,
    #[error("{PREFIX}identity-volume and {PREFIX}secret are both set")]
    TwoIdentitySources,
    #[error("{PREFIX}identity-volume is {0:?}, and the pod has no such volume")]
    NoSuchVolume(String),
    #[error("{PREFIX}identity-from needs {PREFIX}identity-volume, the volume that the container writes to")]
    WriterWithoutVolume,
    #[error("{PREFIX}identity-from is {0:?}, the pod's only container: write the identity from a container of its own")]
    WriterIsTheApp(String),
    #[error(
        "container {0:?} writes the identity through an HTTP proxy that is captured, so it and the sidecar would wait for each other: take the proxy variable off it, or give it a runAsUser and list that in {PREFIX}exempt-uids"
    )]
    WriterUsesProxy(String),
    #[error("{PREFIX}memory-request or -limit is {0}, in thousandths of a byte: write Mi for megabytes")]
    Millibytes(String),
    #[error("{PREFIX}{resource}-request {request} is above the limit, {limit}")]
    RequestAboveLimit { resource: &'static str, request: String, limit: String },
    #[error("with these annotations and proxy variables the sidecar would not start: {0}")]
    RunFlags(FlagError),
    #[error(transparent)]
    InitFlags(FlagError),

    #[error("the app has a {kind} named {name}, which is for the sidecar alone")]
    ReservedName { kind: &'static str, name: String },
    #[error("{user} has port {port}, which the sidecar needs for {purpose}")]
    PortTaken { user: String, port: u16, purpose: String },
    #[error(
        "container {container} runs as uid {uid}, the sidecar's, so it would escape capture: change its runAsUser, or --proxy-uid"
    )]
    UidTaken { container: String, uid: u32 },
    #[error(transparent)]
    Mount(#[from] MountError),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("label {INJECT_LABEL} is {0}: expected \"true\" or \"false\", in quotes")]
pub struct BadLabel(pub Value);
