//! Ends sandboxes when their time to live has passed, with one timer for all of them.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;

use super::Registry;
use crate::wall_clock::WallClockTimer;

impl Registry {
    /// Ends each sandbox at its expiry. Returns only if it can't create its timer.
    pub(super) async fn expire_sandboxes(self: Arc<Self>) -> Result<()> {
        let timer = WallClockTimer::new()?;
        loop {
            let first = self.table.lock().get_first_expiry().cloned();
            match first {
                Some((expires_at, id)) if expires_at < SystemTime::now() => {
                    self.reconcile(&mut self.table.lock(), &id);
                    // Expiries come in bursts, which must not delay the API.
                    tokio::task::yield_now().await;
                }
                Some((expires_at, _)) => tokio::select! {
                    () = timer.sleep_until(expires_at) => {}
                    () = self.expiry_changed.notified() => {}
                },
                None => self.expiry_changed.notified().await,
            }
        }
    }
}
