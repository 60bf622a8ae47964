//! Where a handle is accepted.

use http::header::AUTHORIZATION;
use http::request::Parts;

use crate::authz::{HandleKind, IssuedSecret, cookie};
use crate::base::origin::Origin;
use crate::base::refusal::Refusal;
use crate::policy::{AuthField, FieldRoute, Route};
use crate::service::http_api::HttpApi;

/// The field that has a refresh token, in a response and in a request (RFC 6749).
pub(super) const REFRESH_TOKEN: &str = "refresh_token";

/// Says which requests may use a handle. It is encrypted into the handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Audience<'a> {
    /// The service's `inject` fields. The text is the keys of a `seal` entry for this handle.
    Service(&'a str),
    /// `Authorization` and the `inject` fields, on these space-separated endpoints.
    Hosts(&'a str),
    /// The cookie with this name, and the `inject` fields.
    Cookie(&'a str),
    /// Only the cookie with this name, unless `inject` lists it.
    UncheckedCookie(&'a str),
    /// The route that issued it, from [`format_route_key`].
    Refresh(&'a str),
    /// Nothing, because the request's body was not read.
    UnreadRequest,
    /// Nothing, because servers could disagree about the request's route.
    AmbiguousRoute,
    /// Nothing, because the request had a grant of its own. The text is as for `Service`.
    ForeignGrant(&'a str),
}

impl<'a> Audience<'a> {
    pub fn encode(self) -> String {
        let (tag, text) = match self {
            Self::Service(text) => ('s', text),
            Self::Hosts(text) => ('h', text),
            Self::Cookie(text) => ('c', text),
            Self::UncheckedCookie(text) => ('o', text),
            Self::Refresh(text) => ('r', text),
            Self::UnreadRequest => ('u', ""),
            Self::AmbiguousRoute => ('a', ""),
            Self::ForeignGrant(text) => ('g', text),
        };
        format!("{tag}{text}")
    }

    pub fn decode(encoded: &'a str) -> Option<Self> {
        let (tag, text) = encoded.split_at_checked(1)?;
        Some(match tag {
            "s" => Self::Service(text),
            "h" => Self::Hosts(text),
            "c" => Self::Cookie(text),
            "o" => Self::UncheckedCookie(text),
            "r" => Self::Refresh(text),
            "u" => Self::UnreadRequest,
            "a" => Self::AmbiguousRoute,
            "g" => Self::ForeignGrant(text),
            _ => return None,
        })
    }
}

/// Returns the text that identifies the route of `head`.
pub(super) fn format_route_key(origin: &Origin, head: &Parts) -> String {
    format!("{} {}{}", head.method, origin.endpoint, head.uri.path())
}

/// One field of one request, in which a handle was sent.
pub(crate) struct HandleUse<'a> {
    pub api: &'a HttpApi,
    pub origin: &'a Origin,
    pub head: &'a Parts,
    pub field: &'a AuthField,
    /// Whether `field` is one of the service's `inject` fields.
    pub is_listed: bool,
}

impl HandleUse<'_> {
    /// Returns the secret of `value`, if that is a handle that this field accepts.
    pub fn resolve(&self, value: &[u8]) -> Result<Option<IssuedSecret>, Refusal> {
        (self.api.context.handles).resolve(value, HandleKind::Sealed, |encoded| {
            Audience::decode(encoded).is_some_and(|audience| self.is_in(audience))
        })
    }

    fn is_in(&self, audience: Audience<'_>) -> bool {
        let endpoint = &self.origin.endpoint;
        let is_own_host = self.api.settings.hosts.contains(endpoint);
        let is_cookie =
            |expected| matches!(self.field, AuthField::Cookie { name } if name == expected);
        match audience {
            Audience::Service(_) => is_own_host && self.is_listed,
            Audience::Hosts(hosts) => {
                let address = endpoint.to_string();
                hosts.split(' ').any(|host| host == address)
                    && (self.is_listed || matches!(self.field, AuthField::Header { .. }))
            }
            Audience::Cookie(name) => is_own_host && (self.is_listed || is_cookie(name)),
            Audience::UncheckedCookie(name) => is_own_host && !self.is_listed && is_cookie(name),
            Audience::Refresh(route) => {
                let is_refresh_field = match self.field {
                    AuthField::Json { path, .. } => *path == [REFRESH_TOKEN],
                    AuthField::Form { name, .. } => name == REFRESH_TOKEN,
                    _ => false,
                };
                // A listed body field has a route, which the policy has thus named for refreshes.
                match route == format_route_key(self.origin, self.head) {
                    true => is_refresh_field || self.is_listed,
                    false => is_refresh_field && self.is_listed && is_own_host,
                }
            }
            Audience::UnreadRequest | Audience::AmbiguousRoute | Audience::ForeignGrant(_) => false,
        }
    }
}

/// Returns the fields of `head` that accept only handles, and hold one that `api` accepts there.
pub(crate) fn list_head_handle_fields(
    api: &HttpApi,
    origin: &Origin,
    head: &Parts,
) -> Vec<AuthField> {
    let mut fields = Vec::new();
    let mut add_field = |value: &[u8], create_field: &dyn Fn() -> Option<AuthField>| {
        if api.context.handles.is_handle(value)
            && let Some(field) = create_field()
            && !(api.settings.inject.iter().chain(&fields)).any(|it| is_same_field(it, &field))
        {
            let handle_use = HandleUse {
                api,
                origin,
                head,
                field: &field,
                is_listed: false,
            };
            if !matches!(handle_use.resolve(value), Ok(None)) {
                fields.push(field);
            }
        }
    };
    let to_string = |text: &[u8]| String::from_utf8(text.to_vec()).ok();
    if let Some(header) = head.headers.get(AUTHORIZATION).map(|it| it.as_bytes()) {
        let space = memchr::memchr(b' ', header);
        add_field(&header[space.map_or(0, |index| index + 1)..], &|| {
            Some(AuthField::Header {
                name: AUTHORIZATION,
                scheme: space.and_then(|index| to_string(&header[..index])),
            })
        });
    }
    for text in cookie::split_cookies(&head.headers) {
        if let Some(index) = memchr::memchr(b'=', text) {
            add_field(&text[index + 1..], &|| {
                let name = to_string(&text[..index])?;
                Some(AuthField::Cookie { name })
            });
        }
    }
    fields
}

/// Returns the fields that accept only a refresh handle, if the body `document` has any handle.
pub(crate) fn list_body_handle_fields(
    api: &HttpApi,
    head: &Parts,
    document: &[u8],
) -> Vec<AuthField> {
    let prefix = api.context.policy.placeholders.handle_key().prefix();
    let route = memchr::memmem::find(document, prefix.as_str().as_bytes())
        .and_then(|_| Route::for_request(&head.method, None, head.uri.path()));
    let Some(route) = route.map(FieldRoute::new) else {
        return Vec::new();
    };
    let name = REFRESH_TOKEN.to_owned();
    vec![match document.trim_ascii_start().starts_with(b"{") {
        true => AuthField::Json {
            path: vec![name],
            route,
        },
        false => AuthField::Form { name, route },
    }]
}

fn is_same_field(first: &AuthField, second: &AuthField) -> bool {
    match (first, second) {
        (AuthField::Cookie { name }, AuthField::Cookie { name: other }) => name == other,
        (
            AuthField::Header { name, scheme },
            AuthField::Header {
                name: other_name,
                scheme: other_scheme,
            },
        ) => name == other_name && scheme == other_scheme,
        _ => false,
    }
}
