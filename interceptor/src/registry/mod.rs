//! The sandboxes of one engine, and every change of their state.
//!
//! The table is unlocked during any wait for a credential or an upstream. Each change is then made
//! in one synchronous step, so a slow call delays no other, and a cancelled one leaves no partial
//! state. The record is the commit point for crash recovery: it is written after the eBPF programs
//! are attached, and moved away before they are changed. Programs with no record only block.

mod active;
mod capture_check;
mod check_schedule;
mod cleanup;
mod closing;
mod create;
pub mod error;
mod expiry;
mod export;
pub mod filter;
pub mod handover;
pub mod id;
mod kernel_events;
pub mod placement;
mod record;
mod recover;
mod spec;
pub mod state_directory;
mod stored_policy;
mod table;
mod teardown;
mod template;
pub mod types;
mod update;
mod watch;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use crate::capture::CaptureBackend;
use crate::metrics;
use crate::supervisor::Supervisor;
use closing::{ClosingSandboxes, describe_logouts};
use error::{ApiError, ErrorCode};
use filter::SandboxFilter;
use handover::{InheritedSandboxes, SandboxHandover};
use id::SandboxId;
use placement::boot_id;
use record::Durability;
use state_directory::StateDirectory;
use table::{Entry, SandboxTable};
use types::{Health, Sandboxes, State, Status};
use watch::Watchers;

/// Creates, changes and ends sandboxes. Its methods are in the sibling modules.
pub struct Registry {
    supervisor: Arc<Supervisor>,
    kernel: Arc<CaptureBackend>,
    state_directory: StateDirectory,
    cdi_dir: PathBuf,
    boot: String,
    watchers: Watchers,
    /// Notified when a sandbox gets an expiry.
    expiry_changed: Notify,
    table: Mutex<SandboxTable>,
    durability: Durability,
    /// The first attempts to close the upstream sessions of sandboxes that have ended.
    closing: TaskTracker,
    closing_sandboxes: ClosingSandboxes,
}

impl Registry {
    /// Returns a registry with the sandboxes that an earlier engine left in `state_directory`. If
    /// that engine is being replaced, fails unless each of its `inherited` sandboxes can continue.
    pub fn open(
        supervisor: Arc<Supervisor>,
        kernel: Arc<CaptureBackend>,
        state_directory: StateDirectory,
        cdi_dir: PathBuf,
        inherited: InheritedSandboxes,
    ) -> Result<Arc<Self>> {
        let registry = Arc::new(Self {
            supervisor,
            kernel,
            durability: Durability::from(&state_directory),
            state_directory,
            cdi_dir,
            boot: boot_id()?,
            watchers: Watchers::new()?,
            expiry_changed: Notify::new(),
            table: Mutex::default(),
            closing: TaskTracker::new(),
            closing_sandboxes: ClosingSandboxes::default(),
        });
        registry.recover(inherited)?;
        Ok(registry)
    }

    /// Returns the directory that holds the records.
    pub fn state_directory(&self) -> &StateDirectory {
        &self.state_directory
    }

    /// Returns duplicates of the locks of the state directory and of the pin directory.
    pub fn clone_locks(&self) -> Result<Vec<OwnedFd>> {
        let state_lock = self.state_directory.clone_lock()?;
        Ok(vec![
            state_lock.into(),
            self.kernel.cgroups.clone_pin_lock()?.into(),
        ])
    }

    /// Returns each sandbox and its sockets. `proxy_ids` lists the running proxies.
    pub fn export(&self, proxy_ids: &[u32]) -> Vec<(SandboxHandover, Vec<Arc<OwnedFd>>)> {
        let table = self.table.lock();
        (table
            .iter()
            .map(|(id, entry)| SandboxHandover::export(id, entry, proxy_ids)))
        .collect()
    }

    /// Waits for the first attempt of each logout. The next engine resumes the retries.
    pub async fn wait_for_cleanup(&self) {
        self.closing.close();
        self.closing.wait().await;
    }

    /// Returns when every earlier change is in effect for the sandboxes' traffic.
    pub async fn synchronize(&self) {
        self.supervisor.synchronize().await;
    }

    /// Returns the sandboxes that match `filter`, with current counters.
    pub async fn list(self: &Arc<Self>, filter: &SandboxFilter) -> Sandboxes {
        // A check can change a sandbox's state, but not its identity.
        let ids = (self.table.lock().iter())
            .filter(|(_, entry)| filter.matches_identity(entry.identity()))
            .map(|(id, _)| id.clone())
            .collect();
        self.check_captures(ids).await;
        let sandboxes: Vec<_> = (self.table.lock().iter())
            .filter(|(_, entry)| filter.matches_entry(entry))
            .filter_map(|(_, entry)| Some(entry.live()?.sandbox.clone()))
            .collect();
        self.supervisor.fetch_status(&sandboxes).await;
        let table = self.table.lock();
        let entries = Vec::from_iter(table.iter().filter(|(_, it)| filter.matches_entry(it)));
        let mut pending_logouts = self.closing_sandboxes.list(|identity| {
            let blocked = table.get(&identity.id).filter(|it| it.live().is_none());
            filter.matches(identity, blocked.map(Entry::state), false)
        });
        pending_logouts.extend(entries.iter().filter_map(|(_, entry)| {
            describe_logouts(entry.identity(), entry.live()?.sandbox.logouts())
        }));
        pending_logouts.sort_by(|left, right| left.id.cmp(&right.id));
        Sandboxes {
            sandboxes: Vec::from_iter(entries.iter().map(|(id, entry)| entry.to_status(id))),
            pending_logouts,
        }
    }

    /// Returns the sandbox `id`, with current counters.
    pub async fn get_status(self: &Arc<Self>, id: &SandboxId) -> Result<Status, ApiError> {
        self.check_captures(vec![id.clone()]).await;
        let sandbox = self
            .table
            .lock()
            .live(id.as_str())
            .map(|live| live.sandbox.clone());
        self.supervisor.fetch_status(sandbox.as_slice()).await;
        Ok(self.table.lock().require(id)?.to_status(id))
    }

    /// Fails if requests are refused because the audit log can't be written.
    pub async fn check_health(&self) -> Result<Health, ApiError> {
        let (_, is_log_writable) = self.supervisor.fetch_status(&[]).await;
        if !is_log_writable {
            return Err(ErrorCode::Unavailable.with_message(
                "the audit log cannot be written, so requests are refused; free space on its disk",
            ));
        }
        Ok(Health {
            version: env!("CARGO_PKG_VERSION").to_owned(),
        })
    }

    /// Returns the metrics in the OpenMetrics text format.
    pub async fn render_metrics(&self) -> String {
        let (totals, is_log_writable) = self.supervisor.fetch_status(&[]).await;
        let table = self.table.lock();
        let count_sandboxes = |state| {
            table
                .iter()
                .filter(|(_, entry)| entry.state() == state)
                .count()
        };
        metrics::render(
            &totals,
            self.supervisor.get_usage(),
            is_log_writable,
            &State::ALL.map(|state| (state.as_str(), count_sandboxes(state))),
        )
    }
}

/// Logs a failed cleanup `step`, which must not prevent the other steps.
fn warn_on_error<T>(id: &SandboxId, step: &str, result: Result<T, impl Into<anyhow::Error>>) {
    if let Err(error) = result {
        tracing::warn!(sandbox = %id, "cannot {step}: {:#}", error.into());
    }
}
