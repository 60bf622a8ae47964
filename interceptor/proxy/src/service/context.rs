//! The types that all kinds of services share.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;

use crate::authz::json_object::JsonObject;
use crate::authz::{
    BodyLimit, HandleIssuer, Injection, InjectionTarget, Permit, PlaceholderScanner, SecretRef,
};
use crate::base::refusal::Refusal;
use crate::policy::{Allow, Limits, Placeholder};

/// The parts of a sandbox's policy that apply to all of its services.
pub(crate) struct SharedPolicy {
    pub placeholders: PlaceholderScanner,
    pub allow: Allow,
    pub limits: Limits,
}

/// The identity of one service in one sandbox.
pub(crate) struct ServiceContext {
    /// The service's index in the policy.
    pub index: usize,
    pub name: Arc<str>,
    pub secret: SecretRef,
    pub(super) placeholder: Placeholder,
    pub(super) handles: HandleIssuer,
    /// Ends the refusal of a body that has a placeholder.
    pub(super) misuse_advice: Box<str>,
    pub(super) policy: Arc<SharedPolicy>,
}

/// A refusal in the format that a service's clients display.
pub(crate) struct ErrorResponse {
    /// Replaces the refusal's usual status.
    pub status: Option<StatusCode>,
    pub media_type: &'static str,
    pub body: Vec<u8>,
    /// Whether clients retry an error status exactly as they retry a disconnection.
    pub is_status_retried: bool,
}

/// A service's decision on a request to a host that has its storage.
pub(crate) enum StorageAccess {
    /// The URL is one of the service's, so its decision is final.
    Listed(Box<Result<Permit, Refusal>>),
    /// The URL isn't one of the service's. The refusal applies unless another rule permits it.
    Unlisted(Refusal),
}

/// What `interceptor check` reports about a permitted request.
pub(crate) struct RuleDescription {
    pub rule: String,
    /// The labels of the fields that would get the credential.
    pub injection_labels: Option<String>,
}

impl ServiceContext {
    /// Returns an injection of this service's secret between `prefix` and `suffix`.
    pub(super) fn create_injection(
        &self,
        target: InjectionTarget,
        label: impl Into<std::borrow::Cow<'static, str>>,
        (prefix, suffix): (Bytes, Bytes),
    ) -> Injection {
        Injection {
            secret: self.secret,
            service_index: self.index,
            target,
            label: label.into(),
            prefix,
            suffix,
            issued: None,
        }
    }

    /// Refuses a placeholder in `body`, except at its injection point.
    pub(super) fn check_document(&self, body: &JsonObject<'_>) -> Result<(), Refusal> {
        (self.policy.placeholders).check_document(body, &self.misuse_advice)
    }

    /// Refuses a placeholder in `text`, which is a body or a part of one.
    pub(super) fn check_body_text(&self, text: &[u8]) -> Result<(), Refusal> {
        let placeholders = &self.policy.placeholders;
        match placeholders.patterns().find(text) {
            Some(_) => Err(placeholders.refuse_body(text, &self.misuse_advice)),
            None => Ok(()),
        }
    }

    /// Returns the size limit of a body that is parsed.
    pub(super) fn get_parse_limit(&self) -> BodyLimit {
        BodyLimit {
            setting: "parsed_body_bytes",
            bytes: self.policy.limits.parsed_body_bytes,
        }
    }
}
