//! Finds the authentication fields of a request's head: headers, Basic, cookies, path and query.

use bytes::Bytes;
use http::HeaderName;
use http::header::AUTHORIZATION;
use http::request::Parts;
use percent_encoding::percent_decode_str;

use super::ApiHost;
use super::findings::{FieldMatch, FieldMatches, Findings, has_foreign_parameter};
use crate::authz::head::{decode_basic, get_placeholder_prefix, is_same_header, strip_scheme};
use crate::authz::{InjectionTarget, cookie};
use crate::base::refusal::Refusal;
use crate::policy::{AuthField, BasicField, PathField};
use crate::service::http_api::HttpApi;

/// Beside a token, Basic has a constant such as `x-oauth-basic`. No token is this short.
const MAX_BASIC_CONSTANT_LENGTH: usize = 16;
/// The longest user name on GitHub. Account and client ids, including UUIDs, are shorter.
const MAX_USER_NAME_LENGTH: usize = 39;

impl ApiHost<'_> {
    /// Adds each authentication field of `head` that has a value to `findings`.
    pub(super) fn find_head_fields(&self, head: &Parts, findings: &mut Findings<'_>) {
        self.find_headers(head, findings);
        self.find_basic(head, findings);
        self.find_foreign_headers(head, findings);
        self.find_cookies(head, findings);
        self.find_path_segments(head, findings);
        self.find_query_parameters(head, findings);
    }

    fn find_headers(&self, head: &Parts, findings: &mut Findings<'_>) {
        for (api, field) in self.list_fields() {
            if let AuthField::Header { name, scheme } = field
                && let Some(header) = head.headers.get(name)
                && let (text, scheme) = (header.as_bytes(), scheme.as_deref())
                && let Some(value) = scheme.map_or(Some(text), |it| strip_scheme(text, it))
                && let Some(found) = findings.match_value((api, field), value, 0..0)
                && let Ok(value) = str::from_utf8(value)
                && let Some(prefix) = get_placeholder_prefix(header, scheme, value)
                && let target = InjectionTarget::Header(name.clone())
                && !findings.has_target(&target)
            {
                findings.add_injection(&found, target, (prefix, Bytes::new()));
            }
        }
    }

    fn find_basic(&self, head: &Parts, findings: &mut Findings<'_>) {
        if !(self.list_fields()).any(|(_, field)| matches!(field, AuthField::Basic(_))) {
            return;
        }
        let header = head.headers.get(AUTHORIZATION);
        let pair = header.and_then(|value| decode_basic(value.as_bytes()));
        let Some((colon, pair)) = pair.and_then(|it| Some((memchr::memchr(b':', &it)?, it))) else {
            return;
        };
        let mut matches = FieldMatches::new();
        for (api, field) in self.list_fields() {
            let (user, password) = (0..colon, colon + 1..pair.len());
            let ranges = match field {
                AuthField::Basic(BasicField::User) => [Some(user), None],
                AuthField::Basic(BasicField::Password) => [Some(password), None],
                AuthField::Basic(BasicField::Either) => [Some(password), Some(user)],
                _ => continue,
            };
            matches.extend(
                ranges.into_iter().flatten().find_map(|range| {
                    findings.match_value((api, field), &pair[range.clone()], range)
                }),
            );
        }
        if let Some(found) = matches.first()
            && matches.iter().all(|other| other.range == found.range)
            && let Some(api) = self.find_second_token(found, &pair[..colon], &pair[colon + 1..])
        {
            findings.refuse_foreign(api, "the other half of Basic");
        }
        findings.add_injections(&InjectionTarget::Basic, &pair, matches);
    }

    /// Returns the service whose token the half of Basic that isn't `found` could be.
    fn find_second_token<'s>(
        &'s self,
        found: &FieldMatch<'s>,
        user: &[u8],
        password: &[u8],
    ) -> Option<&'s HttpApi> {
        let is_in_user = found.range.start == 0;
        let other_owner = self.list_fields().find(|(api, field)| match field {
            // The half is another service's field, so any value in it is a credential.
            AuthField::Basic(_) if api.context.index != found.api.context.index => {
                !(if is_in_user { password } else { user }).is_empty()
            }
            AuthField::Basic(BasicField::User | BasicField::Either) if !is_in_user => {
                let prefix = api.token_prefix.as_bytes();
                let max_length = match !prefix.is_empty() && user.starts_with(prefix) {
                    true => MAX_BASIC_CONSTANT_LENGTH,
                    false => MAX_USER_NAME_LENGTH,
                };
                user.len() > max_length && !user.contains(&b'@')
            }
            _ => false,
        });
        let has_long_password = is_in_user && password.len() > MAX_BASIC_CONSTANT_LENGTH;
        (other_owner.map(|(api, _)| api)).or(has_long_password.then_some(found.api))
    }

    /// Refuses a value in `Authorization` or a listed header, other than one that gets a secret.
    fn find_foreign_headers(&self, head: &Parts, findings: &mut Findings<'_>) {
        let mut check_header = |api: &HttpApi, name: &HeaderName| {
            let is_injected = findings.injections.iter().any(|it| match &it.target {
                InjectionTarget::Header(injected_name) => injected_name == name,
                InjectionTarget::Basic => name == AUTHORIZATION,
                _ => false,
            });
            let values = head.headers.iter().filter(|(other_name, value)| {
                is_same_header(other_name, name.as_str()) && (is_injected || !value.is_empty())
            });
            if values.count() > usize::from(is_injected) {
                findings.refuse_foreign(api, format_args!("the {name} header"));
            }
        };
        let authorization_owner = self.list_fields().find(|(_, field)| match field {
            AuthField::Header { name, .. } => name == AUTHORIZATION,
            _ => matches!(field, AuthField::Basic(_)),
        });
        let api = authorization_owner.map_or(self.services[0], |(api, _)| api);
        check_header(api, &AUTHORIZATION);
        for (api, field) in self.list_fields() {
            if let AuthField::Header { name, .. } = field
                && name != AUTHORIZATION
            {
                check_header(api, name);
            }
        }
    }

    /// Moves the cookies that get a secret to the front. After an unclosed quote, some servers
    /// would read the secret as part of an earlier cookie's value, and could return that.
    fn find_cookies(&self, head: &Parts, findings: &mut Findings<'_>) {
        let fields = self.list_fields().filter_map(|(api, field)| match field {
            AuthField::Cookie { name } => Some((api, field, name)),
            _ => None,
        });
        let list_cookies = || cookie::split_cookies(&head.headers).enumerate();
        let (mut header, mut matches) = (Vec::new(), FieldMatches::new());
        let mut moved_indexes = Vec::new();
        for (api, field, name) in fields.clone() {
            if let Some((index, text, value)) = list_cookies()
                .find_map(|(index, text)| Some((index, text, cookie::get_value(text, name)?)))
                && !moved_indexes.contains(&index)
                && let Some(mut found) = findings.match_value((api, field), value, 0..0)
            {
                let end = cookie::append_cookie(&mut header, text).end;
                found.range = end - value.len()..end;
                matches.push(found);
                moved_indexes.push(index);
            }
        }
        let list_others = || list_cookies().filter(|(index, _)| !moved_indexes.contains(index));
        for (api, _, name) in fields {
            let is_injected = (matches.iter())
                .any(|it| matches!(it.field, AuthField::Cookie { name: other } if other == name));
            if list_others().any(|(_, text)| {
                let mut offsets = cookie::find_possible_values(text, name);
                offsets.any(|offset| is_injected || offset < text.len())
            }) {
                findings.refuse_foreign(api, format_args!("the {name} cookie"));
            }
        }
        if !matches.is_empty() {
            for (_, text) in list_others() {
                cookie::append_cookie(&mut header, text);
            }
            findings.add_injections(&InjectionTarget::Cookie, &header, matches);
        }
    }

    fn find_path_segments(&self, head: &Parts, findings: &mut Findings<'_>) {
        let (host, path) = (&self.origin.endpoint.host, head.uri.path());
        let mut matches = FieldMatches::new();
        for (api, field) in self.list_fields() {
            let AuthField::Path(template) = field else {
                continue;
            };
            match template.locate_field(&head.method, host, path) {
                PathField::Absent => {}
                PathField::At(range) => {
                    let value: std::borrow::Cow<'_, [u8]> =
                        percent_decode_str(&path[range.clone()]).into();
                    match findings.match_value((api, field), &value, range) {
                        Some(found) => matches.push(found),
                        None => findings.refuse_foreign(api, format_args!("the path {template}")),
                    }
                }
                PathField::Ambiguous => findings.refuse_with(|| {
                    Refusal::ambiguous_path(format_args!("a server could read it as {template}"))
                }),
            }
        }
        findings.add_injections(&InjectionTarget::Path, path.as_bytes(), matches);
    }

    fn find_query_parameters(&self, head: &Parts, findings: &mut Findings<'_>) {
        let Some(query) = head.uri.query().map(str::as_bytes) else {
            return;
        };
        let fields = self.list_fields().filter_map(|(api, field)| match field {
            AuthField::Query { name } => Some((api, field, name)),
            _ => None,
        });
        let matches: FieldMatches<'_> = (fields.clone())
            .filter_map(|(api, field, name)| findings.match_parameter((api, field), query, name))
            .collect();
        // Frameworks merge the query into the form.
        let form_fields = self.list_body_fields(head).filter_map(|it| match it.field {
            AuthField::Form { name, .. } => Some((it.api, it.field, name)),
            _ => None,
        });
        for (api, _, name) in fields.chain(form_fields) {
            if has_foreign_parameter(query, name, &matches) {
                findings.refuse_foreign(api, format_args!("the {name} parameter"));
            }
        }
        findings.add_injections(&InjectionTarget::Query, query, matches);
    }
}
