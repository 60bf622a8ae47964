//! Renders a refusal in the error format of each of AWS's protocols, so that SDKs display it.

use serde_json::json;

use crate::base::refusal::{Reason, Refusal, Retry};
use crate::policy::AwsApi;
use crate::service::context::ErrorResponse;

/// Returns `refusal` of a request for `path` as an error of `api`.
pub(crate) fn render_refusal(
    api: &AwsApi,
    refusal: &Refusal,
    message: &str,
    path: &str,
) -> ErrorResponse {
    // SDKs decide by the code whether to retry.
    let code = match (refusal.reason, refusal.retry) {
        (Reason::MalformedRequest | Reason::RequestTooLarge, _) => "InvalidRequest",
        (_, Retry::Never) if api.protocol.contains("json") => "AccessDeniedException",
        (_, Retry::Never) => "AccessDenied",
        (Reason::LimitExceeded, _) => "Throttling",
        _ => "ServiceUnavailable",
    };
    let text = message
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    let error = format!("<Error><Code>{code}</Code><Message>{text}</Message></Error>");
    let (media_type, body) = match api.protocol {
        _ if api.is_s3() => ("application/xml", error.into()),
        _ if path.starts_with("/service/") && path.contains("/operation/") => (
            "application/cbor",
            encode_cbor_map([("__type", code), ("message", message)]),
        ),
        "ec2" => (
            "text/xml",
            format!("<Response><Errors>{error}</Errors></Response>").into(),
        ),
        "query" | "rest-xml" => (
            "text/xml",
            format!("<ErrorResponse>{error}</ErrorResponse>").into(),
        ),
        _ => (
            "application/json",
            json!({ "__type": code, "message": message })
                .to_string()
                .into(),
        ),
    };
    ErrorResponse {
        status: None,
        media_type,
        body,
        is_status_retried: false,
    }
}

/// Encodes a map of text strings, as in RFC 8949.
fn encode_cbor_map(entries: [(&str, &str); 2]) -> Vec<u8> {
    const MAP_OF_TWO_ENTRIES: u8 = 0xa2;
    const TEXT_WITH_32_BIT_LENGTH: u8 = 0x7a;
    let mut bytes = vec![MAP_OF_TWO_ENTRIES];
    for text in entries.into_iter().flat_map(<[&str; 2]>::from) {
        bytes.push(TEXT_WITH_32_BIT_LENGTH);
        bytes.extend((text.len() as u32).to_be_bytes());
        bytes.extend(text.as_bytes());
    }
    bytes
}
