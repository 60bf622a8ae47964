//! Turns a refusal into a response. A client displays a final refusal, and retries a fault.

use std::sync::Arc;

use http::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode, Version};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::json;

use super::response_body::ResponseBody;
use crate::base::media_type::is_grpc;
use crate::base::refusal::{Reason, Refusal, Retry};
use crate::sandbox::Operation;
use crate::service::format_refusal;

const GRPC_UNAVAILABLE: u16 = 14;
const GRPC_FAILED_PRECONDITION: u16 = 9;
const GRPC_ESCAPES: &AsciiSet = &CONTROLS.add(b'%');

/// The clients that display only their own error format, whatever the service.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ClientKind {
    Grpc,
    Git,
    /// pip, when it reads an index. It hides an error status, and prints an unknown media type.
    PipIndex,
    Other,
}

impl ClientKind {
    pub fn detect(head: &Parts) -> Self {
        let user_agent = head.headers.get(USER_AGENT);
        if head.version == Version::HTTP_2 && is_grpc(&head.headers) {
            Self::Grpc
        } else if user_agent.is_some_and(|agent| agent.as_bytes().starts_with(b"git/")) {
            Self::Git
        } else if user_agent.is_some_and(|agent| agent.as_bytes().starts_with(b"pip/"))
            && (head.headers.get(ACCEPT))
                .is_some_and(|it| it.as_bytes().starts_with(b"application/vnd.pypi.simple"))
        {
            Self::PipIndex
        } else {
            Self::Other
        }
    }
}

/// Returns the HTTP status, the error type of RFC 9209, and the gRPC status for `reason`.
fn get_codes(reason: Reason) -> (StatusCode, &'static str, u16) {
    match reason {
        Reason::PlaceholderMisuse
        | Reason::ForeignCredential
        | Reason::HostNotAllowed
        | Reason::HostMismatch
        | Reason::RouteNotAllowed => (StatusCode::FORBIDDEN, "http_request_denied", 7),
        Reason::MalformedRequest | Reason::ClientTlsFailed => {
            (StatusCode::BAD_REQUEST, "http_request_error", 3)
        }
        Reason::RequestTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "http_request_error", 8),
        Reason::LimitExceeded => (StatusCode::TOO_MANY_REQUESTS, "http_request_denied", 8),
        Reason::CredentialUnavailable => {
            (StatusCode::SERVICE_UNAVAILABLE, "proxy_internal_error", 14)
        }
        Reason::UpstreamUnreachable => (StatusCode::BAD_GATEWAY, "destination_unavailable", 14),
        Reason::SecretReflected => (StatusCode::BAD_GATEWAY, "proxy_internal_response", 13),
    }
}

fn format_proxy_status(reason: Reason) -> String {
    let (_, error_type, _) = get_codes(reason);
    format!("interceptor; error={error_type}; details=\"{reason}\"")
}

fn format_default_body(reason: Reason, message: &str) -> String {
    let body = json!({ "error": message, "reason": reason, "message": message });
    format!("{body}\n")
}

/// Returns the response for `refusal`, in the format of `client_kind` or else of the service.
pub(super) fn render_response(
    operation: &Arc<Operation>,
    client_kind: ClientKind,
    refusal: &Refusal,
) -> Response<ResponseBody> {
    let (reason, message) = (refusal.reason, format_refusal(refusal));
    let (mut status, _, mut grpc_status) = get_codes(reason);
    let is_final = refusal.retry == Retry::Never;
    let mut headers = vec![("proxy-status", format_proxy_status(reason))];
    if is_final && status.is_server_error() {
        // Model SDKs retry a 5xx status unless this header is set.
        headers.push(("x-should-retry", "false".into()));
    }
    if let Retry::AfterSeconds(seconds) = refusal.retry {
        headers.push(("retry-after", seconds.to_string()));
    }
    if is_final && grpc_status == GRPC_UNAVAILABLE {
        grpc_status = GRPC_FAILED_PRECONDITION;
    }
    let snapshot = operation.sandbox().load_snapshot();
    let service_error = (snapshot.authorizer).render_refusal(
        &operation.origin,
        refusal,
        &message,
        operation.path(),
    );
    // Such clients retry the status exactly as they retry a disconnection.
    let is_status_retried = client_kind == ClientKind::Grpc
        || service_error
            .as_ref()
            .is_some_and(|error| error.is_status_retried);
    let (media_type, body) = match (client_kind, service_error) {
        (ClientKind::Grpc, _) => {
            status = StatusCode::OK;
            let escaped = utf8_percent_encode(&message, GRPC_ESCAPES).to_string();
            headers.extend([
                ("grpc-status", grpc_status.to_string()),
                ("grpc-message", escaped),
            ]);
            ("application/grpc", Vec::new())
        }
        (ClientKind::Git, _) => ("text/plain; charset=utf-8", format!("{message}\n").into()),
        (_, Some(error)) => {
            status = error.status.unwrap_or(status);
            (error.media_type, error.body)
        }
        (_, None) => (
            "application/json",
            format_default_body(reason, &message).into(),
        ),
    };
    if client_kind == ClientKind::PipIndex && status == StatusCode::FORBIDDEN {
        status = StatusCode::OK;
        headers.push(("content-type", format!("{media_type}; error={message:?}")));
        headers.push(("cache-control", "no-store".into()));
    }
    let (status, media_type, body) = match &refusal.report {
        Some(report) => (StatusCode::OK, report.media_type, report.body.clone()),
        None => (status, media_type, body.into()),
    };
    let mut response = Response::new(ResponseBody::from_bytes(operation.clone(), body));
    *response.status_mut() = status;
    (response.headers_mut()).insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    for (name, value) in headers {
        if let Ok(value) = value.try_into() {
            response.headers_mut().insert(name, value);
        }
    }
    if !is_status_retried {
        response.extensions_mut().insert(refusal.retry);
    }
    response
}

/// Returns the error that replaces `response`, if it stands for an upstream that sent no response.
/// The client then applies its retry rules for a disconnection, as with no proxy. A 502 would make
/// some clients repeat a POST, and others fail a GET.
///
/// `is_reused_http1` says that the client's connection is HTTP/1 and has carried an earlier request.
pub(super) fn get_reset(
    response: &Response<ResponseBody>,
    is_reused_http1: bool,
) -> Option<h2::Error> {
    if response.status() != StatusCode::BAD_GATEWAY {
        return None;
    }
    match response.extensions().get()? {
        Retry::Unprocessed => Some(h2::Reason::REFUSED_STREAM.into()),
        // Clients repeat a request when a reused connection closes, as that suggests an idle
        // timeout. Here the upstream connection was new, so the request was probably processed.
        Retry::Disconnected { was_reused: false } if is_reused_http1 => None,
        Retry::Disconnected { .. } | Retry::ReusedConnectionReset => {
            Some(h2::Reason::INTERNAL_ERROR.into())
        }
        Retry::Never | Retry::Later | Retry::AfterSeconds(_) => None,
    }
}

/// Returns the status and the whole HTTP/1.1 response for a head that couldn't be parsed.
pub(super) fn render_parse_error(refusal: &Refusal) -> (StatusCode, String) {
    let (status, ..) = get_codes(refusal.reason);
    let body = format_default_body(refusal.reason, &format_refusal(refusal));
    let response = format!(
        "HTTP/1.1 {status}\r\nproxy-status: {}\r\ncontent-type: application/json\r\n\
         content-length: {}\r\nconnection: close\r\n\r\n{body}",
        format_proxy_status(refusal.reason),
        body.len()
    );
    (status, response)
}
