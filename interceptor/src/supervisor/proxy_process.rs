//! Starts the proxy process, answers its requests, and replaces it when it dies.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use futures_util::FutureExt;
use interceptor_proxy::ipc::{self, Command, Receiver, Request, Responder};
use tokio::time::{sleep, timeout};

use super::audit_files::AuditFiles;
use super::proxy_link::Proxy;
use super::runner::Supervisor;

/// Bounds the rate of restarts, for a proxy that dies at once.
const MIN_RESTART_INTERVAL: Duration = Duration::from_millis(100);
/// How long a proxy gets to exit after its channel is closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

impl Supervisor {
    /// Starts a proxy process, and queues the whole state for it.
    pub(super) fn start_proxy(
        self: &Arc<Self>,
    ) -> Result<(
        Arc<Proxy>,
        Receiver,
        impl Future<Output = Result<()>> + use<>,
    )> {
        let opened = self.audit_files.as_ref().map(AuditFiles::open_for_proxy);
        let (descriptors, other_journals) = opened.transpose()?.unwrap_or_default();
        let (child, socket) = self.launcher.spawn()?;
        let (caller, receiver) = ipc::open_channel(socket)?;
        let started = caller.call::<()>(&Command::Start(self.proxy_settings.clone()), descriptors);
        let flushed = (!other_journals.is_empty()).then(|| {
            for journal in other_journals {
                caller.send(&Command::RecoverJournal, vec![journal.into()]);
            }
            caller.call::<()>(&Command::FlushLog, Vec::new())
        });
        let proxy = Arc::new(Proxy::new(child, caller, self.stopping.child_token()));
        let handshake_map = self.handshake_map.lock();
        if let Some(map) = &*handshake_map {
            proxy
                .caller
                .send(&Command::SetHandshakeMap, vec![map.try_clone()?]);
        }
        self.context.proxy.insert(proxy.clone());
        drop(handshake_map);
        self.list_sandboxes()
            .iter()
            .for_each(|sandbox| sandbox.activate());
        let supervisor = self.clone();
        let ready = async move {
            started.await.context("cannot start the proxy process")?;
            if let (Some(flushed), Some(files)) = (flushed, &supervisor.audit_files) {
                flushed.await?;
                files.remove_empty_journals();
            }
            Ok(())
        };
        Ok((proxy, receiver, ready))
    }

    /// Answers the proxy's requests, and starts another proxy whenever it ends.
    pub(super) async fn supervise_proxy(
        self: Arc<Self>,
        mut proxy: Arc<Proxy>,
        mut receiver: Receiver,
    ) {
        loop {
            let started = Instant::now();
            let Some(cause) = self.serve_proxy(&proxy, receiver).await else {
                return;
            };
            tracing::error!("the proxy process ended with {cause}; restarting it");
            sleep(MIN_RESTART_INTERVAL.saturating_sub(started.elapsed())).await;
            let _request_guard = self.request_gate.read().await;
            (proxy, receiver) = loop {
                match self.start_proxy() {
                    Ok((proxy, receiver, ready)) => {
                        tokio::spawn(kill_unless_ready(proxy.clone(), ready));
                        break (proxy, receiver);
                    }
                    Err(_) if self.stopping.is_cancelled() => return,
                    Err(error) => tracing::error!("sandboxes stay blocked: {error:#}"),
                }
                sleep(MIN_RESTART_INTERVAL).await;
            };
        }
    }

    /// Answers the requests of `proxy` until it has ended or is handed over. Returns the cause of an
    /// unexpected end.
    pub(super) async fn serve_proxy(
        &self,
        proxy: &Arc<Proxy>,
        receiver: Receiver,
    ) -> Option<String> {
        let serving = receiver.run(|request, _, responder| self.handle_request(request, responder));
        let channel_error = proxy.closing.run_until_cancelled(serving).await;
        self.context.proxy.remove(proxy);
        if proxy.is_handed_over.load(Ordering::SeqCst) {
            return None;
        }
        if channel_error.is_none() {
            _ = timeout(EXIT_TIMEOUT, proxy.child.wait()).await;
        }
        proxy.child.kill();
        let exit_status = proxy.child.wait().await;
        channel_error.map(|error| format!("{exit_status} ({error:#})"))
    }

    fn handle_request(&self, request: Request, responder: Responder) {
        match request {
            Request::RefreshCredential {
                key,
                service,
                is_required,
            } => {
                if let Some(sandbox) = self.get_sandbox(key) {
                    tokio::spawn(async move {
                        responder
                            .respond(Ok(sandbox.refresh_credential(&service, is_required).await));
                    });
                }
            }
            Request::StoreEvent {
                key,
                service,
                event,
            } => {
                if let Some(sandbox) = self.get_sandbox(key) {
                    let gate = self.request_gate.clone();
                    // After a handover this never ends, and the proxy repeats the request.
                    let mut storing = Box::pin(async move {
                        let _request_guard = gate.read().await;
                        sandbox.store_event(service, event).await;
                        responder.respond(Ok(()));
                    });
                    // The first poll applies the event, before the proxy's next message is read.
                    if tokio::task::unconstrained(&mut storing)
                        .now_or_never()
                        .is_none()
                    {
                        tokio::spawn(storing);
                    }
                }
            }
            Request::CreateContainerSockets(key) => {
                if let Some(sandbox) = self.get_sandbox(key) {
                    let sockets = sandbox.create_container_sockets();
                    responder.respond_with_descriptors(sockets.map(|sockets| ((), sockets)));
                }
            }
            Request::OpenAuditLog => {
                // Opening a FIFO blocks until it has a reader.
                if let Some(files) = self.audit_files.clone() {
                    tokio::task::spawn_blocking(move || {
                        let log = files.open_log();
                        responder.respond_with_descriptors(log.map(|log| ((), vec![log.into()])));
                    });
                }
            }
            Request::RefreshResolverFiles => {
                responder.respond(self.launcher.refresh_resolver_files().map_err(Into::into));
            }
            Request::ReportActivity => self.activity.notify_one(),
            Request::ReportRefusal(report) => {
                if let Some(on_refusal) = &self.on_refusal {
                    on_refusal(report);
                }
            }
        }
    }
}

async fn kill_unless_ready(proxy: Arc<Proxy>, ready: impl Future<Output = Result<()>>) {
    if let Err(error) = ready.await {
        tracing::error!("sandboxes stay blocked: {error:#}");
        proxy.child.kill();
    }
}
