//! `interceptor template`

use std::process::ExitCode;

use anyhow::Result;

use super::{StateDir, block_on, print_json};
use crate::registry::id::SandboxId;
use crate::registry::types::NewTemplate;

/// Store a sandbox's CA and placeholders, for workloads that are restored from a snapshot.
///
/// Pass the name to `attach --template` or `prepare --template`.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Save a template. Call it after the snapshot is taken.
    Save {
        /// The template's name.
        name: SandboxId,
        /// The live sandbox of the workload in the snapshot.
        sandbox: SandboxId,
        #[command(flatten)]
        engine: StateDir,
    },
    /// Print the templates as JSON.
    List {
        #[command(flatten)]
        engine: StateDir,
    },
    /// Delete a template. Its clones are not affected.
    Delete {
        /// The template's name.
        name: SandboxId,
        #[command(flatten)]
        engine: StateDir,
    },
}

/// Runs the action, and prints its result as JSON.
pub fn run(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Save {
            name,
            sandbox,
            engine,
        } => {
            let source = NewTemplate { sandbox };
            print_json(&block_on(engine.client().save_template(&name, &source))?)
        }
        Action::List { engine } => print_json(&block_on(engine.client().list_templates())?),
        Action::Delete { name, engine } => {
            print_json(&block_on(engine.client().delete_template(&name))?)
        }
    }
}
