//! The `interceptor` command.

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;

use clap::Parser;
use interceptor::cli::{Cli, Command};
use interceptor::logging;
use interceptor_proxy::base::heap::MeteredAllocator;
use mimalloc::MiMalloc;

#[cfg(panic = "abort")]
compile_error!("sandboxes share the engine, so a panic must end one task and not the process");

#[global_allocator]
static ALLOCATOR: MeteredAllocator<MiMalloc> = MeteredAllocator(MiMalloc);

fn main() -> ExitCode {
    // The allocator asks for huge pages, and zeroing them would slow every start. An error only
    // costs that time.
    _ = rustix::thread::disable_transparent_huge_pages(true);
    let cli = Cli::parse();
    match cli.command {
        Command::Proxy { .. } => logging::init_for_proxy(cli.log_level),
        _ => logging::init(cli.log_level),
    }
    let outcome = std::panic::catch_unwind(AssertUnwindSafe(|| run_command(cli.command)));
    logging::flush();
    match outcome {
        Ok(Ok(status)) => status,
        Ok(Err(error)) => {
            eprintln!("interceptor: {error:#}");
            ExitCode::FAILURE
        }
        Err(panic) => std::panic::resume_unwind(panic),
    }
}

/// Only the engine gets a writer thread: `sandbox-init` must fork while the process has one thread.
fn run_command(command: Command) -> anyhow::Result<ExitCode> {
    if matches!(command, Command::Serve(_) | Command::Run(_)) {
        logging::start_writer()?;
    }
    command.run()
}
