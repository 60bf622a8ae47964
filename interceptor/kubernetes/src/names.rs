//! The names and paths on which the agent, the hook and the chart agree.

use anyhow::{Context, Result};
use interceptor::registry::id::SandboxId;

/// The name of the RuntimeClass, of its handler, and of the NRI plug-in.
pub const RUNTIME_CLASS: &str = "interceptor";
/// The pod annotation that names a SandboxPolicy.
pub const POLICY_ANNOTATION: &str = "interceptor.local/policy";
pub const API_GROUP: &str = "interceptor.local";
pub const API_VERSION: &str = "v1alpha1";
pub const POLICY_KIND: &str = "SandboxPolicy";
pub const POLICY_PLURAL: &str = "sandboxpolicies";
/// The start of the name of each Secret that holds a token. The admission policy refuses a pod that
/// mounts such a Secret, and a policy can read no other.
pub const TOKEN_SECRET_PREFIX: &str = "interceptor-token-";
/// The engine's state directory, on the host and in the agent's container.
pub const STATE_DIRECTORY: &str = "/run/interceptor";
/// The start of the id of each pod's sandbox.
pub const SANDBOX_ID_PREFIX: &str = "pod-";

/// Returns the id of the sandbox of the pod `uid`.
pub fn get_sandbox_id(uid: &str) -> Result<SandboxId> {
    (format!("{SANDBOX_ID_PREFIX}{uid}").parse())
        .with_context(|| format!("the pod's UID {uid:?} is not a valid part of a sandbox id"))
}
