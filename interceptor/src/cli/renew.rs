//! `interceptor renew`

use std::num::NonZeroU32;
use std::process::ExitCode;

use anyhow::Result;

use super::options::parse_seconds;
use super::{StateDir, block_on, print_json};
use crate::registry::id::SandboxId;
use crate::registry::types::Renewal;

/// Extend or shorten a live sandbox's time to live.
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox to renew.
    id: SandboxId,

    /// Block the sandbox this long from now, such as 90s or 8h.
    #[arg(long, value_name = "DURATION", value_parser = parse_seconds)]
    ttl: NonZeroU32,

    #[command(flatten)]
    engine: StateDir,
}

/// Sets the time to live, and prints the sandbox's status as JSON.
pub fn run(args: Args) -> Result<ExitCode> {
    let renewal = Renewal {
        ttl_seconds: args.ttl,
    };
    print_json(&block_on(args.engine.client().renew(&args.id, &renewal))?)
}
