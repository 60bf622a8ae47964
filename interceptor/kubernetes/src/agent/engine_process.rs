//! The engine, as a child process of the agent.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use interceptor::registry::state_directory::SOCKET;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::time::sleep;

use crate::names::STATE_DIRECTORY;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How many consecutive polls may find no engine, before a replaced agent restarts.
const MAX_FAILED_POLLS: u32 = 30;

pub struct EngineProcess {
    options: Vec<String>,
    child: Option<Child>,
}

impl EngineProcess {
    /// Prepares to run `interceptor serve` with `options`.
    pub fn new(options: Vec<String>) -> Result<Self> {
        // A replaced engine's proxy outlives it, and this process must wait for that proxy.
        nix::sys::prctl::set_child_subreaper(true)?;
        Ok(Self {
            options,
            child: None,
        })
    }

    /// Starts the engine, which takes over from a running one, and waits until it is ready.
    pub async fn start(&mut self) -> Result<()> {
        let (mut ready_reader, ready_writer) = UnixStream::pair()?;
        let child = Command::new(std::env::current_exe()?.with_file_name("interceptor"))
            .args(["serve", "--replace", "--notify-stdin"])
            .args(["--state-dir", STATE_DIRECTORY])
            // No runtime reads this directory, so no other container can request a pod's sandbox.
            .args(["--cdi-dir", &format!("{STATE_DIRECTORY}/cdi")])
            .args(&self.options)
            .stdin(OwnedFd::from(ready_writer.into_std()?))
            .spawn();
        self.child = Some(child.context("cannot start the engine")?);
        let result = ready_reader.read_u8().await;
        (result.map(drop)).map_err(|_| anyhow!("the engine exited before it was ready"))
    }

    /// Restarts the engine after each crash. Returns when it has exited with status 0, as it does
    /// once it is replaced.
    pub async fn supervise(&mut self) -> Result<()> {
        while let Some(child) = &mut self.child {
            let status = child.wait().await?;
            self.child = None;
            if !status.success() {
                tracing::warn!("the engine ended with {status}, and is restarted");
                sleep(POLL_INTERVAL).await;
                self.start().await?;
            }
        }
        Ok(())
    }

    /// Stops the engine if it runs, and waits for it and for each proxy that it started.
    pub async fn stop(mut self) -> Result<()> {
        if let Some(child) = &mut self.child
            && let Some(id) = child.id()
        {
            kill(Pid::from_raw(id.cast_signed()), Signal::SIGTERM)?;
            child.wait().await?;
        }
        while nix::sys::wait::wait() != Err(Errno::ECHILD) {}
        Ok(())
    }
}

/// Returns an error once the node has had no engine for a while: the replacement's pod is gone.
pub async fn wait_until_abandoned() -> anyhow::Error {
    let socket = Path::new(STATE_DIRECTORY).join(SOCKET);
    let mut failed_poll_count = 0;
    while failed_poll_count < MAX_FAILED_POLLS {
        sleep(POLL_INTERVAL).await;
        failed_poll_count = match UnixStream::connect(&socket).await {
            Ok(_) => 0,
            Err(_) => failed_poll_count + 1,
        };
    }
    anyhow!("no engine listens on {}", socket.display())
}
