//! The `tracing` subscriber.

use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use super::rate_limit::{self, WarningLimit};
use super::stderr;

/// Sends `tracing` events up to `level` to stderr.
pub fn init(level: LevelFilter) {
    create_subscriber(level).init();
}

/// Like [`init`], for the proxy process. `LevelFilter::current` can then exceed `level`.
pub fn init_for_proxy(level: LevelFilter) {
    let subscriber = create_subscriber(level.max(LevelFilter::DEBUG));
    subscriber.with(LevelLimit(level)).init();
}

fn create_subscriber(level: LevelFilter) -> impl Subscriber + Send + Sync {
    tracing_subscriber::fmt()
        .with_writer(|| StderrWriter)
        .with_max_level(level)
        .with_target(false)
        // Reporting that stderr is closed would itself panic.
        .log_internal_errors(false)
        .finish()
        .with(WarningLimit)
}

/// Reports suppressed warnings, and blocks until every message is written to stderr.
pub fn flush() {
    rate_limit::report_suppressed();
    stderr::wait_until_written();
}

/// Drops events above a level. It first shows the proxy those in which the HTTP/2 library reports
/// a request that it has rejected, so that the request gets an audit event.
struct LevelLimit(LevelFilter);

impl LevelLimit {
    fn is_observed(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= self.0 || interceptor_proxy::is_rejection_callsite(metadata)
    }
}

impl<S: Subscriber> Layer<S> for LevelLimit {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        match self.is_observed(metadata) {
            true => Interest::always(),
            false => Interest::never(),
        }
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        self.is_observed(metadata)
    }

    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        interceptor_proxy::observe_event(event);
        *event.metadata().level() <= self.0
    }
}

/// Each `write` is one complete message, because the subscriber formats an event first.
struct StderrWriter;

impl Write for StderrWriter {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        stderr::write(text);
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
