//! Formats refusals so that Snowflake's drivers display the final ones and retry the others.

use http::StatusCode;
use serde_json::json;

use crate::base::refusal::{Refusal, Retry};
use crate::service::context::ErrorResponse;

/// Ends the refusal of a body that has a placeholder.
pub(crate) const MISUSE_ADVICE: &str = ". It is never data: Snowflake takes it only as the \
     password or token of a login, or as a bearer token";

/// Not one of Snowflake's own codes, some of which make a driver renew or poll.
const ERROR_CODE: &str = "399999";
/// "Insufficient privilege". The Node.js driver repeats a query unless its error has a state.
const SQL_STATE: &str = "42501";

/// Returns the response for `refusal` of a request for `path`, with the text `message`.
pub(crate) fn render_refusal(refusal: &Refusal, message: &str, path: &str) -> ErrorResponse {
    // A driver retries 429 and 5xx with the same `requestId`, so the statement runs once. After a
    // final error, the application would retry with a new `requestId`.
    if refusal.retry != Retry::Never || path.starts_with("/api/v2/") {
        return ErrorResponse {
            status: None,
            media_type: "application/json",
            body: json!({ "code": ERROR_CODE, "message": message })
                .to_string()
                .into(),
            is_status_retried: true,
        };
    }
    let data = json!({ "sqlState": SQL_STATE });
    ErrorResponse {
        // Drivers retry other statuses for minutes, and don't display their bodies.
        status: Some(StatusCode::OK),
        media_type: "application/json",
        body: json!({ "success": false, "code": ERROR_CODE, "message": message, "data": data })
            .to_string()
            .into(),
        is_status_retried: true,
    }
}
