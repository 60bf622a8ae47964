//! The state of one sandbox that its recorder, its open entries and the writer share.

use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::aggregate::EventAggregator;
use super::quota::{LogSpace, Usage};

const MIN_FLUSH_DELAY: Duration = Duration::from_secs(1);
const MAX_FLUSH_DELAY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct SandboxState {
    pub aggregator: EventAggregator,
    pub usage: Usage,
    /// The number of journal blocks that the sandbox's operations in progress use.
    pub open_block_count: AtomicUsize,
    /// While over quota: the time of the last flush of `aggregator`, and the delay until the next.
    flush_backoff: Mutex<Option<(Instant, Duration)>>,
}

impl SandboxState {
    /// Returns whether `aggregator` may be flushed at `now`. While the sandbox is over its quota of
    /// `space`, each flush doubles the delay, so that its refusals cannot fill the file system.
    pub fn try_begin_flush(&self, space: &LogSpace, now: Instant) -> bool {
        let mut backoff = self.flush_backoff.lock();
        *backoff = match (space.find_excess(&self.usage), *backoff) {
            (None, _) => None,
            (Some(_), None) => Some((now, MIN_FLUSH_DELAY)),
            (Some(_), Some((last_flush, delay))) if now < last_flush + delay => return false,
            (Some(_), Some((_, delay))) => Some((now, MAX_FLUSH_DELAY.min(delay * 2))),
        };
        true
    }
}
