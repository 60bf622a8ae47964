//! A connection attempt that several requests can wait for.

use std::sync::{Arc, OnceLock};

use tokio_util::sync::CancellationToken;

use super::key::PoolKey;
use crate::base::refusal::Refusal;

/// A dial in progress whose connection may also carry other requests. The shard, the
/// [`DialGuard`] and each waiting request hold one reference.
pub(super) struct SharedDial {
    pub key: PoolKey,
    /// Cancelled when the dial fails or is dropped, or the connection's stream limit is known.
    pub ended: CancellationToken,
    pub failure: OnceLock<Refusal>,
}

/// Wakes the requests that wait for its dial when it is dropped.
pub(super) struct DialGuard(pub Arc<SharedDial>);

impl Drop for DialGuard {
    fn drop(&mut self) {
        self.0.ended.cancel();
    }
}
