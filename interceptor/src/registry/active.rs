//! A sandbox that has its credentials, whether or not it has a cgroup yet.

use std::sync::Arc;

use anyhow::Result;

use super::record::RecordWriter;
use super::spec::SandboxSpec;
use crate::supervisor::Sandbox;

pub struct ActiveSandbox {
    pub sandbox: Arc<Sandbox>,
    pub spec: Arc<SandboxSpec>,
    pub record: Arc<RecordWriter>,
    /// The ports that the current policy opens.
    pub inbound: Vec<u16>,
    /// False while it is being created. A sandbox that fails then gets no audit events.
    pub is_created: bool,
}

impl ActiveSandbox {
    pub fn is_attached(&self) -> bool {
        self.sandbox.is_listening()
    }

    /// Applies `change` to the spec. If that can't be saved, nothing changes.
    pub fn update_spec(&mut self, change: impl FnOnce(&mut SandboxSpec)) -> Result<()> {
        let mut spec = SandboxSpec::clone(&self.spec);
        change(&mut spec);
        let spec = Arc::new(spec);
        self.record.save(Arc::clone(&spec))?;
        self.spec = spec;
        Ok(())
    }
}
