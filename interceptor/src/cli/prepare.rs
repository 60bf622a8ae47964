//! `interceptor prepare`

use std::process::ExitCode;

use anyhow::Result;

use super::options::SandboxArgs;
use crate::registry::id::SandboxId;
use crate::registry::types::NewSandbox;

/// Create a sandbox that a container joins with `--device interceptor.local/sandbox=ID`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sandbox: SandboxArgs,

    /// Write no CDI file for this sandbox. Its container uses the engine's one device, and mounts
    /// the kit. Use it for hundreds of sandboxes.
    #[arg(long, conflicts_with = "kit")]
    shared_device: bool,
}

/// Creates a sandbox that is not attached to a cgroup yet.
pub fn run(args: Args) -> Result<ExitCode> {
    let defaults = NewSandbox {
        shared_device: args.shared_device,
        ..NewSandbox::default()
    };
    args.sandbox.create_from(SandboxId::random(), defaults)
}
