//! The bodies of the control API. Their comments become the text of `docs/openapi.json`.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::ops::Not;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::id::SandboxId;
use interceptor_proxy::audit::{Counters, escape_for_terminal};
use interceptor_proxy::policy::Document;

/// A sandbox to attach or, without `placement`, to prepare for a container.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSandbox {
    #[schemars(with = "Document")]
    pub policy: Value,
    /// The signed-in user, as the broker knows them.
    pub subject: Option<String>,
    /// Copied into each audit event.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// The sandbox is blocked this long after the call that made it.
    pub ttl_seconds: Option<NonZeroU32>,
    #[serde(default)]
    pub kit: KitOptions,
    pub placement: Option<Placement>,
    /// The sandbox has no subject and no credential until it is bound.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub unbound: bool,
    /// The template whose CA and placeholders the sandbox gets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<SandboxId>,
    /// A prepared sandbox gets no CDI file of its own. Its container uses the engine's one device,
    /// and mounts the kit.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub shared_device: bool,
}

/// Where the kit goes. Paths are absolute.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KitOptions {
    /// The directory to write. The default is under the engine's state directory.
    pub dir: Option<PathBuf>,
    /// That directory's path as the sandbox sees it. The default is `dir`, or `/run/interceptor-kit`
    /// for a prepared sandbox.
    pub mount: Option<PathBuf>,
    /// The user id that owns the kit's files.
    pub owner: Option<u32>,
}

/// Where the workload runs. Give either `cgroup` or `interface`, and either `netns` or
/// `host_network`. Paths are absolute.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Placement {
    /// The workload's directory in the cgroup v2 hierarchy.
    pub cgroup: Option<PathBuf>,
    /// The host's side of the tap or veth of a guest that has its own network stack.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
    /// The workload's own network namespace, or the one that has `interface`.
    pub netns: Option<PathBuf>,
    /// The workload shares the engine's network namespace, and loopback is closed to it. With
    /// `interface`: the interface is in that namespace.
    #[serde(default)]
    pub host_network: bool,
}

/// The policy that replaces a sandbox's current one.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicyUpdate {
    #[schemars(with = "Document")]
    pub policy: Value,
}

/// A sandbox's current policy.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RedactedPolicy {
    /// `null` replaces each token value and each argument of a token command. `{"url": null}`
    /// replaces each URL of a token source that has a query.
    #[schemars(with = "serde_json::Map<String, Value>")]
    pub policy: Value,
}

/// The subject that an unbound sandbox gets.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    /// The signed-in user, as the broker knows them.
    pub subject: String,
    /// Added to the sandbox's labels, in place of any with the same key.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// Replaces the sandbox's policy in the same step.
    #[schemars(with = "Option<Document>")]
    pub policy: Option<Value>,
}

/// A sandbox's new time to live.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Renewal {
    /// The sandbox is blocked this long after this call.
    pub ttl_seconds: NonZeroU32,
}

/// The source of a template.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewTemplate {
    /// The live sandbox whose CA and placeholders are stored.
    pub sandbox: SandboxId,
}

/// A stored CA and placeholders, for workloads that are restored from a snapshot.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Template {
    pub name: SandboxId,
    /// The sandbox that it was saved from.
    pub sandbox: SandboxId,
    /// That sandbox had never been bound, so a clone may have any subject.
    pub unbound: bool,
    /// Unless `unbound`, every clone must have this subject.
    pub subject: Option<String>,
}

/// Templates, in the order of their names.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Templates {
    pub templates: Vec<Template>,
}

/// The templates that were deleted. None is a success too, so that the call can be repeated.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DeletedTemplates {
    pub deleted: Vec<SandboxId>,
}

/// What the orchestrator gives to the workload. Nothing in it is secret.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Setup {
    pub id: SandboxId,
    /// The directory to show to the workload, read-only.
    pub kit: PathBuf,
    /// The variables to set for the workload.
    pub env: BTreeMap<String, String>,
    /// For a prepared sandbox, the value of the container engine's `--device` flag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// For a prepared sandbox, the device's CDI `containerEdits`, for writing a bundle by hand.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub edits: Option<Value>,
}

/// A sandbox as the engine holds it now.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub id: SandboxId,
    pub state: State,
    /// Why a sandbox is `damaged`, or why the engine has detached it.
    pub detail: Option<String>,
    pub subject: Option<String>,
    /// It has no subject and no credential yet.
    #[serde(default)]
    pub unbound: bool,
    /// The template that a live sandbox was made from.
    pub template: Option<SandboxId>,
    pub labels: BTreeMap<String, String>,
    pub cgroup: Option<PathBuf>,
    /// A guest's interface.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
    /// The network namespace that has `interface`, unless that is the engine's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub netns: Option<PathBuf>,
    pub kit: Option<PathBuf>,
    /// When the time to live ends, in RFC 3339.
    pub expires_at: Option<String>,
    /// Counted since the engine last started.
    pub counters: Counters,
}

/// Only an `attached` sandbox has network access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Waits for its container to start.
    Prepared,
    /// Its traffic goes through the engine.
    Attached,
    /// Blocked by `detach`, until its cgroup is removed or released.
    Detached,
    /// Blocked because its time to live has passed.
    Expired,
    /// Blocked because the engine could not restore it after a restart.
    Damaged,
}

impl State {
    pub const ALL: [Self; 5] = [
        Self::Prepared,
        Self::Attached,
        Self::Detached,
        Self::Expired,
        Self::Damaged,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Prepared => "prepared",
            Self::Attached => "attached",
            Self::Detached => "detached",
            Self::Expired => "expired",
            Self::Damaged => "damaged",
        }
    }
}

impl FromStr for State {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let state = Self::ALL.into_iter().find(|state| state.as_str() == text);
        state.ok_or_else(|| format!("must be one of {}", Self::ALL.map(Self::as_str).join(", ")))
    }
}

/// The sandboxes that match, in the order of their ids.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Sandboxes {
    pub sandboxes: Vec<Status>,
    /// The sandboxes, live or ended, that have sessions to close. Omitted if there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pending_logouts: Vec<PendingLogouts>,
}

/// The Snowflake sessions of one sandbox that have ended in the engine and may be open upstream.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PendingLogouts {
    pub id: SandboxId,
    pub subject: Option<String>,
    pub session_count: usize,
    /// Why the most recent attempt failed.
    pub last_error: Option<String>,
    /// When the engine stops retrying, in RFC 3339.
    pub retry_until: String,
}

impl fmt::Display for PendingLogouts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}: the logout of {} Snowflake session(s) is pending, and is retried until {}",
            self.id, self.session_count, self.retry_until
        )?;
        match &self.last_error {
            Some(error) => write!(formatter, " ({})", escape_for_terminal(error, usize::MAX)),
            None => Ok(()),
        }
    }
}

/// The sandboxes that matched. None is a success too, so that the call can be repeated.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Detached {
    pub detached: Vec<SandboxId>,
    /// The matching sandboxes whose sessions are not closed yet. Omitted if there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pending_logouts: Vec<PendingLogouts>,
}

/// The engine is serving and can write its audit log.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub version: String,
}

/// Which sandboxes to detach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SandboxSelector {
    Id(SandboxId),
    Subject(String),
}
