//! The form of a policy that a record holds.

use std::sync::Arc;

use anyhow::Result;
use interceptor_proxy::policy::Document;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::error::{ApiError, ErrorCode, WithCode};
use super::state_directory::StateDirectory;
use crate::supervisor::ValidatedPolicy;

/// A policy as JSON text, which takes a fraction of the memory of a `Value`. It has the tokens that
/// were passed by value only if the state directory is in memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredPolicy(Arc<RawValue>);

impl StoredPolicy {
    /// Returns the policy as a JSON value.
    pub fn to_json(&self) -> Result<Value> {
        Ok(serde_json::from_str(self.0.get())?)
    }

    /// Returns the policy as a document.
    pub fn to_document(&self) -> Result<Document> {
        Ok(serde_json::from_value(self.to_json()?)?)
    }

    /// Returns whether it differs from `other` only in token values.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        let remove_values = |policy: &Self| Some(policy.to_document().ok()?.to_stored_json(false));
        remove_values(self) == remove_values(other)
    }
}

/// Returns the policy `json`, and the form of it that may be saved in `state_directory`.
pub fn read_policy(
    json: &Value,
    state_directory: &StateDirectory,
) -> Result<(ValidatedPolicy, StoredPolicy), ApiError> {
    let document = Document::deserialize(json).with_code(ErrorCode::InvalidPolicy)?;
    let policy = ValidatedPolicy::new(&document).with_code(ErrorCode::InvalidPolicy)?;
    let stored = to_raw_value(&document.to_stored_json(state_directory.is_in_memory()));
    Ok((
        policy,
        StoredPolicy(stored.with_code(ErrorCode::Internal)?.into()),
    ))
}
