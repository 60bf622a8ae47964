//! The validated form of a caller's request for a sandbox.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::error::{ApiError, ErrorCode, WithCode};
use super::id::SandboxId;
use super::placement::ResolvedPlacement;
use super::state_directory::StateDirectory;
use super::stored_policy::{StoredPolicy, read_policy};
use super::types::{Binding, NewSandbox};
use crate::capture::cgroup::Network;
use crate::supervisor::ValidatedPolicy;
use interceptor_proxy::audit::SandboxIdentity;

const CONTAINER_KIT_MOUNT: &str = "/run/interceptor-kit";
/// The subject and the labels are copied into every audit event.
const MAX_TEXT_BYTES: usize = 256;
const MAX_LABELS: usize = 32;

/// Everything that a restarted engine needs for a live sandbox, except the sandbox's own state.
#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxSpec {
    pub identity: SandboxIdentity,
    pub policy: StoredPolicy,
    pub kit: KitLocation,
    #[serde(rename = "lease")]
    pub expiry: Option<Expiry>,
    /// It outlives its cgroup, and waits for its container's next start.
    pub prepared: bool,
    #[serde(rename = "site")]
    pub placement: Option<ResolvedPlacement>,
    /// It has no subject and no credential yet.
    #[serde(default)]
    pub unbound: bool,
    pub template: Option<SandboxId>,
    #[serde(default)]
    pub shared_device: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct KitLocation {
    pub dir: PathBuf,
    pub mount: PathBuf,
    pub owner: Option<u32>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Expiry {
    #[serde(rename = "seconds")]
    ttl_seconds: NonZeroU32,
    #[serde(rename = "ends")]
    pub expires_at: SystemTime,
}

impl SandboxSpec {
    pub fn from_request(
        id: &SandboxId,
        request: NewSandbox,
        state_directory: &StateDirectory,
    ) -> Result<(Self, ValidatedPolicy), ApiError> {
        check_request(&request).with_code(ErrorCode::InvalidRequest)?;
        let (policy, stored) = read_policy(&request.policy, state_directory)?;
        let placement = request
            .placement
            .as_ref()
            .map(ResolvedPlacement::resolve)
            .transpose()?;
        let prepared = placement.is_none();
        let dir = match request.kit.dir {
            Some(dir) => dir.components().collect(),
            None => state_directory.kit_path(id),
        };
        let default_mount = match prepared {
            true => CONTAINER_KIT_MOUNT.into(),
            false => dir.clone(),
        };
        let spec = Self {
            identity: SandboxIdentity {
                id: id.to_string(),
                subject: request.subject,
                labels: request.labels,
            },
            policy: stored,
            kit: KitLocation {
                dir,
                mount: request.kit.mount.unwrap_or(default_mount),
                owner: request.kit.owner,
            },
            expiry: request.ttl_seconds.map(Expiry::from_now),
            prepared,
            placement,
            unbound: request.unbound,
            template: request.template,
            shared_device: request.shared_device,
        };
        Ok((spec, policy.with_unbound(request.unbound)))
    }

    /// Returns whether it is a prepared sandbox that is placed in a network namespace of its own.
    pub fn is_container(&self) -> bool {
        let network = self.placement.as_ref().map(ResolvedPlacement::network);
        self.prepared && matches!(network, Some(Network::Namespace(_)))
    }

    /// Returns the identity that this sandbox has with `binding`.
    pub fn bind_identity(&self, binding: &Binding) -> Result<SandboxIdentity> {
        ensure!(!binding.subject.is_empty(), "the subject is empty");
        check_text("the subject", &binding.subject)?;
        let mut identity = self.identity.clone();
        identity.subject = Some(binding.subject.clone());
        identity.labels.extend(binding.labels.clone());
        check_labels(&identity.labels)?;
        Ok(identity)
    }

    /// Returns `renewed` with the original `ttl_seconds`, so that the request that made the sandbox
    /// can still be repeated.
    pub fn renew_expiry(&self, renewed: Expiry) -> Expiry {
        Expiry {
            ttl_seconds: self.expiry.unwrap_or(renewed).ttl_seconds,
            ..renewed
        }
    }

    /// Returns the name of the first setting in which `request` differs from this spec.
    pub fn find_conflicting_setting(&self, request: &Self) -> Option<&'static str> {
        let ttl = |spec: &Self| spec.expiry.map(|expiry| expiry.ttl_seconds);
        let is_same_placement = self.prepared == request.prepared
            && (self.prepared || self.placement == request.placement);
        [
            ("cgroup, interface or network", is_same_placement),
            ("subject", self.identity.subject == request.identity.subject),
            (
                "set of labels",
                self.identity.labels == request.identity.labels,
            ),
            ("kit", self.kit == request.kit),
            ("time to live", ttl(self) == ttl(request)),
            ("`unbound` setting", self.unbound == request.unbound),
            ("template", self.template == request.template),
            ("device", self.shared_device == request.shared_device),
            ("policy", self.policy.is_equivalent(&request.policy)),
        ]
        .into_iter()
        .find_map(|(name, same)| (!same).then_some(name))
    }
}

impl Expiry {
    /// Returns an expiry that is `ttl_seconds` from now.
    pub fn from_now(ttl_seconds: NonZeroU32) -> Self {
        Self {
            ttl_seconds,
            expires_at: SystemTime::now() + Duration::from_secs(ttl_seconds.get().into()),
        }
    }

    /// Returns the time left by the wall clock, which also advances while the host is suspended.
    pub fn remaining(&self) -> Option<Duration> {
        self.expires_at.duration_since(SystemTime::now()).ok()
    }
}

fn check_request(request: &NewSandbox) -> Result<()> {
    if let Some(subject) = &request.subject {
        ensure!(!subject.is_empty(), "the subject is empty; leave it out");
        check_text("the subject", subject)?;
    }
    ensure!(
        !request.unbound || request.subject.is_none(),
        "`unbound` excludes `subject`; give the subject when you bind the sandbox"
    );
    ensure!(
        !request.shared_device || (request.placement.is_none() && request.kit.dir.is_none()),
        "`shared_device` excludes `placement` and `kit.dir`, because the hook identifies the \
         sandbox by its default kit directory"
    );
    check_labels(&request.labels)?;
    for (name, path) in [("kit", &request.kit.dir), ("kit mount", &request.kit.mount)] {
        path.as_deref()
            .map_or(Ok(()), |path| check_path(name, path))?;
    }
    Ok(())
}

fn check_labels(labels: &BTreeMap<String, String>) -> Result<()> {
    ensure!(
        labels.len() <= MAX_LABELS,
        "give at most {MAX_LABELS} labels"
    );
    for (key, value) in labels {
        ensure!(!key.is_empty(), "a label needs a key");
        check_text("a label's key", key)?;
        check_text("a label's value", value)?;
    }
    Ok(())
}

fn check_text(name: &str, text: &str) -> Result<()> {
    ensure!(
        text.len() <= MAX_TEXT_BYTES && !text.contains(char::is_control),
        "{name} must have at most {MAX_TEXT_BYTES} bytes and no control characters"
    );
    Ok(())
}

fn check_path(name: &str, path: &Path) -> Result<()> {
    let plain = !path.components().any(|part| part == Component::ParentDir);
    ensure!(
        path.is_absolute() && plain && path.parent().is_some(),
        "the {name} must be an absolute path below /, with no `..` in it"
    );
    Ok(())
}
