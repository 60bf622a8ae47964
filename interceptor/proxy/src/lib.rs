//! The unprivileged part of the engine: all code that reads a sandbox's bytes.
//!
//! The crate opens no file and loads no eBPF program. It gets descriptors, policies and tokens
//! from the supervisor through [`ipc`].
//!
//! A module imports only modules in the lines below its own:
//!
//! 1. [`server`]: listeners, connections, TLS, and the supervisor's commands
//! 2. [`protocol`]: DNS, TCP tunnels, HTTP and PostgreSQL
//! 3. [`sandbox`]: the live state of a sandbox, and its operations
//! 4. [`ipc`]: the messages to and from the supervisor
//! 5. [`service`], [`credential`]: what each service permits, and the tokens in use
//! 6. [`authz`]: permits, secrets and the checks that all services share
//! 7. [`upstream`], then [`audit`] and [`dial`], then [`policy`] and [`scan`]
//! 8. [`base`]

pub mod audit;
pub mod authz;
pub mod base;
pub mod credential;
pub mod dial;
pub mod ipc;
pub mod policy;
mod protocol;
pub mod sandbox;
pub mod scan;
pub mod server;
pub mod service;
pub mod upstream;

pub use protocol::http::{is_rejection_callsite, observe_event};
