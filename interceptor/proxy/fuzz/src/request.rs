//! Parses the HTTP/1.1 request in a target's input.

use bytes::Bytes;
use http::Request;
use http::request::Parts;

/// Returns the head and the body of the request in `text`.
pub fn parse_request(text: impl Into<Bytes>) -> Option<(Parts, Bytes)> {
    let text = text.into();
    let mut fields = [httparse::EMPTY_HEADER; 32];
    let mut parsed = httparse::Request::new(&mut fields);
    let httparse::Status::Complete(length) = parsed.parse(&text).ok()? else {
        return None;
    };
    let request = Request::builder().method(parsed.method?).uri(parsed.path?);
    let request =
        (parsed.headers.iter()).fold(request, |it, field| it.header(field.name, field.value));
    Some((request.body(()).ok()?.into_parts().0, text.slice(length..)))
}
