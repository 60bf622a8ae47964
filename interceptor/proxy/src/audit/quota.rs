//! Prevents one sandbox from filling the log's file system.
//!
//! A sandbox exceeds its quota when its lines in the current file are larger than the free space.
//! It can thus use at most half of the free space, and the largest consumer is refused first.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Usage up to this size never exceeds the quota.
const MIN_QUOTA_BYTES: u64 = 64 << 10;

/// The state of the log's file system, as the writer last measured it.
pub(super) struct LogSpace {
    free_bytes: AtomicU64,
    /// Incremented when the log is rotated or truncated, which resets each [`Usage`].
    generation: AtomicU64,
    /// The largest usage that has exceeded the quota in this generation.
    max_refused_bytes: AtomicU64,
}

/// The size of one sandbox's lines in the current file.
#[derive(Default)]
pub(super) struct Usage {
    bytes: AtomicU64,
    generation: AtomicU64,
}

impl Default for LogSpace {
    fn default() -> Self {
        Self {
            free_bytes: AtomicU64::new(u64::MAX),
            generation: AtomicU64::new(0),
            max_refused_bytes: AtomicU64::new(0),
        }
    }
}

impl LogSpace {
    pub fn free_bytes(&self) -> u64 {
        self.free_bytes.load(Relaxed)
    }

    pub fn set_free_bytes(&self, free_bytes: u64) {
        self.free_bytes.store(free_bytes, Relaxed);
    }

    pub fn reset_usage(&self) {
        self.generation.fetch_add(1, Relaxed);
        self.max_refused_bytes.store(0, Relaxed);
    }

    /// Returns whether a sandbox is over quota, so that the writer must keep measuring free space.
    pub fn has_blocked_sandbox(&self) -> bool {
        self.max_refused_bytes.load(Relaxed) > self.free_bytes()
    }

    /// Adds `byte_count` to `usage`, after resetting it if the log has been rotated.
    pub fn charge(&self, usage: &Usage, byte_count: usize) {
        let generation = self.generation.load(Relaxed);
        if usage.generation.load(Relaxed) != generation {
            usage.bytes.store(0, Relaxed);
            usage.generation.store(generation, Relaxed);
        }
        usage.bytes.fetch_add(byte_count as u64, Relaxed);
    }

    /// Returns the size of `usage` if it exceeds the quota.
    pub fn find_excess(&self, usage: &Usage) -> Option<u64> {
        let bytes = usage.bytes.load(Relaxed);
        if bytes <= self.free_bytes().max(MIN_QUOTA_BYTES)
            || usage.generation.load(Relaxed) != self.generation.load(Relaxed)
        {
            return None;
        }
        self.max_refused_bytes.fetch_max(bytes, Relaxed);
        Some(bytes)
    }
}
