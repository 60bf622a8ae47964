//! The destination of a connection from a sandbox.

use super::host::{Endpoint, Host};

/// A connection's host, port and scheme. The host is its SNI, or else the name that its destination
/// address was resolved from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The host and port.
    pub endpoint: Endpoint,
    /// Whether the client connected with TLS.
    pub is_tls: bool,
}

impl Origin {
    /// Returns the origin of a TLS connection to `host` and `port`.
    pub fn tls(host: Host, port: u16) -> Self {
        Self {
            endpoint: Endpoint { host, port },
            is_tls: true,
        }
    }

    /// Returns the port that its scheme implies.
    pub fn default_port(&self) -> u16 {
        if self.is_tls { 443 } else { 80 }
    }

    /// Returns whether a URL could omit its port.
    pub fn has_default_port(&self) -> bool {
        self.endpoint.port == self.default_port()
    }
}
