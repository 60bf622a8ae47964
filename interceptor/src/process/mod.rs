//! Starts the proxy process and confines it. The messages on its channel are defined elsewhere.
//!
//! The process inherits three descriptors:
//!
//! - stdin is the channel, a Unix stream socket. Its first byte carries the root directory.
//! - stdout is the read end of the lifeline, a pipe whose write end only the supervisor holds.
//!   The kernel kills the process when that end is written to or closed.
//! - stderr is a pipe that the supervisor copies to its own log, so that the process holds no
//!   descriptor of a terminal or of a log file.

mod child;
mod confinement;
mod launcher;
mod lifeline;
mod root_directory;
mod seccomp;
mod stderr_relay;

pub use child::ProxyChild;
pub use confinement::enter_confinement;
pub use launcher::ProxyLauncher;
