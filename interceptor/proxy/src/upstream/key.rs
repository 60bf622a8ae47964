//! The key that selects the connections for a request.

use crate::base::host::Endpoint;
use crate::base::origin::Origin;

/// The origin of a request and the protocol settings of its connection.
#[derive(Clone, PartialEq, Eq)]
pub struct PoolKey {
    pub origin: Origin,
    /// The HTTP/2 stream window in bytes. `None` means that HTTP/2 is not offered.
    pub http2_window: Option<u32>,
}

impl PoolKey {
    /// Returns the key for HTTP/1 over TLS to `endpoint`.
    pub fn for_http1(endpoint: Endpoint) -> Self {
        Self {
            origin: Origin {
                endpoint,
                is_tls: true,
            },
            http2_window: None,
        }
    }
}
