//! The messages of the protocol. Unless its comment says otherwise, a message has no descriptors,
//! and its reply is `()`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use zeroize::Zeroize;

use crate::audit::{Counters, EngineCounters, LifecycleEvent, SandboxIdentity};
use crate::base::cipher::Key;
use crate::credential::CredentialUpdate;
use crate::dial::HttpProxy;
use crate::policy::Placeholder;
use crate::service::{ReplicaUpdate, ServiceBinding, ServiceEvent};

/// A supervisor adopts an earlier engine's proxies only if their versions are equal. Raise it in a
/// release that changes a message, a type in one, or the messages between supervisors.
pub const PROTOCOL_VERSION: u32 = 1;

/// Identifies one sandbox for its whole life. Unlike its id, it is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SandboxKey(pub u64);

impl SandboxKey {
    /// Returns the key of the sandbox with the unique `seed`.
    pub fn derive_from(seed: &str) -> Self {
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, seed.as_bytes());
        Self(u64::from_le_bytes(std::array::from_fn(|index| {
            digest.as_ref()[index]
        })))
    }
}

/// A message from the supervisor. One that names an unknown sandbox has no effect.
#[derive(Serialize, Deserialize)]
pub enum Command {
    /// The first message. Its descriptors are the audit log and the journal, if there is a log.
    Start(ProxySettings),
    /// Its descriptor is the eBPF map of the sandboxes' TCP handshakes.
    SetHandshakeMap,
    /// Creates a sandbox or replaces its state, and ends the operations that this forbids.
    Configure(Box<SandboxConfig>),
    /// Replaces the token of the service at `service_index`.
    SetCredential {
        key: SandboxKey,
        service_index: usize,
        update: CredentialUpdate,
    },
    UpdateReplica {
        key: SandboxKey,
        service: Arc<str>,
        update: ReplicaUpdate,
    },
    /// Its descriptors are the sandbox's TCP listener, its DNS socket, and under `run` its listeners
    /// for ports of the host. `capture_tag` identifies its entries in the handshake map.
    Listen { key: SandboxKey, capture_tag: u64 },
    /// Closes the sandbox's sockets and connections.
    StopListening(SandboxKey),
    /// Ends the sandbox. The reply is its final `Counters`, if it exists.
    Remove(SandboxKey),
    /// Logs traffic to `destination` that the kernel has denied.
    RecordDenial {
        key: SandboxKey,
        destination: String,
    },
    RecordLifecycle {
        identity: SandboxIdentity,
        event: LifecycleEvent,
        service: Option<Arc<str>>,
    },
    /// Its descriptor is another process's journal, which is logged once that process has ended.
    RecoverJournal,
    /// Makes the proxy ask for the audit log again, after a rotation.
    ReopenLog,
    /// The reply follows when all events so far have been written.
    FlushLog,
    /// The reply is a [`ProxyStatus`], with the counters of `keys`.
    GetStatus { keys: Vec<SandboxKey> },
    /// The reply shows that all earlier commands are in effect.
    Synchronize,
    /// Its descriptor is the channel to a new supervisor, on which the proxy repeats its unanswered
    /// requests. The proxy closes the current channel, and sends no reply.
    SwitchChannel,
    /// Ends each sandbox that is not in `keys`.
    Retain { keys: BTreeSet<SandboxKey> },
    /// Leaves new connections and lookups to another proxy. The reply is for [`Self::ImportNames`].
    StopAccepting,
    /// Adds the names that another proxy has resolved, because clients cache their addresses.
    ImportNames(Box<RawValue>),
    /// Closes each current connection when it is idle, and still accepts new ones. The reply
    /// follows when those have closed or `timeout` has passed.
    CloseConnections { timeout: Duration },
    /// Stops accepting. The reply follows when the operations in flight have ended or `timeout`
    /// has passed, and the audit log is flushed and closed.
    Drain { timeout: Duration },
}

/// A message from the proxy. It names sandboxes and services, never a path or a command.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Asks for a fetch if one is due. The supervisor sends the resulting state, and then replies
    /// with a `bool`: whether the source has a valid token.
    RefreshCredential {
        key: SandboxKey,
        service: Arc<str>,
        is_required: bool,
    },
    /// The reply follows when `event` is stored, and the replica has been updated.
    StoreEvent {
        key: SandboxKey,
        service: Arc<str>,
        event: ServiceEvent,
    },
    /// The reply's descriptors are the two `ContainerSockets`, or none if the sandbox is not in a
    /// container.
    CreateContainerSockets(SandboxKey),
    /// The reply's descriptor is the audit log.
    OpenAuditLog,
    /// Asks for current copies of the host's resolver configuration.
    RefreshResolverFiles,
    /// Sent if [`ProxySettings::reports_refusals`] is set. It gets no reply.
    ReportRefusal(RefusalReport),
    /// Sent within a second after audit events, so an idle proxy needs no polling. It gets no reply.
    ReportActivity,
}

/// A refusal to display. Its text is truncated, and may be the sandbox's own.
#[derive(Serialize, Deserialize)]
pub struct RefusalReport {
    /// What the sandbox attempted, such as `GET example.com/path`.
    pub attempt: String,
    /// The reason and the message.
    pub cause: String,
    /// The policy line that would permit it.
    pub remedy: Option<String>,
}

/// The settings of a proxy process.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ProxySettings {
    pub worker_count: usize,
    pub max_buffered_bytes: Option<usize>,
    pub http_proxy: Option<HttpProxy>,
    /// The largest size of the audit journal. `None` if there is no audit log.
    pub max_journal_bytes: Option<u64>,
    /// Whether to send [`Request::ReportRefusal`].
    pub reports_refusals: bool,
}

/// The whole state of a sandbox, as the proxy needs it.
#[derive(Serialize, Deserialize)]
pub struct SandboxConfig {
    pub key: SandboxKey,
    pub identity: SandboxIdentity,
    pub authority: StoredAuthority,
    /// Changes with each new policy. Upstream connections are kept while it is the same.
    pub policy_version: u64,
    /// The policy's JSON, with no token source and no path.
    pub policy: Arc<RawValue>,
    /// The contents of the policy's `ca_file`.
    pub upstream_ca_pem: Option<Arc<str>>,
    /// By service name.
    pub placeholders: BTreeMap<Arc<str>, Placeholder>,
    /// Determines the sandbox's handles. It is the same in each engine process.
    pub handle_key: Key,
    /// By service name.
    pub bindings: BTreeMap<Arc<str>, ServiceBinding>,
    /// In the order of the policy's services.
    pub credentials: Vec<CredentialUpdate>,
}

/// A sandbox's CA in PEM, with its private key.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredAuthority {
    pub(crate) name: String,
    pub certificate: String,
    pub(crate) key: String,
}

impl Drop for StoredAuthority {
    fn drop(&mut self) {
        self.key.zeroize();
    }
}

/// What all sandboxes of a proxy process hold at one moment.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ResourceUsage {
    pub sandbox_connections: usize,
    pub upstream_connections: usize,
    pub buffered_bytes: usize,
    pub heap_bytes: usize,
}

/// The reply to [`Command::GetStatus`].
#[derive(Serialize, Deserialize)]
pub struct ProxyStatus {
    pub is_log_writable: bool,
    pub totals: EngineCounters,
    #[serde(default)]
    pub usage: ResourceUsage,
    pub sandboxes: Vec<(SandboxKey, Counters)>,
}
