//! A stage's credential never reaches the sandbox, and leaves only in its authentication field.
//!
//! The input is the response to a query, an empty line, and an HTTP/1.1 request head. In the head,
//! `$H` stands for the first handle in the rewritten response.

use std::sync::LazyLock;

use http::request::Parts;
use interceptor_proxy::authz::{Secret, apply_permit, head::get_host};
use interceptor_proxy::base::origin::Origin;
use interceptor_proxy::service::{Authorization, AuthorizedRequest, Authorizer, HandlerOutput};
use serde_json::Value;

use crate::request::parse_request;

const POLICY: &str = "[service.snowflake]
account = 'acme'
token.env = 'T'
stages = ['https://acme.blob.core.windows.net/ours/', 'https://storage.googleapis.com/ours/']";
const QUERY: &str =
    "POST /queries/v1/query-request HTTP/1.1\nHost: acme.snowflakecomputing.com\n\n";

static AUTHORIZER: LazyLock<Authorizer> =
    LazyLock::new(|| Authorizer::offline(POLICY.parse().unwrap()).unwrap());

pub fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (response, request) = text.split_once("\n\n").unwrap_or((&text, ""));
    let [whole, bytewise] = [usize::MAX, 1].map(|it| rewrite_response(response, it));
    assert_eq!(
        whole.as_ref().map(String::len),
        bytewise.as_ref().map(String::len)
    );
    let Some(output) = bytewise else { return false };
    let prefix = AUTHORIZER.placeholders().handle_key().prefix().as_str();
    check_response(response, &output, prefix);
    let Some(start) = output.find(prefix) else {
        return false;
    };
    let handle = output[start..].split(['"', '&']).next().unwrap();
    check_request(&request.replace("$H", handle), handle).is_some()
}

fn rewrite_response(response: &str, piece_bytes: usize) -> Option<String> {
    let (_, request) = authorize_request(&parse_head(QUERY).unwrap()).unwrap();
    let mut handler = AUTHORIZER.create_response_handler(&request).unwrap();
    let mut output = HandlerOutput::default();
    for piece in response.as_bytes().chunks(piece_bytes) {
        handler.process_chunk(piece, &mut output).ok()?;
    }
    handler.finish(&mut output).ok()?;
    Some(String::from_utf8(output.body).unwrap())
}

/// As serde_json reads them, `output` differs from `response` only by a handle for each credential.
fn check_response(response: &str, output: &str, prefix: &str) {
    let Ok(mut expected) = serde_json::from_str::<Value>(response) else {
        return;
    };
    let mut actual: Value = serde_json::from_str(output).unwrap();
    for stage in ["stageInfo", "uploadInfo"] {
        for key in ["AZURE_SAS_TOKEN", "GCS_ACCESS_TOKEN"] {
            let pointer = format!("/data/{stage}/creds/{key}");
            let credential = expected.pointer_mut(&pointer);
            if let Some(credential) = credential.filter(|it| it.is_string() && *it != "") {
                credential.take();
                let sealed = actual.pointer_mut(&pointer).unwrap().take();
                assert!(sealed.as_str().unwrap().contains(prefix), "{sealed}");
            }
        }
    }
    assert_eq!(actual, expected);
}

/// Returns `Some` if `request` gets a secret. Only the handle's field may change.
fn check_request(request: &str, handle: &str) -> Option<()> {
    let mut head = parse_head(request)?;
    let (origin, request) = authorize_request(&head)?;
    let original = head.clone();
    apply_permit(request.permit(), &[] as &[Box<Secret>], &origin, &mut head).ok()?;
    assert!(!format!("{head:?}").contains(handle));
    if request.permit().injections().is_empty() {
        return None;
    }
    assert!(!origin.endpoint.host.as_str().contains("snowflake"));
    let list_fields = |head: &Parts| {
        let url = head.uri.to_string();
        let parameters = url.split(['?', '&']).map(str::to_owned);
        let headers = (head.headers.iter())
            .map(|(name, value)| format!("{name}: {}", value.as_bytes().escape_ascii()));
        Vec::from_iter(parameters.chain(headers))
    };
    let (before, after) = (list_fields(&original), list_fields(&head));
    assert_eq!(before.len(), after.len());
    let changed = Vec::from_iter(before.iter().zip(&after).filter(|(old, new)| old != new));
    let [(_, field)] = changed[..] else {
        panic!("{changed:?}")
    };
    let field = percent_encoding::percent_decode_str(field).decode_utf8_lossy();
    assert!(field.starts_with("sig=") || field.starts_with("authorization: Bearer "));
    Some(())
}

fn parse_head(text: &str) -> Option<Parts> {
    parse_request(text.to_owned()).map(|(head, _)| head)
}

fn authorize_request(head: &Parts) -> Option<(Origin, Box<AuthorizedRequest>)> {
    let origin = Origin::tls(get_host(head)?, 443);
    let request = match AUTHORIZER.authorize(&origin, head).ok()? {
        Authorization::Pending(pending) => pending.finish(head).ok()?,
        Authorization::Complete(request) => request,
    };
    Some((origin, request))
}
