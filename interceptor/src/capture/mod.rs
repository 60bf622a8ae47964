//! Redirects a sandbox's traffic to the engine. It knows nothing of HTTP or credentials.

mod backend;
pub mod bypass;
pub mod cgroup;
pub mod interface;
mod link_watcher;
mod netlink;

pub use backend::{CaptureBackend, TargetId};
pub use link_watcher::LinkWatcher;
