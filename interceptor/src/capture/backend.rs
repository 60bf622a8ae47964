//! The operations that are the same for a sandbox in a cgroup and for one behind an interface.

use std::{fs::File, path::Path, sync::Arc};

use anyhow::Result;

use super::{cgroup::CgroupBackend, interface::InterfaceBackend};

/// The kernel's id of a cgroup or an interface.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum TargetId {
    Cgroup(u64),
    Interface((u64, u32)),
}

/// Both kinds of capture, with one pin directory.
pub struct CaptureBackend {
    pub cgroups: Arc<CgroupBackend>,
    pub interfaces: InterfaceBackend,
}

impl CaptureBackend {
    /// Restores the attachments that are pinned in `pin_dir`. `pin_lock` is from an engine that is
    /// being replaced.
    pub fn load(pin_dir: &Path, pin_lock: Option<File>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            // This creates and locks the directory, so it is first.
            cgroups: CgroupBackend::load_with_lock(Some(pin_dir), pin_lock)?,
            interfaces: InterfaceBackend::open(Some(pin_dir))?,
        }))
    }

    /// Replaces the sandbox's inbound ports.
    pub fn set_inbound(&self, sandbox_id: &str, inbound: &[u16]) -> Result<()> {
        self.cgroups.set_inbound(sandbox_id, inbound)?;
        self.interfaces.set_inbound(sandbox_id, inbound)
    }

    /// Denies the sandbox's traffic.
    pub fn block(&self, sandbox_id: &str) -> Result<()> {
        self.cgroups.block(sandbox_id)?;
        self.interfaces.block(sandbox_id)
    }

    /// Detaches the programs from the sandbox's cgroups or interface.
    pub fn release(&self, sandbox_id: &str) -> Result<()> {
        self.cgroups.release(sandbox_id)?;
        self.interfaces.release(sandbox_id)
    }

    /// Returns the ids of the sandboxes that have attached programs, including blocked ones.
    pub fn list_attached_sandbox_ids(&self) -> Vec<String> {
        let mut sandbox_ids = self.cgroups.list_attached_sandbox_ids();
        sandbox_ids.extend(self.interfaces.list_attached_sandbox_ids());
        sandbox_ids
    }

    /// Returns the cgroups and the interface that are attached for `sandbox_id`.
    pub fn get_target_ids(&self, sandbox_id: &str) -> Vec<TargetId> {
        let cgroup_ids = self.cgroups.get_cgroup_ids(sandbox_id).into_iter();
        let interface = self.interfaces.get_interface(sandbox_id);
        let interface_id = interface.map(|interface| TargetId::Interface(interface.id()));
        (cgroup_ids.map(TargetId::Cgroup).chain(interface_id)).collect()
    }

    /// Calls `on_denial` with the sandbox id and a description of each denied connection or packet.
    /// Returns only on error.
    pub async fn watch_denials(&self, on_denial: impl Fn(&str, String)) -> Result<()> {
        tokio::select! {
            result = self.cgroups.watch_denials(|id, it| on_denial(id, it.to_string())) => result,
            result = self.interfaces.watch_denials(&on_denial) => result,
        }
    }
}
