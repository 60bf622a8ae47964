//! `interceptor sandbox-init`: the process that `run` starts as PID 1 of its sandbox.

use std::os::fd::RawFd;
use std::process::ExitCode;

use anyhow::Result;

/// Run as PID 1 of a sandbox. Only `interceptor run` starts this command.
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    commands: RawFd,
    events: RawFd,
}

/// Runs `sandbox-init` on the inherited sockets in `args`.
pub fn run(args: Args) -> Result<ExitCode> {
    crate::isolation::run_init(args.commands, args.events)?;
    Ok(ExitCode::SUCCESS)
}
