//! The command line and the privileged supervisor. The `interceptor-proxy` crate has the code that
//! reads a sandbox's traffic.
//!
//! `docs/architecture.md` says what each module does, and what it must not know.

pub mod atomic_file;
pub mod capture;
pub mod cli;
pub mod container;
pub mod control;
pub mod credential;
pub mod dotenv;
mod invoking_user;
#[expect(unsafe_code, reason = "it makes system calls that no crate wraps")]
pub mod isolation;
pub mod kit;
pub mod logging;
pub mod metrics;
pub mod policy_file;
pub mod privileges;
pub mod process;
pub mod registry;
mod secret_file;
pub mod supervisor;
mod trust_store;
mod wall_clock;
