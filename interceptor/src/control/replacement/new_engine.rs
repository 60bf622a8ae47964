//! The new engine's side of a replacement.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use interceptor_proxy::ipc::{self, Caller};
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::REPLACEMENT_SOCKET;
use super::messages::{Call, Item, get_version};
use crate::registry::handover::InheritedSandboxes;
use crate::registry::state_directory::{SOCKET, StateDirectory};
use crate::supervisor::{ProxyHandover, TotalsHandover};

/// Exceeds the old engine's own timeouts for a call.
const REPLY_TIMEOUT: Duration = Duration::from_secs(80);
/// How long to wait for an engine that is starting or stopping.
const LOCK_TIMEOUT: Duration = Duration::from_secs(80);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The connection to the engine that is being replaced. If it is dropped before
/// [`Self::commit`], that engine resumes.
pub struct OldEngine {
    caller: Caller<Call>,
    items: mpsc::UnboundedReceiver<(Item, Vec<OwnedFd>)>,
    _task: AbortOnDropHandle<anyhow::Error>,
}

/// Everything that the old engine passes on, besides its records.
pub struct Inheritance {
    pub pin_lock: File,
    pub control_listener: UnixListener,
    pub replacement_listener: UnixListener,
    pub metrics_listener: Option<std::net::TcpListener>,
    pub control_connections: Vec<UnixStream>,
    pub sandboxes: InheritedSandboxes,
    pub proxies: Vec<(ProxyHandover, [OwnedFd; 4])>,
    pub totals: TotalsHandover,
}

impl OldEngine {
    /// Returns the locked `state_dir`, and the engine that shares the lock, if one is running. An
    /// engine that can't hand over is stopped, unless `before_stop` fails.
    pub async fn find(
        state_dir: &Path,
        before_stop: impl Fn() -> Result<()>,
    ) -> Result<(StateDirectory, Option<Self>)> {
        let (mut stopping_engine, mut has_signalled) = (None, false);
        let started = Instant::now();
        loop {
            if let Some(state_directory) = StateDirectory::try_lock(state_dir)? {
                return Ok((state_directory, None));
            }
            ensure!(
                started.elapsed() < LOCK_TIMEOUT,
                "the engine that uses {} neither answered nor exited within {LOCK_TIMEOUT:?}",
                state_dir.display()
            );
            sleep(LOCK_POLL_INTERVAL).await;
            if has_signalled || stopping_engine.is_some() {
                continue;
            }
            // An engine binds its replacement socket before its control socket, and removes it after.
            let had_control_socket = connect(&state_dir.join(SOCKET)).await.is_some();
            if let Some((stream, _)) = connect(&state_dir.join(REPLACEMENT_SOCKET)).await {
                let engine = Self::open(stream)?;
                // It may have been stopped meanwhile.
                let Ok((version, locks)) = engine.call::<String>(Call::Hello).await else {
                    continue;
                };
                if version == get_version() {
                    let [state_lock, _] = take_descriptors(locks)?;
                    let state_directory = StateDirectory::inherit(state_dir, state_lock.into())?;
                    return Ok((state_directory, Some(engine)));
                }
                before_stop()?;
                warn_of_restart(&format!(
                    "has {version}, and this one has {}",
                    get_version()
                ));
                engine.caller.send(&Call::Stop, Vec::new());
                stopping_engine = Some(engine);
            } else if had_control_socket
                && let Some((_, pid)) = connect(&state_dir.join(SOCKET)).await
            {
                let pid = pid.context("the running engine is in another PID namespace; stop it")?;
                before_stop()?;
                warn_of_restart("is too old to hand over its connections");
                kill_process(pid, Signal::TERM).context("cannot stop the running engine")?;
                has_signalled = true;
            }
        }
    }

    /// Has the old engine stop changing its state, and returns what it passes on.
    pub async fn suspend(&mut self) -> Result<Inheritance> {
        let (_, locks) = self.call::<String>(Call::Hello).await?;
        let [_, pin_lock] = take_descriptors(locks)?;
        let (totals, _) = self.call(Call::Suspend).await?;
        let (mut unix_listeners, mut metrics_listener) = (Vec::new(), None);
        let (mut control_connections, mut proxies) = (Vec::new(), Vec::new());
        let mut sandboxes = HashMap::new();
        while let Ok((item, descriptors)) = self.items.try_recv() {
            match item {
                Item::UnixListeners => unix_listeners = descriptors,
                Item::MetricsListener => {
                    let [listener] = take_descriptors(descriptors)?;
                    metrics_listener = Some(listener.into());
                }
                Item::ControlConnection => {
                    control_connections
                        .extend(take_descriptors::<1>(descriptors)?.map(UnixStream::from));
                }
                Item::Sandbox(sandbox) => {
                    sandboxes.insert(sandbox.id.clone(), (sandbox, descriptors));
                }
                Item::Proxy(proxy) => proxies.push((proxy, take_descriptors(descriptors)?)),
            }
        }
        let [control_listener, replacement_listener] = take_descriptors(unix_listeners)?;
        Ok(Inheritance {
            pin_lock: pin_lock.into(),
            control_listener: control_listener.into(),
            replacement_listener: replacement_listener.into(),
            metrics_listener,
            control_connections,
            sandboxes,
            proxies,
            totals,
        })
    }

    /// Ends the old engine's right to resume. It exits when `self` is dropped.
    pub async fn commit(&self) -> Result<()> {
        self.call::<()>(Call::Commit).await.map(drop)
    }

    fn open(stream: tokio::net::UnixStream) -> Result<Self> {
        let (caller, receiver) = ipc::open_channel(stream.into_std()?)?;
        let (item_sender, items) = mpsc::unbounded_channel();
        let collect_item = move |item, descriptors, _| _ = item_sender.send((item, descriptors));
        Ok(Self {
            caller,
            items,
            _task: AbortOnDropHandle::new(tokio::spawn(receiver.run(collect_item))),
        })
    }

    async fn call<R: DeserializeOwned>(&self, call: Call) -> Result<(R, Vec<OwnedFd>)> {
        let Ok(reply) = timeout(REPLY_TIMEOUT, self.caller.call(&call, Vec::new())).await else {
            bail!("the running engine did not reply within {REPLY_TIMEOUT:?}");
        };
        reply.context("the running engine cannot hand over")
    }
}

/// Returns a connection to `socket` and the id of the process that bound it, if root listens there.
async fn connect(socket: &Path) -> Option<(tokio::net::UnixStream, Option<Pid>)> {
    let stream = tokio::net::UnixStream::connect(socket).await.ok()?;
    let peer = stream.peer_cred().ok().filter(|peer| peer.uid() == 0)?;
    Some((stream, peer.pid().and_then(Pid::from_raw)))
}

fn take_descriptors<const N: usize>(descriptors: Vec<OwnedFd>) -> Result<[OwnedFd; N]> {
    let descriptors = descriptors.try_into().ok();
    descriptors.context("the process has no free file descriptor; raise its RLIMIT_NOFILE")
}

fn warn_of_restart(cause: &str) {
    tracing::warn!(
        "the running engine {cause}, so it is stopped first: its connections end, and sandboxes \
         are blocked until this engine is ready"
    );
}
