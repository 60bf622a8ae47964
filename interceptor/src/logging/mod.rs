//! Diagnostic messages on stderr. They are rate-limited, and do not block their callers.

mod queue;
mod rate_limit;
mod stderr;
mod subscriber;

pub use stderr::{share_terminal, start_writer, write};
pub use subscriber::{flush, init, init_for_proxy};
