//! Reports the HTTP/2 requests that the `h2` crate rejects before hyper's service gets them.
//!
//! `h2` resets such a stream by itself, and its only report is a `tracing` event. The process's
//! subscriber passes those events to [`observe_event`].

use std::cell::{Cell, RefCell};
use std::fmt::Debug;
use std::io::Write;

use tracing::field::Field;
use tracing::{Event, Level, Metadata};

use crate::base::refusal::{Reason, Refusal};
use crate::policy::Limits;

const TARGETS: [&str; 3] = [
    "h2::server",
    "h2::codec::framed_read",
    "h2::proto::streams::recv",
];
/// The start of each of `h2`'s messages. The rest can quote the request.
const MESSAGES: [(&str, Rejection); 4] = [
    ("malformed headers: malformed path", Rejection::Url),
    ("malformed headers", Rejection::Malformed),
    ("stream error PROTOCOL_ERROR", Rejection::Malformed),
    ("stream error REQUEST_HEADER_FIELDS", Rejection::TooLarge),
];

thread_local! {
    /// `Some` while this thread polls a sandbox's HTTP/2 connection.
    static REJECTIONS: RefCell<Option<Vec<Rejection>>> = const { RefCell::new(None) };
    /// How many of those are of URLs, and have not been taken.
    static URL_REJECTION_COUNT: Cell<usize> = const { Cell::new(0) };
}

/// The reason that `h2` has ended a stream.
#[derive(Clone, Copy)]
pub(super) enum Rejection {
    Url,
    Malformed,
    TooLarge,
}

impl Rejection {
    pub fn into_refusal(self, limits: &Limits) -> Refusal {
        match self {
            Self::Url => Reason::MalformedRequest.with_message(
                "an HTTP/2 stream was reset, because its URL has a character such as \", < or >. \
                 Percent-encode it, unless the client repeats the request over HTTP/1.1",
            ),
            Self::Malformed => Reason::MalformedRequest
                .with_message("an HTTP/2 stream was reset, because its request violates RFC 9113"),
            Self::TooLarge => Refusal::size_limit_exceeded(
                "the request's headers are",
                "header_bytes",
                limits.header_bytes,
            ),
        }
    }
}

/// Returns the result of `poll_server`, and the requests that `h2` has rejected during it.
pub(super) fn collect_rejections<T>(poll_server: impl FnOnce() -> T) -> (T, Vec<Rejection>) {
    REJECTIONS.set(Some(Vec::new()));
    URL_REJECTION_COUNT.set(0);
    let result = poll_server();
    (result, REJECTIONS.take().unwrap_or_default())
}

/// Returns how many URLs `h2` has rejected in the current [`collect_rejections`], since the last
/// call.
pub(super) fn take_url_rejection_count() -> usize {
    URL_REJECTION_COUNT.take()
}

/// Returns whether events with `metadata` must reach [`observe_event`] at any log level.
pub fn is_rejection_callsite(metadata: &Metadata<'_>) -> bool {
    // The event for each received frame has a second field.
    *metadata.level() == Level::DEBUG
        && metadata.fields().len() == 1
        && TARGETS.contains(&metadata.target())
}

/// Records `event` for the audit log, if it reports a rejected request of a sandbox.
pub fn observe_event(event: &Event<'_>) {
    if !is_rejection_callsite(event.metadata()) {
        return;
    }
    let mut message_start = [0; 64];
    // The write fails when the buffer is full.
    event.record(&mut |_: &Field, value: &dyn Debug| {
        _ = write!(&mut message_start[..], "{value:?}")
    });
    let mut messages = MESSAGES.iter();
    if let Some((_, rejection)) = messages.find(|(it, _)| message_start.starts_with(it.as_bytes()))
    {
        REJECTIONS.with_borrow_mut(|rejections| rejections.as_mut().map(|it| it.push(*rejection)));
        if matches!(rejection, Rejection::Url) {
            URL_REJECTION_COUNT.set(URL_REJECTION_COUNT.get() + 1);
        }
    }
}
