//! The state of a connection that its tasks update and its pool reads.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;

use crate::base::buffer_sizes::{MAX_STREAMS_PER_CONNECTION, UNRESPONSIVE_AFTER};

/// The value of `awaiting_read_since` and `keep_alive_millis` that means `None`.
const UNSET: u64 = u64::MAX;

pub(super) struct ConnectionStatus {
    opened_at: Instant,
    /// When the first request since the last read was sent, in microseconds after `opened_at`.
    awaiting_read_since: AtomicU64,
    /// The length of the last read, or 0 before the first.
    last_read_bytes: AtomicUsize,
    /// Woken by the first read, which holds an HTTP/2 server's SETTINGS.
    pub first_read_waker: AtomicWaker,
    /// How many HTTP/2 streams the connection may carry. It is 1 until the SETTINGS arrive.
    max_streams: AtomicUsize,
    /// How long after a request the connection may be reused, from `Keep-Alive: timeout`.
    keep_alive_millis: AtomicU64,
    write_timeout_millis: AtomicU32,
    is_reuse_disabled: AtomicBool,
    was_reset: AtomicBool,
    is_forwarded: AtomicBool,
    has_certificate_request: AtomicBool,
}

impl Default for ConnectionStatus {
    fn default() -> Self {
        Self {
            opened_at: Instant::now(),
            awaiting_read_since: UNSET.into(),
            last_read_bytes: 0.into(),
            first_read_waker: AtomicWaker::new(),
            max_streams: 1.into(),
            keep_alive_millis: UNSET.into(),
            write_timeout_millis: 0.into(),
            is_reuse_disabled: false.into(),
            was_reset: false.into(),
            is_forwarded: false.into(),
            has_certificate_request: false.into(),
        }
    }
}

impl ConnectionStatus {
    /// Records whether the peer is the HTTP proxy, and whether it asked for a client certificate.
    pub fn set_dial_outcome(&self, is_forwarded: bool, has_certificate_request: bool) {
        self.is_forwarded.store(is_forwarded, Relaxed);
        (self.has_certificate_request).store(has_certificate_request, Relaxed);
    }

    pub fn is_forwarded(&self) -> bool {
        self.is_forwarded.load(Relaxed)
    }

    pub fn has_certificate_request(&self) -> bool {
        self.has_certificate_request.load(Relaxed)
    }

    /// Records that a request was sent at `now`, so that a read is expected.
    pub fn record_request(&self, now: Instant) {
        if self.awaiting_read_since.load(Relaxed) == UNSET {
            let micros = (now - self.opened_at).as_micros() as u64;
            self.awaiting_read_since.store(micros, Relaxed);
        }
    }

    /// Records a read of `length` bytes, which is not 0.
    pub fn record_read(&self, length: usize) {
        self.awaiting_read_since.store(UNSET, Relaxed);
        let is_first = !self.has_received();
        self.last_read_bytes.store(length, Relaxed);
        if is_first {
            self.first_read_waker.wake();
        }
    }

    /// Records that a read or a write failed with `error`.
    pub fn record_error(&self, error: &io::Error) {
        // EPIPE is excluded: a write after the server's FIN causes it too.
        if error.kind() == io::ErrorKind::ConnectionReset {
            self.was_reset.store(true, Relaxed);
        }
    }

    /// Returns whether a read or a write got ECONNRESET. The kernel reports it once, and if a
    /// write gets it, h2 fails the streams with the same error as after a FIN.
    pub fn was_reset(&self) -> bool {
        self.was_reset.load(Relaxed)
    }

    pub fn has_received(&self) -> bool {
        self.last_read_bytes() > 0
    }

    pub fn last_read_bytes(&self) -> usize {
        self.last_read_bytes.load(Relaxed)
    }

    /// Returns when the first request since the last read was sent, if there was one.
    pub fn awaiting_read_since(&self) -> Option<Instant> {
        let micros = self.awaiting_read_since.load(Relaxed);
        (micros != UNSET).then(|| self.opened_at + Duration::from_micros(micros))
    }

    /// Returns whether nothing was read within `UNRESPONSIVE_AFTER` of a request, as of `now`.
    pub fn is_unresponsive(&self, now: Instant) -> bool {
        self.awaiting_read_since()
            .is_some_and(|since| now - since > UNRESPONSIVE_AFTER)
    }

    pub fn max_streams(&self) -> usize {
        self.max_streams.load(Relaxed)
    }

    /// Sets `max_streams` from `server_limit`, the server's SETTINGS_MAX_CONCURRENT_STREAMS.
    pub fn set_max_streams(&self, server_limit: usize) {
        // hyper parks the stream that reaches the limit, and if a GOAWAY arrives then, its error
        // doesn't say whether that stream was sent. So one stream in a large limit stays unused.
        let usable = server_limit - usize::from(server_limit > 10);
        self.max_streams
            .store(usable.clamp(1, MAX_STREAMS_PER_CONNECTION), Relaxed);
    }

    /// Returns whether the server's announced idle timeout forbids a request after `idle_time`.
    pub fn is_keep_alive_expired(&self, idle_time: Duration) -> bool {
        idle_time >= Duration::from_millis(self.keep_alive_millis.load(Relaxed))
    }

    /// Records the server's idle `timeout`, minus a margin for a request that races with its FIN.
    pub fn set_keep_alive(&self, timeout: Duration) {
        let margin = Duration::from_secs(1).min(timeout / 2);
        self.keep_alive_millis
            .store((timeout - margin).as_millis() as u64, Relaxed);
    }

    /// Returns the socket's TCP_USER_TIMEOUT, or 0 before the first request.
    pub fn write_timeout_millis(&self) -> u32 {
        self.write_timeout_millis.load(Relaxed)
    }

    pub fn set_write_timeout(&self, timeout: Duration) {
        let millis = i32::try_from(timeout.as_millis()).unwrap_or(i32::MAX);
        self.write_timeout_millis
            .store(millis.unsigned_abs(), Relaxed);
    }

    /// Excludes the connection from later requests. Those in flight continue.
    pub fn disable_reuse(&self) {
        self.is_reuse_disabled.store(true, Relaxed);
    }

    pub fn is_reuse_disabled(&self) -> bool {
        self.is_reuse_disabled.load(Relaxed)
    }
}
