//! `interceptor approve`: approves a project's policy without a prompt.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::approval::{ApprovalStore, PolicyFile};

/// Approve a project's policy as it is now, and print what it asks for.
///
/// `run` needs this for a policy in a project that mounts, runs a command, reaches the host or names
/// a file outside the project. On a terminal, `run` asks instead.
#[derive(clap::Args)]
pub struct Args {
    /// The policy, a TOML file.
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let file = PolicyFile::load(&args.policy)?;
    ApprovalStore::open()?.record_approval(&file.path, &file.text)?;
    let (path, requests) = (args.policy.display(), file.format_requests());
    super::output::print(format!("approved {path}\n{requests}").trim_end())
}
