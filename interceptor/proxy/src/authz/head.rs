//! Reads request heads, and checks that each has one host, one method, one URL and a bounded size.

use base64::Engine as _;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use bytes::Bytes;
use http::header::HOST;
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, Request, Uri};

use crate::base::host::{Endpoint, Host};
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::Limits;

/// The audit log's name for the `Authorization` header.
pub(crate) const AUTHORIZATION_LABEL: &str = "header:authorization";

/// Accepts all input that any server accepts.
const LENIENT_BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Returns the host in the `Host` header of `head`.
pub fn get_host(head: &Parts) -> Option<Host> {
    let (host, _) = split_port(head.headers.get(HOST)?.to_str().ok()?);
    host.parse().ok()
}

/// Returns a head with `method`, `url` and no headers.
pub(crate) fn create_without_headers(method: &Method, url: &Uri) -> Parts {
    let (mut head, ()) = Request::new(()).into_parts();
    (head.method, head.uri) = (method.clone(), url.clone());
    head
}

/// Refuses `head` unless it names exactly one host, which is that of `origin`.
pub(crate) fn check_host(origin: &Origin, head: &Parts) -> Result<(), Refusal> {
    let mut headers = head.headers.get_all(HOST).iter().map(HeaderValue::as_bytes);
    let (first_header, second_header) = (headers.next(), headers.next());
    let url_authority = head.uri.authority().map(|it| it.as_str().as_bytes());
    let mut authorities = [first_header, second_header, url_authority]
        .into_iter()
        .flatten();
    if authorities.any(|authority| !matches_authority(&origin.endpoint, authority)) {
        return Err(Reason::HostMismatch.with_message(format!(
            "the connection is to {}, but the request names another host",
            origin.endpoint
        )));
    }
    if second_header.is_some() || first_header.or(url_authority).is_none() {
        return Err(
            Reason::MalformedRequest.with_message("a request needs exactly one Host header")
        );
    }
    let scheme = if origin.is_tls { "https" } else { "http" };
    if head.uri.scheme_str().is_some_and(|other| other != scheme) {
        return Err(Reason::HostMismatch.with_message(format!("the URL's scheme must be {scheme}")));
    }
    Ok(())
}

/// Refuses `head` if its target isn't a path or it is too large.
pub(crate) fn check_structure(head: &Parts, limits: &Limits) -> Result<(), Refusal> {
    if head.method == Method::CONNECT || !head.uri.path().starts_with('/') {
        return Err(Reason::MalformedRequest.with_message("the request's target must be a path"));
    }
    let mut size = head.uri.path_and_query().map_or(0, |it| it.as_str().len());
    for (name, value) in &head.headers {
        size += name.as_str().len() + value.len() + ": \r\n".len();
    }
    if size > limits.header_bytes {
        return Err(Refusal::size_limit_exceeded(
            "the request's headers are",
            "header_bytes",
            limits.header_bytes,
        ));
    }
    Ok(())
}

/// Returns whether a server could read `name` as `expected`. CGI gateways read `_` as `-`.
pub(crate) fn is_same_header(name: &HeaderName, expected: &str) -> bool {
    let normalize = |byte| if byte == b'_' { b'-' } else { byte };
    name.as_str().len() == expected.len()
        && (name.as_str().bytes().map(normalize)).eq(expected.bytes().map(normalize))
}

/// Returns whether `value` contains `word` in any ASCII letter case.
pub(crate) fn contains_ignore_case(value: &HeaderValue, word: &str) -> bool {
    let mut windows = value.as_bytes().windows(word.len());
    windows.any(|window| window.eq_ignore_ascii_case(word.as_bytes()))
}

/// Returns the credentials after the authentication `scheme` in a header's `value`.
pub(crate) fn strip_scheme<'v>(value: &'v [u8], scheme: &str) -> Option<&'v [u8]> {
    let (first_word, rest) = value.split_at_checked(scheme.len())?;
    let is_separated = rest.first().is_none_or(u8::is_ascii_whitespace);
    (is_separated && first_word.eq_ignore_ascii_case(scheme.as_bytes())).then(|| rest.trim_ascii())
}

/// Returns the `user:password` of a Basic `value`.
pub(crate) fn decode_basic(value: &[u8]) -> Option<Vec<u8>> {
    LENIENT_BASE64.decode(strip_scheme(value, "Basic")?).ok()
}

/// Returns the bytes before `placeholder`, if `value` is exactly `scheme` and `placeholder`.
pub(crate) fn get_placeholder_prefix(
    value: &HeaderValue,
    scheme: Option<&str>,
    placeholder: &str,
) -> Option<Bytes> {
    let value = value.as_bytes();
    let token = scheme.map_or(Some(value), |scheme| strip_scheme(value, scheme))?;
    let prefix = value.strip_suffix(placeholder.as_bytes());
    Some(match prefix.filter(|_| token.len() == placeholder.len())? {
        b"Bearer " => Bytes::from_static(b"Bearer "),
        other => Bytes::copy_from_slice(other),
    })
}

fn matches_authority(endpoint: &Endpoint, authority: &[u8]) -> bool {
    let Some((host, port)) = str::from_utf8(authority).ok().map(split_port) else {
        return false;
    };
    port.is_none_or(|port| !port.starts_with('+') && port.parse() == Ok(endpoint.port))
        && host.eq_ignore_ascii_case(endpoint.host.as_str())
}

fn split_port(authority: &str) -> (&str, Option<&str>) {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, Some(port)),
        _ => (authority, None),
    };
    let ipv6_literal = (host.strip_prefix('['))
        .and_then(|host| host.strip_suffix(']'))
        .filter(|address| address.contains(':'));
    (
        ipv6_literal.or(host.strip_suffix('.')).unwrap_or(host),
        port,
    )
}
