//! Maps the registry's errors to HTTP.

use http::StatusCode;

use crate::registry::error::ErrorCode;

/// Returns the status of a response that reports `code`.
pub fn get_http_status(code: ErrorCode) -> StatusCode {
    match code {
        ErrorCode::InvalidRequest | ErrorCode::InvalidPolicy => StatusCode::BAD_REQUEST,
        ErrorCode::Forbidden => StatusCode::FORBIDDEN,
        ErrorCode::NotFound => StatusCode::NOT_FOUND,
        ErrorCode::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        ErrorCode::Conflict | ErrorCode::SandboxBlocked => StatusCode::CONFLICT,
        ErrorCode::RequestTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorCode::CredentialUnavailable | ErrorCode::CannotEnforce | ErrorCode::KitUnwritable => {
            StatusCode::UNPROCESSABLE_ENTITY
        }
        ErrorCode::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
    }
}
