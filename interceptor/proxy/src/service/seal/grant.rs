//! Detects a token request that logs in to an account of the sandbox's choice.
//!
//! The service's credential then authenticates at most the OAuth client, and the token that comes
//! back can be somebody else's.

use http::request::Parts;
use memchr::memmem;

use super::sent_text::normalize;
use crate::authz::PlaceholderScanner;
use crate::authz::method_override::BodyFormats;
use crate::base::parameter::split_pairs;

/// How the name of a parameter that selects the account ends, in OAuth and in other logins.
const CREDENTIAL_SUFFIXES: [&str; 9] = [
    "assertion",
    "code",
    "credential",
    "credentials",
    "jwt",
    "key",
    "password",
    "secret",
    "token",
];

/// Returns whether the query of `head` or its decoded `body` could have a credential that is
/// neither a placeholder nor a handle.
pub(super) fn has_foreign_grant(head: &Parts, body: &[u8], scanner: &PlaceholderScanner) -> bool {
    // The request is refused if a placeholder is anywhere but alone in an authentication field.
    let is_foreign = |value: &[u8]| !value.is_empty() && scanner.patterns().find(value).is_none();
    let has_foreign_pair = |text: &[u8]| {
        split_pairs(text)
            .any(|it| is_credential_name(it.raw_name()) && is_foreign(&it.decode_value()))
    };
    if has_foreign_pair(head.uri.query().unwrap_or_default().as_bytes()) {
        return true;
    }
    let is_multipart = BodyFormats::detect(head).is_multipart;
    let is_form = body.iter().all(|it| it.is_ascii_graphic() || *it == b' ')
        && body.first().is_none_or(u8::is_ascii_alphanumeric);
    if !is_multipart && is_form {
        return has_foreign_pair(body);
    }
    if !is_multipart && let Some(has_foreign_member) = find_foreign_member(body, is_foreign) {
        // A string can have pairs too, for a server that reads the body as a form.
        return has_foreign_member || body.contains(&b'&') && has_foreign_pair(body);
    }
    // In any other format, the name alone counts.
    normalize(body).is_none_or(|text| {
        (CREDENTIAL_SUFFIXES.iter()).any(|name| memmem::find(&text, name.as_bytes()).is_some())
    })
}

/// Returns whether a server could read `raw_name` as a credential's, or as an element of one.
fn is_credential_name(raw_name: &[u8]) -> bool {
    let name = Vec::from_iter(percent_encoding::percent_decode(raw_name));
    name.split(|byte| b"[\0".contains(byte)).any(|part| {
        normalize(part).is_none_or(|part| {
            (CREDENTIAL_SUFFIXES.iter()).any(|suffix| part.ends_with(suffix.as_bytes()))
        })
    })
}

/// Returns whether any member of `document`, at any depth, is a credential that satisfies
/// `is_foreign`. Returns `None` if `document` isn't JSON. A parsed tree would hide repeated keys.
fn find_foreign_member(document: &[u8], is_foreign: impl Fn(&[u8]) -> bool) -> Option<bool> {
    serde_json::from_slice::<serde::de::IgnoredAny>(document).ok()?;
    let mut rest = document;
    while let Some(index) = memchr::memchr(b'"', rest) {
        let (text, after_text) = split_string(&rest[index..])?;
        rest = after_text;
        if let Some(value) = rest.trim_ascii_start().strip_prefix(b":")
            && is_credential_name(text.as_bytes())
            && match value.trim_ascii_start() {
                value @ [b'"', ..] => is_foreign(split_string(value)?.0.as_bytes()),
                // A literal is no credential, and an object's own members are checked.
                value => !matches!(value, [b'n' | b't' | b'f' | b'{', ..]),
            }
        {
            return Some(true);
        }
    }
    Some(false)
}

/// Returns the JSON string that starts `text`, and what follows it.
fn split_string(text: &[u8]) -> Option<(String, &[u8])> {
    let mut values = serde_json::Deserializer::from_slice(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}
