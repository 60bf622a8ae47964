//! Isolates the command of `interceptor run` with namespaces, seccomp and Landlock.
//!
//! ```text
//! run              the engine, in the caller's namespaces
//! └ sandbox-init   root; PID 1 of new PID, network, mount and IPC namespaces
//!   └ the command  an unprivileged user, in the cgroup, under seccomp and Landlock
//! ```
//!
//! `sandbox-init` is a new execution of this binary, so its memory contains no secret.

mod fanotify;
mod file_guard;
mod guarded_path;
mod host;
mod init;
mod job;
mod mount_entry;
mod mount_plan;
mod mounts;
mod network;
mod protocol;
mod restrict;
mod sandbox;
mod streams;
mod trust;
mod user;

pub use host::{MountTable, ResolvedPath};
pub use init::run_init;
pub use job::{CommandExit, Job};
pub use mount_plan::{KIT_DIRECTORY, MountPlan, ProtectedPath, Protection, is_in_system_directory};
pub use network::PublishedPort;
pub use sandbox::{FileViolation, NamespaceSandbox};
pub use streams::validate_stdio;
pub use trust::{RootEditor, TrustAnchor};
pub use user::User;
