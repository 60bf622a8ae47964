//! The async runtime of a subcommand.

use anyhow::{Context, Result};

/// Runs `future` on a new single-threaded runtime, and returns its result.
pub fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    let result = runtime.block_on(future);
    // Dropping the runtime would wait for blocking tasks whose results are no longer needed.
    runtime.shutdown_background();
    result
}
