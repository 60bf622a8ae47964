//! Tracks whether the audit log is writable.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

/// A write that takes longer than this makes the log unwritable until it returns.
const WRITE_STALL_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Health {
    /// Whether the last write returned an error.
    is_failing: AtomicBool,
    /// Whether a thread buffer has reached `BACKLOG_BYTES`.
    is_backlogged: AtomicBool,
    epoch: Instant,
    /// When the write in progress times out, in milliseconds since `epoch`. 0 if there is none.
    stalled_at: AtomicU64,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            is_failing: AtomicBool::new(false),
            is_backlogged: AtomicBool::new(false),
            epoch: Instant::now(),
            stalled_at: AtomicU64::new(0),
        }
    }
}

impl Health {
    pub fn is_writable(&self) -> bool {
        let stalled_at = self.stalled_at.load(Relaxed);
        !self.is_failing.load(Relaxed)
            && !self.is_backlogged.load(Relaxed)
            && (stalled_at == 0 || self.epoch.elapsed() < Duration::from_millis(stalled_at))
    }

    /// Sets `is_failing`, and returns its previous value.
    pub fn set_failing(&self, is_failing: bool) -> bool {
        self.is_failing.swap(is_failing, Relaxed)
    }

    pub fn set_backlogged(&self, is_backlogged: bool) {
        self.is_backlogged.store(is_backlogged, Relaxed);
    }

    /// Runs `write`. The log is unwritable from `WRITE_STALL_TIMEOUT` until it returns.
    pub fn run_with_stall_detection<T>(&self, write: impl FnOnce() -> T) -> T {
        let deadline = self.epoch.elapsed() + WRITE_STALL_TIMEOUT;
        self.stalled_at.store(deadline.as_millis() as u64, Relaxed);
        let result = write();
        self.stalled_at.store(0, Relaxed);
        result
    }
}
