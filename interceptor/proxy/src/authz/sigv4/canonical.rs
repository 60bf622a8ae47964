//! Builds the canonical request that a client signed.
//!
//! `aws-sigv4` can't verify: it adds `host` to every request, and HTTP/2 clients sign `:authority`.

use aws_lc_rs::digest::{SHA256, digest};
use http::header::HOST;
use http::request::Parts;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

/// Returns `bytes` in lower-case hex.
pub(in crate::authz) fn encode_hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits
        .map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)]))
        .collect()
}

/// Returns the SHA-256 digest of `payload` in hex.
pub fn hash_payload(payload: &[u8]) -> String {
    encode_hex(digest(&SHA256, payload).as_ref())
}

/// Returns the value of `Host`, or else the URL's authority.
pub(super) fn get_authority(head: &Parts) -> Option<&str> {
    match head.headers.get(HOST) {
        Some(host) => host.to_str().ok(),
        None => head.uri.authority().map(|authority| authority.as_str()),
    }
}

/// Returns `raw_path` as S3 signs it: encoded exactly once, and not normalized.
pub(super) fn encode_s3_path(raw_path: &str) -> String {
    let decoded = Vec::from_iter(percent_decode_str(raw_path));
    percent_encode(&decoded, RESERVED_IN_PATH).to_string()
}

/// Returns `raw_path` as every other service signs it: normalized, and encoded a second time.
pub(super) fn encode_path(raw_path: &str) -> String {
    let mut segments = Vec::new();
    for segment in raw_path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    let end = if raw_path.ends_with('/') && !segments.is_empty() {
        "/"
    } else {
        ""
    };
    let path = format!("/{}{end}", segments.join("/"));
    percent_encode(path.as_bytes(), RESERVED_IN_PATH).to_string()
}

/// Returns the sorted and encoded parameters of `head`, except the signature itself.
pub(super) fn encode_query(head: &Parts) -> String {
    let encode = |text: &str| percent_encode(text.as_bytes(), RESERVED).to_string();
    let parameters = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let parameters = parameters.filter(|(name, _)| name != "X-Amz-Signature");
    let mut pairs = Vec::from_iter(parameters.map(|(name, value)| (encode(&name), encode(&value))));
    pairs.sort();
    Vec::from_iter(pairs.iter().map(|(name, value)| format!("{name}={value}"))).join("&")
}

/// Returns one line for each of the headers `names`.
pub(super) fn encode_headers(head: &Parts, names: &[String]) -> Vec<u8> {
    let mut text = Vec::new();
    for name in names {
        let values = match name.as_str() {
            "host" | ":authority" => vec![get_authority(head).unwrap_or_default().into()],
            name => Vec::from_iter(head.headers.get_all(name).iter().map(|value| {
                let words = value.as_bytes().split(|byte| matches!(byte, b' ' | b'\t'));
                Vec::from_iter(words.filter(|word| !word.is_empty())).join(&b' ')
            })),
        };
        text.extend([name.as_bytes(), b":", &values.join(&b','), b"\n"].concat());
    }
    text
}
