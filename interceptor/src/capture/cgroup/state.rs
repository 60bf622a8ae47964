//! Tracks the sandbox of each attached cgroup, and updates the cgroup's entry in `SANDBOXES`.

use std::collections::HashMap;

use anyhow::Result;
use aya::maps::MapError;
use interceptor_common::{CgroupConfig, MAX_INBOUND};

use super::hierarchy::Cgroup;
use super::programs::Maps;

/// The attached cgroups, indexed by cgroup id and by sandbox id.
pub struct AttachmentTable {
    pub maps: Maps,
    /// Includes the attachments that an earlier engine process pinned.
    by_cgroup: HashMap<u64, Attachment>,
    /// A sandbox can have several cgroups: a restarted container's previous one exists briefly.
    by_sandbox: HashMap<String, Vec<u64>>,
}

/// The owner and status of one attached cgroup.
pub struct Attachment {
    pub sandbox_id: String,
    /// True if this process attached the cgroup and has not blocked it since.
    pub is_active: bool,
}

impl AttachmentTable {
    /// Creates an empty table that writes to `maps`.
    pub fn new(maps: Maps) -> Self {
        Self {
            maps,
            by_cgroup: HashMap::new(),
            by_sandbox: HashMap::new(),
        }
    }

    /// Returns the attachment of `cgroup_id`, if it has one.
    pub fn get_attachment(&self, cgroup_id: u64) -> Option<&Attachment> {
        self.by_cgroup.get(&cgroup_id)
    }

    /// Returns the ids of all sandboxes that have an attached cgroup.
    pub fn list_sandbox_ids(&self) -> Vec<String> {
        self.by_sandbox.keys().cloned().collect()
    }

    /// Returns the ids of the attached cgroups that are not active.
    pub fn list_blocked_cgroups(&self) -> Vec<u64> {
        let blocked = self
            .by_cgroup
            .iter()
            .filter(|(_, attachment)| !attachment.is_active);
        blocked.map(|(cgroup_id, _)| *cgroup_id).collect()
    }

    /// Assigns `cgroup_id` to `sandbox_id`, replacing any previous assignment.
    pub fn insert_attachment(&mut self, cgroup_id: u64, sandbox_id: &str, is_active: bool) {
        self.remove_attachment(cgroup_id);
        let sandbox_id = sandbox_id.to_owned();
        self.by_sandbox
            .entry(sandbox_id.clone())
            .or_default()
            .push(cgroup_id);
        self.by_cgroup.insert(
            cgroup_id,
            Attachment {
                sandbox_id,
                is_active,
            },
        );
    }

    /// Removes `cgroup_id` from both indexes. Does not change the BPF map.
    pub fn remove_attachment(&mut self, cgroup_id: u64) {
        if let Some(Attachment { sandbox_id, .. }) = self.by_cgroup.remove(&cgroup_id)
            && let Some(cgroup_ids) = self.by_sandbox.get_mut(&sandbox_id)
        {
            cgroup_ids.retain(|other_id| *other_id != cgroup_id);
            if cgroup_ids.is_empty() {
                self.by_sandbox.remove(&sandbox_id);
            }
        }
    }

    /// Returns the ids of the cgroups that are attached for `sandbox_id`.
    pub fn get_cgroup_ids(&self, sandbox_id: &str) -> Vec<u64> {
        self.by_sandbox.get(sandbox_id).cloned().unwrap_or_default()
    }

    /// Returns the map entry of `cgroup` if it belongs to `sandbox_id`, and otherwise all zeroes.
    pub fn get_previous_config(&self, sandbox_id: &str, cgroup: &Cgroup) -> CgroupConfig {
        match self.by_cgroup.get(&cgroup.id()) {
            Some(attachment) if attachment.sandbox_id == sandbox_id => self
                .maps
                .sandboxes
                .get(&cgroup.id(), 0)
                .unwrap_or(CgroupConfig::BLOCKED),
            _ => CgroupConfig::BLOCKED,
        }
    }

    /// Clears the engine ports and inbound ports of each of the sandbox's cgroups other than
    /// `except_cgroup_id`, and marks those cgroups inactive.
    pub fn block(&mut self, sandbox_id: &str, except_cgroup_id: Option<u64>) -> Result<()> {
        for cgroup_id in self.get_cgroup_ids(sandbox_id) {
            if Some(cgroup_id) == except_cgroup_id {
                continue;
            }
            self.update_config(cgroup_id, |config| {
                (config.tcp_port, config.dns_port) = (0, 0);
                config.inbound = [0; MAX_INBOUND];
            })?;
            self.insert_attachment(cgroup_id, sandbox_id, false);
        }
        Ok(())
    }

    /// Applies `update` to the map entry of `cgroup_id`. Does nothing if the kernel has already
    /// freed the entry together with its cgroup.
    pub fn update_config(
        &mut self,
        cgroup_id: u64,
        update: impl FnOnce(&mut CgroupConfig),
    ) -> Result<()> {
        let sandboxes = &mut self.maps.sandboxes;
        let result = sandboxes.get(&cgroup_id, 0).and_then(|mut config| {
            update(&mut config);
            sandboxes.insert(cgroup_id, config, 0)
        });
        match result {
            Err(_) if matches!(sandboxes.get(&cgroup_id, 0), Err(MapError::KeyNotFound)) => Ok(()),
            result => Ok(result?),
        }
    }
}
