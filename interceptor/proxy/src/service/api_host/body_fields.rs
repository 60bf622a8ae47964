//! Finds the authentication fields of a JSON or form body.

use http::request::Parts;

use super::ApiHost;
use super::findings::{FieldMatches, Findings, has_foreign_parameter};
use crate::authz::json_object::JsonObject;
use crate::authz::method_override::{self, BodyFormats};
use crate::authz::{Injection, InjectionTarget};
use crate::base::media_type::is_form;
use crate::base::parameter::may_be_named;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::{AuthField, RouteMatch};
use crate::scan::Framing;
use crate::service::context::ServiceContext;
use crate::service::http_api::{HttpApi, format_label};

/// A JSON or form field whose route a request could have.
pub(super) struct BodyField<'a> {
    pub api: &'a HttpApi,
    pub field: &'a AuthField,
    /// Whether the request certainly has the route, so that the field may get a secret.
    is_on_route: bool,
}

/// A body whose fields have been found.
pub(super) enum ParsedBody<'d> {
    Json(JsonObject<'d>),
    Other(&'d [u8]),
}

impl ParsedBody<'_> {
    /// Refuses a placeholder in the body, other than those that `injections` replace.
    pub fn check_placeholders(
        &self,
        context: &ServiceContext,
        injections: &[Injection],
    ) -> Result<(), Refusal> {
        match self {
            Self::Json(body) => context.check_document(body),
            Self::Other(document) if injections.is_empty() => context.check_body_text(document),
            Self::Other(_) => (injections.iter())
                .flat_map(|it| [&it.prefix, &it.suffix])
                .try_for_each(|text| context.check_body_text(text)),
        }
    }
}

impl<'a> ApiHost<'a> {
    /// Returns the JSON and form fields whose route `head` could have.
    pub(super) fn list_body_fields(&self, head: &Parts) -> impl Iterator<Item = BodyField<'a>> {
        let host = &self.origin.endpoint.host;
        self.list_fields().filter_map(move |(api, field)| {
            let route_match = (field.route()?).classify(&head.method, host, head.uri.path());
            (route_match != RouteMatch::None).then_some(BodyField {
                api,
                field,
                is_on_route: route_match == RouteMatch::Exact,
            })
        })
    }

    /// Adds each authentication field of the decoded `document` that has a value to `findings`.
    pub(super) fn find_body_fields<'d>(
        &self,
        head: &Parts,
        document: &'d [u8],
        findings: &mut Findings<'_>,
    ) -> Result<ParsedBody<'d>, Refusal> {
        let fields: Vec<_> = self.list_body_fields(head).collect();
        if fields.is_empty() {
            return Ok(ParsedBody::Other(document));
        }
        let takes_form = (fields.iter()).any(|it| matches!(it.field, AuthField::Form { .. }));
        let formats = BodyFormats::detect(head);
        let body = if takes_form && (formats.is_form || formats.is_multipart || !formats.is_json) {
            find_form_fields(&fields, head, &formats, document, findings)?;
            ParsedBody::Other(document)
        } else {
            ParsedBody::Json(find_json_fields(&fields, head, document, findings)?)
        };
        // With another method it is another endpoint, which could store the field.
        if !findings.injections.is_empty() {
            method_override::check_query(&head.uri)?;
        }
        Ok(body)
    }
}

fn find_json_fields<'d>(
    fields: &[BodyField<'_>],
    head: &Parts,
    document: &'d [u8],
    findings: &mut Findings<'_>,
) -> Result<JsonObject<'d>, Refusal> {
    let mut body = JsonObject::parse_request(&head.headers, document)?;
    let mut marked = Vec::new();
    for owner in fields {
        if let AuthField::Json { path, .. } = owner.field
            && owner.is_on_route
            && let Some((parent, key, true)) = find_parent(&mut body, path)?
            && let Some(value) = parent.get_string(key)?
            && let Some(found) =
                findings.match_value((owner.api, owner.field), value.as_bytes(), 0..0)
        {
            parent.mark_injection_point(key);
            marked.push((path, found));
        }
    }
    for BodyField { api, field, .. } in fields {
        let path = match field {
            AuthField::Json { path, .. } => path.clone(),
            // Frameworks read a JSON body into the same parameters as a form.
            AuthField::Form { name, .. } => split_form_name(name),
            _ => continue,
        };
        if let Some((parent, key, _)) = find_parent(&mut body, &path)?
            && parent.get_string(key)?.is_some()
        {
            findings.refuse_foreign(api, format_args!("json:{}", path.join(".")));
        }
    }
    if !marked.is_empty() {
        method_override::check_parameters(|name| body.has_key(name))?;
        let (text, markers) = body.serialize_with_marker_paths();
        let matches = marked.into_iter().filter_map(|(path, mut found)| {
            let (offset, _) = markers
                .iter()
                .find(|(_, marked_path)| marked_path == path)?;
            found.range = *offset..offset + 1;
            Some(found)
        });
        findings.add_injections(&InjectionTarget::Body, &text, matches.collect());
    }
    Ok(body)
}

/// Returns the keys of a form field's `name`, such as `user` and `token` for `user[token]`.
fn split_form_name(name: &str) -> Vec<String> {
    let keys = name.split(['[', ']']).filter(|key| !key.is_empty());
    keys.map(str::to_owned).collect()
}

/// Returns the object that would have the field at `path`, the field's key, and whether all of
/// `path` is present in its exact letter case.
fn find_parent<'b, 'd, 'p>(
    body: &'b mut JsonObject<'d>,
    path: &'p [String],
) -> Result<Option<(&'b mut JsonObject<'d>, &'p str, bool)>, Refusal> {
    let Some((key, parent_keys)) = path.split_last() else {
        return Ok(None);
    };
    let (mut parent, mut is_exact) = (body, true);
    for parent_key in parent_keys {
        is_exact &= parent.has_exact_key(parent_key);
        match parent.get_object(parent_key)? {
            Some(child) => parent = child,
            None => return Ok(None),
        }
    }
    is_exact &= parent.has_exact_key(key);
    Ok(Some((parent, key, is_exact)))
}

/// Only a body that is certainly a URL-encoded form gets a secret. Any other is searched for the
/// fields in each of the `formats` that a server could take it for.
fn find_form_fields(
    fields: &[BodyField<'_>],
    head: &Parts,
    formats: &BodyFormats,
    document: &[u8],
    findings: &mut Findings<'_>,
) -> Result<(), Refusal> {
    if formats.is_json || formats.has_opaque_charset || Framing::is_enveloped(&head.headers) {
        return Err(Reason::MalformedRequest.with_message(
            "this route has a form field for a credential, and the body's Content-Type can't be \
             checked for it; send a form or JSON in UTF-8",
        ));
    }
    let mut matches = FieldMatches::new();
    for owner in fields.iter().filter(|it| it.is_on_route) {
        if let AuthField::Form { name, .. } = owner.field
            && is_form(&head.headers)
        {
            matches.extend(findings.match_parameter((owner.api, owner.field), document, name));
        }
    }
    for BodyField { api, field, .. } in fields {
        let name = match field {
            AuthField::Form { name, .. } => name.clone(),
            AuthField::Json { path, .. } => path.join("["),
            _ => continue,
        };
        // Some servers read `text/plain` as a form too.
        let may_be_form = formats.is_form || !formats.is_multipart;
        let is_named = |raw_name: &[u8]| may_be_named(raw_name, &name);
        if may_be_form && has_foreign_parameter(document, &name, &matches)
            || formats.is_multipart && method_override::has_multipart_name(document, is_named)?
        {
            findings.refuse_foreign(api, format_label(field));
        }
    }
    if !matches.is_empty() {
        // A server that ignores Content-Type would read the field as part of a string.
        let mut first_name = document.iter().take_while(|byte| **byte != b'=');
        if first_name.any(|byte| matches!(byte, b'{' | b'<' | b'"')) {
            return Err(Reason::MalformedRequest.with_message(
                "the form has a credential, and begins like a JSON or XML document; \
                 percent-encode its first field name",
            ));
        }
        method_override::check_form(document)?;
    }
    findings.add_injections(&InjectionTarget::Form, document, matches);
    Ok(())
}
