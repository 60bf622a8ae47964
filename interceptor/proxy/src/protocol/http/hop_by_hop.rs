//! Removes hop-by-hop headers, which apply to one connection and must not be forwarded.

use http::header::{
    CONNECTION, PROXY_AUTHORIZATION, SEC_WEBSOCKET_EXTENSIONS, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::base::refusal::{Reason, Refusal};

/// WebSocket is relayed. Clients offer the others on ordinary requests, and continue in HTTP/1.1 if
/// the server ignores the offer.
const SUPPORTED_UPGRADES: [&str; 5] = ["websocket", "h2c", "h2", "HTTP", "TLS"];

pub(super) fn is_websocket(headers: &HeaderMap) -> bool {
    headers
        .get(UPGRADE)
        .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Refuses a request whose `headers` ask for a protocol that the scan can't read. Without its
/// `Upgrade` header, the server would report an unrelated error.
pub(super) fn check_upgrade(headers: &HeaderMap) -> Result<(), Refusal> {
    let is_supported = |protocol: &str| {
        let name = protocol.split('/').next().unwrap_or_default();
        (SUPPORTED_UPGRADES.iter()).any(|known| name.eq_ignore_ascii_case(known))
    };
    match list_tokens(headers, UPGRADE).next() {
        Some(protocol)
            if has_token(headers, CONNECTION, "upgrade")
                && !list_tokens(headers, UPGRADE).any(is_supported) =>
        {
            Err(Reason::RouteNotAllowed.with_message(format!(
                "the request asks for an upgrade to {protocol:.32}, and only WebSocket is relayed. \
                 Another protocol needs the host in `[allow] tcp`, where it gets no credential"
            )))
        }
        _ => Ok(()),
    }
}

fn list_tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let values = headers.get_all(name).into_iter();
    (values.filter_map(|value| value.to_str().ok()))
        .flat_map(|value| value.split(','))
        .map(str::trim)
        .filter(|token| !token.is_empty())
}

fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    list_tokens(headers, name).any(|word| word.eq_ignore_ascii_case(token))
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        *name,
        CONNECTION | PROXY_AUTHORIZATION | TE | TRANSFER_ENCODING | UPGRADE
    ) || matches!(name.as_str(), "keep-alive" | "proxy-connection")
}

/// With `keeps_websocket`, keeps that upgrade but no extension: the scan can't read compressed frames.
pub(super) fn strip_headers(headers: &mut HeaderMap, keeps_websocket: bool) {
    if !headers.keys().any(is_hop_by_hop) {
        return;
    }
    let accepts_trailers = has_token(headers, TE, "trailers");
    let listed_names = list_tokens(headers, CONNECTION).filter_map(|word| word.parse().ok());
    let fixed_names = headers.keys().filter(|name| is_hop_by_hop(name)).cloned();
    let removed_names: Vec<HeaderName> = (listed_names.filter(|name| headers.contains_key(name)))
        .chain(fixed_names)
        .collect();
    for name in removed_names {
        headers.remove(name);
    }
    if accepts_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if keeps_websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
        headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    }
}
