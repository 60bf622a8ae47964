//! The engine's own validation of a policy.

use anyhow::Result;
use interceptor_proxy::policy::{Document, Policy};
use serde::Deserialize;
use serde_json::Value;

/// Validates the engine's `policy` as the engine does.
pub(super) fn validate_policy(policy: &Value) -> Result<Policy> {
    Ok(Policy::new(&Document::deserialize(policy)?)?)
}
