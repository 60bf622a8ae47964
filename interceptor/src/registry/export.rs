//! Returns a live sandbox's policy and kit to the caller. Neither holds a secret.

use serde_json::Value;

use super::Registry;
use super::error::{ApiError, ErrorCode, WithCode};
use super::id::SandboxId;
use super::types::RedactedPolicy;
use super::update::LiveState;
use crate::kit::ArchiveFormat;

impl Registry {
    /// Returns the policy of the sandbox `id`, without the values that could be secrets.
    pub fn get_policy(&self, id: &SandboxId) -> Result<RedactedPolicy, ApiError> {
        let spec = self.get_live(id)?.spec;
        let document = spec.policy.to_document().with_code(ErrorCode::Internal)?;
        let mut policy = document.to_stored_json(false);
        let services = policy["service"].as_object_mut().into_iter().flatten();
        services.for_each(|(_, service)| redact_token_source(&mut service["token"]));
        Ok(RedactedPolicy { policy })
    }

    /// Returns the kit of the sandbox `id` as one file in `format`.
    pub fn export_kit(&self, id: &SandboxId, format: ArchiveFormat) -> Result<Vec<u8>, ApiError> {
        let LiveState { sandbox, spec, .. } = self.get_live(id)?;
        sandbox
            .with_kit(|kit| kit.to_archive(format, &spec.kit.mount, spec.kit.owner))
            .with_code(ErrorCode::Internal)
    }
}

/// Replaces each possible secret in the `token` table with null. No policy with such a null is
/// valid, so the result can't be applied by mistake.
fn redact_token_source(token: &mut Value) {
    if token.get("lost").is_some() {
        *token = serde_json::json!({ "value": null });
    }
    if let Some(Value::Array(command)) = token.get_mut("command") {
        (command.iter_mut().skip(1)).for_each(|argument| *argument = Value::Null);
    }
    redact_urls(token);
}

/// Replaces each URL that has a query, which may hold an access key. None has a password.
fn redact_urls(value: &mut Value) {
    match value {
        Value::Object(table) => table.values_mut().for_each(redact_urls),
        Value::String(text) if text.starts_with("https://") && text.contains('?') => {
            // A null alone would select the default of an optional URL.
            *value = serde_json::json!({ "url": null });
        }
        _ => {}
    }
}
