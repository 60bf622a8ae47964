//! `interceptor detach`

use std::process::ExitCode;

use anyhow::{Context, Result};

use super::{StateDir, block_on, print_json};
use crate::registry::id::SandboxId;
use crate::registry::types::SandboxSelector;

/// Revoke a sandbox's credentials, and close its connections and sessions. Its cgroup stays blocked.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("selection").required(true))]
pub struct Args {
    /// The sandbox to detach.
    #[arg(group = "selection")]
    id: Option<SandboxId>,

    /// Detach every sandbox of this user.
    #[arg(long, value_name = "NAME", group = "selection")]
    subject: Option<String>,

    /// Restore the cgroup's normal network access instead of blocking it.
    #[arg(long)]
    release: bool,

    #[command(flatten)]
    engine: StateDir,
}

/// Detaches the selected sandboxes, and prints the result as JSON.
pub fn run(args: Args) -> Result<ExitCode> {
    let selection = (args.id.map(SandboxSelector::Id))
        .or(args.subject.map(SandboxSelector::Subject))
        .context("expected an id or --subject")?;
    let response = block_on(args.engine.client().detach(&selection, args.release))?;
    if response.detached.is_empty() {
        // Not an error, so that the command is idempotent.
        eprintln!("interceptor: no sandbox matches, so nothing was detached");
    }
    for logouts in &response.pending_logouts {
        eprintln!("interceptor: {logouts}");
    }
    print_json(&response)
}
