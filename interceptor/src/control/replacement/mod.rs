//! `serve --replace`: a new engine takes over from the running one, on a socket that only root can
//! use.
//!
//! 1. `Hello`: the engines compare versions, and share the locks. The new one starts its proxy.
//! 2. `Suspend`: the old engine finishes its control calls, stops changing stored state, and sends
//!    its sockets and proxies. The new one restores the sandboxes from their records.
//! 3. `Commit`: the old proxies switch to the new supervisor, and the old one exits.
//!
//! The old proxy serves traffic throughout. If the connection ends or times out before `Commit`,
//! the old engine resumes.

mod messages;
mod new_engine;
mod old_engine;

pub use new_engine::{Inheritance, OldEngine};
pub use old_engine::{Outcome, RunningEngine};

/// The socket in the state directory. Its name is no longer than that of the control socket.
pub const REPLACEMENT_SOCKET: &str = "replace.sock";
