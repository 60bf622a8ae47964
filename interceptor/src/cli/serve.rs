//! `interceptor serve`

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;

use super::proxy_args::ProxyArgs;
use super::{StateDir, block_on, serve_background};
use crate::capture::cgroup::DEFAULT_PIN_DIR;
use crate::control::{self, Options};
use crate::privileges;

/// Run the host's engine, which `attach`, `prepare` and the control API talk to.
///
/// SIGTERM lets requests in flight finish. SIGHUP reopens the audit log. While no engine runs,
/// its sandboxes stay blocked.
#[derive(clap::Args)]
// An operator's options follow the unit's own.
#[command(args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    state: StateDir,

    /// A directory on a bpffs, where the kernel's programs outlive the engine.
    #[arg(long, value_name = "DIR", default_value = DEFAULT_PIN_DIR)]
    pin_dir: PathBuf,

    /// Where to append audit events [default: audit.jsonl in the state directory]
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,

    /// Where container engines look for the devices of prepared sandboxes.
    #[arg(long, value_name = "DIR", default_value = "/run/cdi")]
    cdi_dir: PathBuf,

    /// Also serve /metrics and /health, to anyone, on a TCP address such as 127.0.0.1:9464.
    #[arg(long, value_name = "ADDRESS")]
    metrics_listen: Option<SocketAddr>,

    /// Take over from the running engine, if there is one, with no failed call.
    #[arg(long)]
    replace: bool,

    /// Return when the engine is ready, and leave it running.
    #[arg(long)]
    background: bool,

    #[arg(long, hide = true)]
    notify_stdin: bool,

    /// How long requests in flight may take to finish [default: 10s after SIGTERM, 30m after --replace]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    drain_timeout: Option<Duration>,

    /// How many threads carry traffic [default: one per core, at most 8]
    #[arg(long, value_name = "COUNT")]
    workers: Option<NonZeroUsize>,

    /// The most bytes of bodies held in memory, for all sandboxes together.
    #[arg(long, value_name = "BYTES")]
    max_buffered_bytes: Option<NonZeroUsize>,

    #[command(flatten)]
    proxy: ProxyArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    privileges::require_capabilities()?;
    if args.background && !args.notify_stdin {
        return serve_background::start_engine();
    }
    // Capabilities belong to a thread, so this comes before the first one is started.
    privileges::restrict_engine_process()?;
    let options = Options {
        state_dir: args.state.state_dir,
        pin_dir: args.pin_dir,
        cdi_dir: args.cdi_dir,
        audit_log: args.audit_log,
        metrics_listen: args.metrics_listen,
        drain_timeout: args.drain_timeout,
        replace: args.replace,
        workers: args.workers.map(NonZeroUsize::get),
        max_buffered_bytes: args.max_buffered_bytes.map(NonZeroUsize::get),
        http_proxy: args.proxy.load()?,
    };
    let on_ready = || {
        if args.notify_stdin {
            serve_background::notify_ready();
        }
    };
    if let Some(replaced) = block_on(control::serve(options, on_ready))? {
        block_on(replaced.finish().map(Ok))?;
    }
    Ok(ExitCode::SUCCESS)
}
