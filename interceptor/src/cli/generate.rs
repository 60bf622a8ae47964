//! `interceptor generate`

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

use super::print_json;
use crate::control::openapi;
use interceptor_proxy::policy::Document;

/// Generate shell completions, manual pages or the API's and the policy's schemas.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    artifact: Artifact,
}

#[derive(clap::Subcommand)]
enum Artifact {
    /// Print the completion script of a shell.
    Completions { shell: clap_complete::Shell },
    /// Write one manual page per command into a directory.
    Man { dir: PathBuf },
    /// Print the control API's OpenAPI description.
    Openapi,
    /// Print the policy's JSON Schema.
    PolicySchema,
}

/// Prints or writes the requested artifact. `command` is the whole program's parser.
pub fn run(args: Args, mut command: clap::Command) -> Result<ExitCode> {
    match args.artifact {
        Artifact::Completions { shell } => {
            clap_complete::generate(shell, &mut command, "interceptor", &mut io::stdout());
        }
        Artifact::Man { dir } => clap_mangen::generate_to(command, &dir)
            .with_context(|| format!("cannot write manual pages to {}", dir.display()))?,
        Artifact::PolicySchema => return print_json(&schemars::schema_for!(Document)),
        Artifact::Openapi => return print_json(&openapi::document()),
    }
    Ok(ExitCode::SUCCESS)
}
