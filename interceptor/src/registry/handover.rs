//! The state of each sandbox that is not in its record, which passes to a replacement engine.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::id::SandboxId;
use super::table::Entry;
use crate::capture::cgroup::CaptureSockets;
use crate::supervisor::{CountersHandover, CredentialHandover};

/// Each sandbox of the replaced engine, with the descriptors from [`SandboxHandover::export`].
pub type InheritedSandboxes = HashMap<SandboxId, (SandboxHandover, Vec<OwnedFd>)>;

/// What a replacement engine needs besides the sandbox's record. It holds tokens.
#[derive(Serialize, Deserialize)]
pub struct SandboxHandover {
    pub id: SandboxId,
    pub(super) counters: CountersHandover,
    /// `None` if the sandbox has ended or is damaged.
    pub(super) credentials: Option<CredentialHandover>,
    /// `None` if it has no sockets.
    capture_tag: Option<u64>,
}

impl SandboxHandover {
    /// Returns the sandbox's sockets, given its `descriptors`.
    pub(super) fn take_capture(&self, descriptors: Vec<OwnedFd>) -> Result<Option<CaptureSockets>> {
        let Some(tag) = self.capture_tag else {
            return Ok(None);
        };
        let sockets = <[OwnedFd; 2]>::try_from(descriptors).ok();
        let [tcp, dns] = sockets.context("the process has no free file descriptor")?;
        let (tcp, dns) = (tcp.into(), dns.into());
        Ok(Some(CaptureSockets { tcp, dns, tag }))
    }

    /// Returns the state of `entry`, and its sockets.
    pub(super) fn export(
        id: &SandboxId,
        entry: &Entry,
        proxy_ids: &[u32],
    ) -> (Self, Vec<Arc<OwnedFd>>) {
        let sandbox = entry.live().map(|live| &live.sandbox);
        let capture = sandbox.and_then(|it| it.get_sockets());
        let policy = sandbox.and_then(|it| it.get_policy());
        let handover = Self {
            id: id.clone(),
            counters: entry.counters().export(proxy_ids),
            credentials: policy.map(|policy| policy.export_credentials()),
            capture_tag: capture.as_ref().map(|capture| capture.tag),
        };
        let sockets = capture.map(|it| vec![it.tcp, it.dns]);
        (handover, sockets.unwrap_or_default())
    }
}
