//! Restores the sandboxes of an earlier engine, at whatever step it was killed.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::active::ActiveSandbox;
use super::handover::{InheritedSandboxes, SandboxHandover};
use super::id::SandboxId;
use super::placement::Target;
use super::record::{Content, Record, RecordWriter, TEMP_EXTENSION};
use super::spec::SandboxSpec;
use super::state_directory::remove_if_present;
use super::table::{Blocked, Entry, SandboxTable};
use super::types::State;
use super::{Registry, warn_on_error};
use crate::capture::cgroup::CaptureSockets;
use crate::supervisor::{CredentialHandover, SavedSandbox, SharedCounters, ValidatedPolicy};
use interceptor_proxy::audit::SandboxIdentity;

const ORPHAN_POLL_INTERVAL: Duration = Duration::from_secs(2);

impl Registry {
    pub(super) fn recover(self: &Arc<Self>, mut inherited: InheritedSandboxes) -> Result<()> {
        let mut table = self.table.lock();
        let (temp_files, closing_records): (Vec<_>, Vec<_>) =
            list_files(&self.state_directory.closing_dir())?
                .into_iter()
                .partition(|path| path.extension() == Some(TEMP_EXTENSION.as_ref()));
        temp_files
            .iter()
            .try_for_each(|path| remove_if_present(path))?;
        for path in list_files(&self.state_directory.records_dir())? {
            let id = path
                .file_stem()
                .and_then(|stem| stem.to_str()?.parse().ok());
            match id {
                _ if path.extension() == Some(TEMP_EXTENSION.as_ref()) => remove_if_present(&path)?,
                Some(id) if path == self.state_directory.record_path(&id) => {
                    let entry = match inherited.remove(&id) {
                        Some((handover, sockets)) => (self.inherit_entry(&path, handover, sockets))
                            .with_context(|| format!("cannot take over the sandbox {id}"))?,
                        None => self.load_entry(&id, &path),
                    };
                    table.insert(&id, entry);
                    self.reconcile(&mut table, &id);
                }
                _ => tracing::warn!("{} is not a sandbox's record", path.display()),
            }
        }
        if let Some((lost, _)) = inherited.values().find(|(it, _)| it.credentials.is_some()) {
            bail!(
                "cannot take over the sandbox {}: its record is missing",
                lost.id
            );
        }
        for path in closing_records {
            self.finish_closing(&table, &path);
        }
        for id in self.kernel.list_attached_sandbox_ids() {
            if let (None, Ok(id)) = (table.get(&id), id.parse()) {
                let cause = anyhow!("it has no record: an attach or a detach was cut short");
                table.insert(&id, self.create_damaged_entry(&id, None, None, &cause));
            }
        }
        let orphaned_ids = table
            .iter()
            .filter(|(id, _)| self.has_orphaned_cgroup(&table, id));
        let orphaned_ids = orphaned_ids.map(|(id, _)| id.clone()).collect();
        tokio::spawn(Arc::clone(self).poll_orphaned_cgroups(orphaned_ids));
        self.remove_orphaned_kits(&table)
    }

    /// Returns whether it blocks a cgroup whose path was lost with its record.
    fn has_orphaned_cgroup(&self, table: &SandboxTable, id: &SandboxId) -> bool {
        table.has_lost_cgroup(id) && self.has_programs_attached(id)
    }

    /// Polls for the removal of such cgroups, which have no path to watch.
    async fn poll_orphaned_cgroups(self: Arc<Self>, mut orphaned_ids: Vec<SandboxId>) {
        while !orphaned_ids.is_empty() {
            tokio::time::sleep(ORPHAN_POLL_INTERVAL).await;
            if let Err(error) = self.kernel.cgroups.remove_stale_pins() {
                tracing::warn!("cannot look for removed cgroups: {error:#}");
            }
            let mut table = self.table.lock();
            orphaned_ids.retain(|id| {
                let is_orphaned = self.has_orphaned_cgroup(&table, id);
                if !is_orphaned && table.has_lost_cgroup(id) {
                    self.terminate_best_effort(&mut table, id, false);
                }
                is_orphaned
            });
        }
    }

    /// Fails if a live sandbox can't be restored, because the replaced engine can still serve it.
    fn inherit_entry(
        self: &Arc<Self>,
        path: &Path,
        mut handover: SandboxHandover,
        sockets: Vec<OwnedFd>,
    ) -> Result<Entry> {
        let entry = match handover.credentials.take() {
            None => self.load_entry(&handover.id, path),
            Some(credentials) => {
                let Content::Live { spec, sandbox } = Record::read(path)?.content else {
                    bail!("its record is that of an ended sandbox");
                };
                let inherited = (credentials, handover.take_capture(sockets)?);
                let saved = Arc::unwrap_or_clone(sandbox);
                Entry::Live(self.restore_sandbox(&handover.id, spec, saved, false, inherited)?)
            }
        };
        entry.counters().import(handover.counters);
        Ok(entry)
    }

    fn load_entry(self: &Arc<Self>, id: &SandboxId, path: &Path) -> Entry {
        let record = match Record::read(path) {
            Ok(record) if record.identity().id == id.as_str() => record,
            Ok(_) => {
                return self.create_damaged_entry(
                    id,
                    None,
                    None,
                    &anyhow!("its record is another sandbox's"),
                );
            }
            Err(cause) => return self.create_damaged_entry(id, None, None, &cause),
        };
        let rebooted = record.boot != self.boot;
        match record.content {
            Content::Live { mut spec, sandbox } => {
                if rebooted && let Some(placement) = &mut Arc::make_mut(&mut spec).placement {
                    placement.target.mark_removed();
                }
                let saved = Arc::unwrap_or_clone(sandbox);
                match self.restore_sandbox(
                    id,
                    Arc::clone(&spec),
                    saved,
                    rebooted,
                    Default::default(),
                ) {
                    Ok(live) => Entry::Live(live),
                    Err(cause) => {
                        let target = spec
                            .placement
                            .as_ref()
                            .map(|placement| placement.target.clone());
                        self.create_damaged_entry(id, Some(spec.identity.clone()), target, &cause)
                    }
                }
            }
            Content::Blocked {
                identity,
                mut target,
                state,
            } => {
                if rebooted {
                    target.mark_removed();
                }
                self.keep_blocked(id, identity, Some(target), state, None)
            }
            Content::Closing { identity, .. } => {
                let cause = anyhow!("its record is that of an ended sandbox");
                self.create_damaged_entry(id, Some(identity), None, &cause)
            }
        }
    }

    /// Starts no listener if the cgroup was removed or the TTL has expired. `reconcile` handles those.
    fn restore_sandbox(
        self: &Arc<Self>,
        id: &SandboxId,
        spec: Arc<SandboxSpec>,
        saved: SavedSandbox,
        rebooted: bool,
        (mut credentials, capture): (CredentialHandover, Option<CaptureSockets>),
    ) -> Result<ActiveSandbox> {
        let mut document = spec.policy.to_json()?;
        credentials.insert_values(&mut document);
        let policy = ValidatedPolicy::from_stored(&serde_json::from_value(document)?)?;
        let policy = policy.with_unbound(spec.unbound);
        let record = RecordWriter::new(
            self.state_directory.record_path(id),
            &self.boot,
            self.durability,
        );
        let identity = spec.identity.clone();
        let sandbox = self.supervisor.restore_sandbox(
            identity,
            policy.clone(),
            saved,
            record.create_state_writer(),
        )?;
        if let Some(active_policy) = sandbox.get_policy() {
            active_policy.import_credentials(credentials);
        }
        let mut live = self.build_entry(sandbox, Arc::clone(&spec), record, &policy.policy);
        live.is_created = true;

        let is_unexpired = spec
            .expiry
            .is_none_or(|expiry| expiry.remaining().is_some());
        if let Some(placement) = spec
            .placement
            .as_ref()
            .filter(|placement| placement.target.exists())
        {
            // A container that stopped meanwhile may have left its cgroup, but not its namespace.
            if spec.prepared && placement.has_exited() {
                self.release_placement(id, &mut live);
            } else if let Some(capture) = capture {
                match &placement.target {
                    Target::Cgroup(it) => {
                        self.kernel
                            .cgroups
                            .adopt(id.as_str(), &it.open()?, &capture)?
                    }
                    Target::Interface(_) => self.kernel.interfaces.adopt(id.as_str(), &capture)?,
                }
                self.watchers.watch_placement(id, placement, &capture);
                live.sandbox.listen(capture);
            } else if is_unexpired {
                let capture = self.attach_capture(id, placement, &live.inbound)?;
                live.sandbox.listen(capture);
            } else {
                self.watchers.watch_target(id, &placement.target);
            }
        }
        if rebooted && spec.prepared {
            // Its device was under /run, which starts empty.
            self.write_kit_and_cdi_spec(id, &live)?;
        }
        Ok(live)
    }

    /// Its record stays as it is, so the next engine tries again.
    fn create_damaged_entry(
        &self,
        id: &SandboxId,
        identity: Option<SandboxIdentity>,
        target: Option<Target>,
        cause: &anyhow::Error,
    ) -> Entry {
        let detail = match self.has_programs_attached(id) {
            true => format!("{cause:#}"),
            false => format!("{cause:#}; it holds no cgroup blocked"),
        };
        tracing::error!(sandbox = %id, "cannot be restored, so attach it again: {detail}");
        let identity = identity.unwrap_or_else(|| SandboxIdentity {
            id: id.to_string(),
            subject: None,
            labels: Default::default(),
        });
        self.keep_blocked(id, identity, target, State::Damaged, Some(detail))
    }

    fn keep_blocked(
        &self,
        id: &SandboxId,
        identity: SandboxIdentity,
        target: Option<Target>,
        state: State,
        detail: Option<String>,
    ) -> Entry {
        warn_on_error(id, "block", self.kernel.block(id.as_str()));
        if let Some(target) = target.as_ref().filter(|target| target.exists()) {
            self.watchers.watch_target(id, target);
        }
        Entry::Blocked(Box::new(Blocked {
            identity,
            target,
            state,
            detail,
            counters: SharedCounters::default(),
        }))
    }

    /// An interrupted attach may have written a kit that has no sandbox.
    fn remove_orphaned_kits(&self, table: &SandboxTable) -> Result<()> {
        for dir in list_files(&self.state_directory.kits_dir())? {
            let name = dir.file_name().unwrap_or_default().to_string_lossy();
            if table.find_by_kit(&dir).is_none()
                && table.get(&name).is_none()
                && let Ok(id) = name.parse()
            {
                self.remove_kit_and_cdi_spec(&id, &dir);
                // It is left if it was empty, and so not yet a kit or no longer one.
                _ = fs::remove_dir(&dir);
            }
        }
        Ok(())
    }
}

fn list_files(dir: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(dir).and_then(|dir| dir.map(|entry| Ok(entry?.path())).collect());
    paths.with_context(|| format!("cannot read {}", dir.display()))
}
