//! Passes the proxy processes from one supervisor to its replacement.
//!
//! Invariant: at most one supervisor writes records and stores events. The old one is suspended
//! before it exports anything, and the new one until it takes over.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use interceptor_proxy::audit::EngineCounters;
use interceptor_proxy::ipc::{self, Command};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::runtime::Handle;
use tokio::sync::OwnedRwLockWriteGuard;
use tokio::time::{sleep, timeout};

use super::counters::merge_ended_proxies;
use super::proxy_link::Proxy;
use super::runner::Supervisor;
use super::sandbox::Sandbox;
use crate::process::ProxyChild;

/// How long the proxies get to close their channels to the old supervisor.
const SWITCH_TIMEOUT: Duration = Duration::from_secs(10);
/// Requests that already carry the old supervisor's minted tokens get this long to arrive upstream.
const REVOCATION_DELAY: Duration = Duration::from_secs(10);

/// What a replacement needs to adopt a proxy, besides its four descriptors.
#[derive(Serialize, Deserialize)]
pub struct ProxyHandover {
    id: u32,
    pid: u32,
    /// `None` if it is the current proxy.
    remaining_drain_time: Option<Duration>,
}

/// The last totals of each proxy. They are plain JSON, because their form changes with each new
/// refusal reason, which must not prevent a replacement.
#[derive(Default, Serialize, Deserialize)]
pub struct TotalsHandover(BTreeMap<u32, serde_json::Value>);

/// A supervisor that changes no stored state. Dropping it resumes the supervisor.
pub struct Suspension {
    supervisor: Arc<Supervisor>,
    guards: [OwnedRwLockWriteGuard<()>; 2],
    /// Each exported proxy, and its end of the channel to the replacement.
    channels: Vec<(Arc<Proxy>, UnixStream)>,
}

/// A supervisor whose proxies belong to its replacement.
pub struct ReplacedSupervisor {
    supervisor: Arc<Supervisor>,
    sandboxes: Vec<Arc<Sandbox>>,
}

/// The right to write records, which a replacement gets at [`Supervisor::take_over`].
pub struct PendingTakeover(std::mem::ManuallyDrop<OwnedRwLockWriteGuard<()>>);

impl Supervisor {
    /// Returns the runtime of the supervisor's own thread.
    pub fn runtime(&self) -> &Handle {
        &self.context.runtime
    }

    /// Waits for the events that are being stored, and defers later ones. Traffic continues, and
    /// so do refreshes and revocations.
    pub async fn suspend(self: &Arc<Self>) -> Result<Suspension> {
        ensure!(
            !self.context.credentials.has_unsaved_rotation(),
            "it holds a rotated OAuth refresh token that it could not write to `refresh_token_file`"
        );
        // In this order, because storing an event writes a record.
        let request_guard = self.request_gate.clone().write_owned().await;
        let write_guard = self.context.write_gate.clone().write_owned().await;
        let sandboxes = self.list_sandboxes();
        self.fetch_status(&sandboxes).await;
        for sandbox in sandboxes {
            sandbox.save_deferred_changes().await;
        }
        Ok(Suspension {
            supervisor: self.clone(),
            guards: [request_guard, write_guard],
            channels: Vec::new(),
        })
    }

    /// Keeps this supervisor from writing records and its proxy from accepting, until
    /// [`Self::take_over`]. Call it before a sandbox is restored.
    pub async fn prepare_takeover(&self, totals: TotalsHandover) -> PendingTakeover {
        let parse = |(id, json)| Some((id, serde_json::from_value(json).ok()?));
        (self.totals.lock()).extend(totals.0.into_iter().filter_map(parse));
        (self.context.proxy.withholds_listeners).store(true, Ordering::SeqCst);
        let guard = self.context.write_gate.clone().write_owned().await;
        PendingTakeover(std::mem::ManuallyDrop::new(guard))
    }

    /// Fails unless the current proxy is running and has applied all earlier changes.
    pub async fn check_proxy(&self) -> Result<()> {
        let reply = self.context.proxy.call_current::<()>(&Command::Synchronize);
        reply.await.map(drop).context("the proxy process failed")
    }

    /// Adopts the replaced engine's `proxies`, which get `drain_timeout` to finish their
    /// connections, and has the current proxy accept new ones.
    pub async fn take_over(
        self: &Arc<Self>,
        takeover: PendingTakeover,
        proxies: Vec<(ProxyHandover, [OwnedFd; 4])>,
        drain_timeout: Duration,
    ) {
        drop(std::mem::ManuallyDrop::into_inner(takeover.0));
        let (mut adopted, mut accepting) = (Vec::new(), None);
        for (handover, descriptors) in proxies {
            let remaining_time = handover.remaining_drain_time.unwrap_or(drain_timeout);
            match self.adopt_proxy(&handover, descriptors, remaining_time.min(drain_timeout)) {
                Ok(proxy) if handover.remaining_drain_time.is_some() => adopted.push(proxy),
                Ok(proxy) => adopted.push(accepting.insert(proxy).clone()),
                Err(error) => tracing::error!("cannot adopt a proxy process: {error:#}"),
            }
        }
        // The adopted proxies have missed whatever changed while the sandboxes were restored.
        let sandboxes = self.list_sandboxes();
        let link = &self.context.proxy;
        for sandbox in &sandboxes {
            sandbox.activate();
            if !sandbox.is_listening() {
                sandbox.stop_listening();
            }
        }
        let keys = sandboxes.iter().map(|sandbox| sandbox.key).collect();
        link.send(&Command::Retain { keys }, Vec::new());
        // The log's path may have changed, and the old supervisor may have missed a rotation.
        self.reopen_audit_log();
        self.synchronize().await;
        // From here until `send_capture`, new connections wait in the kernel.
        if let Some(proxy) = accepting
            && let Ok((_, names)) = proxy.call::<Box<RawValue>>(&Command::StopAccepting).await
        {
            _ = link.call_current::<()>(&Command::ImportNames(names)).await;
        }
        link.withholds_listeners.store(false, Ordering::SeqCst);
        sandboxes.iter().for_each(|sandbox| sandbox.send_capture());
        for proxy in adopted {
            self.runtime().spawn(self.clone().drain_adopted(proxy));
        }
        self.synchronize().await;
    }

    fn adopt_proxy(
        self: &Arc<Self>,
        handover: &ProxyHandover,
        [lifeline, pidfd, stderr, channel]: [OwnedFd; 4],
        drain_timeout: Duration,
    ) -> Result<Arc<Proxy>> {
        let _runtime_guard = self.runtime().enter();
        let child = ProxyChild::adopt(handover.pid, [lifeline, pidfd, stderr])?;
        let (caller, receiver) = ipc::open_channel(channel.into())?;
        let proxy = Arc::new(Proxy {
            id: handover.id,
            drain: (Instant::now(), drain_timeout).into(),
            ..Proxy::new(child, caller, self.stopping.child_token())
        });
        self.context.proxy.insert(proxy.clone());
        let (supervisor, served_proxy) = (self.clone(), proxy.clone());
        self.proxy_tasks.spawn(async move {
            if let Some(cause) = supervisor.serve_proxy(&served_proxy, receiver).await {
                tracing::warn!("a draining proxy process ended with {cause}");
            }
        });
        Ok(proxy)
    }

    async fn drain_adopted(self: Arc<Self>, proxy: Arc<Proxy>) {
        let timeout = get_remaining_drain_time(&proxy).unwrap_or_default();
        Self::wait_for_reply(&proxy, &Command::Drain { timeout }, timeout).await;
        // During a handover, the next supervisor must get its final counters instead.
        let _request_guard = self.request_gate.read().await;
        self.fetch_status(&self.list_sandboxes()).await;
        self.context.proxy.remove(&proxy);
        proxy.closing.cancel();
    }
}

impl Suspension {
    /// Returns the ids of the running proxies, whose counters can still grow.
    pub fn list_proxy_ids(&self) -> Vec<u32> {
        let proxies = self.supervisor.context.proxy.list_proxies();
        proxies.iter().map(|proxy| proxy.id).collect()
    }

    /// Returns the argument of [`Supervisor::prepare_takeover`].
    pub fn export_totals(&self) -> TotalsHandover {
        let totals = self.supervisor.totals.lock().clone();
        let totals = merge_ended_proxies(totals, &self.list_proxy_ids(), EngineCounters::add);
        let convert = |(id, totals)| Some((id, serde_json::to_value(totals).ok()?));
        TotalsHandover(totals.into_iter().filter_map(convert).collect())
    }

    /// Returns the proxies for [`Supervisor::take_over`]. They use their new channels only after
    /// [`Self::commit`].
    pub fn export_proxies(&mut self) -> Result<Vec<(ProxyHandover, [OwnedFd; 4])>> {
        let mut exported = Vec::new();
        for proxy in self.supervisor.context.proxy.list_proxies() {
            let (channel, proxy_channel) = UnixStream::pair()?;
            channel.set_nonblocking(true)?;
            proxy_channel.set_nonblocking(true)?;
            let [lifeline, pidfd, stderr] = proxy.child.export()?;
            let handover = ProxyHandover {
                id: proxy.id,
                pid: proxy.child.pid(),
                remaining_drain_time: get_remaining_drain_time(&proxy),
            };
            exported.push((handover, [lifeline, pidfd, stderr, channel.into()]));
            self.channels.push((proxy, proxy_channel));
        }
        Ok(exported)
    }

    /// Switches the exported proxies to the replacement. This supervisor stays suspended.
    pub fn commit(self) -> ReplacedSupervisor {
        std::mem::forget(self.guards);
        for (proxy, channel) in self.channels {
            proxy.is_handed_over.store(true, Ordering::SeqCst);
            (proxy.caller).send(&Command::SwitchChannel, vec![channel.into()]);
        }
        ReplacedSupervisor {
            sandboxes: self.supervisor.list_sandboxes(),
            supervisor: self.supervisor,
        }
    }
}

impl ReplacedSupervisor {
    /// Returns when the process may exit. Drop the registry first.
    pub async fn finish(self) {
        let Self {
            supervisor,
            sandboxes,
        } = self;
        let context = &supervisor.context;
        let wait_for_switches = async {
            while !context.proxy.list_proxies().is_empty() {
                sleep(Duration::from_millis(1)).await;
            }
        };
        if timeout(SWITCH_TIMEOUT, wait_for_switches).await.is_err() {
            (context.proxy.list_proxies().iter()).for_each(|proxy| proxy.child.kill());
            return context.credentials.wait_for_refreshes().await;
        }
        sandboxes.iter().for_each(|it| it.stop_listening());
        if context.credentials.has_revocable_tokens() {
            sleep(REVOCATION_DELAY).await;
        }
        // This ends the background fetches, so that no rotation begins after the wait.
        drop(sandboxes);
        context.credentials.wait_for_refreshes().await;
    }
}

fn get_remaining_drain_time(proxy: &Proxy) -> Option<Duration> {
    let (started, timeout) = proxy.drain.get()?;
    Some(timeout.saturating_sub(started.elapsed()))
}
