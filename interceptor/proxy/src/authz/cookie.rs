//! Reads the `Cookie` headers of a request.

use std::ops::Range;

use http::HeaderMap;
use http::header::COOKIE;

use crate::base::parameter::may_be_named;

/// Returns the `name=value` pairs of all `Cookie` headers. HTTP/2 clients send one header for each.
pub(crate) fn split_cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(COOKIE).into_iter();
    let cookies = values.flat_map(|value| value.as_bytes().split(|byte| *byte == b';'));
    cookies.map(<[u8]>::trim_ascii).filter(|it| !it.is_empty())
}

/// Returns the value of `cookie`, if its name is exactly `name`.
pub(crate) fn get_value<'c>(cookie: &'c [u8], name: &str) -> Option<&'c [u8]> {
    cookie.strip_prefix(name.as_bytes())?.strip_prefix(b"=")
}

/// Returns the offset of each value in `cookie` that some server could read under `name`. Some
/// servers also start a new cookie after a comma, a space or a quote.
pub(crate) fn find_possible_values(cookie: &[u8], name: &str) -> impl Iterator<Item = usize> {
    let mut next_start = 0;
    memchr::memchr_iter(b'=', cookie).filter_map(move |end| {
        let start = std::mem::replace(&mut next_start, end + 1);
        let preceding = cookie[start..end].trim_ascii_end();
        let last_word = preceding.rsplit(|byte| b", \t\"".contains(byte)).next()?;
        (may_be_named(last_word, name) || may_be_named(preceding, name)).then_some(end + 1)
    })
}

/// Appends `cookie` to the value of a `Cookie` header, and returns its byte range there.
pub(crate) fn append_cookie(header: &mut Vec<u8>, cookie: &[u8]) -> Range<usize> {
    if !header.is_empty() {
        header.extend_from_slice(b"; ");
    }
    header.extend_from_slice(cookie);
    header.len() - cookie.len()..header.len()
}
