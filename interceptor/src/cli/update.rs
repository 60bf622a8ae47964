//! `interceptor update`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::options::read_policy_as_json;
use super::{StateDir, block_on, print_json};
use crate::registry::id::SandboxId;
use crate::registry::types::PolicyUpdate;

/// Replace a live sandbox's policy and credentials. Its placeholders stay the same.
///
/// Connections and requests that the new policy denies are closed immediately. If the update
/// fails, nothing changes.
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox to update.
    id: SandboxId,

    /// The new policy file, which replaces the whole policy.
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,

    #[command(flatten)]
    engine: StateDir,
}

/// Replaces the sandbox's policy, and prints the result as JSON.
pub fn run(args: Args) -> Result<ExitCode> {
    let update = PolicyUpdate {
        policy: read_policy_as_json(&args.policy)?,
    };
    print_json(&block_on(args.engine.client().update(&args.id, &update))?)
}
