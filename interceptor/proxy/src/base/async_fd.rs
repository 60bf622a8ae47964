//! Registers file descriptors with the Tokio reactor.

use std::os::fd::{AsFd, AsRawFd};

use tokio::io::{Interest, unix::AsyncFd};

/// Registers `source` for read readiness. `source` must own its descriptor and never replace it.
#[expect(unsafe_code, reason = "tokio can't verify descriptor ownership")]
pub fn register_readable<T: AsFd + AsRawFd>(source: T) -> std::io::Result<AsyncFd<T>> {
    // SAFETY: the callers' sources own their descriptors and never replace them.
    Ok(unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) }?)
}
