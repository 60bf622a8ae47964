//! The privileged half of the engine. It owns each sandbox's state and credentials, and runs the
//! proxy process that serves them. It never reads a sandbox's socket.
//!
//! Invariants:
//! - The proxy's state is a copy. A new proxy process gets all of it from here.
//! - A change is queued for the proxy while the sandbox's state is locked, so changes keep their
//!   order. It is in effect when [`Supervisor::synchronize`] has returned.
//! - A proxy that doesn't acknowledge a change in time is killed.

mod active_policy;
mod audit_files;
mod context;
mod counters;
mod handover;
mod proxy_link;
mod proxy_process;
mod runner;
mod sandbox;

pub use active_policy::{ActivePolicy, CredentialHandover, ValidatedPolicy};
pub use audit_files::{AuditFiles, JournalSet};
pub use counters::{CountersHandover, SharedCounters};
pub use handover::{
    PendingTakeover, ProxyHandover, ReplacedSupervisor, Suspension, TotalsHandover,
};
pub use runner::{Supervisor, SupervisorSettings};
pub use sandbox::{KeySource, Sandbox, SandboxTemplate, SavedSandbox, StateWriter};
