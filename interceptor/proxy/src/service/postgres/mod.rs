//! A PostgreSQL service, and the parsers for what its clients send. No I/O.

mod explain;
mod filter;
mod frames;
mod parameters;
mod scram;
mod service;
mod startup;
mod targets;
#[cfg(test)]
mod tests;

pub use explain::{SessionExplanation, explain_session};
pub use filter::{FilteredChunk, MessageFilter};
pub(crate) use frames::FrameReader;
pub use scram::{ScramExchange, ScramVerifier};
pub(crate) use service::Postgres;
pub use startup::{CancelKey, MAX_STARTUP_BYTES, Startup, StartupPacket};
pub use targets::PostgresTargets;
