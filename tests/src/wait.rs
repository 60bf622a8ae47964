//! Polling with a timeout.

use std::thread;
use std::time::{Duration, Instant};

/// The timeout of every blocking operation in a test. It is long because the machine may be loaded.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(180);

/// Polls until `probe` returns a value. `description` completes "timed out waiting for …".
#[track_caller]
pub fn wait_for<T>(description: &str, probe: impl FnMut() -> Option<T>) -> T {
    match poll(probe) {
        Some(value) => value,
        None => panic!("timed out waiting for {description}"),
    }
}

/// Polls until `condition` returns true.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for(description, || condition().then_some(()));
}

pub(crate) fn poll<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let value = probe();
        if value.is_some() || start.elapsed() > TEST_TIMEOUT {
            return value;
        }
        let interval = start.elapsed() / 8;
        thread::sleep(interval.clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}
