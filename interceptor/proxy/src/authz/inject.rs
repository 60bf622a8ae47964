//! Injects secrets. This is the only code that puts a real token into a request.

use std::time::SystemTime;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, COOKIE, HOST};
use http::request::Parts;
use http::{HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use zeroize::Zeroizing;

use super::permit::{Injection, InjectionTarget, Permit};
use super::query::set_path_and_query;
use super::secret::Secret;
use super::sigv4::ChunkedPayload;
use crate::base::aws_keys::AwsKeys;
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal};
use crate::scan::ContentEncoding;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
/// Tokens such as Telegram's have a `:`, and not every server decodes a path before it routes.
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b':').remove(b'@').remove(b'=');
/// The bytes that RFC 6265 excludes from a cookie's value. Cookies have no standard encoding, so a
/// token that is a valid value is sent unchanged.
const RESERVED_IN_COOKIE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b',').add(b';').add(b'\\');

/// Applies the overrides and injections of `permit` to `head`. Returns the encoded body that
/// replaces the sandbox's, if any. Fails if `secrets` lacks one that `permit` names.
///
/// It never searches the request: a token goes only between an injection's prefix and suffix.
pub fn apply_permit(
    permit: &Permit,
    secrets: &[impl AsRef<Secret>],
    origin: &Origin,
    head: &mut Parts,
) -> Result<Option<Bytes>, Refusal> {
    if permit.upstream.host != origin.endpoint.host {
        let host = HeaderValue::from_str(permit.upstream.host.as_str());
        head.headers.insert(HOST, host.map_err(refuse_invalid)?);
    }
    let overrides = &permit.overrides;
    if let Some(target) = &overrides.target {
        set_path_and_query(&mut head.uri, target.to_string().into()).map_err(refuse_invalid)?;
    }
    for (name, value) in &overrides.headers {
        head.headers.insert(name, value.clone());
    }
    let mut body = overrides.body.clone();
    for (index, Injection { target, .. }) in permit.injections.iter().enumerate() {
        if *target != InjectionTarget::AwsSignature
            && permit.injections[..index]
                .iter()
                .all(|it| it.target != *target)
        {
            let injections = permit.injections.iter().filter(|it| it.target == *target);
            set_target(target, splice_tokens(injections, secrets)?, head, &mut body)?;
        }
    }
    let Some(decoded) = body else { return Ok(None) };
    let encoding = ContentEncoding::from_headers(&head.headers).map_err(refuse_invalid)?;
    let body = match encoding.encode(&decoded) {
        Some(encoded) => Bytes::from_owner(Zeroizing::new(encoded)),
        None => {
            head.headers.remove(CONTENT_ENCODING);
            decoded
        }
    };
    head.headers.insert(CONTENT_LENGTH, body.len().into());
    Ok(Some(body))
}

/// Replaces the sandbox's AWS signature in `head`, if `permit` has one. This must be the last change
/// to a request. Returns what the body must pass through, if that has `aws-chunked` framing.
pub fn sign_request(
    permit: &Permit,
    secrets: &[impl AsRef<Secret>],
    head: &mut Parts,
    get_time: impl FnOnce() -> SystemTime,
) -> Result<Option<Box<ChunkedPayload>>, Refusal> {
    let Some(signing) = &permit.aws_signing else {
        return Ok(None);
    };
    let mut injections = permit.injections.iter();
    let injection = injections.find(|it| it.target == InjectionTarget::AwsSignature);
    let token = get_token(injection.ok_or_else(|| refuse_invalid(()))?, secrets)?;
    let keys = AwsKeys::from_token(token).ok_or_else(|| refuse_invalid(()))?;
    signing.sign(keys, head, get_time())
}

/// Returns the secret that `injection` names: its own, or one of `secrets`.
fn get_token<'i>(
    injection: &'i Injection,
    secrets: &'i [impl AsRef<Secret>],
) -> Result<&'i str, Refusal> {
    let issued = injection.issued.iter().map(|issued| &*issued.secret);
    let mut candidates = issued.chain(secrets.iter().map(AsRef::as_ref));
    let token = candidates.find_map(|secret| secret.expose_to(injection.secret));
    token.ok_or_else(|| refuse_invalid(()))
}

/// Returns the text of `injections`, with each one's token between its prefix and suffix.
fn splice_tokens<'i>(
    injections: impl Iterator<Item = &'i Injection> + Clone,
    secrets: &'i [impl AsRef<Secret>],
) -> Result<Zeroizing<Vec<u8>>, Refusal> {
    // A reallocation would leave a copy of a token that is never zeroed.
    let mut capacity = 0;
    for injection in injections.clone() {
        let max_expansion = match injection.target {
            InjectionTarget::Header(_) | InjectionTarget::Basic => 1,
            _ => r"\u0000".len(),
        };
        capacity += injection.prefix.len() + injection.suffix.len() + r#""""#.len();
        capacity += get_token(injection, secrets)?.len() * max_expansion;
    }
    let mut text = Zeroizing::new(Vec::with_capacity(capacity));
    for injection in injections {
        text.extend_from_slice(&injection.prefix);
        append_token(&mut text, get_token(injection, secrets)?, injection)?;
        text.extend_from_slice(&injection.suffix);
    }
    Ok(text)
}

/// Appends `token` to `text`, in the encoding of the target of `injection`.
fn append_token(text: &mut Vec<u8>, token: &str, injection: &Injection) -> Result<(), Refusal> {
    let reserved = match injection.target {
        // Servers split at the first colon, so they would read the rest as the password.
        InjectionTarget::Basic if text.is_empty() && token.contains(':') => {
            return Err(refuse_invalid(()));
        }
        InjectionTarget::Header(_) | InjectionTarget::Basic => {
            text.extend_from_slice(token.as_bytes());
            return Ok(());
        }
        InjectionTarget::Body => return serde_json::to_writer(text, token).map_err(refuse_invalid),
        // A server expects its own cookie as it set it, with any quotes.
        InjectionTarget::Cookie if injection.issued.is_some() => const { &CONTROLS.add(b';') },
        InjectionTarget::Cookie => RESERVED_IN_COOKIE,
        InjectionTarget::AwsSignature | InjectionTarget::DatabasePassword => {
            return Err(refuse_invalid(()));
        }
        InjectionTarget::Path => RESERVED_IN_PATH,
        InjectionTarget::Query | InjectionTarget::Form => RESERVED,
    };
    text.extend(utf8_percent_encode(token, reserved).flat_map(str::bytes));
    Ok(())
}

/// Replaces `target` in the request with `text`.
fn set_target(
    target: &InjectionTarget,
    text: Zeroizing<Vec<u8>>,
    head: &mut Parts,
    body: &mut Option<Bytes>,
) -> Result<(), Refusal> {
    let join = |parts: [&[u8]; 3]| Bytes::from_owner(Zeroizing::new(parts.concat()));
    match target {
        InjectionTarget::Header(name) => set_header(head, name, Bytes::from_owner(text)),
        InjectionTarget::Cookie => set_header(head, &COOKIE, Bytes::from_owner(text)),
        InjectionTarget::DatabasePassword => Err(refuse_invalid(())),
        InjectionTarget::Basic => {
            let mut value = Zeroizing::new(String::with_capacity(2 * text.len() + 10));
            value.push_str("Basic ");
            STANDARD.encode_string(&text, &mut value);
            set_header(head, &AUTHORIZATION, Bytes::from_owner(value))
        }
        InjectionTarget::Path => {
            let url = match head.uri.query() {
                Some(query) => join([&text, b"?", query.as_bytes()]),
                None => Bytes::from_owner(text),
            };
            set_path_and_query(&mut head.uri, url).map_err(refuse_invalid)
        }
        InjectionTarget::Query => {
            let url = join([head.uri.path().as_bytes(), b"?", &text]);
            set_path_and_query(&mut head.uri, url).map_err(refuse_invalid)
        }
        InjectionTarget::AwsSignature => Err(refuse_invalid(())),
        InjectionTarget::Body | InjectionTarget::Form => {
            *body = Some(Bytes::from_owner(text));
            Ok(())
        }
    }
}

fn set_header(head: &mut Parts, name: &HeaderName, value: Bytes) -> Result<(), Refusal> {
    let mut value = HeaderValue::from_maybe_shared(value).map_err(refuse_invalid)?;
    // Keeps it out of the HPACK table, where the sandbox's headers could probe it.
    value.set_sensitive(true);
    head.headers.insert(name, value);
    Ok(())
}

/// Discards the cause, which could quote the token.
fn refuse_invalid<E>(_: E) -> Refusal {
    Reason::CredentialUnavailable
        .with_message("the credential is not a valid value for its field in this request")
        .permanent()
}
