//! The supervisor's end of the channels to its proxy processes: the current one, which accepts
//! connections, and those of replaced engines, which finish theirs.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use interceptor_proxy::ipc::{Caller, Command};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use crate::process::ProxyChild;

/// A proxy that takes longer to reply may still be applying an old policy, so it is killed.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// One proxy process.
pub(super) struct Proxy {
    /// Identifies its counters. Unlike a process id, it is unique across PID namespaces.
    pub id: u32,
    pub child: ProxyChild,
    pub caller: Caller<Command>,
    /// Cancelled to close the channel, which ends the process.
    pub closing: CancellationToken,
    /// When it was told to drain, and the timeout. Unset in the current proxy.
    pub drain: OnceLock<(Instant, Duration)>,
    /// Whether it has been told to switch to another supervisor.
    pub is_handed_over: AtomicBool,
}

impl Proxy {
    /// Returns a proxy with a new id.
    pub fn new(child: ProxyChild, caller: Caller<Command>, closing: CancellationToken) -> Self {
        Self {
            id: RandomState::new().hash_one(()) as u32,
            child,
            caller,
            closing,
            drain: OnceLock::new(),
            is_handed_over: AtomicBool::new(false),
        }
    }

    /// Queues `command`. The future returns the reply, and kills the process if that is late.
    pub fn call<R: DeserializeOwned>(
        self: Arc<Self>,
        command: &Command,
    ) -> impl Future<Output = Result<(u32, R)>> + use<R> {
        let reply = self.caller.call(command, Vec::new());
        async move {
            let Ok(reply) = tokio::time::timeout(REPLY_TIMEOUT, reply).await else {
                tracing::error!("the proxy process did not reply within {REPLY_TIMEOUT:?}");
                self.child.kill();
                bail!("the proxy process timed out");
            };
            Ok((self.id, reply?.0))
        }
    }
}

/// Sends commands to the proxies. While there is no current one, its commands are discarded: its
/// successor gets the whole state.
#[derive(Default)]
pub(super) struct ProxyLink {
    proxies: Mutex<Vec<Arc<Proxy>>>,
    /// Set while the engine that this one replaces still accepts the sandboxes' connections.
    pub withholds_listeners: AtomicBool,
}

impl ProxyLink {
    pub fn get_current(&self) -> Option<Arc<Proxy>> {
        let proxies = self.proxies.lock();
        proxies.iter().find(|it| it.drain.get().is_none()).cloned()
    }

    pub fn list_proxies(&self) -> Vec<Arc<Proxy>> {
        self.proxies.lock().clone()
    }

    pub fn insert(&self, proxy: Arc<Proxy>) {
        self.proxies.lock().push(proxy);
    }

    pub fn remove(&self, proxy: &Arc<Proxy>) {
        self.proxies.lock().retain(|it| !Arc::ptr_eq(it, proxy));
    }

    /// Queues `command` for each proxy, so that a change also reaches the draining ones. A command
    /// that has `descriptors` or logs an event is only for the current proxy.
    pub fn send(&self, command: &Command, descriptors: Vec<OwnedFd>) {
        if descriptors.is_empty() && !matches!(command, Command::RecordDenial { .. }) {
            for proxy in self.list_proxies() {
                proxy.caller.send(command, Vec::new());
            }
        } else if let Some(proxy) = self.get_current() {
            proxy.caller.send(command, descriptors);
        }
    }

    /// Queues the `Listen` command with its `sockets` for the current proxy, unless it is withheld.
    pub fn send_listeners(&self, command: &Command, sockets: Vec<Arc<OwnedFd>>) {
        if !self.withholds_listeners.load(Ordering::SeqCst)
            && let Some(proxy) = self.get_current()
        {
            proxy.caller.send_shared(command, sockets);
        }
    }

    /// Queues `command` for the current proxy only. The future returns its id and its reply.
    pub fn call_current<R: DeserializeOwned>(
        &self,
        command: &Command,
    ) -> impl Future<Output = Result<(u32, R)>> + use<R> {
        let reply = self.get_current().map(|proxy| proxy.call(command));
        async move { reply.context("no proxy process is running")?.await }
    }

    /// Queues `command` for each proxy. The future returns the id and the reply of each that lives.
    pub fn call_all<R: DeserializeOwned>(
        &self,
        command: &Command,
    ) -> impl Future<Output = Vec<(u32, R)>> + use<R> {
        let proxies = self.list_proxies().into_iter();
        let replies = join_all(proxies.map(|proxy| proxy.call(command)));
        async move { replies.await.into_iter().flatten().collect() }
    }
}
