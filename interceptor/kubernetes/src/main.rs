//! The `interceptor-kubernetes` command: the node agent, its OCI hook and the node's set-up.
//!
//! The agent prepares a sandbox for each pod, and its NRI plug-in adds the kit to each container.
//! NRI starts a container even if a plug-in is down, so enforcement is the hook's job: it is in the
//! runtime handler's base spec, and a container starts only if the hook attaches its pod.

mod agent;
mod hook;
mod install;
mod names;
mod nri;
mod policy;
mod probe_rules;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use interceptor::logging;
use tokio::runtime::Builder;
use tracing::level_filters::LevelFilter;

/// Put each Kubernetes pod that names a SandboxPolicy in a sandbox. The Helm chart runs these commands.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run this node's engine, and keep its sandboxes in sync with the node's pods.
    Agent(agent::Args),
    /// Print the CustomResourceDefinition of SandboxPolicy.
    Crd,
    /// Validate a container and attach its pod. The runtime calls this, as a createRuntime hook.
    Hook,
    /// Add the runtime handler to the node's containerd.
    Install(install::Args),
    /// Exit with status 0 if the agent in this container has started.
    Ready,
}

fn main() -> ExitCode {
    let command = Command::parse();
    logging::init(LevelFilter::INFO);
    let result = run_command(command);
    logging::flush();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("interceptor: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_command(command: Command) -> Result<()> {
    match command {
        Command::Agent(args) => {
            // The NRI plug-in runs on this thread, so the pods' tasks can't delay its replies.
            block_on(
                Builder::new_multi_thread().worker_threads(2),
                agent::run(args),
            )
        }
        Command::Crd => {
            println!("{:#}", policy::build_crd());
            Ok(())
        }
        Command::Hook => block_on(&mut Builder::new_current_thread(), hook::run()),
        Command::Install(args) => install::run(&args),
        Command::Ready => {
            ensure!(
                Path::new(agent::READY_FILE).exists(),
                "the agent is starting"
            );
            Ok(())
        }
    }
}

fn block_on(runtime: &mut Builder, future: impl Future<Output = Result<()>>) -> Result<()> {
    runtime.enable_all().build()?.block_on(future)
}
