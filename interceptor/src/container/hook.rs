//! The steps that every `createRuntime` hook shares.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::bundle::{Bundle, HostContext};
use super::trust::install_trust_anchor;
use crate::isolation::MountTable;

/// A container whose runtime waits for the hook. It has run none of the workload's code.
pub struct StartingContainer {
    /// The id of its first process.
    pub pid: u32,
    /// Its configuration.
    pub bundle: Bundle,
}

/// The OCI container state, which a runtime writes to a hook's stdin.
#[derive(Deserialize)]
struct ContainerState {
    pid: u32,
    bundle: PathBuf,
}

impl StartingContainer {
    /// Reads the container's state from stdin, and its bundle.
    pub fn read_from_stdin() -> Result<Self> {
        let state: ContainerState = serde_json::from_reader(std::io::stdin().lock())
            .context("expected the OCI container state as JSON on stdin")?;
        Ok(Self {
            pid: state.pid,
            bundle: Bundle::read(&state.bundle)?,
        })
    }

    /// Returns a path of its network namespace, which is valid until its first process exits.
    pub fn get_netns_path(&self) -> PathBuf {
        format!("/proc/{}/ns/net", self.pid).into()
    }

    /// Fails if the container could bypass the engine whose state directory is `state_dir`.
    pub fn validate(&self, state_dir: &Path) -> Result<()> {
        let programs = [std::os::unix::process::parent_id(), self.pid]
            .into_iter()
            .filter_map(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).ok());
        self.bundle.validate(&HostContext {
            programs: programs.collect(),
            shares_host_network: get_namespace_inode(&self.get_netns_path())?
                == get_namespace_inode(Path::new("/proc/self/ns/net"))?,
            state_dir,
            mounts: MountTable::read()?,
        })
    }

    /// Adds the CA of the kit at the host path `kit` to the container's trust stores. A failure is
    /// only logged, because most clients read the kit's variables.
    pub fn install_trust_anchor(&self, kit: &Path) {
        let warnings = install_trust_anchor(&self.bundle, self.pid, kit).unwrap_or_else(|error| {
            vec![format!(
                "cannot add the sandbox's CA to the container's trust stores: {error:#}"
            )]
        });
        for warning in warnings {
            tracing::warn!("{warning}");
        }
    }
}

fn get_namespace_inode(path: &Path) -> Result<u64> {
    let metadata = path
        .metadata()
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(metadata.ino())
}
