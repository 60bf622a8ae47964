//! Runs the supervisor's commands, in order, on a thread that carries no traffic.

use std::collections::HashMap;
use std::fs::File;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use tokio::task::spawn_blocking;

use super::drain::{self, ResolvedNames};
use super::listener::{self, Listening};
use super::original_dst::ConnectionVerifier;
use super::pending_aborts::{Aborts, PendingAborts};
use super::startup;
use crate::audit::{Counters, EventKind};
use crate::base::refusal::Reason;
use crate::ipc::{self, Command, ProxyStatus, Responder, SandboxConfig, SandboxKey};
use crate::sandbox::{Resources, Sandbox};

/// Serves as a proxy process until the supervisor's `socket` closes. Returns the cause of that.
pub async fn serve(socket: UnixStream) -> anyhow::Error {
    let (supervisor, mut receiver) = match ipc::open_channel(socket) {
        Ok((caller, receiver)) => (Arc::new(caller), receiver),
        Err(error) => return error.into(),
    };
    let mut server = None::<Server>;
    let mut handle_command = |command, mut descriptors: Vec<OwnedFd>, responder: Responder| {
        match (&mut server, command) {
            (_, Command::SwitchChannel) => return ControlFlow::Break(descriptors.pop()),
            (Some(server), command) => server.run_command(command, descriptors, responder),
            (None, Command::Start(settings)) => {
                let resources = startup::start_resources(settings, descriptors, &supervisor);
                responder.respond(resources.map(|resources| server = Some(Server::new(resources))));
            }
            // `Start` has failed, and its reply has the cause.
            (None, _) => {}
        }
        ControlFlow::Continue(())
    };
    loop {
        let socket = receiver.run_until(&mut handle_command).await;
        let socket = socket.and_then(|it| it.context("the process has no free file descriptor"));
        if let Err(error) = socket.and_then(|it| Ok(receiver.replace_socket(it.into())?)) {
            return error;
        }
    }
}

struct Server {
    resources: Arc<Resources>,
    handshake_map: Option<Arc<OwnedFd>>,
    sandboxes: HashMap<SandboxKey, Entry>,
    pending_aborts: PendingAborts,
}

struct Entry {
    sandbox: Arc<Sandbox>,
    listening: Option<Listening>,
}

impl Server {
    fn new(resources: Arc<Resources>) -> Self {
        Self {
            resources,
            handshake_map: None,
            sandboxes: HashMap::new(),
            pending_aborts: PendingAborts::default(),
        }
    }

    fn run_command(
        &mut self,
        command: Command,
        mut descriptors: Vec<OwnedFd>,
        responder: Responder,
    ) {
        let audit = &self.resources.audit;
        match command {
            Command::Start(_) | Command::SwitchChannel => {}
            Command::Synchronize => {
                let aborts = self.pending_aborts.wait_for_all();
                tokio::spawn(aborts.map(|()| responder.respond(Ok(()))));
                return;
            }
            Command::SetHandshakeMap => self.handshake_map = descriptors.pop().map(Arc::new),
            Command::Configure(config) => return responder.respond(self.configure(*config)),
            Command::SetCredential {
                key,
                service_index,
                update,
            } => {
                if let Some(snapshot) = self.get_sandbox(key).map(Sandbox::load_snapshot)
                    && let Some(credential) = snapshot.credentials.get(service_index)
                {
                    credential.apply_update(update);
                }
            }
            Command::UpdateReplica {
                key,
                service,
                update,
            } => {
                if let Some(sandbox) = self.get_sandbox(key) {
                    sandbox
                        .load_snapshot()
                        .authorizer
                        .apply_update(&service, update);
                }
            }
            Command::Listen { key, capture_tag } => {
                return responder.respond(self.listen(key, capture_tag, descriptors));
            }
            Command::StopListening(key) => {
                if let Some(Entry { sandbox, listening }) = self.sandboxes.get_mut(&key) {
                    *listening = None;
                    // A connection to a sibling is in the namespace of a container that has stopped.
                    sandbox.load_snapshot().pool.close_all();
                    self.pending_aborts.track(sandbox);
                }
            }
            Command::Remove(key) => {
                let Some((sandbox, aborts)) = self.remove(key) else {
                    return responder.respond(Ok(None::<Counters>));
                };
                let counters = sandbox.get_counters();
                tokio::spawn(aborts.map(move |()| responder.respond(Ok(Some(counters)))));
                return;
            }
            Command::RecordDenial { key, destination } => {
                if let Some(sandbox) = self.get_sandbox(key) {
                    let refusal = Reason::HostNotAllowed
                        .with_message("only TCP connections and lookups can leave a sandbox");
                    sandbox.record_refusal(EventKind::Connection, &destination, &refusal);
                }
            }
            Command::RecordLifecycle {
                identity,
                event,
                service,
            } => {
                (audit.create_recorder(&identity, 0)).record_lifecycle(event, service.as_deref());
            }
            Command::RecoverJournal => return responder.respond(self.recover_journal(descriptors)),
            Command::ReopenLog => audit.reopen(),
            Command::FlushLog => {
                let audit = audit.clone();
                spawn_blocking(move || {
                    audit.flush();
                    responder.respond(Ok(()));
                });
                return;
            }
            Command::GetStatus { keys } => return responder.respond(Ok(self.get_status(keys))),
            Command::Retain { keys } => {
                for key in Vec::from_iter(self.sandboxes.keys().copied()) {
                    if !keys.contains(&key) {
                        self.remove(key);
                    }
                }
            }
            Command::ImportNames(names) => {
                return responder.respond(self.import_names(names.get()));
            }
            Command::StopAccepting => {
                let (resources, entries) = (self.resources.clone(), self.sandboxes.iter());
                let sandboxes = entries
                    .map(|(key, it)| (*key, it.sandbox.clone()))
                    .collect();
                tokio::spawn(async move {
                    responder.respond(Ok(drain::stop_accepting(&resources, sandboxes).await));
                });
                return;
            }
            Command::CloseConnections { timeout } => {
                let resources = self.resources.clone();
                tokio::spawn(async move {
                    drain::close_connections(&resources, timeout).await;
                    responder.respond(Ok(()));
                });
                return;
            }
            Command::Drain { timeout } => {
                let resources = self.resources.clone();
                tokio::spawn(
                    async move { responder.respond(drain::drain(&resources, timeout).await) },
                );
                return;
            }
        }
        responder.respond(Ok(()));
    }

    fn get_sandbox(&self, key: SandboxKey) -> Option<&Sandbox> {
        Some(&self.sandboxes.get(&key)?.sandbox)
    }

    /// On an error, the sandbox is removed, so that its previous policy doesn't stay in effect.
    fn configure(&mut self, config: SandboxConfig) -> Result<()> {
        let (key, id) = (config.key, config.identity.id.clone());
        let result = match self.sandboxes.get(&key) {
            Some(Entry { sandbox, .. }) => {
                (sandbox.reconfigure(config)).map(|()| _ = self.pending_aborts.track(sandbox))
            }
            // It could never get a connection here.
            None if self.resources.draining.is_cancelled() => Ok(()),
            None => Sandbox::new(&self.resources, config).map(|sandbox| {
                let listening = None;
                self.sandboxes.insert(key, Entry { sandbox, listening });
            }),
        };
        (result.inspect_err(|_| drop(self.remove(key))))
            .with_context(|| format!("cannot configure the sandbox {id}, so it is blocked"))
    }

    fn listen(
        &mut self,
        key: SandboxKey,
        capture_tag: u64,
        mut descriptors: Vec<OwnedFd>,
    ) -> Result<()> {
        let Some(Entry { sandbox, listening }) = self.sandboxes.get_mut(&key) else {
            return Ok(());
        };
        let start_listening = || {
            let host_ports = descriptors.split_off(descriptors.len().min(2));
            let host_ports = host_ports.into_iter().map(Into::into).collect();
            let sockets = <[OwnedFd; 2]>::try_from(descriptors).ok();
            let [tcp, dns] = sockets.context("the process has no free file descriptor")?;
            let map = self
                .handshake_map
                .clone()
                .context("no handshake map is set")?;
            let verifier = ConnectionVerifier::new(map, capture_tag);
            anyhow::Ok(listener::listen(
                sandbox,
                tcp.into(),
                dns.into(),
                host_ports,
                verifier,
            )?)
        };
        let context = || format!("can't listen for the sandbox {}", sandbox.id);
        *listening = Some(start_listening().with_context(context)?);
        Ok(())
    }

    fn remove(&mut self, key: SandboxKey) -> Option<(Arc<Sandbox>, Aborts)> {
        let Entry { sandbox, listening } = self.sandboxes.remove(&key)?;
        drop(listening);
        sandbox.close();
        let aborts = self.pending_aborts.track(&sandbox).clone();
        Some((sandbox, aborts))
    }

    fn recover_journal(&self, mut descriptors: Vec<OwnedFd>) -> Result<()> {
        let journal = File::from(
            descriptors
                .pop()
                .context("the journal's descriptor is missing")?,
        );
        match journal.try_lock() {
            Ok(()) => self.resources.audit.recover(journal),
            Err(_) => self.resources.audit.recover_after_exit(journal)?,
        }
        Ok(())
    }

    fn import_names(&self, json: &str) -> Result<()> {
        let names = serde_json::from_str::<ResolvedNames>(json).ok();
        for (key, names) in names.context("the replaced proxy's list of names is invalid")? {
            if let Some(sandbox) = self.get_sandbox(key) {
                drain::import_names(sandbox, &names);
            }
        }
        Ok(())
    }

    fn get_status(&self, keys: Vec<SandboxKey>) -> ProxyStatus {
        let get_counters = |key| Some((key, self.get_sandbox(key)?.get_counters()));
        ProxyStatus {
            is_log_writable: self.resources.audit.is_writable(),
            usage: self.resources.get_usage(),
            totals: self.resources.audit.sum_counters(),
            sandboxes: keys.into_iter().filter_map(get_counters).collect(),
        }
    }
}
