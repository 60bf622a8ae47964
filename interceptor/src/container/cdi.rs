//! A prepared sandbox as a Container Device Interface (CDI) device.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::cdi_spec::{DeviceEntry, DeviceList, ignore_missing};

/// The default of `--state-dir`.
pub const DEFAULT_STATE_DIRECTORY: &str = "/run/interceptor";
const SANDBOX_KIND: &str = "interceptor.local/sandbox";
const ENGINE_KIND: &str = "interceptor.local/engine";
const KIT_OPTIONS: [&str; 5] = ["bind", "ro", "nosuid", "nodev", "noexec"];
const HOOK_TIMEOUT_SECONDS: u32 = 30;

/// The mount, variables and hook that connect a container to a prepared sandbox.
pub struct CdiDevice<'a> {
    /// The sandbox's id.
    pub id: &'a str,
    /// The kit's path on the host.
    pub kit_host_path: &'a Path,
    /// The kit's path in the container.
    pub kit_container_path: &'a Path,
    /// The kit's environment variables.
    pub env: &'a BTreeMap<String, String>,
    /// The engine's state directory, which is passed to the hook.
    pub state_dir: &'a Path,
    /// Whether the device is the engine's, which all sandboxes share. It has only the hook, which
    /// identifies the sandbox by the kit that the container mounts.
    pub is_shared: bool,
}

impl CdiDevice<'_> {
    /// Returns the value for the container engine's `--device` flag.
    pub fn format_name(&self) -> String {
        match self.is_shared {
            true => format!("{ENGINE_KIND}={}", format_engine_name(self.state_dir)),
            false => format!("{SANDBOX_KIND}={}", self.id),
        }
    }

    /// Returns the edits in the format of a bundle's `config.json`. Each list is to be appended to
    /// the bundle's.
    pub fn build_edits(&self) -> Result<Value> {
        Ok(json!({
            "process": { "env": self.format_env() },
            "mounts": [{
                "source": to_absolute_string(self.kit_host_path)?,
                "destination": to_absolute_string(self.kit_container_path)?,
                "type": "bind",
                "options": KIT_OPTIONS,
            }],
            "hooks": { "createRuntime": [self.build_hook(Some(self.id))?] },
        }))
    }

    /// Writes the device in `cdi_dir` atomically, unless it is current.
    pub fn write(&self, cdi_dir: &Path) -> Result<()> {
        let mut hook = self.build_hook((!self.is_shared).then_some(self.id))?;
        hook["hookName"] = "createRuntime".into();
        let mut edits = json!({ "hooks": [hook] });
        let result = if self.is_shared {
            let name = format_engine_name(self.state_dir);
            let path = get_spec_path(cdi_dir, &format!("engine+{name}"));
            DeviceEntry::new(&name, &edits).write_own_file(&path, ENGINE_KIND)
        } else {
            edits["env"] = self.format_env().into();
            edits["mounts"] = json!([{
                "hostPath": to_absolute_string(self.kit_host_path)?,
                "containerPath": to_absolute_string(self.kit_container_path)?,
                "type": "bind",
                "options": KIT_OPTIONS,
            }]);
            let entry = DeviceEntry::new(self.id, &edits);
            // Version 0.1.0 wrote one file for each sandbox. Such a device stays in its file, because
            // it would be missing or defined twice during a move.
            let own_path = get_spec_path(cdi_dir, self.id);
            match own_path.exists() {
                true => entry.write_own_file(&own_path, SANDBOX_KIND),
                false => get_device_list(cdi_dir, self.state_dir).set_device(self.id, Some(&entry)),
            }
        };
        result.with_context(|| format!("cannot write the CDI file in {}", cdi_dir.display()))
    }

    fn format_env(&self) -> Vec<String> {
        let assignment = |(name, value)| format!("{name}={value}");
        self.env.iter().map(assignment).collect()
    }

    fn build_hook(&self, id: Option<&str>) -> Result<Value> {
        let program = to_absolute_string(&std::env::current_exe()?)?;
        // After an upgrade, the running executable is unlinked and the new one has its path.
        let program = program.strip_suffix(" (deleted)").unwrap_or(&program);
        let state_dir = to_absolute_string(self.state_dir)?;
        let mut args = vec!["interceptor", "oci-hook", "--state-dir", &state_dir];
        args.extend(id.into_iter().flat_map(|id| ["--id", id]));
        Ok(json!({
            "path": program,
            "args": args,
            "timeout": HOOK_TIMEOUT_SECONDS,
        }))
    }
}

/// Removes the device of the sandbox `id` from `cdi_dir`, if it exists. `state_dir` is its engine's.
pub fn remove_cdi_device(cdi_dir: &Path, state_dir: &Path, id: &str) -> io::Result<()> {
    ignore_missing(std::fs::remove_file(get_spec_path(cdi_dir, id)))?;
    get_device_list(cdi_dir, state_dir).set_device(id, None)
}

fn get_device_list(cdi_dir: &Path, state_dir: &Path) -> DeviceList {
    let name = format!("sandboxes+{}", format_engine_name(state_dir));
    DeviceList::new(get_spec_path(cdi_dir, &name), SANDBOX_KIND)
}

/// `name` is a sandbox's id, or has a `+`, which no id has.
fn get_spec_path(cdi_dir: &Path, name: &str) -> PathBuf {
    cdi_dir.join(format!("interceptor-{name}.json"))
}

/// Returns the name that distinguishes the files and the shared device of the engine at `state_dir`.
fn format_engine_name(state_dir: &Path) -> String {
    // A later engine must find the same files if `--state-dir` is spelled differently.
    let resolve_path = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let state_dir = resolve_path(state_dir);
    if state_dir == resolve_path(Path::new(DEFAULT_STATE_DIRECTORY)) {
        return "default".to_owned();
    }
    let digest = digest(&SHA256, state_dir.as_os_str().as_encoded_bytes());
    let digits = digest.as_ref()[..6].iter().map(|it| format!("{it:02x}"));
    digits.collect()
}

/// Returns `path` as an absolute UTF-8 string. Runtimes resolve a relative path against the bundle,
/// and JSON strings are Unicode.
fn to_absolute_string(path: &Path) -> Result<String> {
    let text = std::path::absolute(path)?.to_str().map(str::to_owned);
    text.with_context(|| format!("{} is not UTF-8; choose another path", path.display()))
}
