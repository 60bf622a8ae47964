//! Recognizes media types that change how a body is timed or parsed.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

const GRPC: &[u8] = b"application/grpc";

/// Returns whether `headers` have a gRPC media type.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    let media_type = headers
        .get(CONTENT_TYPE)
        .map_or(&[][..], |value| value.as_bytes());
    media_type
        .windows(GRPC.len())
        .any(|window| window.eq_ignore_ascii_case(GRPC))
}

/// Returns whether `headers` have one `Content-Type`, which is a URL-encoded form in a charset that
/// extends ASCII.
pub fn is_form(headers: &HeaderMap) -> bool {
    let mut values = headers.get_all(CONTENT_TYPE).iter();
    let single_value = values.next().filter(|_| values.next().is_none());
    let media = single_value.and_then(|value| value.to_str().ok()?.parse::<mime::Mime>().ok());
    media.is_some_and(|media| {
        media.essence_str() == mime::APPLICATION_WWW_FORM_URLENCODED.essence_str()
            && media.params().all(|(name, value)| {
                name == mime::CHARSET
                    && ["utf-8", "iso-8859-1", "us-ascii"].contains(&value.as_str())
            })
    })
}
