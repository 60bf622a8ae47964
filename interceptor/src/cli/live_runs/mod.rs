//! How other commands find and reach each `interceptor run` that has not ended.
//!
//! A run owns a directory with its control socket and its audit log, and holds a lock on it. Only
//! root can enter the directory, and the command in a sandbox is never root.

mod client;
mod directory;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::client::Reply;
pub use self::directory::{LiveRun, RunDirectory};
use super::policy_edit::Addition;
use interceptor_proxy::audit::Counters;

/// A request to a run. A connection carries one, as JSON, and then its `Result<RunStatus, String>`.
#[derive(Serialize, Deserialize)]
pub enum Request {
    GetStatus,
    /// Adds these entries to the policy that the run has in memory.
    Allow(Vec<Addition>),
}

/// What `list` shows of a run. Only `id` and `state` are known unless it is running.
#[derive(Default, Serialize, Deserialize)]
pub struct RunStatus {
    pub id: String,
    /// `running`, `suspended` or `unresponsive`.
    pub state: String,
    pub subject: Option<String>,
    pub policy: Option<String>,
    pub cgroup: Option<PathBuf>,
    pub counters: Counters,
}
