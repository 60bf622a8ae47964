//! How a call to the control API fails.

use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The stable name of a failure. Programs match on this, never on the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    /// The URL or the body is not what the call takes.
    InvalidRequest,
    /// The policy is not valid.
    InvalidPolicy,
    /// The caller is not root.
    Forbidden,
    /// There is no such sandbox, template or call.
    NotFound,
    /// The path does not take this method.
    MethodNotAllowed,
    /// The id, the name or the kit's directory is in use with other settings, or the sandbox or
    /// template has another subject.
    Conflict,
    /// The sandbox is detached, expired or damaged.
    SandboxBlocked,
    /// The body is too large.
    RequestTooLarge,
    /// A token, or a file that the policy names, could not be obtained.
    CredentialUnavailable,
    /// The cgroup, the interface or the network namespace cannot be contained.
    CannotEnforce,
    /// The kit's directory cannot be written.
    KitUnwritable,
    /// The engine could not do its part, such as saving state.
    Internal,
    /// The engine cannot write its audit log.
    Unavailable,
}

impl ErrorCode {
    pub fn with_message(self, cause: impl Display) -> ApiError {
        ApiError {
            code: self,
            // The alternate form includes the causes of an `anyhow::Error`.
            message: format!("{cause:#}"),
        }
    }
}

/// Why a call failed.
#[derive(Debug, thiserror::Error, Serialize, Deserialize, JsonSchema)]
#[error("{message}")]
pub struct ApiError {
    pub code: ErrorCode,
    /// The cause and the fix, for a person. It never quotes a secret.
    pub message: String,
}

/// The body of every response whose status is not 200.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub error: ApiError,
}

pub trait WithCode<T> {
    fn with_code(self, code: ErrorCode) -> Result<T, ApiError>;
}

impl<T, E: Display> WithCode<T> for Result<T, E> {
    fn with_code(self, code: ErrorCode) -> Result<T, ApiError> {
        self.map_err(|cause| code.with_message(cause))
    }
}
