//! `run`'s side of a sandbox: spawns `sandbox-init` in new namespaces and exchanges messages with it.

use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::{Context, Result, anyhow, bail};
use nix::sched::{CloneFlags, unshare};
use rustix::io::{FdFlags, fcntl_setfd};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};

use super::mount_plan::{KIT_DIRECTORY, MountPlan};
use super::network::{self, PublishedPort};
use super::protocol::{self, InitEvent, SetupRequest};
use super::user::User;
use crate::capture::cgroup::hierarchy::Cgroup;
use interceptor_proxy::base::host::Endpoint;

/// The error of a run in which the command may have changed a protected file.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FileViolation(String);

/// A handle to a sandbox's namespaces. Dropping it kills every process in them, and removes the
/// cgroup.
pub struct NamespaceSandbox {
    init: Child,
    cgroup: Cgroup,
    commands: UnixStream,
    events: Lines<BufReader<tokio::net::UnixStream>>,
}

impl NamespaceSandbox {
    /// Creates the namespaces and an empty cgroup. `sandbox-init` builds `mount_plan` in the
    /// background; call [`ready`](Self::ready) to wait for it.
    pub fn create(id: &str, mount_plan: &MountPlan, user: &User) -> Result<Self> {
        let entries = mount_plan.build_entries()?;
        // One socket pair per direction, because only the event socket is non-blocking.
        let (commands, child_commands) = UnixStream::pair()?;
        let (events, child_events) = UnixStream::pair()?;
        events.set_nonblocking(true)?;
        let confinement = Self {
            events: BufReader::new(tokio::net::UnixStream::from_std(events)?).lines(),
            init: spawn_init([child_commands, child_events])
                .context("cannot create the sandbox's namespaces")?,
            commands,
            cgroup: Cgroup::create_child(&format!("interceptor-{id}"))?,
        };
        confinement.send(&SetupRequest {
            cgroup: confinement.cgroup.path().to_owned(),
            user: user.clone(),
            entries,
            guarded_paths: mount_plan.list_guarded_paths(),
        })?;
        Ok(confinement)
    }

    /// Waits until `sandbox-init` has built the root file system.
    pub async fn wait_until_ready(&mut self) -> Result<()> {
        self.receive_event().await.map(drop)
    }

    /// Returns the cgroup in which the command runs.
    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    /// Returns the path of the sandbox's network namespace.
    pub fn network_namespace(&self) -> PathBuf {
        format!("/proc/{}/ns/net", self.init.id()).into()
    }

    /// Returns the host path of the kit directory, which is writable between `ready` and the start
    /// of the command. It is on a tmpfs that is freed with the sandbox.
    pub fn kit_directory(&self) -> PathBuf {
        format!("/proc/{}/root{KIT_DIRECTORY}", self.init.id()).into()
    }

    /// Forwards `published_ports` from the host's 127.0.0.1 into the sandbox. Returns listeners in
    /// the sandbox for the loopback `host_endpoints`.
    pub fn forward_ports(
        &self,
        published_ports: &[PublishedPort],
        host_endpoints: &[Endpoint],
    ) -> Result<Vec<std::net::TcpListener>> {
        network::forward_ports(published_ports, host_endpoints, &self.network_namespace())
    }

    /// Freezes the cgroup, calls `suspend`, and thaws the cgroup. Without the freeze, a process
    /// that ignores the stop signal could take the terminal back and read the user's shell input.
    pub(super) fn run_while_frozen(&self, suspend: impl FnOnce()) -> Result<()> {
        let freeze_path = self.cgroup.path().join("cgroup.freeze");
        std::fs::write(&freeze_path, "1").context("cannot freeze the sandbox")?;
        suspend();
        std::fs::write(&freeze_path, "0").context("cannot thaw the sandbox")
    }

    /// Sends `message` to `sandbox-init`.
    pub(super) fn send(&self, message: &impl serde::Serialize) -> Result<()> {
        protocol::write_message(&self.commands, message)
            .context("cannot send a message to sandbox-init")
    }

    /// Returns the next event from `sandbox-init`. A `Failed` event becomes an error.
    pub(super) async fn receive_event(&mut self) -> Result<InitEvent> {
        let line = self.events.next_line().await?;
        match serde_json::from_str(&line.context("the sandbox's first process was killed")?)? {
            InitEvent::Failed(message) => bail!(message),
            InitEvent::FileViolation(message) => bail!(FileViolation(message)),
            event => Ok(event),
        }
    }
}

impl Drop for NamespaceSandbox {
    fn drop(&mut self) {
        self.commands.shutdown(Shutdown::Both).ok();
        self.init.wait().ok();
        // `sandbox-init` removes the cgroup, unless it was killed.
        if self.cgroup.exists()
            && let Err(error) = self.cgroup.destroy()
        {
            tracing::warn!("{error:#}");
        }
    }
}

fn spawn_init(channels: [UnixStream; 2]) -> Result<Child> {
    let mut init = Command::new("/proc/self/exe");
    // A separate process group lets it survive and clean up when `run`'s group is killed.
    init.arg0("interceptor")
        .arg("sandbox-init")
        .env_clear()
        .process_group(0);
    for channel in &channels {
        fcntl_setfd(channel, FdFlags::empty())?;
        init.arg(channel.as_raw_fd().to_string());
    }
    // `unshare` permanently changes the calling thread, so it runs on a temporary one.
    let spawn_thread = std::thread::Builder::new().spawn(move || {
        unshare(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNET)?;
        init.spawn()
    })?;
    Ok(spawn_thread
        .join()
        .map_err(|_| anyhow!("the thread that spawns sandbox-init panicked"))??)
}
