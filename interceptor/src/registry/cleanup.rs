//! Cleans up after an ended sandbox: its record, its kit and its upstream sessions.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use tokio::task::JoinHandle;

use super::active::ActiveSandbox;
use super::closing::ClosingSandbox;
use super::id::SandboxId;
use super::record::{Content, Record};
use super::state_directory::remove_if_present;
use super::table::SandboxTable;
use super::{Registry, warn_on_error};
use crate::container;
use crate::kit;
use interceptor_proxy::audit::SandboxIdentity;
use interceptor_proxy::policy::Policy;
use interceptor_proxy::service::LogoutQueue;

impl Registry {
    pub(super) fn start_cleanup(
        &self,
        id: &SandboxId,
        live: ActiveSandbox,
    ) -> (JoinHandle<()>, io::Result<()>) {
        let closing_record_path = self.state_directory.closing_record_path(id);
        let moved = live.record.move_to_closing(&closing_record_path);
        let ended = self.supervisor.end_sandbox(&live.sandbox);
        self.remove_kit_and_cdi_spec(id, &live.spec.kit.dir);
        let (identity, logouts) = (live.spec.identity.clone(), live.sandbox.logouts().clone());
        (
            self.spawn_logouts(identity, logouts, closing_record_path, ended),
            moved,
        )
    }

    /// A damaged sandbox whose record can be read still has a kit, and may have sessions.
    pub(super) fn clean_up_damaged(&self, table: &SandboxTable, id: &SandboxId) -> io::Result<()> {
        let (record, closing_record_path) = (
            self.state_directory.record_path(id),
            self.state_directory.closing_record_path(id),
        );
        if Record::read(&record).is_ok_and(|record| record.identity().id == id.as_str()) {
            Record::rename(&record, &closing_record_path, self.durability)?;
            self.finish_closing(table, &closing_record_path);
            Ok(())
        } else {
            self.remove_kit_and_cdi_spec(id, &self.state_directory.kit_path(id));
            Record::remove(&record, self.durability)
        }
    }

    /// Ends a sandbox of which this engine has only the closing record.
    pub(super) fn finish_closing(&self, table: &SandboxTable, path: &Path) {
        if let Err(error) = self.restore_and_close(table, path) {
            tracing::warn!("cannot close the sessions of an ended sandbox: {error:#}");
            remove_record(path);
        }
    }

    fn restore_and_close(&self, table: &SandboxTable, path: &Path) -> Result<()> {
        let (identity, logouts) = match Record::read(path)?.content {
            Content::Blocked { .. } => return Ok(remove_if_present(path)?),
            Content::Closing { identity, logouts } => (identity, logouts),
            Content::Live { spec, sandbox } => {
                let id: SandboxId = spec.identity.id.parse()?;
                let kit_directory = &spec.kit.dir;
                if table.live(id.as_str()).is_none() && table.find_by_kit(kit_directory).is_none() {
                    self.remove_kit_and_cdi_spec(&id, kit_directory);
                }
                let policy = Policy::from_stored(&spec.policy.to_document()?)?;
                let logouts = Arc::unwrap_or_clone(sandbox).into_logouts(&policy);
                (spec.identity.clone(), logouts)
            }
        };
        let logouts = self.supervisor.resume_logouts(&identity.id, logouts);
        self.spawn_logouts(identity, logouts, path.to_owned(), async {});
        Ok(())
    }

    /// The record is removed last, so that the next engine finishes the work if this one is killed.
    fn spawn_logouts(
        &self,
        identity: SandboxIdentity,
        logouts: Arc<LogoutQueue>,
        record_path: PathBuf,
        ended: impl Future<Output = ()> + Send + 'static,
    ) -> JoinHandle<()> {
        let closing = self.closing_sandboxes.insert(ClosingSandbox {
            identity,
            logouts,
            record_path,
            boot: self.boot.clone(),
            durability: self.durability,
        });
        self.closing.spawn(async {
            ended.await;
            closing.await;
        })
    }

    /// Reverses `write_kit_and_cdi_spec`.
    pub(super) fn remove_kit_and_cdi_spec(&self, id: &SandboxId, kit_dir: &Path) {
        let state_dir = self.state_directory.root();
        let device = container::remove_cdi_device(&self.cdi_dir, state_dir, id.as_str());
        warn_on_error(id, "remove its device", device);
        warn_on_error(id, "remove its kit", kit::remove(kit_dir));
    }
}

fn remove_record(closing_record_path: &Path) {
    if let Err(error) = remove_if_present(closing_record_path) {
        tracing::warn!("cannot remove {}: {error}", closing_record_path.display());
    }
}
