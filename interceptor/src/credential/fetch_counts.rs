//! Counts this process's fetches from token sources, for the metrics.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::CredentialError;

const RESULT_NAMES: [&str; 3] = ["success", "revoked", "failure"];
static FETCH_COUNTS: [AtomicU64; RESULT_NAMES.len()] = [const { AtomicU64::new(0) }; _];

/// Counts a fetch that ended with `error`, or succeeded.
pub(super) fn count_fetch(error: Option<&CredentialError>) {
    let index = match error {
        None => 0,
        Some(CredentialError::Revoked(_)) => 1,
        Some(_) => 2,
    };
    FETCH_COUNTS[index].fetch_add(1, Relaxed);
}

/// Returns the name of each result, and the number of fetches that had it.
pub fn get_fetch_counts() -> [(&'static str, u64); RESULT_NAMES.len()] {
    std::array::from_fn(|index| (RESULT_NAMES[index], FETCH_COUNTS[index].load(Relaxed)))
}
