//! Keeps one pod's sandbox in sync with its policy.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use aws_lc_rs::digest::{SHA256, digest};
use interceptor::atomic_file::{self, WriteOptions};
use interceptor::control::Client;
use interceptor::registry::error::{ApiError, ErrorCode};
use interceptor::registry::id::SandboxId;
use interceptor::registry::state_directory::remove_if_present;
use interceptor::registry::types::{KitOptions, NewSandbox, PolicyUpdate, SandboxSelector, Setup};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::plugin::SandboxPlugin;
use super::pod::Pod;
use super::resolver::ResolvedPolicy;
use super::watch::ObjectWatches;
use crate::names::{API_GROUP, STATE_DIRECTORY};
use crate::policy::OperatorConfig;

const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(500);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(8);
/// The API server's limit for an event's note.
const MAX_NOTE_BYTES: usize = 1024;

/// What the tasks of all pods share.
pub struct Context {
    pub config: OperatorConfig,
    pub cluster: kube::Client,
    pub engine: Client,
    pub plugin: SandboxPlugin,
    /// The name of this node.
    pub node: String,
}

/// The last policy that the engine accepted. With it, the next agent does not block a running pod
/// only because the broker is down when that agent starts.
#[derive(Serialize, Deserialize)]
struct Record {
    policy_digest: Vec<u8>,
    edits: Value,
}

pub struct PodSandbox {
    context: Arc<Context>,
    pod: Pod,
    id: SandboxId,
    /// The policy that this agent has last applied.
    applied: Option<ResolvedPolicy>,
    last_warning: Option<String>,
}

impl PodSandbox {
    pub fn new(context: Arc<Context>, pod: Pod, id: SandboxId) -> Self {
        Self {
            context,
            pod,
            id,
            applied: None,
            last_warning: None,
        }
    }

    /// Applies each change until `removal` is cancelled, and then ends the sandbox. No call to the
    /// engine is interrupted, so none can recreate the sandbox afterwards.
    pub async fn run(mut self, removal: CancellationToken) {
        let context = self.context.clone();
        let mut watches = ObjectWatches::new(context.cluster.clone());
        let mut retry_interval = MIN_RETRY_INTERVAL;
        loop {
            let resolve = ResolvedPolicy::resolve(&self.pod, &context.config, &mut watches);
            let Some(resolved) = removal.run_until_cancelled(resolve).await else {
                break;
            };
            watches.remove_unused();
            let is_settled = self.reconcile(resolved).await;
            // Limits the work that a tenant can cause by changing its objects.
            removal.run_until_cancelled(sleep(MIN_RETRY_INTERVAL)).await;
            tokio::select! {
                () = removal.cancelled() => break,
                () = watches.wait_for_change() => retry_interval = MIN_RETRY_INTERVAL,
                () = sleep(retry_interval), if !is_settled => {
                    retry_interval = MAX_RETRY_INTERVAL.min(retry_interval * 2);
                }
            }
        }
        context.plugin.remove_pod(&self.pod.uid);
        remove_sandbox(&context.engine, self.id).await;
    }

    /// Applies `resolved`, or else blocks the pod. Returns whether a retry could change nothing.
    async fn reconcile(&mut self, resolved: Result<ResolvedPolicy>) -> bool {
        let (error, is_permanent) = match resolved {
            Ok(resolved) => match self.apply_policy(resolved).await {
                Ok(()) => return true,
                Err(error) => (error, false),
            },
            Err(error) => (error, true),
        };
        let message = format!("{error:#}");
        self.context.plugin.refuse_pod(&self.pod.uid, &message);
        let result = self.block_pod().await;
        match &result {
            Ok(()) => self.report_warning("SandboxBlocked", message),
            Err(error) => self.report_warning("SandboxUpdateFailed", format!("{error:#}")),
        }
        is_permanent && result.is_ok()
    }

    async fn apply_policy(&mut self, resolved: ResolvedPolicy) -> Result<()> {
        if self.applied.as_ref() == Some(&resolved) {
            return Ok(());
        }
        self.applied = None;
        let plugin = &self.context.plugin;
        plugin.set_probe_ports(&self.pod.uid, resolved.probe_ports.clone())?;
        let edits = self.send_policy(&resolved.policy).await?;
        plugin.admit_pod(&self.pod.uid, &edits)?;
        self.last_warning = None;
        let note = format!("the sandbox {} has its current policy", self.id);
        self.publish_event(EventType::Normal, "PolicyApplied", note);
        if !resolved.warnings.is_empty() {
            self.report_warning("ServiceUnreachable", resolved.warnings.join("; "));
        }
        self.applied = Some(resolved);
        Ok(())
    }

    /// Updates or creates the sandbox, and returns the edits for its containers.
    async fn send_policy(&self, policy: &Value) -> Result<Value> {
        let policy_digest = digest(&SHA256, policy.to_string().as_bytes());
        let record_path = get_record_path(&self.id);
        let record = fs::read(&record_path).ok();
        let record = record.and_then(|bytes| serde_json::from_slice::<Record>(&bytes).ok());
        let record = record.filter(|record| record.policy_digest == policy_digest.as_ref());
        if record.is_none() {
            remove_if_present(&record_path)?;
        }
        let setup = match (self.update_sandbox(policy).await, record) {
            (Ok(Some(setup)), _) => setup,
            (Ok(None), _) => self.create_sandbox(policy).await?,
            (Err(error), Some(record)) if has_code(&error, ErrorCode::CredentialUnavailable) => {
                return Ok(record.edits);
            }
            (Err(error), _) => return Err(error),
        };
        let record = Record {
            policy_digest: policy_digest.as_ref().to_vec(),
            edits: (setup.edits).context("the sandbox was attached, not prepared")?,
        };
        fs::create_dir_all(record_path.with_file_name(""))?;
        let content = serde_json::to_vec(&record)?;
        atomic_file::replace(&record_path, &content, WriteOptions::default())?;
        Ok(record.edits)
    }

    /// Ends the pod's access. Its sandbox keeps the CA and the placeholders for a later policy.
    async fn block_pod(&mut self) -> Result<()> {
        let blocked = ResolvedPolicy::deny_all(&self.pod);
        self.applied = None;
        remove_if_present(&get_record_path(&self.id))?;
        let plugin = &self.context.plugin;
        let rules_result = plugin.set_probe_ports(&self.pod.uid, blocked.probe_ports);
        // Without the rules, the probe ports would be open to every address.
        let policy = rules_result.map_or_else(|_| serde_json::json!({}), |()| blocked.policy);
        self.update_sandbox(&policy).await.map(drop)
    }

    /// Returns `None` if the sandbox does not exist.
    async fn update_sandbox(&self, policy: &Value) -> Result<Option<Setup>> {
        let policy = policy.clone();
        let engine = &self.context.engine;
        match engine.update(&self.id, &PolicyUpdate { policy }).await {
            Err(error) if has_code(&error, ErrorCode::NotFound) => Ok(None),
            result => result.map(Some),
        }
    }

    async fn create_sandbox(&self, policy: &Value) -> Result<Setup> {
        let pod = &self.pod;
        let request = NewSandbox {
            policy: policy.clone(),
            subject: Some(pod.format_subject()),
            labels: BTreeMap::from([
                ("namespace".into(), pod.namespace.clone()),
                ("pod".into(), pod.name.clone()),
                ("policy".into(), pod.policy_name.clone().unwrap_or_default()),
            ]),
            kit: KitOptions {
                owner: pod.user_id,
                ..KitOptions::default()
            },
            ..NewSandbox::default()
        };
        self.context.engine.create(&self.id, &request).await
    }

    /// Publishes a warning event, unless it repeats the last one.
    fn report_warning(&mut self, reason: &str, message: String) {
        if self.last_warning.as_ref() != Some(&message) {
            self.last_warning = Some(message.clone());
            self.publish_event(EventType::Warning, reason, message);
        }
    }

    fn publish_event(&self, type_: EventType, reason: &str, mut note: String) {
        note.truncate(note.floor_char_boundary(MAX_NOTE_BYTES));
        let reporter = Reporter {
            controller: format!("{API_GROUP}/agent"),
            instance: Some(self.context.node.clone()),
        };
        // A shared recorder would merge events that differ only in their note.
        let recorder = Recorder::new(self.context.cluster.clone(), reporter);
        let reference = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(self.pod.namespace.clone()),
            name: Some(self.pod.name.clone()),
            uid: Some(self.pod.uid.clone()),
            ..ObjectReference::default()
        };
        let event = Event {
            type_,
            reason: reason.into(),
            note: Some(note),
            action: "ApplyPolicy".into(),
            secondary: None,
        };
        tokio::spawn(async move {
            if let Err(error) = recorder.publish(&event, &reference).await {
                tracing::warn!("cannot publish a pod's event: {error}");
            }
        });
    }
}

/// Ends the sandbox `id`, and retries until the engine has done so. Its cgroup stays blocked.
pub async fn remove_sandbox(engine: &Client, id: SandboxId) {
    _ = fs::remove_file(get_record_path(&id));
    let selector = SandboxSelector::Id(id.clone());
    while let Err(error) = engine.detach(&selector, false).await {
        tracing::warn!(sandbox = %id, "cannot detach: {error:#}");
        sleep(MIN_RETRY_INTERVAL).await;
    }
}

fn get_record_path(id: &SandboxId) -> PathBuf {
    Path::new(STATE_DIRECTORY).join(format!("pods/{id}.json"))
}

fn has_code(error: &anyhow::Error, code: ErrorCode) -> bool {
    (error.downcast_ref::<ApiError>()).is_some_and(|error| error.code == code)
}
