//! Determines from a request what is sealed in its response.

use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;

use super::audience::{Audience, REFRESH_TOKEN, format_route_key};
use super::grant::has_foreign_grant;
use super::sent_text::SentText;
use crate::authz::{HandleIssuer, Injection, InjectionTarget, Permit, cookie, method_override};
use crate::base::origin::Origin;
use crate::base::path::{split_segments, validate_unambiguous};
use crate::policy::{AuthField, Route, SealField, SealRule};
use crate::scan::Framing;
use crate::service::http_api::HttpApi;

const ACCESS_TOKEN: &str = "access_token";

/// What is sealed in the response to one request.
#[derive(Clone)]
pub(crate) struct SealPlan {
    /// The first that has a field determines its audience.
    pub(super) targets: Vec<Target>,
    pub(super) sent: SentText,
}

/// One part of a response, and the handle that replaces it.
#[derive(Clone)]
pub(super) struct Target {
    /// `None` for every `HttpOnly` cookie.
    pub field: Option<Arc<SealField>>,
    /// The encoded audience. `None` for that of the cookie that is set.
    pub audience: Option<String>,
    /// Whether it applies to successful responses only, and `seal = []` turns it off.
    pub is_default: bool,
    /// Whether the sandbox could send a value of its own in this cookie anyway.
    pub is_unchecked_cookie: bool,
    pub issuer: HandleIssuer,
    pub service_name: Arc<str>,
}

/// A request to a host of `api`, whose response may have to be sealed.
pub(crate) struct SealedRequest<'a> {
    pub api: &'a HttpApi,
    pub origin: &'a Origin,
    pub head: &'a Parts,
}

impl SealPlan {
    /// Returns the plan for one request, as each service of its host sees it in `requests`. `body`
    /// is decoded, or `None` if it wasn't read.
    pub fn for_requests<'a>(
        requests: impl Iterator<Item = SealedRequest<'a>>,
        permit: &Permit,
        body: Option<&[u8]>,
    ) -> Option<Box<Self>> {
        let (mut targets, mut head) = (Vec::new(), None);
        for request in requests {
            request.add_targets(permit, body, &mut targets);
            head = Some(request.head);
        }
        let sent = SentText::new(head.filter(|_| !targets.is_empty())?, body);
        Some(Box::new(Self { targets, sent }))
    }

    /// Records that the sandbox sent `trailers` too.
    pub fn add_trailers(&mut self, trailers: &HeaderMap) {
        self.sent.add_fields(trailers);
    }

    /// Returns the most memory that the request's text uses until its response has ended.
    pub fn retained_bytes(&self) -> usize {
        self.sent.retained_bytes()
    }
}

impl SealedRequest<'_> {
    /// Returns `None` if nothing can be sealed in the response. Otherwise returns whether the body
    /// must be read first: it may hold a refresh handle, or a value that the response echoes.
    pub fn must_read_body(&self, permit: &Permit) -> Option<bool> {
        let has_credential = self.has_credential(permit, |_| true);
        let rules = match has_credential || self.head.method == Method::POST {
            true => self.find_rules(),
            false => Vec::new(),
        };
        let mut fields = rules.iter().flat_map(|(rule, _)| &rule.fields);
        // An upload URL is returned by the route that then takes the upload.
        let is_login = self.is_token_endpoint()
            || fields.any(|field| match &**field {
                SealField::Json(path) if *path == [REFRESH_TOKEN] => true,
                SealField::Header { query: Some(_), .. } => false,
                _ => has_credential,
            });
        let has_cookie = self.has_credential(permit, is_cookie_handle);
        if !(is_login || has_cookie || has_credential && !rules.is_empty()) {
            return None;
        }
        // Only the scan of a stream decompresses the messages of gRPC.
        if Framing::is_enveloped(&self.head.headers) {
            return Some(false);
        }
        let length = self.head.headers.get(CONTENT_LENGTH);
        Some(
            match length.and_then(|it| it.to_str().ok()?.parse::<usize>().ok()) {
                Some(length) => length <= self.api.context.get_parse_limit().bytes,
                // Such a request is not an upload.
                None => {
                    is_login
                        || !matches!(self.head.method, Method::POST | Method::PUT | Method::PATCH)
                }
            },
        )
    }

    fn has_credential(&self, permit: &Permit, is_match: fn(&Injection) -> bool) -> bool {
        (permit.injections.iter())
            .any(|it| it.service_index == self.api.context.index && is_match(it))
    }

    fn find_rules(&self) -> Vec<(&SealRule, bool)> {
        let (head, host) = (self.head, &self.origin.endpoint.host);
        (self.api.settings.sealing).find_rules(&head.method, host, head.uri.path())
    }

    /// Returns whether some server could read the request as a POST to a path whose last segment is
    /// `token` or `access_token`.
    fn is_token_endpoint(&self) -> bool {
        let path = self.head.uri.path();
        let may_be_post = self.head.method.as_str().eq_ignore_ascii_case("POST")
            || self.head.uri.query().is_some_and(|query| {
                // Each parameter that overrides the method has this word, or an escape in its name.
                let mut windows = query.as_bytes().windows("method".len());
                (query.contains('%') || windows.any(|it| it.eq_ignore_ascii_case(b"method")))
                    && method_override::check_query(&self.head.uri).is_err()
            });
        if !self.api.settings.sealing.has_defaults || !may_be_post {
            return false;
        }
        let has_token_name = |segment: &str| {
            let name = segment.split(['.', ';', '?', '#', '\0']).next();
            let name = name.unwrap_or_default().trim();
            name.eq_ignore_ascii_case("token") || name.eq_ignore_ascii_case(ACCESS_TOKEN)
        };
        if path
            .bytes()
            .all(|it| it.is_ascii() && !b"%;\\".contains(&it))
            && !path.contains("/.")
        {
            return split_segments(path).last().is_some_and(has_token_name);
        }
        let decoded = percent_decode_str(path).decode_utf8_lossy();
        let decoded = percent_decode_str(&decoded).decode_utf8_lossy();
        // Unicode's case folding maps the Kelvin sign to `k`, and the long s to `s`.
        decoded
            .to_lowercase()
            .to_uppercase()
            .split(['/', '\\'])
            .any(has_token_name)
    }

    fn add_targets(&self, permit: &Permit, body: Option<&[u8]>, targets: &mut Vec<Target>) {
        if !self.has_credential(permit, |_| true) {
            return;
        }
        let rules = self.find_rules();
        let mut add_target = |field: Option<Arc<SealField>>, audience, is_default| {
            targets.push(self.create_target(field, audience, is_default));
        };
        // A rule that certainly applies takes precedence.
        for is_exact in [true, false] {
            for (rule, _) in rules.iter().filter(|(_, it)| *it == is_exact) {
                for field in &rule.fields {
                    let audience = match is_exact {
                        true => self.encode_audience(field, rule),
                        false => Some(Audience::AmbiguousRoute.encode()),
                    };
                    add_target(Some(field.clone()), audience, false);
                }
            }
        }
        if self.is_token_endpoint() {
            let scanner = &self.api.context.policy.placeholders;
            let is_foreign = !rules.iter().any(|(_, is_exact)| *is_exact)
                && has_foreign_grant(self.head, body.unwrap_or_default(), scanner);
            let entry = self.format_entry(&SealField::Json(vec![ACCESS_TOKEN.to_owned()]));
            let route_key = format_route_key(self.origin, self.head);
            for (name, audience) in [
                (ACCESS_TOKEN, Audience::Service(&entry)),
                (REFRESH_TOKEN, Audience::Refresh(&route_key)),
            ] {
                let audience = match validate_unambiguous(self.head.uri.path()) {
                    Err(_) => Audience::AmbiguousRoute,
                    Ok(()) if is_foreign => Audience::ForeignGrant(&entry),
                    Ok(()) => audience,
                };
                let field = Arc::new(SealField::Json(vec![name.to_owned()]));
                add_target(Some(field), Some(audience.encode()), true);
            }
        }
        // Servers renew a session's cookie on any route.
        if self.has_credential(permit, is_cookie_handle) {
            for name in self.list_handle_cookies() {
                add_target(Some(Arc::new(SealField::Cookie(name))), None, false);
            }
        }
        let is_body =
            |it: &Injection| matches!(it.target, InjectionTarget::Body | InjectionTarget::Form);
        if self.api.settings.sealing.has_defaults && self.has_credential(permit, is_body) {
            add_target(None, None, true);
        }
    }

    fn create_target(
        &self,
        field: Option<Arc<SealField>>,
        audience: Option<String>,
        is_default: bool,
    ) -> Target {
        let is_listed = |cookie: &String| {
            let mut fields = self.api.settings.inject.iter();
            fields.any(|it| matches!(it, AuthField::Cookie { name } if name == cookie))
        };
        Target {
            is_unchecked_cookie: matches!(field.as_deref(), Some(SealField::Cookie(name)) if !is_listed(name)),
            field,
            audience,
            is_default,
            issuer: self.api.context.handles.clone(),
            service_name: self.api.context.name.clone(),
        }
    }

    fn encode_audience(&self, field: &SealField, rule: &SealRule) -> Option<String> {
        let hosts: Vec<_> = rule.hosts.iter().map(ToString::to_string).collect();
        Some(match field {
            SealField::Json(path) if *path == [REFRESH_TOKEN] => {
                Audience::Refresh(&format_route_key(self.origin, self.head)).encode()
            }
            _ if !hosts.is_empty() => Audience::Hosts(&hosts.join(" ")).encode(),
            SealField::Cookie(_) => return None,
            _ => Audience::Service(&self.format_entry(field)).encode(),
        })
    }

    /// Returns the keys of the `seal` entry for `field` on this route, or else an empty string.
    fn format_entry(&self, field: &SealField) -> String {
        let is_plain = (self.api.context.policy.placeholders).check_path(self.head);
        let route = Route::for_request(&self.head.method, None, self.head.uri.path());
        let route = route.filter(|_| is_plain.is_ok());
        route.map_or(String::new(), |it| format!("route = \"{it}\", {field}"))
    }

    fn list_handle_cookies(&self) -> impl Iterator<Item = String> {
        cookie::split_cookies(&self.head.headers).filter_map(|text| {
            let (name, value) = str::from_utf8(text).ok()?.split_once('=')?;
            (self.api.context.handles.is_handle(value.as_bytes())).then(|| name.to_owned())
        })
    }
}

fn is_cookie_handle(injection: &Injection) -> bool {
    injection.target == InjectionTarget::Cookie && injection.issued.is_some()
}
