//! `interceptor policy`

use std::process::ExitCode;

use anyhow::Result;

use super::{StateDir, block_on, print_json};
use crate::registry::id::SandboxId;

/// Print a live sandbox's policy as JSON, without secrets.
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox whose policy to print.
    id: SandboxId,

    #[command(flatten)]
    engine: StateDir,
}

/// Prints the redacted policy.
pub fn run(args: Args) -> Result<ExitCode> {
    print_json(&block_on(args.engine.client().get_policy(&args.id))?)
}
