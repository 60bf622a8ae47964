//! Refuses headers that make some servers use another method, URL or host than the authorized one.

use http::header::{CONNECTION, FORWARDED, HOST};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method};

use super::head::{contains_ignore_case, is_same_header};
use super::permit::{BodyHandling, InjectionTarget, Permit, Scope};
use crate::base::refusal::{Reason, Refusal};

const METHOD_HEADERS: [&str; 5] = [
    "x-forwarded-method",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-method",
];
const HOST_HEADERS: [&str; 5] = [
    "x-forwarded-host",
    "x-forwarded-server",
    "x-host",
    "x-http-host-override",
    "x-original-host",
];
const PATH_HEADERS: [&str; 7] = [
    "x-envoy-original-path",
    "x-forwarded-path",
    "x-forwarded-prefix",
    "x-forwarded-uri",
    "x-original-uri",
    "x-original-url",
    "x-rewrite-url",
];
/// The methods that an override may name. A server responds to others, such as TRACE, with the
/// request's credential.
const OVERRIDING_METHODS: [&str; 8] = [
    "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "MERGE",
];

/// Refuses `head`, whose host has been checked, if a header could change what was authorized.
/// `allows_any_method` returns whether the authorization holds for other methods too.
pub(crate) fn check_headers(
    head: &Parts,
    allows_any_method: impl Fn() -> bool,
) -> Result<(), Refusal> {
    for (name, value) in &head.headers {
        let overridden_part = match name.as_str().as_bytes() {
            [b'x', ..] if is_listed(name, &METHOD_HEADERS) => {
                let is_known = (OVERRIDING_METHODS.iter())
                    .any(|method| value.as_bytes().eq_ignore_ascii_case(method.as_bytes()));
                (!is_known || !allows_any_method()).then_some("method")
            }
            [b'x', ..] if is_listed(name, &HOST_HEADERS) => {
                (!is_own_host(head, value.as_bytes())).then_some("host")
            }
            [b'x', ..] if is_listed(name, &PATH_HEADERS) => Some("path"),
            _ if name == FORWARDED => has_other_host(head, value).then_some("host"),
            // `Connection` names headers to remove, and these must reach the server as checked.
            _ if name == CONNECTION => (["content-", "host"].iter())
                .any(|word| contains_ignore_case(value, word))
                .then_some("host or body"),
            _ => None,
        };
        if let Some(part) = overridden_part {
            return Err(Reason::MalformedRequest.with_message(format!(
                "the {name} header could make the server read another {part} than the one that \
                 the policy allows. Send the request without it"
            )));
        }
    }
    Ok(())
}

/// Returns whether `permit`, which an HTTP API or `[allow] hosts` gave to a request with `method`,
/// would be the same for another method.
pub(crate) fn is_method_independent(permit: &Permit, method: &Method) -> bool {
    // A handle, a path field and a body field are each accepted on certain routes only.
    let has_route_field = matches!(permit.body, BodyHandling::Parse(_))
        || (permit.injections.iter())
            .any(|it| it.issued.is_some() || it.target == InjectionTarget::Path);
    // A service's token responses are sealed by default only for POST.
    let is_sealing_unchanged = permit.scope == Scope::Public || method == Method::POST;
    !permit.depends_on_method && !has_route_field && is_sealing_unchanged
}

fn is_listed(name: &HeaderName, names: &[&str]) -> bool {
    names.iter().any(|known| is_same_header(name, known))
}

fn is_own_host(head: &Parts, host: &[u8]) -> bool {
    let authority = head.uri.authority().map(|it| it.as_str().as_bytes());
    let own_host = authority.or_else(|| head.headers.get(HOST).map(HeaderValue::as_bytes));
    own_host.is_some_and(|own_host| host.eq_ignore_ascii_case(own_host))
}

/// Returns whether a server could find another host in the `Forwarded` header's `value`. Some
/// search it for `host=`, also inside a quoted string or at the end of another name.
fn has_other_host(head: &Parts, value: &HeaderValue) -> bool {
    let text = value.as_bytes().to_ascii_lowercase();
    memchr::memmem::find_iter(&text, "host").any(|index| {
        let rest = text[index + "host".len()..].trim_ascii_start();
        rest.strip_prefix(b"=").is_some_and(|rest| {
            let host = (rest.split(|byte| matches!(byte, b';' | b',')).next()).unwrap_or_default();
            match host.trim_ascii() {
                [b'"', host @ .., b'"'] | host => !is_own_host(head, host),
            }
        })
    })
}
