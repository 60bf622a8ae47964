//! The messages between the two supervisors.

use interceptor_common::LAYOUT_VERSION;
use interceptor_proxy::ipc::PROTOCOL_VERSION;
use serde::{Deserialize, Serialize};

use crate::registry::handover::SandboxHandover;
use crate::supervisor::ProxyHandover;

/// A call from the new engine. `Hello` and `Stop` must keep their form in all versions.
#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// The reply is the old engine's [`get_version`]. Its descriptors are the locks of the state
    /// directory and of the pin directory.
    Hello,
    /// Has the effect of `SIGTERM`, for when the versions differ. It gets no reply.
    Stop,
    /// The old engine sends its [`Item`]s, and then replies with a `TotalsHandover`.
    Suspend,
    /// The old engine exits once this connection has closed.
    Commit,
}

/// Something that the old engine passes on, as descriptors.
#[derive(Serialize, Deserialize)]
pub(super) enum Item {
    /// The control socket and the replacement socket.
    UnixListeners,
    MetricsListener,
    /// A control connection with no call in progress.
    ControlConnection,
    /// Its descriptors are the sandbox's sockets, if it has any.
    Sandbox(SandboxHandover),
    Proxy(ProxyHandover),
}

/// Returns what two engines must have in common to share proxies and eBPF maps.
pub(super) fn get_version() -> String {
    format!("protocol {PROTOCOL_VERSION} and map layout {LAYOUT_VERSION}")
}
