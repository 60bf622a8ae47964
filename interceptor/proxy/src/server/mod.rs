//! The proxy process: it runs the supervisor's commands, and accepts the sandboxes' connections.

mod commands;
mod connection;
mod drain;
mod listener;
mod original_dst;
mod pending_aborts;
mod postgres;
mod refused_address;
mod startup;
mod tls;

pub use commands::serve;
pub use original_dst::ConnectionVerifier;
