//! Checks that a sandbox's traffic is still captured: that a guest has its interface and its filter,
//! and that no process in a cgroup bypasses the programs.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use super::id::SandboxId;
use super::placement::Target;
use super::table::Entry;
use super::watch::CaptureState;
use super::{Registry, warn_on_error};
use crate::capture::bypass::{RawEndpoints, SandboxNetns, can_open_raw_endpoint, list_process_ids};
use crate::capture::cgroup::Network;
use crate::supervisor::Sandbox;

enum CheckResult {
    Captured(CaptureState),
    TargetLost,
    Bypassed(Bypass),
}

/// The process `process_id` in the cgroup of `sandbox` can send frames.
struct Bypass {
    sandbox: Arc<Sandbox>,
    process_id: u32,
    /// `None` is the host's namespace.
    netns: Option<SandboxNetns>,
}

impl Registry {
    /// Ends each of the sandboxes `ids` whose traffic is no longer captured. Returns their states.
    pub(super) async fn check_captures(
        self: &Arc<Self>,
        ids: Vec<SandboxId>,
    ) -> Vec<(SandboxId, CaptureState)> {
        let registry = Arc::clone(self);
        // It changes nothing, because it continues if this call is cancelled.
        let inspect_all = move || {
            let mut host_endpoints = None;
            let inspect = |id| {
                let started = Instant::now();
                let result = registry.inspect_capture(&id, &mut host_endpoints);
                (registry.watchers.checks).record_duration(&id, started.elapsed());
                (result, id)
            };
            Vec::from_iter(ids.into_iter().map(inspect))
        };
        let results = tokio::task::spawn_blocking(inspect_all).await;
        // Without its checks, the engine must stop, so that sandboxes are blocked.
        let results = results.unwrap_or_else(|error| resume_unwind(error.into_panic()));
        let apply_result = |(result, id)| {
            let state = self.apply_check_result(&id, result);
            (id, state)
        };
        results.into_iter().map(apply_result).collect()
    }

    /// `host_endpoints` caches the endpoints of the engine's namespace.
    fn inspect_capture(
        &self,
        id: &SandboxId,
        host_endpoints: &mut Option<RawEndpoints>,
    ) -> Result<CheckResult> {
        const STABLE: Result<CheckResult> = Ok(CheckResult::Captured(CaptureState::Stable));
        let (target, live) = match self.table.lock().get(id.as_str()) {
            Some(entry) => (
                entry.target().cloned(),
                (entry.live()).map(|live| (Arc::clone(&live.sandbox), Arc::clone(&live.spec))),
            ),
            None => return STABLE,
        };
        let cgroup = match target {
            Some(Target::Cgroup(cgroup)) if cgroup.exists() => cgroup,
            Some(Target::Cgroup(_)) => return Ok(CheckResult::TargetLost),
            _ if self.kernel.interfaces.has_lost_interface(id.as_str())? => {
                return Ok(CheckResult::TargetLost);
            }
            _ => return STABLE,
        };
        let Some((sandbox, spec)) = live else {
            return STABLE;
        };
        let process_ids = list_process_ids(&cgroup.to_cgroup())?;
        if process_ids.is_empty() {
            return STABLE;
        }
        let (Some(placement), Some(sockets)) = (&spec.placement, sandbox.get_sockets()) else {
            return STABLE;
        };
        let netns = (placement.network() != Network::Host)
            .then(|| SandboxNetns::open(&sockets.tcp))
            .transpose()?;
        let endpoints = match (&netns, host_endpoints) {
            (Some(netns), _) => &netns.list_raw_endpoints()?,
            (None, Some(cached)) => cached,
            (None, cache) => cache.insert(RawEndpoints::list()?),
        };
        Ok(match endpoints.find_holder(&process_ids) {
            Some(process_id) => CheckResult::Bypassed(Bypass {
                sandbox,
                process_id,
                netns,
            }),
            None if process_ids.into_iter().any(can_open_raw_endpoint) => {
                CheckResult::Captured(CaptureState::Privileged)
            }
            None => CheckResult::Captured(CaptureState::Unprivileged),
        })
    }

    fn apply_check_result(&self, id: &SandboxId, result: Result<CheckResult>) -> CaptureState {
        match result {
            Ok(CheckResult::Captured(state)) => return state,
            Ok(CheckResult::TargetLost) => self.handle_lost_target(id),
            Ok(CheckResult::Bypassed(bypass)) => self.handle_bypass(id, bypass),
            Err(error) => {
                tracing::warn!(sandbox = %id, "cannot check its capture: {error:#}");
                return CaptureState::Unknown;
            }
        }
        CaptureState::Stable
    }

    fn handle_lost_target(&self, id: &SandboxId) {
        let mut table = self.table.lock();
        self.reconcile(&mut table, id);
        if let Ok(true) = self.kernel.interfaces.has_lost_interface(id.as_str()) {
            tracing::warn!(sandbox = %id, "its interface has lost the engine's tc filter");
            self.terminate_best_effort(&mut table, id, false);
        }
    }

    fn handle_bypass(&self, id: &SandboxId, bypass: Bypass) {
        let mut table = self.table.lock();
        let live = table.live(id.as_str());
        if live.is_none_or(|live| !Arc::ptr_eq(&live.sandbox, &bypass.sandbox)) {
            return;
        }
        let consequence = match bypass.netns {
            Some(netns) => {
                warn_on_error(id, "set its interfaces down", netns.disconnect());
                "the interfaces in its namespace were set down"
            }
            None => "it can still send on the host's network until you stop it",
        };
        let detail = format!(
            "process {} has a packet socket or a tap, which bypasses the cgroup's programs, so \
             {consequence}; attach gVisor or a microVM with --interface",
            bypass.process_id
        );
        tracing::error!(sandbox = %id, "{detail}");
        self.terminate_best_effort(&mut table, id, true);
        if let Some(Entry::Blocked(mut blocked)) = table.remove(id) {
            blocked.detail = Some(detail);
            table.insert(id, Entry::Blocked(blocked));
        }
    }
}
