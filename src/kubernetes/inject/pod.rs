//! Adds the sidecar to one pod or pod template, or says why not.

use serde_json::{Value, json};

use super::annotations::{Annotations, AppCaPath};
use super::app_ca::{Bundles, MountError};
use super::containers::{self, COPIER, Common, INIT, NO_TOKEN_VOLUME, SIDECAR, STATE_VOLUME, Sidecar};
use super::error::{BadLabel, PodError};
use super::identity::{EXTRA_VOLUME, TLS_VOLUME, TRUST_VOLUME, read_only};
use super::policy::{self, PolicySource};
use super::proxies::Proxies;
use super::resources::is_guaranteed;
use super::settings::{CaptureBy, SidecarSettings};
use super::{app_ca, locks, mesh, pod_resources, proxies, ways_round, writer};
use crate::config::{AppTls, InitSettings, RunSettings};
use crate::kubernetes::cni::select_nodes_with_plugin;
use crate::kubernetes::flags::{self, Flags};
use crate::kubernetes::json::{containers_of, items, run_as_user};
use crate::kubernetes::keys::{CNI_POLICY, INJECT_LABEL, INJECTED_LABEL, POLICY, PREFIX};

/// Here and below, a name that ends in `-` stands for all that start with it.
const CONTAINERS: [&str; 3] = [INIT, SIDECAR, COPIER];
const VOLUMES: [&str; 7] =
    [TLS_VOLUME, TRUST_VOLUME, EXTRA_VOLUME, STATE_VOLUME, NO_TOKEN_VOLUME, app_ca::VOLUME, policy::VOLUME];

/// Returns warnings. What an earlier injection added is replaced, and a refused pod is left as it was.
pub fn inject(pod: &mut Value, settings: &SidecarSettings) -> Result<Vec<String>, PodError> {
    let mut injected = pod.clone();
    let mut warnings = add_sidecar(&mut injected, settings)?;
    warnings.extend(mesh::make_room_for_meshes(&mut injected, settings));
    warnings.extend(writer::start_after_writer(&mut injected)?);
    warnings.extend(pod_resources::cover_requests(&mut injected));
    ways_round::check_injected(&injected, settings)?;
    if settings.select_cni_nodes {
        select_nodes_with_plugin(&mut injected);
    }
    *pod = injected;
    Ok(warnings)
}

fn add_sidecar(pod: &mut Value, settings: &SidecarSettings) -> Result<Vec<String>, PodError> {
    check_shape(pod)?;
    if let Some(reason) = unsupported_reason(pod) {
        return Err(PodError::Unsupported(reason));
    }
    // With pod-level resources, the containers share them, and a `--default` request or limit might not fit.
    let has_own_resources = pod["spec"]["resources"].as_object().is_some_and(|resources| !resources.is_empty());
    let mut defaults = settings.defaults.clone();
    if has_own_resources {
        let is_resource = |name: &str| name.starts_with("cpu-") || name.starts_with("memory-");
        defaults.retain(|(name, _)| !is_resource(name) || settings.lock_on(name).is_some());
    }
    let mut annotations = Annotations::read(&locks::unlocked_annotations(pod, settings)?, &defaults)?;
    let mut app = App::of(pod);
    let mut warnings = Vec::new();
    for warning in &annotations.policy_warnings {
        warnings.push(format!("{POLICY}: {warning}"));
    }
    let proxies = match annotations.http_proxies.take() {
        Some(literal) => Proxies { literal, variables: Vec::new() },
        None if annotations.no_capture => Proxies::default(),
        None => proxies::find(&app.all_containers(), &mut warnings),
    };
    annotations.capture_proxies(&proxies.literal);
    let identity = annotations.identity.mount(&settings.secret, &app.volumes, &mut annotations.run_flags)?;
    let run = annotations.run_settings()?;
    app.check_names()?;
    app.check_ports(&run)?;

    let common = Common {
        image: &settings.image,
        resources: annotations.resources.to_json(has_own_resources),
        proxy_variables: proxies.variables,
    };
    let app_is_guaranteed = app.all_containers().iter().all(|container| is_guaranteed(&container["resources"]));
    if app_is_guaranteed && !has_own_resources && !is_guaranteed(&common.resources) {
        warnings.push(format!(
            "the pod is no longer Guaranteed: set {PREFIX}cpu-limit and memory-limit, equal to their requests"
        ));
    }
    let (uid, mut init_containers, mut cni_policy) =
        (openshift_uid(pod, &app).unwrap_or(settings.proxy_uid), Vec::new(), None);
    if !run.no_capture {
        app.check_uid(uid)?;
        let mut flags = annotations.init_flags.clone();
        flags.insert("proxy-uid".to_owned(), uid.to_string());
        flags::parse(&flags, InitSettings::check).map_err(PodError::InitFlags)?;
        match settings.capture_by {
            CaptureBy::Init => init_containers.push(containers::init(&common, uid, &annotations.init_flags)),
            CaptureBy::Cni => cni_policy = Some(json!(flags).to_string()),
        }
    }
    let mut bundles = (run.app_tls == AppTls::Terminate).then(Bundles::default);
    if let Some(bundles) = &mut bundles {
        app.mount_bundles(bundles, &annotations.app_ca_path, &common, &mut warnings)?;
    }
    let sidecar = Sidecar {
        flags: &annotations.run_flags,
        // Without capture the sidecar needs no particular uid, as long as it is not root.
        uid: (!run.no_capture || pod["spec"]["securityContext"]["runAsUser"] == 0).then_some(uid),
        admin_port: run.admin.port(),
        mounts: identity
            .mounts
            .into_iter()
            .chain(annotations.policy.iter().map(|_| read_only(policy::VOLUME, policy::DIR)))
            .collect(),
        first_policy: annotations.policy.as_ref().and_then(PolicySource::variable),
        app_ca: bundles.as_ref(),
    };
    init_containers.push(containers::sidecar(&common, sidecar));
    init_containers.extend(app.init_containers);
    let mut volumes = [app.volumes, identity.volumes].concat();
    volumes.extend([STATE_VOLUME, NO_TOKEN_VOLUME].map(containers::empty_dir));
    volumes.extend(bundles.map(|_| containers::app_ca_volume()));
    volumes.extend(annotations.policy.as_ref().map(PolicySource::volume));
    pod["spec"]["containers"] = Value::Array(app.containers);
    pod["spec"]["initContainers"] = Value::Array(init_containers);
    pod["spec"]["volumes"] = Value::Array(volumes);
    pod["metadata"]["labels"][INJECTED_LABEL] = json!("true");
    set_cni_policy(pod, cni_policy);
    // The volume reads the pod's own annotation, which a `--default` has not set.
    if let Some(PolicySource::Text(text)) = annotations.policy {
        pod["metadata"]["annotations"][POLICY] = text.into();
    }
    Ok(warnings)
}

/// Takes out what an earlier injection added, if anything.
pub fn remove(pod: &mut Value) {
    if !is_injected(pod) {
        return;
    }
    let App { containers, init_containers, volumes, .. } = App::of(pod);
    let kept =
        [("containers", json!(containers)), ("initContainers", json!(init_containers)), ("volumes", json!(volumes))];
    for (list, kept) in kept {
        match pod["spec"].as_object_mut() {
            Some(spec) if items(&kept).is_empty() => _ = spec.shift_remove(list),
            _ => pod["spec"][list] = kept,
        }
    }
    if let Some(Value::Object(labels)) = pod.pointer_mut("/metadata/labels") {
        labels.shift_remove(INJECTED_LABEL);
    }
    set_cni_policy(pod, None);
}

/// What the pod's own label says, if it has one.
pub fn opted_in(pod: &Value) -> Result<Option<bool>, BadLabel> {
    match &pod["metadata"]["labels"][INJECT_LABEL] {
        Value::Null => Ok(None),
        label => match label.as_str().map(str::parse) {
            Some(Ok(wanted)) => Ok(Some(wanted)),
            _ => Err(BadLabel(label.clone())),
        },
    }
}

/// Why this pod can have no sidecar, whatever its annotations say.
pub fn unsupported_reason(pod: &Value) -> Option<&'static str> {
    if pod["spec"]["hostNetwork"] == true {
        Some("the pod has hostNetwork, so the sidecar would lend its identity to the whole node")
    } else if pod["spec"]["os"]["name"] == "windows" || pod["spec"]["nodeSelector"]["kubernetes.io/os"] == "windows" {
        Some("the pod runs on Windows, and the sidecar needs Linux")
    } else if !pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_null() {
        Some("the pod mirrors a static pod, which cannot mount a Secret")
    } else {
        None
    }
}

pub fn is_injected(pod: &Value) -> bool {
    sidecar_of(pod).is_some()
}

/// `init`'s flags, if the CNI plugin installs this pod's rules.
pub(super) fn cni_policy(pod: &Value) -> Option<Flags> {
    serde_json::from_str(pod["metadata"]["annotations"][CNI_POLICY].as_str()?).ok()
}

pub fn sidecar_of(pod: &Value) -> Option<&Value> {
    let is_sidecar = |container: &&Value| container["name"] == SIDECAR && container["args"] == json!(["run"]);
    items(&pod["spec"]["initContainers"]).iter().find(is_sidecar)
}

/// Refuses an injected pod in which another container has the sidecar's uid, and so would escape capture.
pub(super) fn check_sidecars_uid(pod: &Value) -> Result<(), PodError> {
    let has_rules = !pod["metadata"]["annotations"][CNI_POLICY].is_null()
        || containers_of(pod).any(|container| container["name"] == INIT);
    let uid = sidecar_of(pod).and_then(|sidecar| u32::try_from(run_as_user(&pod["spec"], sidecar)?).ok());
    uid.filter(|_| has_rules).map_or(Ok(()), |uid| App::of(pod).check_uid(uid))
}

fn set_cni_policy(pod: &mut Value, policy: Option<String>) {
    match (policy, pod.pointer_mut("/metadata/annotations")) {
        (Some(policy), _) => pod["metadata"]["annotations"][CNI_POLICY] = policy.into(),
        (None, Some(Value::Object(annotations))) => _ = annotations.shift_remove(CNI_POLICY),
        (None, _) => {}
    }
}

/// OpenShift's restricted policies admit only the namespace's range, and make its first id the pod's fsGroup.
fn openshift_uid(pod: &Value, app: &App<'_>) -> Option<u32> {
    pod["metadata"]["annotations"]["openshift.io/scc"].as_str().filter(|policy| policy.starts_with("restricted"))?;
    let first = i32::try_from(pod["spec"]["securityContext"]["fsGroup"].as_u64()?).ok()?;
    (first..i32::MAX).skip(1).map(i32::cast_unsigned).find(|uid| app.check_uid(*uid).is_ok())
}

/// Checks the fields that injection writes to. The API server validates the rest.
fn check_shape(pod: &Value) -> Result<(), PodError> {
    if items(&pod["spec"]["containers"]).is_empty() {
        return Err(PodError::NoContainers);
    }
    let has = |pointer: &str, shape: &'static str, holds: fn(&Value) -> bool| match pod.pointer(pointer) {
        Some(value) if !value.is_null() && !holds(value) => {
            Err(PodError::MalformedField { field: pointer[1..].replace('/', "."), shape })
        }
        _ => Ok(()),
    };
    for pointer in ["/metadata", "/metadata/labels", "/metadata/annotations"] {
        has(pointer, "mapping", Value::is_object)?;
    }
    let has_mounts =
        |mounts: &Value| mounts.is_null() || mounts.as_array().is_some_and(|all| all.iter().all(Value::is_object));
    if !containers_of(pod).all(|container| container.is_object() && has_mounts(&container["volumeMounts"])) {
        return Err(PodError::MalformedContainer);
    }
    has("/spec/initContainers", "list", Value::is_array)?;
    has("/spec/volumes", "list", Value::is_array)
}

/// The pod, without what an earlier injection added.
struct App<'a> {
    spec: &'a Value,
    containers: Vec<Value>,
    init_containers: Vec<Value>,
    volumes: Vec<Value>,
}

impl<'a> App<'a> {
    fn of(pod: &'a Value) -> Self {
        let (spec, injected) = (&pod["spec"], is_injected(pod));
        let without = |list: &str, added| {
            items(&spec[list]).iter().filter(|item| !injected || !is_named(item, added)).cloned().collect()
        };
        let mut app = Self {
            spec,
            containers: without("containers", &[]),
            init_containers: without("initContainers", &CONTAINERS),
            volumes: without("volumes", &VOLUMES),
        };
        if injected {
            app.init_containers.iter_mut().chain(&mut app.containers).for_each(app_ca::unmount);
        }
        app
    }

    /// Each copier runs as late as it can, because an earlier init container may write the file.
    fn mount_bundles(
        &mut self,
        bundles: &mut Bundles,
        path: &AppCaPath,
        common: &Common<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<(), MountError> {
        for mut container in std::mem::take(&mut self.init_containers) {
            let copy = bundles.mount(&mut container, true, &self.volumes, path, warnings)?;
            self.init_containers.extend(copy.map(|copy| containers::copier(common, &container, copy)));
            self.init_containers.push(container);
        }
        for container in &mut self.containers {
            let copy = bundles.mount(container, false, &self.volumes, path, warnings)?;
            self.init_containers.extend(copy.map(|copy| containers::copier(common, container, copy)));
        }
        Ok(())
    }

    fn all_containers(&self) -> Vec<&Value> {
        self.init_containers.iter().chain(&self.containers).collect()
    }

    fn check_names(&self) -> Result<(), PodError> {
        let containers = self.all_containers();
        let within = |list: &str| containers.iter().flat_map(|container| items(&container[list])).collect::<Vec<_>>();
        let uses: [(_, _, &[&str]); 4] = [
            ("container", containers.clone(), &CONTAINERS),
            ("port", within("ports"), &[SIDECAR]),
            ("volume", self.volumes.iter().collect(), &VOLUMES),
            ("volume mount", within("volumeMounts"), &VOLUMES),
        ];
        for (kind, used, reserved) in uses {
            if let Some(item) = used.iter().find(|item| is_named(item, reserved)) {
                return Err(PodError::ReservedName { kind, name: item["name"].to_string() });
            }
        }
        Ok(())
    }

    fn check_ports(&self, run: &RunSettings) -> Result<(), PodError> {
        let mut needed = vec![(run.admin.port(), "its admin port".to_owned())];
        if !run.no_capture {
            needed.extend([run.capture.capture_port, run.capture.canary_port()].map(|port| (port, "capture".into())));
        }
        let listens_on = |port| run.listen.iter().any(|address| address.port() == port);
        if let Some((port, purpose)) = needed.iter().find(|(port, _)| listens_on(*port)) {
            return Err(PodError::PortTaken { user: format!("{PREFIX}listen"), port: *port, purpose: purpose.clone() });
        }
        needed.extend(run.listen.iter().map(|address| (address.port(), format!("{PREFIX}listen"))));
        for container in self.all_containers() {
            let tcp =
                items(&container["ports"]).iter().filter(|port| port["protocol"].as_str().unwrap_or("TCP") == "TCP");
            for declared in tcp {
                if let Some((port, purpose)) = needed.iter().find(|(port, _)| declared["containerPort"] == *port) {
                    let user = format!("container {}", container["name"]);
                    return Err(PodError::PortTaken { user, port: *port, purpose: purpose.clone() });
                }
            }
        }
        Ok(())
    }

    fn check_uid(&self, uid: u32) -> Result<(), PodError> {
        let clashes = |container: &&Value| run_as_user(self.spec, container) == Some(uid.into());
        match self.all_containers().into_iter().find(clashes) {
            Some(container) => Err(PodError::UidTaken { container: container["name"].to_string(), uid }),
            None => Ok(()),
        }
    }
}

fn is_named(item: &Value, names: &[&str]) -> bool {
    item["name"]
        .as_str()
        .is_some_and(|name| names.iter().any(|own| *own == name || own.ends_with('-') && name.starts_with(own)))
}
