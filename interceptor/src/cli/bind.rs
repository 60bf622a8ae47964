//! `interceptor bind`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::options::{LabelArgs, read_policy_as_json};
use super::{StateDir, block_on, print_json};
use crate::registry::id::SandboxId;
use crate::registry::types::Binding;

/// Give an unbound sandbox its subject and credentials. Its workload needs no restart.
///
/// A sandbox is bound once. If a token cannot be fetched, it stays unbound.
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox to bind.
    id: SandboxId,

    /// The user's identifier, which is sent to the broker.
    #[arg(long, value_name = "NAME")]
    subject: String,

    /// A policy file that replaces the sandbox's policy in the same step.
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,

    #[command(flatten)]
    labels: LabelArgs,

    #[command(flatten)]
    engine: StateDir,
}

/// Binds the sandbox, and prints its setup as JSON.
pub fn run(args: Args) -> Result<ExitCode> {
    let binding = Binding {
        subject: args.subject,
        labels: args.labels.into_map()?,
        policy: args
            .policy
            .as_deref()
            .map(read_policy_as_json)
            .transpose()?,
    };
    print_json(&block_on(args.engine.client().bind(&args.id, &binding))?)
}
