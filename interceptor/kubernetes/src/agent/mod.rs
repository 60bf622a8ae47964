//! The node agent: runs the engine, and keeps one sandbox for each of the node's protected pods.

mod engine_process;
mod object;
mod plugin;
mod pod;
mod pod_sandbox;
mod pod_set;
mod policy_status;
mod resolver;
mod watch;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result};
use interceptor::control::Client;
use tokio::signal::unix::{SignalKind, signal};

use crate::names::STATE_DIRECTORY;
use crate::policy::OperatorConfig;
use engine_process::EngineProcess;
use plugin::SandboxPlugin;

/// Exists once the agent serves every pod. It is in the container's own file system.
pub const READY_FILE: &str = "/ready";

#[derive(clap::Args)]
pub struct Args {
    /// The name of this node.
    #[arg(long, env = "NODE_NAME")]
    node: String,

    /// The operator's settings, as JSON.
    #[arg(long, value_name = "FILE")]
    config: PathBuf,

    /// The runtime's NRI socket.
    #[arg(long, value_name = "FILE", default_value = "/run/nri/nri.sock")]
    nri_socket: PathBuf,

    /// Options for `interceptor serve`.
    #[arg(last = true)]
    engine_options: Vec<String>,
}

/// Runs until SIGTERM. After another agent's engine has replaced this one's, it only waits for the
/// old proxy to finish its connections.
pub async fn run(args: Args) -> Result<()> {
    interceptor::logging::start_writer()?;
    let mut termination = signal(SignalKind::terminate())?;
    let context = Arc::new(pod_sandbox::Context {
        config: OperatorConfig::read(&args.config)?,
        cluster: (kube::Client::try_default().await).context("cannot configure the API client")?,
        engine: Client::new(Path::new(STATE_DIRECTORY)),
        plugin: SandboxPlugin::new()?,
        node: args.node,
    });
    let mut engine = EngineProcess::new(args.engine_options)?;
    let serve_pods = async {
        // In a rolling update, this plug-in is registered before the old one stops.
        context.plugin.wait_until_synchronized().await;
        engine.start().await?;
        let report_ready = || fs::write(READY_FILE, "").context("cannot report readiness");
        tokio::select! {
            result = engine.supervise() => result,
            Err(error) = pod_set::reconcile_pods(&context, report_ready) => Err(error),
            never = policy_status::report_statuses(&context.cluster, &context.config) => match never {},
        }
    };
    let is_replaced = tokio::select! {
        result = serve_pods => result.map(|()| true)?,
        never = context.plugin.serve(&args.nri_socket) => match never {},
        _ = termination.recv() => false,
    };
    if is_replaced {
        // Exiting would make kubelet restart this container, whose engine would take over again.
        tracing::info!("another engine has taken over");
        tokio::select! {
            error = engine_process::wait_until_abandoned() => return Err(error),
            _ = termination.recv() => {}
        }
    }
    engine.stop().await
}
