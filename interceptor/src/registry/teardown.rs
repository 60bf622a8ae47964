//! The ways a sandbox ends: by `detach`, by its time to live, and with its cgroup.

use anyhow::Result;
use futures_util::future::join_all;
use tokio::task::JoinHandle;

use super::active::ActiveSandbox;
use super::error::{ApiError, ErrorCode, WithCode};
use super::id::SandboxId;
use super::placement::Target;
use super::record::{Content, Record};
use super::table::{Blocked, Entry, SandboxTable};
use super::types::{Detached, SandboxSelector, State};
use super::{Registry, warn_on_error};
use crate::supervisor::SharedCounters;
use interceptor_proxy::audit::LifecycleEvent;

/// A sandbox has ended. Its sessions may still be closing, and the kernel may have failed.
struct TeardownResult {
    closing: Option<JoinHandle<()>>,
    result: Result<()>,
}

impl Registry {
    /// Returns after the first attempt to close each session upstream. Failed logouts are retried.
    pub async fn detach(
        &self,
        selection: &SandboxSelector,
        release: bool,
    ) -> Result<Detached, ApiError> {
        let (detached, teardowns) = {
            let mut table = self.table.lock();
            let ids = select_ids(&table, selection);
            let terminate =
                |id| self.terminate(&mut table, id, (!release).then_some(State::Detached));
            let teardowns: Vec<_> = ids.iter().map(terminate).collect();
            (ids, teardowns)
        };
        let (closings, results): (Vec<_>, Vec<_>) = teardowns
            .into_iter()
            .map(|teardown| (teardown.closing, teardown.result))
            .unzip();
        join_all(closings.into_iter().flatten()).await;
        let result: Result<()> = results.into_iter().collect();
        result.with_code(ErrorCode::Internal)?;
        for id in &detached {
            tracing::info!(sandbox = %id, released = release, "detached");
        }
        let pending_logouts = self.closing_sandboxes.list(|identity| match selection {
            SandboxSelector::Id(id) => identity.id == id.as_str(),
            SandboxSelector::Subject(subject) => identity.subject.as_ref() == Some(subject),
        });
        Ok(Detached {
            detached,
            pending_logouts,
        })
    }

    /// Applies what has happened to a sandbox: the removal of its cgroup, or the end of its TTL.
    pub(super) fn reconcile(&self, table: &mut SandboxTable, id: &SandboxId) {
        let Some(entry) = table.get(id.as_str()) else {
            return;
        };
        let spec = entry.live().map(|live| &live.spec);
        let expiry = spec.and_then(|spec| spec.expiry);
        if expiry.is_some_and(|expiry| expiry.remaining().is_none()) {
            tracing::info!(sandbox = %id, "its time to live has passed");
            warn_on_error(
                id,
                "block",
                self.terminate(table, id, Some(State::Expired)).result,
            );
        } else if entry.target().is_some_and(|target| !target.exists()) {
            tracing::info!(sandbox = %id, "its cgroup or interface was removed");
            if spec.is_some_and(|spec| spec.prepared) {
                _ = table.modify(id, |_, live| {
                    self.release_placement(id, live);
                    Ok(())
                });
            } else {
                self.terminate_best_effort(table, id, false);
            }
        } else if matches!(entry.state(), State::Detached | State::Expired)
            && !self.has_programs_attached(id)
        {
            // A release was interrupted, or the pins were removed. It must not be listed as blocked.
            self.terminate_best_effort(table, id, false);
        }
    }

    /// Lets a prepared sandbox wait for its container's next start.
    pub(super) fn release_placement(&self, id: &SandboxId, live: &mut ActiveSandbox) {
        live.sandbox.stop_listening();
        warn_on_error(id, "release the cgroup", self.release(id));
        warn_on_error(
            id,
            "save its state",
            live.update_spec(|spec| spec.placement = None),
        );
        self.closing.spawn(live.sandbox.close_sessions());
    }

    /// Ends a sandbox, and only logs an error.
    pub(super) fn terminate_best_effort(
        &self,
        table: &mut SandboxTable,
        id: &SandboxId,
        keep_blocked: bool,
    ) {
        let teardown = self.terminate(table, id, keep_blocked.then_some(State::Detached));
        warn_on_error(id, "clean up", teardown.result);
    }

    /// Ends the sandbox. With `blocked_as`, a cgroup that still exists stays blocked and listed.
    fn terminate(
        &self,
        table: &mut SandboxTable,
        id: &SandboxId,
        blocked_as: Option<State>,
    ) -> TeardownResult {
        let Some(entry) = table.remove(id) else {
            return TeardownResult {
                closing: None,
                result: Ok(()),
            };
        };
        let mut tombstone = Blocked {
            identity: entry.identity().clone(),
            target: entry.target().cloned(),
            state: blocked_as.unwrap_or(State::Detached),
            detail: None,
            counters: SharedCounters::default(),
        };
        let (closing, moved) = match entry {
            Entry::Live(live) => {
                tombstone.counters = live.sandbox.counters().clone();
                if live.is_created {
                    (self.supervisor)
                        .record_lifecycle(&tombstone.identity, LifecycleEvent::Detached);
                }
                let (closing, moved) = self.start_cleanup(id, live);
                (Some(closing), moved)
            }
            Entry::Blocked(blocked) if blocked.state == State::Damaged => {
                (self.supervisor).record_lifecycle(&blocked.identity, LifecycleEvent::Detached);
                (None, self.clean_up_damaged(table, id))
            }
            Entry::Blocked(blocked) => {
                tombstone = *blocked;
                (None, Ok(()))
            }
        };
        let has_target =
            self.has_programs_attached(id) && tombstone.target.as_ref().is_none_or(Target::exists);
        let result = if blocked_as.is_some() && has_target {
            self.block(table, id, tombstone)
        } else {
            self.remove(table, id, tombstone)
        };
        TeardownResult {
            closing,
            result: moved.map_err(Into::into).and(result),
        }
    }

    fn block(&self, table: &mut SandboxTable, id: &SandboxId, tombstone: Blocked) -> Result<()> {
        if let Some(target) = tombstone.target.clone() {
            let content = Content::Blocked {
                identity: tombstone.identity.clone(),
                state: tombstone.state,
                target,
            };
            let saved = Record::new(&self.boot, content)
                .write(&self.state_directory.record_path(id), self.durability);
            warn_on_error(id, "save its state", saved);
        }
        table.insert(id, Entry::Blocked(Box::new(tombstone)));
        self.kernel.block(id.as_str())
    }

    fn remove(&self, table: &mut SandboxTable, id: &SandboxId, tombstone: Blocked) -> Result<()> {
        if let Err(error) = self.release(id) {
            // It stays listed, so that the call can be repeated.
            table.insert(id, Entry::Blocked(Box::new(tombstone)));
            return Err(error);
        }
        Ok(Record::remove(
            &self.state_directory.record_path(id),
            self.durability,
        )?)
    }

    /// Returns whether the eBPF programs are attached to a cgroup or an interface for this sandbox.
    pub(super) fn has_programs_attached(&self, id: &SandboxId) -> bool {
        !self.kernel.get_target_ids(id.as_str()).is_empty()
    }

    fn release(&self, id: &SandboxId) -> Result<()> {
        self.watchers.unwatch(id);
        self.kernel.release(id.as_str())
    }
}

fn select_ids(table: &SandboxTable, selection: &SandboxSelector) -> Vec<SandboxId> {
    match selection {
        SandboxSelector::Id(id) => table
            .get(id.as_str())
            .map(|_| id.clone())
            .into_iter()
            .collect(),
        SandboxSelector::Subject(subject) => table
            .iter()
            .filter(|(_, entry)| entry.identity().subject.as_ref() == Some(subject))
            .map(|(id, _)| id.clone())
            .collect(),
    }
}
