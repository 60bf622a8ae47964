//! Validates a container's OCI `config.json`.
//!
//! When the hook runs, the runtime's process still has every capability, so only the configuration
//! shows which privileges the workload will have.
//!
//! The types here model only the fields that the hook uses. The `oci-spec` crate rejects a whole
//! configuration for one value that it doesn't know, such as a new capability.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::capture::cgroup::FORBIDDEN_CAPABILITIES;
use crate::isolation::MountTable;

/// The major number, minor number and path of each character device that can send raw frames or run
/// a virtual machine.
const RAW_NETWORK_DEVICES: [(i64, i64, &str); 4] = [
    (10, 200, "/dev/net/tun"),
    (10, 232, "/dev/kvm"),
    (10, 238, "/dev/vhost-net"),
    (10, 241, "/dev/vhost-vsock"),
];
/// Sockets of daemons that can start a process or resolve a name outside the cgroup.
const DAEMON_SOCKETS: [&str; 8] = [
    "/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
    "/run/dbus/system_bus_socket",
    "/run/docker.sock",
    "/run/nscd/socket",
    "/run/podman/podman.sock",
    "/run/systemd/private",
    "/run/systemd/resolve/io.systemd.Resolve",
];
/// The entries of the engine's state directory that only root may access.
const PRIVATE_STATE_ENTRIES: [&str; 4] = ["control.sock", "sandboxes", "closing", "templates"];
/// Runtimes with their own network stack, whose workloads never call the host's `connect`.
const UNSUPPORTED_RUNTIMES: [&str; 7] = [
    "runsc",
    "gvisor",
    "kata",
    "krun",
    "qemu",
    "firecracker",
    "cloud-hypervisor",
];

/// The security-relevant fields of an OCI bundle's `config.json`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Bundle {
    root: Option<Root>,
    process: Process,
    mounts: Vec<Mount>,
    linux: Linux,
    annotations: BTreeMap<String, String>,
    vm: Option<IgnoredAny>,
    #[serde(skip)]
    directory: PathBuf,
}

#[derive(Debug, Deserialize)]
struct Root {
    path: PathBuf,
    readonly: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
struct Process {
    /// Capability names, keyed by set: `bounding`, `effective` and so on.
    capabilities: Option<BTreeMap<String, Option<Vec<String>>>>,
    env: Option<Vec<String>>,
    user: Option<User>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct User {
    uid: u32,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Mount {
    destination: PathBuf,
    #[serde(rename = "type")]
    kind: String,
    source: PathBuf,
    options: Vec<String>,
}

impl Mount {
    fn is_read_only(&self) -> bool {
        let has_option = |option: &str| self.options.iter().any(|name| name == option);
        (has_option("ro") || has_option("rro")) && !has_option("rw")
    }

    fn is_bind(&self) -> bool {
        let mut options = self.options.iter();
        self.kind == "bind" || options.any(|option| option == "bind" || option == "rbind")
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Linux {
    namespaces: Vec<Namespace>,
    devices: Vec<Device>,
    resources: Resources,
    #[serde(rename = "mountLabel")]
    mount_label: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Namespace {
    #[serde(rename = "type")]
    kind: String,
    path: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Device {
    path: PathBuf,
    #[serde(rename = "type")]
    kind: String,
    major: i64,
    minor: i64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    devices: Vec<DeviceRule>,
}

#[derive(Debug, Deserialize)]
struct DeviceRule {
    allow: bool,
    major: Option<i64>,
    access: Option<String>,
}

/// The host state that [`Bundle::validate`] needs.
pub struct HostContext<'a> {
    /// The executables of the runtime and of the container's first process.
    pub programs: Vec<PathBuf>,
    /// Whether the container is in the hook's network namespace.
    pub shares_host_network: bool,
    /// The engine's state directory.
    pub state_dir: &'a Path,
    /// The host's mounts.
    pub mounts: MountTable,
}

impl HostContext<'_> {
    /// Returns a daemon socket, raw network device or engine state that mounting `source` exposes.
    fn find_sensitive_path(&self, source: &Path) -> Option<PathBuf> {
        let state_directory = self.state_dir.canonicalize().ok();
        // The sandbox records contain CA keys and tokens.
        let is_private = |state_directory: &PathBuf| {
            let mut private = PRIVATE_STATE_ENTRIES.iter();
            private.any(|name| source.starts_with(state_directory.join(name)))
        };
        if state_directory.as_ref().is_some_and(is_private) {
            return state_directory;
        }
        let paths = DAEMON_SOCKETS
            .into_iter()
            .chain(RAW_NETWORK_DEVICES.map(|(.., path)| path));
        paths
            .filter_map(|path| Path::new(path).canonicalize().ok())
            .chain(state_directory)
            .find(|path| path.starts_with(source))
    }
}

impl Bundle {
    /// Reads `config.json` in the bundle `directory`.
    pub fn read(directory: &Path) -> Result<Self> {
        let path = directory.join("config.json");
        let read = || anyhow::Ok(serde_json::from_slice::<Self>(&std::fs::read(&path)?)?);
        let bundle = read().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self {
            directory: directory.to_owned(),
            ..bundle
        })
    }

    /// Returns the value of the annotation `name`.
    pub fn get_annotation(&self, name: &str) -> Option<&str> {
        self.annotations.get(name).map(String::as_str)
    }

    /// Returns whether the host's `source` is mounted in the container.
    pub fn has_mount_source(&self, source: &Path) -> bool {
        self.mounts.iter().any(|mount| mount.source == source)
    }

    /// Returns the path of the existing network namespace that the container joins, if any.
    pub fn get_joined_netns_path(&self) -> Option<&Path> {
        let mut namespaces = self.linux.namespaces.iter();
        let namespace = namespaces.find(|namespace| namespace.kind == "network")?;
        (!namespace.path.is_empty()).then(|| Path::new(&namespace.path))
    }

    /// Returns the host path of the container's root directory.
    pub(super) fn get_root_path(&self) -> Option<PathBuf> {
        Some(self.directory.join(&self.root.as_ref()?.path))
    }

    pub(super) fn is_root_read_only(&self) -> bool {
        (self.root.as_ref()).is_some_and(|root| root.readonly == Some(true))
    }

    /// Returns the destination of each tmpfs that no later mount covers.
    pub(super) fn list_tmpfs_mount_points(&self) -> Vec<&Path> {
        let mut mount_points: Vec<&Path> = Vec::new();
        for mount in &self.mounts {
            mount_points.retain(|path| !path.starts_with(&mount.destination));
            if mount.kind == "tmpfs" && !mount.is_bind() {
                mount_points.push(&mount.destination);
            }
        }
        mount_points
    }

    /// Returns the name of the one directory in `kits_dir` that the container mounts. An image can't
    /// add a bind mount, so it can't select another sandbox, as it could with a variable.
    pub fn find_mounted_kit(&self, kits_dir: &Path) -> Result<String> {
        let kits_dir = kits_dir.canonicalize()?;
        let bind_mounts = self.mounts.iter().filter(|mount| mount.is_bind());
        let kits = bind_mounts.filter_map(|mount| {
            let source = self.directory.join(&mount.source).canonicalize().ok()?;
            let name = source.file_name()?.to_str()?.to_owned();
            (source.parent() == Some(&kits_dir)).then_some((name, mount))
        });
        let [(name, mount)] = <[_; 1]>::try_from(Vec::from_iter(kits)).map_err(|kits| {
            anyhow!(
                "the container mounts {} kits, and the shared device needs exactly one, so pass \
                 --volume {}/ID:/run/interceptor-kit:ro",
                kits.len(),
                kits_dir.display()
            )
        })?;
        ensure!(
            mount.is_read_only(),
            "the kit's mount at {} is writable, so add :ro to its --volume",
            mount.destination.display()
        );
        Ok(name)
    }

    /// Returns the SELinux context of the container's mounts.
    pub(super) fn get_mount_label(&self) -> Option<&str> {
        (self.linux.mount_label.as_deref()).filter(|label| !label.is_empty())
    }

    /// Returns the value of the workload's environment variable `name`, unless it is empty.
    pub(super) fn get_variable(&self, name: &str) -> Option<&str> {
        let mut assignments = self.process.env.iter().flatten().rev();
        let value = assignments.find_map(|text| text.strip_prefix(name)?.strip_prefix('='));
        value.filter(|value| !value.is_empty())
    }

    pub(super) fn get_uid(&self) -> u32 {
        self.process.user.as_ref().map_or(0, |user| user.uid)
    }

    /// Fails if the container could bypass the engine. The error lists each violation and its fix.
    pub fn validate(&self, host: &HostContext<'_>) -> Result<()> {
        let mut violations = Vec::from_iter(self.validate_runtime(host));
        violations.extend(self.validate_capabilities());
        violations.extend(self.validate_namespaces(host));
        violations.extend(self.validate_devices());
        violations.extend(self.validate_root(host));
        violations.extend(
            self.mounts
                .iter()
                .filter_map(|mount| self.validate_mount(mount, host)),
        );
        ensure!(
            violations.is_empty(),
            "the container could bypass the engine: {}",
            violations.join("; ")
        );
        Ok(())
    }

    fn validate_runtime(&self, host: &HostContext<'_>) -> Option<String> {
        let programs = host
            .programs
            .iter()
            .filter_map(|path| path.file_name()?.to_str());
        let handler = self.annotations.get("run.oci.handler").map(String::as_str);
        let runtime = programs
            .chain(handler)
            .find(|name| {
                UNSUPPORTED_RUNTIMES
                    .iter()
                    .any(|runtime| name.contains(runtime))
            })
            .or(self.vm.map(|_| "a virtual machine"))?;
        Some(format!(
            "{runtime} has its own network stack, so use runc or crun, or `attach --interface`"
        ))
    }

    fn validate_capabilities(&self) -> Vec<String> {
        let Some(sets) = &self.process.capabilities else {
            return vec!["`process.capabilities` is missing, so list them explicitly".into()];
        };
        let granted: Vec<_> = (sets.values().flatten().flatten())
            .map(|name| name.to_uppercase().trim_start_matches("CAP_").to_owned())
            .collect();
        FORBIDDEN_CAPABILITIES
            .iter()
            .filter(|(name, ..)| granted.iter().any(|granted_name| granted_name == name))
            .map(|(name, _, action)| format!("the capability {name} allows the workload to {action}, so pass --cap-drop {name}"))
            .collect()
    }

    fn validate_namespaces(&self, host: &HostContext<'_>) -> Vec<String> {
        let mut violations = Vec::new();
        if host.shares_host_network {
            violations
                .push("it shares the host's network namespace, so drop --network host".into());
        }
        if !self.has_private_namespace("pid") {
            violations.push("it has no private PID namespace, so drop --pid".into());
        }
        if !self.has_private_namespace("mount") {
            violations
                .push("it has no private mount namespace, so add one to `linux.namespaces`".into());
        }
        violations
    }

    fn has_private_namespace(&self, kind: &str) -> bool {
        let mut namespaces = self.linux.namespaces.iter();
        namespaces.any(|namespace| namespace.kind == kind && namespace.path.is_empty())
    }

    fn validate_devices(&self) -> Vec<String> {
        let allows_all_devices = |rule: &DeviceRule| {
            let allows_open = rule
                .access
                .as_ref()
                .is_none_or(|access| access.contains(['r', 'w']));
            rule.allow && allows_open && rule.major.is_none_or(|major| major < 0)
        };
        if self.linux.resources.devices.iter().any(allows_all_devices) {
            return vec![
                "`linux.resources.devices` allows every device, so drop --privileged".into(),
            ];
        }
        let is_raw_network_device = |device: &&Device| {
            let number = (device.major, device.minor);
            let is_macvtap = device.path.to_string_lossy().starts_with("/dev/tap");
            is_macvtap
                || device.kind != "b"
                    && RAW_NETWORK_DEVICES
                        .iter()
                        .any(|&(major, minor, _)| (major, minor) == number)
        };
        let devices = self.linux.devices.iter().filter(is_raw_network_device);
        devices
            .map(|device| {
                format!(
                    "`linux.devices` includes {}, so drop that --device",
                    device.path.display()
                )
            })
            .collect()
    }

    /// Checks `root.path` like a bind mount, because a runtime mounts it recursively.
    fn validate_root(&self, host: &HostContext<'_>) -> Option<String> {
        let root = self.get_root_path()?;
        let exposed_path = host.find_sensitive_path(&root.canonicalize().ok()?)?;
        Some(format!(
            "`root.path` contains the host's {}, so use a separate root directory",
            exposed_path.display()
        ))
    }

    fn validate_mount(&self, mount: &Mount, host: &HostContext<'_>) -> Option<String> {
        let destination = mount.destination.display();
        if mount.kind.starts_with("cgroup") {
            // In a cgroup namespace, the mount shows only the container's own subtree.
            let can_leave_cgroup = !mount.is_read_only() && !self.has_private_namespace("cgroup");
            return can_leave_cgroup.then(|| {
                format!("its cgroup mount at {destination} is writable, so make it read-only")
            });
        }
        if !mount.is_bind() {
            return None;
        }
        let source = self.directory.join(&mount.source).canonicalize().ok()?;
        let exposed_path = host
            .find_sensitive_path(&source)
            .or_else(|| host.mounts.find_control_mount(&source).map(Path::to_owned))?;
        Some(format!(
            "its mount at {destination} exposes the host's {}, so drop it",
            exposed_path.display()
        ))
    }
}

#[cfg(test)]
mod tests;
