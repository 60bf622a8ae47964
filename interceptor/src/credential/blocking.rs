//! Runs file I/O off the runtime's threads.

use anyhow::Context;
use tokio::sync::oneshot;

/// Returns the result of `operation`, which runs on a new thread.
///
/// The runtime's blocking pool is bounded and serves DNS lookups too, so calls that hang on one
/// file system would delay every sandbox. Each credential has one operation at a time.
pub async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let (sender, receiver) = oneshot::channel();
    std::thread::Builder::new()
        .name("secret-file".into())
        .spawn(move || drop(sender.send(operation())))
        .context("can't start a thread for file I/O")?;
    receiver.await.context("the file I/O thread panicked")?
}
