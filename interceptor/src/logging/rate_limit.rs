//! Rate-limits warnings by call site. A sandbox can trigger some repeatedly, also in dependencies.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::stderr;

const WINDOW: Duration = Duration::from_secs(60);
const MAX_WARNINGS_PER_WINDOW: u64 = 60;

static WINDOWS: LazyLock<Mutex<HashMap<Identifier, Window>>> = LazyLock::new(Mutex::default);

/// A layer that passes at most `MAX_WARNINGS_PER_WINDOW` warnings for each call site.
pub(super) struct WarningLimit;

struct Window {
    target: &'static str,
    start: Instant,
    logged_count: u64,
    suppressed_count: u64,
}

impl<S: Subscriber> Layer<S> for WarningLimit {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let metadata = event.metadata();
        if *metadata.level() != Level::WARN {
            return true;
        }
        let (mut windows, now) = (WINDOWS.lock(), Instant::now());
        let window = windows.entry(metadata.callsite()).or_insert(Window {
            target: metadata.target(),
            start: now,
            logged_count: 0,
            suppressed_count: 0,
        });
        window.try_acquire(now)
    }
}

impl Window {
    /// Counts a warning at `now`, and returns whether it is within the limit.
    fn try_acquire(&mut self, now: Instant) -> bool {
        if now - self.start >= WINDOW {
            self.report_suppressed();
            (self.start, self.logged_count) = (now, 0);
        }
        if self.logged_count == MAX_WARNINGS_PER_WINDOW {
            self.suppressed_count += 1;
            return false;
        }
        self.logged_count += 1;
        true
    }

    fn report_suppressed(&mut self) {
        let (count, target) = (std::mem::take(&mut self.suppressed_count), self.target);
        if count > 0 {
            let line = format!("interceptor: suppressed {count} repeated warnings from {target}\n");
            stderr::write(line.as_bytes());
        }
    }
}

/// Writes the counts of suppressed warnings that have not been reported yet.
pub(super) fn report_suppressed() {
    let mut windows = WINDOWS.lock();
    windows.values_mut().for_each(Window::report_suppressed);
}
