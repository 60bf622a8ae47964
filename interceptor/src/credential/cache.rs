//! Caches a source's result and refreshes it when due. Concurrent callers share one fetch.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::fetch_counts::count_fetch;
use super::file::MIN_READ_INTERVAL;
use super::lease::Lease;
use super::source::{AsyncSource, Source};
use super::state::{CacheState, apply_jitter};
use super::{CredentialError, CredentialState, CredentialValue, Token};

/// The maximum time for which a refresh delays a request that has a valid token. Such requests wait
/// because a refresh may invalidate the previous token.
const REFRESH_WAIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The expiry reported for a fixed source, as an offset from the Unix epoch: 9999-01-01.
const FIXED_SOURCE_EXPIRY: Duration = Duration::from_secs(253_370_764_800);

/// Whether a caller needs the token in order to proceed.
#[derive(Clone, Copy)]
pub enum Requirement {
    Required,
    /// The caller waits no longer than [`REFRESH_WAIT_TIMEOUT`].
    Optional,
}

/// A fetch in progress. It runs in its own task, so cancelling a request does not cancel it.
#[derive(Clone)]
struct InFlightFetch {
    started_at: Instant,
    completed: CancellationToken,
}

/// The cached state of one credential, and the tasks that update it.
pub struct Cache {
    source: Source,
    /// Names the credential in the engine's log.
    label: String,
    state: ArcSwap<CacheState>,
    in_flight: Mutex<Option<InFlightFetch>>,
    changed: Notify,
    /// Makes the monitor recompute its timer.
    fetched: Notify,
    /// Set while the caller of `fetch_initial` reports failures itself.
    suppress_logging: AtomicBool,
    closed: CancellationToken,
}

impl Cache {
    /// Creates the cache. For an asynchronous `source`, also spawns the task that monitors it.
    pub fn start(source: Source, label: String) -> Arc<Self> {
        let mut state = CacheState::unfetched();
        if let Source::Fixed(Ok(value)) = &source {
            state.history = state.history.with_newest(&value.token);
        }
        let cache = Arc::new(Self {
            source,
            label,
            state: ArcSwap::from_pointee(state),
            in_flight: Mutex::default(),
            changed: Notify::new(),
            fetched: Notify::new(),
            suppress_logging: AtomicBool::new(false),
            closed: CancellationToken::new(),
        });
        if matches!(cache.source, Source::Async(_)) {
            let monitor = cache.clone().monitor_source();
            tokio::spawn(cache.closed.clone().run_until_cancelled_owned(monitor));
        }
        cache
    }

    /// Returns the current value, after waiting for a refresh if one is due.
    pub async fn fetch(
        self: &Arc<Self>,
        requirement: Requirement,
    ) -> Result<Arc<CredentialValue>, CredentialError> {
        if let Source::Fixed(result) = &self.source {
            return result.clone();
        }
        let now = SystemTime::now();
        let has_valid_value = {
            let state = self.state.load();
            if !state.is_due(now) {
                return state.resolve(now);
            }
            state.get_valid_value(now).is_some()
        };
        if let Some(fetch) = self.start_fetch_if_due() {
            Box::pin(self.wait_for_fetch(fetch, has_valid_value, requirement)).await;
        }
        // After a successful fetch, check expiry against the time before the wait, so that a slow
        // source with short-lived tokens is still usable.
        let state = self.state.load();
        let has_failed = state.failure.is_some();
        state.resolve(if has_failed { SystemTime::now() } else { now })
    }

    /// Like [`Self::fetch`], but does not log a failure.
    pub async fn fetch_initial(self: &Arc<Self>) -> Result<Arc<CredentialValue>, CredentialError> {
        self.suppress_logging.store(true, Ordering::Relaxed);
        let result = self.fetch(Requirement::Required).await;
        self.suppress_logging.store(false, Ordering::Relaxed);
        result
    }

    /// Returns the cached state. Never fetches.
    pub fn get_status(&self) -> CredentialState {
        let mut status = self.state.load().get_status();
        if let Source::Fixed(result) = &self.source {
            let expires_at = SystemTime::UNIX_EPOCH + FIXED_SOURCE_EXPIRY;
            let value = result.clone().ok().filter(|_| !status.is_revoked);
            status.value = value.map(|value| (value, expires_at));
            status.fresh = None;
        }
        status
    }

    /// Returns the state after the latest fetch.
    pub fn load_state(&self) -> Arc<CacheState> {
        self.state.load_full()
    }

    /// Adds `secrets` to the history. `revoked` applies only if nothing has been fetched yet.
    pub fn inherit_secrets(&self, secrets: &[Arc<Token>], revoked: bool) {
        self.state.rcu(|old| {
            let mut new = CacheState::clone(old);
            new.history = old.history.with_older(secrets);
            if revoked && old.refresh_at == SystemTime::UNIX_EPOCH {
                let cause = "access was revoked before the engine restarted";
                new.failure = Some(CredentialError::Revoked(cause.into()));
            }
            new
        });
    }

    /// Returns the latest lease of a broker or a command. Other sources store theirs in a file,
    /// or revoke it when the engine exits.
    pub fn get_transferable_lease(&self) -> Option<Lease> {
        let state = self.state.load();
        let is_transferable = matches!(
            self.source,
            Source::Async(AsyncSource::Broker(_) | AsyncSource::Command(_))
        );
        (state.latest.clone()).filter(|_| is_transferable && !state.is_revoked())
    }

    /// Uses `lease` if the first fetch fails. That fetch stays due.
    pub fn inherit_lease(&self, lease: &Lease) {
        self.state.rcu(|old| {
            let mut new = CacheState::clone(old);
            if new.latest.is_none() {
                new.history = old.history.with_newest(&lease.value.token);
                new.latest = Some(lease.clone());
            }
            new
        });
    }

    /// Resolves after a fetch for which [`CacheState::has_access_changed`] is true.
    pub async fn wait_for_change(&self) {
        self.changed.notified().await;
    }

    /// Cancels the monitor and any fetch in progress.
    pub fn close(&self) {
        self.closed.cancel();
    }

    async fn wait_for_fetch(
        &self,
        fetch: InFlightFetch,
        has_valid_value: bool,
        requirement: Requirement,
    ) {
        let is_required = matches!(requirement, Requirement::Required);
        if has_valid_value || !is_required {
            let deadline = fetch.started_at + REFRESH_WAIT_TIMEOUT;
            let _ = timeout_at(deadline, fetch.completed.cancelled()).await;
        }
        let now = SystemTime::now();
        if is_required && self.state.load().get_valid_value(now).is_none() {
            fetch.completed.cancelled().await;
        }
    }

    /// Fetches in the background, because a revocation must terminate idle sessions too.
    async fn monitor_source(self: Arc<Self>) {
        let Source::Async(source) = &self.source else {
            return;
        };
        let poll = async {
            // The jitter spreads out the first fetches of the sandboxes restored at a restart.
            let start_delay = apply_jitter(source.max_start_delay());
            let _ = timeout(start_delay, self.fetched.notified()).await;
            if self.state.load().refresh_at == SystemTime::UNIX_EPOCH {
                self.fetch_if_due().await;
            }
            loop {
                let state = self.state.load_full();
                let Some(interval) = source.poll_interval(state.is_revoked()) else {
                    self.fetched.notified().await;
                    continue;
                };
                let until_due = state.refresh_at.duration_since(SystemTime::now());
                let delay = until_due.unwrap_or_default().min(interval);
                if timeout(delay, self.fetched.notified()).await.is_err() {
                    self.fetch_if_due().await;
                }
            }
        };
        let watch = async {
            loop {
                source.wait_for_change().await;
                // A fetch that is in progress may have read the source before the change.
                let fetch = self.in_flight.lock().clone();
                if let Some(fetch) = fetch {
                    fetch.completed.cancelled().await;
                }
                self.state.rcu(|old| old.with_refresh_due());
                self.fetch_if_due().await;
                sleep(MIN_READ_INTERVAL).await;
            }
        };
        tokio::join!(poll, watch);
    }

    async fn fetch_if_due(self: &Arc<Self>) {
        if let Some(fetch) = self.start_fetch_if_due() {
            fetch.completed.cancelled().await;
        }
    }

    /// Returns the fetch in progress, after starting one if it is due. `None` if none is due.
    fn start_fetch_if_due(self: &Arc<Self>) -> Option<InFlightFetch> {
        let mut slot = self.in_flight.lock();
        if let Some(fetch) = slot.as_ref()
            && !fetch.completed.is_cancelled()
        {
            return Some(fetch.clone());
        }
        if !self.state.load().is_due(SystemTime::now()) {
            return None;
        }
        let fetch = slot.insert(InFlightFetch {
            started_at: Instant::now(),
            completed: CancellationToken::new(),
        });
        let (cache, completion_guard) = (self.clone(), fetch.completed.clone().drop_guard());
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(async move {
            if let Source::Async(source) = &cache.source {
                cache.record_result(source, &source.fetch().await);
            }
            drop(completion_guard);
        }));
        Some(fetch.clone())
    }

    fn record_result(&self, source: &AsyncSource, result: &Result<Lease, CredentialError>) {
        let now = SystemTime::now();
        count_fetch(result.as_ref().err());
        let old = self.state.rcu(|old| match result {
            Ok(lease) => old.with_success(lease.clone(), now),
            Err(failure) => {
                let mut new = old.with_failure(failure.clone(), source.max_backoff(), now);
                if !source.keeps_token_on_failure() {
                    new.expire_token();
                }
                new
            }
        });
        self.fetched.notify_one();
        let new = self.state.load();
        if new.failure != old.failure && !self.suppress_logging.load(Ordering::Relaxed) {
            match &new.failure {
                Some(failure) => {
                    tracing::warn!("failed to fetch the token for {}: {failure}", self.label)
                }
                None => tracing::info!("the token for {} is available again", self.label),
            }
        }
        if old.has_access_changed(&new) {
            self.changed.notify_one();
        }
    }
}
