//! Handles the kernel's events for all sandboxes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::Registry;
use crate::capture::cgroup::CgroupEvent;

/// Bounds the CPU time for a workload that writes to its own `cgroup.procs` in a loop.
const MIN_ENTRY_EVENT_INTERVAL: Duration = Duration::from_millis(10);

impl Registry {
    /// Handles denials, expiries, and the events of cgroups and interfaces. Returns only if they can
    /// no longer be read.
    pub async fn process_kernel_events(self: &Arc<Self>) -> Result<()> {
        let denials = self.kernel.watch_denials(|id, blocked| {
            if let Some(live) = self.table.lock().live(id) {
                live.sandbox.record_denial(blocked);
            }
        });
        // It continues after this future is dropped, while the engine drains.
        let expiries = tokio::spawn(Arc::clone(self).expire_sandboxes());
        tokio::select! {
            result = denials => result,
            result = self.process_cgroup_events() => result,
            result = self.process_link_events() => result,
            result = self.run_scheduled_checks() => result,
            result = expiries => result?,
        }
    }

    async fn process_cgroup_events(&self) -> Result<()> {
        loop {
            match self.watchers.cgroups.wait_for_event().await? {
                CgroupEvent::Removed(id) => {
                    self.reconcile(&mut self.table.lock(), &id.parse()?);
                    // Removals come in bursts, which must not delay the API.
                    tokio::task::yield_now().await;
                }
                CgroupEvent::Entered(sandbox_ids) => {
                    self.watchers.schedule_first_checks(sandbox_ids)?;
                    tokio::time::sleep(MIN_ENTRY_EVENT_INTERVAL).await;
                }
            }
        }
    }

    async fn process_link_events(&self) -> Result<()> {
        loop {
            let sandbox_ids = self.watchers.links.wait_for_change().await?;
            self.watchers.schedule_first_checks(sandbox_ids)?;
        }
    }

    async fn run_scheduled_checks(self: &Arc<Self>) -> Result<()> {
        loop {
            let delays = self.watchers.checks.wait_for_due().await;
            for (id, state) in self.check_captures(delays.keys().cloned().collect()).await {
                let delay = delays[&id];
                self.watchers.schedule_next_check(id, delay, state);
            }
        }
    }
}
