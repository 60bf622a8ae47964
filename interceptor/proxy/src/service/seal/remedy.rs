//! Says why a handle was refused, and gives the policy line that would accept it.

use http::header::{AUTHORIZATION, COOKIE};
use http::request::Parts;

use super::audience::Audience;
use crate::authz::HandleKind;
use crate::authz::head::decode_basic;
use crate::base::host::is_name_byte;
use crate::base::origin::Origin;
use crate::base::parameter::split_pairs;
use crate::base::refusal::{Reason, Refusal};
use crate::service::http_api::HttpApi;
use crate::service::{allowed_hosts, remedy};

/// Returns `refusal` with its cause and remedy, if `head` has a handle of one of `services`.
pub(crate) fn explain_misuse<'a>(
    mut refusal: Refusal,
    services: impl Iterator<Item = &'a HttpApi>,
    origin: &Origin,
    head: &Parts,
) -> Refusal {
    if refusal.reason != Reason::PlaceholderMisuse || !refusal.message.starts_with("a handle") {
        return refusal;
    }
    for api in services {
        let candidates = list_candidates(api, head);
        // The cause is known only if one handle is all that the request has.
        let [(handle, inject_entry)] = candidates.as_slice() else {
            break;
        };
        let mut encoded = String::new();
        _ = (api.context.handles).resolve(handle, HandleKind::Sealed, |audience| {
            audience.clone_into(&mut encoded);
            false
        });
        if let Some(audience) = Audience::decode(&encoded) {
            let (cause, line) = describe_audience(api, origin, audience, inject_entry.as_deref());
            refusal.message = format!("{}. {cause}", refusal.message).into();
            refusal.remedy = line.map(Into::into);
            break;
        }
    }
    refusal
}

/// Returns where `audience` is accepted, and the line that adds `origin` and `inject_entry`.
fn describe_audience(
    api: &HttpApi,
    origin: &Origin,
    audience: Audience<'_>,
    inject_entry: Option<&str>,
) -> (String, Option<String>) {
    let name = &api.context.name;
    let format_line = |key: &str, entry: &str| format!("[service.{name}] {key} = [{entry}]");
    match audience {
        Audience::Service(_) | Audience::Cookie(_)
            if origin.is_tls && api.settings.hosts.contains(&origin.endpoint) =>
        {
            (
                format!("This one works in the `inject` fields of {name}"),
                inject_entry.and_then(|entry| {
                    let mut entries =
                        Vec::from_iter(api.settings.inject.iter().map(ToString::to_string));
                    let is_new = entries.iter().all(|listed| listed != entry);
                    entries.push(entry.to_owned());
                    is_new.then(|| format_line("inject", &entries.join(", ")))
                }),
            )
        }
        Audience::Service(entry) => {
            let is_allowed = origin.is_tls
                && allowed_hosts::find_entry(&api.context.policy.allow, origin).is_some();
            let host = remedy::format_address(&origin.endpoint, !origin.has_default_port());
            (
                format!("This one works only on the hosts of {name}"),
                (is_allowed && !entry.is_empty())
                    .then(|| format_line("seal", &format!("{{ {entry}, hosts = [\"{host}\"] }}"))),
            )
        }
        Audience::Hosts(hosts) => (format!("This one works only on {hosts}"), None),
        Audience::Cookie(_) | Audience::UncheckedCookie(_) => {
            (format!("This one is a cookie of {name}"), None)
        }
        Audience::Refresh(_) => (
            "This one is a refresh token, which works only on the route that issued it".to_owned(),
            None,
        ),
        Audience::UnreadRequest => {
            let limit = api.context.get_parse_limit();
            (
                format!(
                    "This one works nowhere, because it could be an echo: the request that got it \
                     had a body that was streamed, not in UTF-8, or over {} = {}",
                    limit.setting, limit.bytes
                ),
                None,
            )
        }
        Audience::AmbiguousRoute => (
            "This one works nowhere, because the request that got it didn't spell its path as the \
             `seal` route does"
                .to_owned(),
            None,
        ),
        Audience::ForeignGrant(entry) => (
            "This one works nowhere, because it could be for somebody else's account: the request \
             that got it had its own code, password, key, secret or token"
                .to_owned(),
            (!entry.is_empty()).then(|| format_line("seal", &format!("{{ {entry} }}"))),
        ),
    }
}

/// Returns each handle that is a whole field of `head`, with the `inject` entry for that field.
fn list_candidates(api: &HttpApi, head: &Parts) -> Vec<(Vec<u8>, Option<String>)> {
    let mut candidates = Vec::new();
    let mut add_candidate = |value: &[u8], format_entry: &dyn Fn() -> Option<String>| {
        if api.context.handles.is_handle(value) {
            candidates.push((value.to_vec(), format_entry()));
        }
    };
    let format_named = |key: &str, name: &[u8]| {
        let is_plain = (1..=64).contains(&name.len()) && name.iter().copied().all(is_name_byte);
        is_plain.then(|| format!("{key} = \"{}\"", name.escape_ascii()))
    };
    let format_table = |key, name: &[u8]| Some(format!("{{ {} }}", format_named(key, name)?));
    for (name, value) in &head.headers {
        let value = value.as_bytes();
        if name == COOKIE {
            for pair in split_pairs(value) {
                let name = pair.raw_name().trim_ascii();
                add_candidate(&pair.decode_value(), &|| format_table("cookie", name));
            }
        } else if let Some(pair) = decode_basic(value).filter(|_| name == AUTHORIZATION) {
            for half in pair.splitn(2, |byte| *byte == b':') {
                add_candidate(half, &|| Some("\"basic\"".to_owned()));
            }
        } else {
            let space = memchr::memchr(b' ', value);
            add_candidate(&value[space.map_or(0, |index| index + 1)..], &|| {
                let header = format_named("header", name.as_ref())
                    .filter(|_| is_credential_name(name.as_ref()))?;
                Some(match space.map(|index| &value[..index]) {
                    None => format!("{{ {header} }}"),
                    Some(scheme)
                        if name == AUTHORIZATION && scheme.eq_ignore_ascii_case(b"Bearer") =>
                    {
                        "\"bearer\"".to_owned()
                    }
                    Some(scheme) => format!("{{ {header}, {} }}", format_named("scheme", scheme)?),
                })
            });
        }
    }
    for pair in split_pairs(head.uri.query().unwrap_or_default().as_bytes()) {
        add_candidate(&pair.decode_value(), &|| {
            format_table("query", pair.raw_name()).filter(|_| is_credential_name(pair.raw_name()))
        });
    }
    candidates
}

/// The sandbox chooses the field, so one that a server would store or echo is not suggested.
fn is_credential_name(name: &[u8]) -> bool {
    let name = String::from_utf8_lossy(name).to_ascii_lowercase();
    (["auth", "key", "session", "token"].iter()).any(|word| name.contains(word))
}
