//! The Snowflake sessions that a sandbox may no longer use, until each is closed upstream.
//!
//! Invariants:
//! - An entry leaves the queue only when Snowflake confirms the logout, or at its `retry_until`.
//! - One task sends the requests. It exists only while the queue has entries.
//! - The queue does no file I/O. Its owner stores [`LogoutQueue::save`] after each change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::logout::{LogoutClient, LogoutRoute};
use super::session::Session;
use crate::base::cipher::Cipher;
use crate::base::rate_limiter::RateLimiter;
use crate::dial::Dialer;
use crate::policy::Upstream;

/// With this many entries, the sandbox's logins are refused. That bounds the queue.
pub(super) const MAX_PENDING_LOGOUTS: usize = 1024;
/// Six times the usual validity of a master token, which is four hours.
const RETRY_PERIOD: Duration = Duration::from_hours(24);
const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const BATCH_SIZE: usize = 16;
/// The longest time that a caller waits for logouts. The retries continue afterwards.
const WAIT_TIMEOUT: Duration = Duration::from_secs(10);

type DialerFactory = dyn Fn(&Upstream) -> Result<Arc<Dialer>> + Send + Sync;

/// What the supervisor provides for sending logouts.
pub struct LogoutContext {
    pub runtime: Handle,
    /// Returns a dialer for the given settings. It may read their `ca_file`.
    pub create_dialer: Box<DialerFactory>,
    /// Encrypts the tokens of sessions in records. Its key is never on a disk.
    pub token_cipher: Cipher,
}

/// One session to close. Outside the queue and its store, the tokens are encrypted.
#[derive(Clone, Serialize, Deserialize)]
pub struct PendingLogout {
    session: Session,
    route: LogoutRoute,
    retry_until: SystemTime,
}

impl PendingLogout {
    pub(super) fn new(session: Session, route: LogoutRoute) -> Self {
        Self {
            session,
            route,
            retry_until: SystemTime::now() + RETRY_PERIOD,
        }
    }
}

/// A summary of a queue that has entries.
pub struct LogoutStatus {
    pub session_count: usize,
    pub last_error: Option<String>,
    /// The latest time at which an entry is still retried.
    pub retry_until: SystemTime,
}

#[derive(Clone)]
struct Entry {
    logout: PendingLogout,
    /// `None` after a restart, until the first attempt.
    dialer: Option<Arc<Dialer>>,
    failure_count: u32,
    next_attempt: Instant,
}

#[derive(Default)]
struct State {
    entries: BTreeMap<u64, Entry>,
    next_key: u64,
    has_task: bool,
    last_error: Option<String>,
}

/// Retries the logouts of one sandbox with exponential backoff. It can outlive the sandbox.
pub struct LogoutQueue {
    context: Arc<LogoutContext>,
    sandbox_id: String,
    state: Mutex<State>,
    entry_added: Notify,
    /// Counts the changes to the stored form. Also notifies its receivers after each batch.
    revision: watch::Sender<u64>,
    on_change: Box<dyn Fn() + Send + Sync>,
    warnings: RateLimiter,
}

impl LogoutQueue {
    /// Returns an empty queue. It calls `on_change` when an attempt has changed its stored form.
    pub fn new(
        context: &Arc<LogoutContext>,
        sandbox_id: &str,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            sandbox_id: sandbox_id.to_owned(),
            state: Mutex::default(),
            entry_added: Notify::new(),
            revision: watch::Sender::new(0),
            on_change: Box::new(on_change),
            warnings: RateLimiter::new(1),
        })
    }

    /// Returns a queue that continues `logouts` for the ended sandbox `sandbox_id`.
    pub fn resume(
        context: &Arc<LogoutContext>,
        sandbox_id: &str,
        logouts: Vec<PendingLogout>,
    ) -> Arc<Self> {
        let queue = Self::new(context, sandbox_id, || {});
        queue.restore(logouts);
        queue
    }

    /// Adds the `logouts` of a record, except those whose tokens can't be decrypted.
    pub(super) fn restore(self: &Arc<Self>, logouts: Vec<PendingLogout>) {
        for logout in logouts {
            if let Some(session) = logout.session.decrypt(self.token_cipher()) {
                self.push(PendingLogout { session, ..logout }, None);
            }
        }
    }

    /// Returns the cipher of the tokens in records.
    pub(super) fn token_cipher(&self) -> &Cipher {
        &self.context.token_cipher
    }

    /// Adds `logout` and attempts it at once, through `dialer` or else a dialer for its route.
    pub(super) fn push(self: &Arc<Self>, logout: PendingLogout, dialer: Option<Arc<Dialer>>) {
        let entry = Entry {
            logout,
            dialer,
            failure_count: 0,
            next_attempt: Instant::now(),
        };
        let mut state = self.state.lock();
        let key = state.next_key;
        state.next_key += 1;
        state.entries.insert(key, entry);
        let has_task = std::mem::replace(&mut state.has_task, true);
        drop(state);
        self.revision.send_modify(|revision| *revision += 1);
        if has_task {
            self.entry_added.notify_one();
        } else {
            self.context.runtime.spawn(self.clone().run_attempts());
        }
    }

    /// Makes the entries for the account of `route` use `route` and `dialer` from now on.
    pub(super) fn set_route(&self, route: &LogoutRoute, dialer: &Arc<Dialer>) {
        for entry in self.state.lock().entries.values_mut() {
            if entry.logout.route.account == route.account {
                entry.logout.route = route.clone();
                entry.dialer = Some(dialer.clone());
            }
        }
    }

    /// Returns the stored form of the entries.
    pub fn save(&self) -> Vec<PendingLogout> {
        let state = self.state.lock();
        let logouts = state.entries.values().map(|entry| PendingLogout {
            session: entry.logout.session.encrypt(self.token_cipher()),
            ..entry.logout.clone()
        });
        logouts.collect()
    }

    /// Returns a receiver of the number of changes to the stored form.
    pub fn subscribe(&self) -> watch::Receiver<u64> {
        self.revision.subscribe()
    }

    /// Returns `None` if no logout is pending.
    pub fn get_status(&self) -> Option<LogoutStatus> {
        let state = self.state.lock();
        let deadlines = state.entries.values().map(|entry| entry.logout.retry_until);
        Some(LogoutStatus {
            retry_until: deadlines.max()?,
            session_count: state.entries.len(),
            last_error: state.last_error.clone(),
        })
    }

    /// Returns whether logins must be refused.
    pub(super) fn is_full(&self) -> bool {
        self.state.lock().entries.len() >= MAX_PENDING_LOGOUTS
    }

    /// Waits until at most `max_unattempted` entries have had no attempt, or for `WAIT_TIMEOUT`.
    pub async fn wait_for_attempts(&self, max_unattempted: usize) {
        self.wait_until(|state| {
            let entries = state.entries.values();
            entries.filter(|entry| entry.failure_count == 0).count() <= max_unattempted
        })
        .await;
    }

    /// Waits until the queue is empty, or for `WAIT_TIMEOUT`, in a process that is about to exit.
    /// Logs a warning about the sessions that stay open.
    pub async fn finish_before_exit(&self) {
        self.wait_until(|state| state.entries.is_empty()).await;
        if let Some(status) = self.get_status() {
            tracing::warn!(
                "{} Snowflake session(s) could not be closed, and stay open until they expire: {}",
                status.session_count,
                (status.last_error.as_deref()).unwrap_or("the logout timed out")
            );
        }
    }

    async fn wait_until(&self, condition: impl Fn(&State) -> bool) {
        let mut revision = self.subscribe();
        let waiting = async {
            while !condition(&self.state.lock()) {
                // `self` owns the sender, so this cannot fail.
                _ = revision.changed().await;
            }
        };
        _ = timeout(WAIT_TIMEOUT, waiting).await;
    }

    async fn run_attempts(self: Arc<Self>) {
        while let Some(next_attempt) = self.get_next_attempt_or_stop() {
            if next_attempt > Instant::now() {
                _ = timeout_at(next_attempt, self.entry_added.notified()).await;
                continue;
            }
            let attempts = self.get_due_keys().into_iter().map(|key| self.attempt(key));
            let has_changed = join_all(attempts).await.contains(&true);
            self.revision
                .send_modify(|revision| *revision += u64::from(has_changed));
            if has_changed {
                (self.on_change)();
            }
            // An attempt can fail with no I/O, and other sandboxes share this thread.
            tokio::task::yield_now().await;
        }
    }

    fn get_next_attempt_or_stop(&self) -> Option<Instant> {
        let mut state = self.state.lock();
        let next_attempt = state.entries.values().map(|entry| entry.next_attempt).min();
        if next_attempt.is_none() {
            state.has_task = false;
            state.last_error = None;
        }
        next_attempt
    }

    /// Returns one batch. First attempts precede retries, because callers wait for them.
    fn get_due_keys(&self) -> Vec<u64> {
        let (state, now) = (self.state.lock(), Instant::now());
        let mut due: Vec<_> = (state.entries.iter())
            .filter(|(_, entry)| entry.next_attempt <= now)
            .collect();
        due.sort_by_key(|(_, entry)| (entry.failure_count > 0, entry.next_attempt));
        due.iter().take(BATCH_SIZE).map(|(key, _)| **key).collect()
    }

    /// Attempts the logout of the entry `key`. Returns whether the stored form changed.
    async fn attempt(&self, key: u64) -> bool {
        let PendingLogout {
            mut session,
            route,
            retry_until,
        } = self.state.lock().entries[&key].logout.clone();
        let result = async {
            let dialer = self.get_dialer(key, &route)?;
            let client = LogoutClient {
                dialer: &dialer,
                account: &route.account,
            };
            client.close_session(&mut session).await
        };
        let Err(error) = result.await else {
            self.remove_entry(key);
            return true;
        };
        let error = format!("{}: {error:#}", route.account.host());
        if SystemTime::now() >= retry_until {
            self.remove_entry(key);
            self.log_warning(&format!("logout abandoned after {RETRY_PERIOD:?}"), &error);
            return true;
        }
        let mut state = self.state.lock();
        state.last_error = Some(error.clone());
        let Some(entry) = state.entries.get_mut(&key) else {
            return false;
        };
        let is_first_failure = entry.failure_count == 0;
        let is_renewed = entry.logout.session != session;
        entry.logout.session = session;
        entry.next_attempt = Instant::now() + get_backoff(entry.failure_count);
        entry.failure_count = entry.failure_count.saturating_add(1);
        drop(state);
        if is_first_failure {
            self.log_warning("a session stays open until its logout succeeds", &error);
        }
        is_renewed
    }

    fn remove_entry(&self, key: u64) {
        let was_full = self.is_full();
        self.state.lock().entries.remove(&key);
        // Logins resume at once, not at the end of the batch.
        if was_full {
            (self.on_change)();
        }
    }

    /// Returns the dialer of the entry `key`. Restored entries with the same `route` share one.
    fn get_dialer(&self, key: u64, route: &LogoutRoute) -> Result<Arc<Dialer>> {
        if let Some(dialer) = self.state.lock().entries[&key].dialer.clone() {
            return Ok(dialer);
        }
        let dialer = (self.context.create_dialer)(&route.to_upstream()?)?;
        for entry in self.state.lock().entries.values_mut() {
            if entry.logout.route == *route {
                entry.dialer.get_or_insert_with(|| dialer.clone());
            }
        }
        Ok(dialer)
    }

    fn log_warning(&self, message: &str, error: &str) {
        if self.warnings.try_acquire() {
            tracing::warn!(sandbox = %self.sandbox_id, "{message}: {error}");
        }
    }
}

/// Returns the delay after a failure that follows `failure_count` earlier ones.
fn get_backoff(failure_count: u32) -> Duration {
    INITIAL_BACKOFF
        .saturating_mul(2u32.saturating_pow(failure_count))
        .min(MAX_BACKOFF)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_maximum() {
        let delays = [0, 1, 6, 7, u32::MAX].map(|count| get_backoff(count).as_millis());
        assert_eq!(delays, [500, 1_000, 32_000, 60_000, 60_000]);
    }
}
