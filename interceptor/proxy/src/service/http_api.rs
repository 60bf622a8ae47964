//! Services that the policy defines completely: their hosts, authentication fields and routes.

use std::borrow::Cow;

use http::Method;
use http::header::AUTHORIZATION;
use http::request::Parts;
use serde_json::Value;

use super::context::{ErrorResponse, RuleDescription, ServiceContext};
use super::routes;
use crate::authz::head::AUTHORIZATION_LABEL;
use crate::authz::{IssuedSecret, Permit, Scope};
use crate::base::host::Endpoint;
use crate::base::origin::Origin;
use crate::base::refusal::Reason;
use crate::policy::{AuthField, HttpApiSettings, PathField, RouteMatch};

/// An HTTP API that takes its token in one of the policy's `inject` fields.
pub(crate) struct HttpApi {
    pub context: ServiceContext,
    pub(super) settings: HttpApiSettings,
    /// The prefix that the service's real tokens have.
    pub(super) token_prefix: String,
}

/// The secret that the value of an authentication field stands for.
pub(super) enum FieldSecret {
    /// The service's token, for its placeholder.
    Token,
    /// A credential that the service has issued, for a handle.
    Issued(IssuedSecret),
}

/// Returns the end of the refusal of a body that has a placeholder. It suggests no policy line,
/// because the setting applies to every request.
pub(super) fn format_misuse_advice(service_name: &str) -> String {
    format!(
        ", not in the field that authenticates. If it is mere text there, as in a chat history, \
         set inert_placeholders = true under [service.{service_name}]"
    )
}

impl HttpApi {
    /// Returns the service's own hosts, and those that accept its handles.
    pub(super) fn list_endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        (self.settings.hosts.iter()).chain(self.settings.sealing.list_hosts())
    }

    /// Returns whether this service is the scope of `permit`.
    pub(super) fn is_in_scope(&self, permit: &Permit) -> bool {
        permit.scope == Scope::Service(self.context.index)
    }

    /// Returns the policy's `error_body` for a refusal, if it has one.
    pub(super) fn render_refusal(&self, reason: Reason, message: &str) -> Option<ErrorResponse> {
        let mut body = self.settings.error_body.clone()?;
        expand_template(&mut body, reason, message);
        Some(ErrorResponse {
            status: None,
            media_type: "application/json",
            body: body.to_string().into(),
            is_status_retried: false,
        })
    }

    /// Describes the rule that permits `head`.
    pub(super) fn describe_rule(&self, origin: &Origin, head: &Parts) -> RuleDescription {
        let (method, host, path) = (&head.method, &origin.endpoint.host, head.uri.path());
        let fields = self.settings.inject.iter().filter(|field| match field {
            AuthField::Json { route, .. } | AuthField::Form { route, .. } => {
                route.classify(method, host, path) == RouteMatch::Exact
            }
            AuthField::Path(template) => {
                matches!(template.locate_field(method, host, path), PathField::At(_))
            }
            _ => true,
        });
        let mut labels: Vec<_> = fields.map(format_label).collect();
        labels.dedup();
        let table = format!("[service.{}]", self.context.name);
        let mut rule = routes::describe_rule(&table, &self.settings.routes, origin, head);
        if let Some(git_push) = &self.settings.git_push
            && path.ends_with("/git-receive-pack")
        {
            let patterns = Vec::from_iter(git_push.patterns.iter().map(ToString::to_string));
            rule += &format!(", git_push = {patterns:?}");
        }
        RuleDescription {
            rule,
            injection_labels: (!labels.is_empty() && !is_echo_method(&head.method))
                .then(|| labels.join(" or ")),
        }
    }
}

/// Returns whether a server responds to `method` with a copy of the request.
pub(super) fn is_echo_method(method: &Method) -> bool {
    (["TRACE", "TRACK"].iter()).any(|name| method.as_str().eq_ignore_ascii_case(name))
}

/// Returns the name of `field` in the audit log.
pub(super) fn format_label(field: &AuthField) -> Cow<'static, str> {
    match field {
        AuthField::Header { name, .. } if name == AUTHORIZATION => AUTHORIZATION_LABEL.into(),
        AuthField::Header { name, .. } => format!("header:{name}").into(),
        AuthField::Basic(_) => "basic:authorization".into(),
        AuthField::Query { name } => format!("query:{name}").into(),
        AuthField::Json { path, .. } => format!("json:{}", path.join(".")).into(),
        AuthField::Form { name, .. } => format!("form:{name}").into(),
        AuthField::Cookie { name } => format!("cookie:{name}").into(),
        AuthField::Path(template) => format!("path:{template}").into(),
    }
}

fn expand_template(template: &mut Value, reason: Reason, message: &str) {
    let expand_child = |child| expand_template(child, reason, message);
    match template {
        Value::String(text) => {
            *text = (text.replace("{reason}", reason.as_str())).replace("{message}", message);
        }
        Value::Array(items) => items.iter_mut().for_each(expand_child),
        Value::Object(fields) => fields.values_mut().for_each(expand_child),
        _ => {}
    }
}
