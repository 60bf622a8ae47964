//! Serves the control socket of a run, for `allow` and `list`.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use crate::cli::approval::PolicyFile;
use crate::cli::live_runs::{Request, RunDirectory, RunStatus};
use crate::cli::policy_edit::{Addition, edit_policy};
use crate::supervisor::{Sandbox, Supervisor};
use interceptor_proxy::audit::SandboxIdentity;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// What a request can read or change.
pub struct Controller<'r> {
    pub supervisor: &'r Supervisor,
    pub sandbox: &'r Arc<Sandbox>,
    /// The policy as the run read it, with the additions since. The file is never read again.
    pub policy_file: &'r mut PolicyFile,
    pub identity: SandboxIdentity,
    pub cgroup: PathBuf,
}

impl Controller<'_> {
    /// Serves the socket in `directory`, and bounds its log, until the future is dropped.
    pub async fn serve(mut self, directory: Option<&RunDirectory>) -> Result<Infallible> {
        let Some(directory) = directory else {
            return std::future::pending().await;
        };
        let (listener, supervisor) = (directory.open_listener()?, self.supervisor);
        let serve_requests = async {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => self.serve_connection(stream).await,
                    Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
                }
            }
        };
        let bound_log = async {
            loop {
                supervisor.wait_for_activity().await;
                if directory.remove_full_audit_log() {
                    supervisor.reopen_audit_log();
                    super::notices::print_notice(
                        "the events so far were discarded from memory; --audit-log keeps them",
                    );
                }
            }
        };
        tokio::select! {
            never = serve_requests => never,
            never = bound_log => never,
        }
    }

    async fn serve_connection(&mut self, mut stream: UnixStream) {
        let result = self.handle_request(&mut stream).await;
        let result = result.map_err(|error| format!("{error:#}"));
        // The client doesn't wait for a suspended run.
        if let Ok(reply) = serde_json::to_vec(&result) {
            stream.write_all(&reply).await.ok();
        }
    }

    async fn handle_request(&mut self, stream: &mut UnixStream) -> Result<RunStatus> {
        ensure!(stream.peer_cred()?.uid() == 0, "only root may reach a run");
        let mut bytes = Vec::new();
        timeout(REQUEST_TIMEOUT, stream.read_to_end(&mut bytes)).await??;
        match serde_json::from_slice(&bytes).context("the run is of another version")? {
            Request::GetStatus => {}
            Request::Allow(additions) => self.apply_additions(&additions).await?,
        }
        let sandboxes = std::slice::from_ref(self.sandbox);
        self.supervisor.fetch_status(sandboxes).await;
        let identity = &self.identity;
        Ok(RunStatus {
            id: identity.id.clone(),
            state: "running".into(),
            subject: identity.subject.clone(),
            policy: Some(self.policy_file.path.to_string_lossy().into()),
            cgroup: Some(self.cgroup.clone()),
            counters: self.sandbox.counters().sum(),
        })
    }

    async fn apply_additions(&mut self, additions: &[Addition]) -> Result<()> {
        let file = &mut *self.policy_file;
        let (text, validated) = edit_policy(&file.text, &file.path, additions)?;
        if text != file.text {
            let staged = self
                .sandbox
                .stage_policy(&self.identity, validated.clone())
                .await?;
            self.sandbox.commit_policy(staged);
            (file.text, file.validated) = (text, validated);
            self.supervisor.synchronize().await;
        }
        Ok(())
    }
}
