//! Writes a sandbox's changes to its record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::{Sandbox, SavedSandbox};

/// After its state is saved, a sandbox waits this many times as long before the next save.
const SAVE_PAUSE_FACTOR: u32 = 3;
const MAX_SAVE_PAUSE: Duration = Duration::from_millis(250);

impl Sandbox {
    /// Returns the state to store.
    pub fn export_state(&self) -> SavedSandbox {
        let state = self.state.lock();
        SavedSandbox {
            keys: self.keys.clone(),
            placeholders: state.placeholders.clone(),
            credentials: (state.policy.as_ref())
                .map_or_else(BTreeMap::new, |it| it.snapshot_credentials()),
            services: state.services.save(),
        }
    }

    pub(super) fn schedule_save(self: &Arc<Self>) {
        let sandbox = self.clone();
        self.context
            .runtime
            .spawn(async move { sandbox.save_changes().await });
    }

    /// Returns once the caller's change is stored. Concurrent changes share one write.
    pub(super) async fn save_changes(self: &Arc<Self>) {
        let change_count = self.change_count.fetch_add(1, Ordering::AcqRel) + 1;
        let write_guard = self.context.write_gate.clone().read_owned().await;
        let mut saved_count = self.saved_count.clone().lock_owned().await;
        if *saved_count >= change_count {
            return;
        }
        let sandbox = self.clone();
        let save = move || {
            *saved_count = sandbox.change_count.load(Ordering::Acquire);
            let started = Instant::now();
            sandbox.save_state();
            drop(write_guard);
            // The lock is held for a pause, so that one sandbox can't keep a thread busy.
            let pause = (started.elapsed() * SAVE_PAUSE_FACTOR).min(MAX_SAVE_PAUSE);
            sandbox.context.runtime.spawn(async move {
                tokio::time::sleep(pause).await;
                drop(saved_count);
            });
        };
        // A panic there has been reported already.
        _ = self.context.runtime.spawn_blocking(save).await;
    }

    /// Stores the changes that wait for the `write_gate`, which the caller has locked.
    pub(in crate::supervisor) async fn save_deferred_changes(&self) {
        if *self.saved_count.lock().await < self.change_count.load(Ordering::Acquire) {
            self.save_state();
        }
    }

    pub(super) fn save_state(&self) {
        let writer = self.writer.lock();
        if let Some(Err(error)) = writer.as_ref().map(|write| write(&self.export_state())) {
            tracing::warn!(
                "cannot save the state of the sandbox {}, so a restart would lose it: {error}",
                self.id
            );
        }
    }
}
