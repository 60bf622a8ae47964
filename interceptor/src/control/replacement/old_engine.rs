//! The running engine's side of a replacement.

use std::os::fd::{AsFd, OwnedFd};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use interceptor_proxy::ipc::{self, Caller, Responder};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::messages::{Call, Item, get_version};
use crate::control::listeners::{ControlServer, backoff_on_error};
use crate::registry::Registry;
use crate::supervisor::{ReplacedSupervisor, Supervisor, Suspension};

/// How long the new engine may take between two calls.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the control calls and logins in progress get to finish.
const SUSPEND_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the new engine gets to read the last reply, and to notify the service manager.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The parts of an engine that a replacement takes over.
pub struct RunningEngine<'e> {
    pub supervisor: &'e Arc<Supervisor>,
    pub registry: &'e Registry,
    pub server: &'e ControlServer,
    pub replacement_listener: &'e UnixListener,
}

/// How an engine's service ends.
pub enum Outcome {
    Stop,
    /// No task of the calling thread's runtime may run again.
    Replaced(ReplacedSupervisor),
}

/// The connection to a new engine. The supervisor's thread does its I/O.
struct NewEngine {
    caller: Caller<Item>,
    calls: mpsc::UnboundedReceiver<(Call, Responder)>,
    _task: AbortOnDropHandle<anyhow::Error>,
}

impl RunningEngine<'_> {
    /// Returns when a new engine has taken over, or has asked this one to stop.
    pub async fn wait_for_replacement(&self) -> Outcome {
        loop {
            let accepted = backoff_on_error(self.replacement_listener.accept().await).await;
            let Some((stream, _)) = accepted else {
                continue;
            };
            if stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) {
                match self.serve_new_engine(stream).await {
                    Ok(outcome) => return outcome,
                    Err(error) => {
                        tracing::warn!("a replacement failed, so this engine continues: {error:#}")
                    }
                }
            }
        }
    }

    async fn serve_new_engine(&self, stream: UnixStream) -> Result<Outcome> {
        let mut new_engine = NewEngine::open(stream, self.supervisor)?;
        loop {
            match new_engine.receive_call().await? {
                (Call::Hello, responder) => {
                    let locks = self.registry.clone_locks();
                    responder.respond_with_descriptors(locks.map(|locks| (get_version(), locks)));
                }
                (Call::Stop, _) => return Ok(Outcome::Stop),
                (Call::Suspend, responder) => {
                    let mut responder = Some(responder);
                    let result = self.hand_over(&mut new_engine, &mut responder).await;
                    if let (Err(error), Some(responder)) = (&result, responder) {
                        responder.respond(Err::<(), _>(anyhow::anyhow!("{error:#}")));
                        new_engine.wait_until_closed().await;
                    }
                    return result.map(Outcome::Replaced);
                }
                (Call::Commit, _) => bail!("the new engine sent Commit before Suspend"),
            }
        }
    }

    /// Takes `responder` once everything has been sent.
    async fn hand_over(
        &self,
        new_engine: &mut NewEngine,
        responder: &mut Option<Responder>,
    ) -> Result<ReplacedSupervisor> {
        let pause = async {
            let pause = self.server.pause().await;
            self.registry.wait_for_cleanup().await;
            pause
        };
        let _pause = (timeout(SUSPEND_TIMEOUT, pause).await)
            .with_context(|| format!("a control call took more than {SUSPEND_TIMEOUT:?}"))?;
        let transfer = async {
            let suspension = timeout(SUSPEND_TIMEOUT, self.supervisor.suspend()).await;
            let mut suspension = suspension.context("saving the sandboxes' state timed out")??;
            self.send_items(&new_engine.caller, &mut suspension)?;
            if let Some(responder) = responder.take() {
                responder.respond(Ok(suspension.export_totals()));
            }
            let (Call::Commit, responder) = new_engine.receive_call().await? else {
                bail!("the new engine did not send Commit after Suspend");
            };
            let replaced = suspension.commit();
            responder.respond(Ok(()));
            new_engine.wait_until_closed().await;
            Ok(replaced)
        };
        // Each task that changes the registry runs on this thread, so blocking it suspends them all.
        thread::scope(|scope| {
            let run_transfer = || self.supervisor.runtime().block_on(transfer);
            let thread = thread::Builder::new().spawn_scoped(scope, run_transfer)?;
            thread.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    fn send_items(&self, caller: &Caller<Item>, suspension: &mut Suspension) -> Result<()> {
        let (control, metrics) = self.server.clone_listeners()?;
        let replacement = self.replacement_listener.as_fd().try_clone_to_owned()?;
        caller.send(&Item::UnixListeners, vec![control, replacement]);
        if let Some(metrics) = metrics {
            caller.send(&Item::MetricsListener, vec![metrics]);
        }
        for connection in self.server.clone_connections()? {
            caller.send(&Item::ControlConnection, vec![connection]);
        }
        for (sandbox, sockets) in self.registry.export(&suspension.list_proxy_ids()) {
            caller.send_shared(&Item::Sandbox(sandbox), sockets);
        }
        for (proxy, descriptors) in suspension.export_proxies()? {
            caller.send(&Item::Proxy(proxy), descriptors.into());
        }
        Ok(())
    }
}

impl NewEngine {
    fn open(stream: UnixStream, supervisor: &Supervisor) -> Result<Self> {
        let stream = stream.into_std()?;
        let _runtime_guard = supervisor.runtime().enter();
        let (caller, receiver) = ipc::open_channel(stream)?;
        let (call_sender, calls) = mpsc::unbounded_channel();
        let forward_call = move |call, _: Vec<OwnedFd>, responder| {
            call_sender.send((call, responder)).ok();
        };
        Ok(Self {
            caller,
            calls,
            _task: AbortOnDropHandle::new(tokio::spawn(receiver.run(forward_call))),
        })
    }

    async fn receive_call(&mut self) -> Result<(Call, Responder)> {
        let call = timeout(CALL_TIMEOUT, self.calls.recv()).await.ok();
        let call =
            call.with_context(|| format!("the new engine was silent for {CALL_TIMEOUT:?}"))?;
        call.context("the new engine has exited")
    }

    async fn wait_until_closed(&mut self) {
        _ = timeout(CLOSE_TIMEOUT, self.calls.recv()).await;
    }
}
