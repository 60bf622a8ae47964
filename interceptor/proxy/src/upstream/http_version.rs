//! Converts a request to the HTTP version of its upstream connection.

use http::header::{COOKIE, HOST, MAX_FORWARDS, PROXY_AUTHORIZATION, TRANSFER_ENCODING};
use http::uri::Scheme;
use http::{HeaderValue, Request, Uri, Version};
use http_body::Body;

use super::body::UpstreamBody;
use crate::base::origin::Origin;

/// Moves the URI's authority to `Host`, joins HTTP/2 cookie fields, and sets the body's framing.
pub(super) fn convert_to_http1(request: &mut Request<UpstreamBody>) {
    if let Some(authority) = request.uri().authority() {
        let host = HeaderValue::from_str(authority.as_str());
        let target = request
            .uri()
            .path_and_query()
            .cloned()
            .map(Uri::from)
            .unwrap_or_default();
        *request.uri_mut() = target;
        if let Ok(host) = host {
            request.headers_mut().entry(HOST).or_insert(host);
        }
    }
    if request.version() == Version::HTTP_2 {
        let cookie_pairs: Vec<_> = request
            .headers()
            .get_all(COOKIE)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect();
        if cookie_pairs.len() > 1
            && let Ok(cookie) = HeaderValue::from_bytes(&cookie_pairs.join(&b"; "[..]))
        {
            request.headers_mut().insert(COOKIE, cookie);
        }
    }
    // Without `Transfer-Encoding`, hyper omits the body of a GET of unknown length.
    if !request.body().is_end_stream() && request.body().size_hint().exact().is_none() {
        request.headers_mut().remove(http::header::CONTENT_LENGTH);
        request
            .headers_mut()
            .insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    *request.version_mut() = Version::HTTP_11;
}

/// Addresses the HTTP/1 `request` to an HTTP proxy that forwards it to `origin`.
pub(super) fn convert_to_absolute_form(
    request: &mut Request<UpstreamBody>,
    origin: &Origin,
    authorization: &Option<HeaderValue>,
) {
    let mut uri_parts = request.uri().clone().into_parts();
    uri_parts.scheme = Some(Scheme::HTTP);
    uri_parts.authority = origin.endpoint.format_with_port().try_into().ok();
    *request.uri_mut() = Uri::from_parts(uri_parts).unwrap_or_default();
    // With the value 0, the proxy itself would answer a TRACE, and quote its login.
    request.headers_mut().remove(MAX_FORWARDS);
    if let Some(authorization) = authorization {
        (request.headers_mut()).insert(PROXY_AUTHORIZATION, authorization.clone());
    }
}

/// Moves `Host` to the URI's authority, with the scheme of `origin`.
pub(super) fn convert_to_http2(request: &mut Request<UpstreamBody>, origin: &Origin) {
    if let Some(host) = request.headers_mut().remove(HOST) {
        let mut uri_parts = request.uri().clone().into_parts();
        uri_parts.scheme = Some(if origin.is_tls {
            Scheme::HTTPS
        } else {
            Scheme::HTTP
        });
        uri_parts.authority = host.as_bytes().try_into().ok();
        // Without an authority, hyper refuses to send it.
        *request.uri_mut() = Uri::from_parts(uri_parts).unwrap_or_default();
    }
    *request.version_mut() = Version::HTTP_2;
}
