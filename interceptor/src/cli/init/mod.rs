//! `interceptor init`: writes a first policy for the project in the working directory.

mod agent;
mod draft;
mod project;

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::fchown;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::builder::PossibleValuesParser;

use super::approval::ApprovalStore;
use super::options::DEFAULT_POLICY_FILE;
use super::presets::iter_presets;
use super::print;
use crate::isolation::User;
use agent::AGENTS;
use draft::Draft;
use project::Project;

/// Write a first policy, interceptor.toml, for the project in this directory.
///
/// It is based on the git remote, the package managers, the variable names in .env and the coding
/// agents on PATH. No secret is written to it, and an existing file is never replaced.
#[derive(clap::Args)]
pub struct Args {
    /// Agents, services and registries to include, in addition to the detected ones.
    #[arg(value_name = "PRESET", value_parser = PossibleValuesParser::new(list_names()))]
    #[arg(ignore_case = true)]
    presets: Vec<String>,

    #[command(flatten)]
    _engine: super::options::UnusedStateDir,
}

/// Writes the policy, and prints the command to run next.
pub fn run(args: Args) -> Result<ExitCode> {
    let requested = Vec::from_iter(args.presets.iter().map(|name| name.to_ascii_lowercase()));
    let project = Project::inspect()?;
    let draft = Draft::new(&project, &requested)?;
    let path = Path::new(DEFAULT_POLICY_FILE);
    create_policy_file(path, &draft.toml)?;
    // A cloned repository can contain a link to another project's secrets, so `run` must ask.
    let mut dotenv_files = project.dotenv_variables.values();
    if !dotenv_files.any(|file| Path::new(file).is_symlink())
        && let Err(error) =
            ApprovalStore::open().and_then(|it| it.record_approval(path, &draft.toml))
    {
        tracing::warn!("`run` will ask you to approve the policy: {error:#}");
    }
    let text = format!(
        "Wrote {DEFAULT_POLICY_FILE}.\n{}\nReview it, then run:\n  {}\n\n{}",
        draft.summary.concat(),
        draft.next_commands.join("\n  "),
        draft.login_hints.join("\n")
    );
    print(text.trim_end())
}

fn list_names() -> Vec<&'static str> {
    let agents = AGENTS.iter().map(|agent| agent.program);
    agents.chain(iter_presets().map(|it| it.name)).collect()
}

fn create_policy_file(path: &Path, text: &str) -> Result<()> {
    let name = path.display();
    let caller = User::from_sudo_environment()?;
    let mut file = match File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} already exists and was not changed; edit it, or remove it first")
        }
        result => result.with_context(|| format!("cannot create {name}"))?,
    };
    if let Some(caller) = caller {
        // This fails under `sudo -u`, where the file already has the intended owner.
        fchown(&file, Some(caller.uid), Some(caller.gid)).ok();
    }
    let result = file.write_all(text.as_bytes()).inspect_err(|_| {
        std::fs::remove_file(path).ok();
    });
    result.with_context(|| format!("cannot write {name}"))
}
