//! The error type for a request or connection that the engine rejects or cannot complete.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

/// The stable name of a refusal, as it appears in the audit log and in `Proxy-Status`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    PlaceholderMisuse,
    ForeignCredential,
    HostNotAllowed,
    HostMismatch,
    RouteNotAllowed,
    MalformedRequest,
    RequestTooLarge,
    CredentialUnavailable,
    UpstreamUnreachable,
    SecretReflected,
    LimitExceeded,
    ClientTlsFailed,
}

impl Reason {
    /// Every reason, in declaration order.
    pub const ALL: [Self; Self::VARIANTS.len()] = *Self::VARIANTS.first_chunk().unwrap();

    /// Returns the name in snake case.
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Returns a refusal with this reason, `message`, and the reason's default [`Retry`].
    pub fn with_message(self, message: impl Into<Cow<'static, str>>) -> Refusal {
        let retry = match self {
            Self::CredentialUnavailable | Self::UpstreamUnreachable | Self::LimitExceeded => {
                Retry::Later
            }
            Self::PlaceholderMisuse
            | Self::ForeignCredential
            | Self::HostNotAllowed
            | Self::HostMismatch
            | Self::RouteNotAllowed
            | Self::MalformedRequest
            | Self::RequestTooLarge
            | Self::ClientTlsFailed
            | Self::SecretReflected => Retry::Never,
        };
        Refusal {
            reason: self,
            retry,
            message: message.into(),
            remedy: None,
            report: None,
        }
    }
}

/// Whether a retry can succeed. It selects the form in which the client gets a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// A policy decision: the same request gets the same result.
    Never,
    /// A transient error.
    Later,
    /// A rate limit, which permits a request after this many seconds.
    AfterSeconds(u32),
    /// The upstream refused the HTTP/2 stream without processing it, so any method can be retried.
    Unprocessed,
    /// The upstream connection or stream ended before the first byte of a response. The request
    /// may have been processed, so only the client can decide.
    Disconnected { was_reused: bool },
    /// Like `Disconnected`, on a connection that this client had used before: a TCP reset, or any
    /// close in HTTP/1.
    /// HTTP/2 clients retry after that, and not after a stream reset or a FIN.
    ReusedConnectionReset,
}

/// A rejected or failed request, as reported to the client and in the audit log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}: {message}")]
pub struct Refusal {
    /// The machine-readable category.
    pub reason: Reason,
    /// Whether the client should retry.
    pub retry: Retry,
    /// Sent to the sandbox, so it must not contain a credential or details of the engine's machine.
    pub message: Cow<'static, str>,
    /// The policy line that would allow the request, if there is one.
    pub remedy: Option<Box<str>>,
    /// Replaces the error response, in a protocol whose clients display only their own format.
    pub report: Option<Arc<InBandReport>>,
}

/// A refusal as the body of a response with the status 200.
#[derive(Debug, PartialEq, Eq)]
pub struct InBandReport {
    pub media_type: &'static str,
    pub body: bytes::Bytes,
}

impl Refusal {
    /// Returns this refusal marked as final, for a `reason` that is transient by default.
    #[must_use]
    pub fn permanent(self) -> Self {
        self.with_retry(Retry::Never)
    }

    /// Returns this refusal with `retry` in place of its reason's default.
    #[must_use]
    pub fn with_retry(mut self, retry: Retry) -> Self {
        self.retry = retry;
        self
    }

    /// Returns this refusal with `policy_line` as its remedy.
    #[must_use]
    pub fn with_remedy(mut self, policy_line: impl Into<Box<str>>) -> Self {
        self.remedy = Some(policy_line.into());
        self
    }

    /// Returns the refusal for `subject`, such as "the body is", exceeding `limit` bytes. `setting`
    /// is the key in `[limits]`.
    pub fn size_limit_exceeded(subject: &str, setting: &str, limit: usize) -> Self {
        Reason::RequestTooLarge
            .with_message(format!("{subject} over the limit of {limit} bytes"))
            .with_remedy(format!("[limits] {setting} = {}", limit.saturating_mul(2)))
    }

    /// Returns the refusal for a credential at `location` that is not the placeholder of `service`.
    pub(crate) fn foreign_credential(location: impl fmt::Display, service: &str) -> Self {
        Reason::ForeignCredential.with_message(format!(
            "{location} holds a credential that isn't this sandbox's. Send its {service} placeholder, \
             exactly as it was given"
        ))
    }

    /// Returns the refusal for a path that servers could parse differently. `error` is the cause.
    pub(crate) fn ambiguous_path(error: impl fmt::Display) -> Self {
        Reason::MalformedRequest.with_message(format!(
            "the path can be read in more than one way: {error}"
        ))
    }
}
