//! The top-level argument parser, and the dispatch to subcommands.

use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;
use tracing::level_filters::LevelFilter;

use super::{
    allow, approve, attach, check, detach, doctor, generate, init, list, logs, oci_hook, prepare,
    presets, proxy, run, sandbox_init, serve, update,
};
use super::{bind, kit, policy, renew, template};

/// Lets untrusted code call services as a user without ever holding that user's token.
#[derive(clap::Parser)]
#[command(name = "interceptor", version)]
pub struct Cli {
    /// The level of the log on stderr: off, error, warn, info or debug.
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info")]
    #[arg(env = "INTERCEPTOR_LOG", display_order = 100)]
    pub log_level: LevelFilter,

    #[command(subcommand)]
    pub command: Command,
}

// The help text of each subcommand is the doc comment of its `Args`.
#[derive(clap::Subcommand)]
pub enum Command {
    Serve(serve::Args),
    Init(init::Args),
    Run(run::Args),
    Allow(allow::Args),
    Approve(approve::Args),
    Attach(attach::Args),
    Prepare(prepare::Args),
    Update(update::Args),
    Bind(bind::Args),
    Renew(renew::Args),
    Detach(detach::Args),
    Policy(policy::Args),
    Kit(kit::Args),
    Template(template::Args),
    List(list::Args),
    Check(check::Args),
    Logs(logs::Args),
    Presets(presets::Args),
    Doctor(doctor::Args),
    OciHook(oci_hook::Args),
    Generate(generate::Args),
    SandboxInit(sandbox_init::Args),
    Proxy(proxy::Args),
}

impl Command {
    /// Runs the subcommand, and returns the process's exit code.
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Serve(args) => serve::run(args),
            Self::Init(args) => init::run(args),
            Self::Run(args) => run::run(args),
            Self::Allow(args) => allow::run(args),
            Self::Approve(args) => approve::run(args),
            Self::Attach(args) => attach::run(args),
            Self::Prepare(args) => prepare::run(args),
            Self::Update(args) => update::run(args),
            Self::Bind(args) => bind::run(args),
            Self::Renew(args) => renew::run(args),
            Self::Detach(args) => detach::run(args),
            Self::Policy(args) => policy::run(args),
            Self::Kit(args) => kit::run(args),
            Self::Template(args) => template::run(args),
            Self::List(args) => list::run(args),
            Self::Check(args) => check::run(args),
            Self::Logs(args) => logs::run(args),
            Self::Presets(args) => presets::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::OciHook(args) => oci_hook::run(args),
            Self::Generate(args) => generate::run(args, Cli::command()),
            Self::SandboxInit(args) => sandbox_init::run(args),
            Self::Proxy(args) => proxy::run(args),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn argument_definitions_are_consistent() {
        super::Cli::command().debug_assert();
    }
}
