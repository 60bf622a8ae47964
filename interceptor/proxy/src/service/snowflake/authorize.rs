//! Authorizes requests to the account's host: where the token may be injected, and what a session
//! may be used for.

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderName, HeaderValue};

use super::account::Snowflake;
use super::api_route::ApiRoute;
use super::{login, role, session_handle};
use crate::authz::head::{
    AUTHORIZATION_LABEL, get_placeholder_prefix, is_same_header, strip_scheme,
};
use crate::authz::json_object::JsonObject;
use crate::authz::{BodyHandling, BodyLimit, InjectionTarget, Permit, Scope, method_override};
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal};
use crate::service::context::RuleDescription;
use crate::service::{remedy, routes};

const TOKEN_TYPE_HEADER: HeaderName =
    HeaderName::from_static("x-snowflake-authorization-token-type");
const ROLE_HEADER: &str = "x-snowflake-role";
const ACCOUNT_HEADER: &str = "x-snowflake-account";

/// What a request's body or response needs.
pub(crate) enum RequestKind {
    Login,
    Renewal {
        session_token: Option<String>,
    },
    Logout {
        session_token: String,
    },
    /// A driver's query, whose response may list result URLs or a stage.
    Query,
    /// A new statement on the SQL API.
    Statement,
    Other,
}

enum AuthorizationHeader<'h> {
    Absent,
    Placeholder { prefix: Bytes },
    Session(&'h str),
    Other,
}

impl Snowflake {
    /// Returns the permit for `head`. A login gets its injection in [`Self::authorize_body`].
    pub fn authorize(&self, head: &Parts) -> Result<(Permit, RequestKind), Refusal> {
        let context = &self.context;
        let upstream = self.get_upstream().ok_or_else(|| {
            Reason::HostNotAllowed.with_message("the broker has not named the account")
        })?;
        let mut permit = Permit::new(upstream, Scope::Service(context.index));
        let route = ApiRoute::classify(&head.method, head.uri.path());
        let header = self.parse_authorization(head);
        if let AuthorizationHeader::Placeholder { prefix } = &header
            && let Ok(route) = route
        {
            self.add_bearer_token(route, prefix, head, &mut permit)?;
        }
        let (presented_token, issued) = match header {
            AuthorizationHeader::Session(text) => {
                (text, self.resolve_session_header(text, &mut permit)?)
            }
            _ => ("", None),
        };
        let token = session_handle::get_token(presented_token, issued.as_ref());
        (context.policy.placeholders).check_head(head, &permit.injections)?;
        let route = route?;
        let session_token = match header {
            AuthorizationHeader::Absent | AuthorizationHeader::Placeholder { .. } => None,
            AuthorizationHeader::Session(_) if self.replica.use_token(token) => Some(token),
            _ => {
                let location = "the Authorization header";
                return Err(Refusal::foreign_credential(location, "Snowflake"));
            }
        };
        self.check_context_headers(head)?;
        self.check_routes(head, &mut permit)?;

        let kind = match route {
            ApiRoute::Login => {
                permit.overrides.target = self.override_login_role(&head.uri)?;
                RequestKind::Login
            }
            ApiRoute::Renewal => RequestKind::Renewal {
                session_token: session_token.map(str::to_owned),
            },
            ApiRoute::Session if login::is_logout(&head.uri) => RequestKind::Logout {
                session_token: session_token.unwrap_or_default().to_owned(),
            },
            ApiRoute::Query => RequestKind::Query,
            ApiRoute::Statement => RequestKind::Statement,
            ApiRoute::Unknown if session_token.is_some() => {
                return Err(Reason::RouteNotAllowed.with_message(
                    "a session is good only for Snowflake's driver protocol and its REST API",
                ));
            }
            _ => RequestKind::Other,
        };
        let parse = BodyHandling::Parse(context.get_parse_limit());
        permit.body = match kind {
            RequestKind::Login | RequestKind::Renewal { .. } => parse,
            RequestKind::Statement if self.role.is_some() => parse,
            _ => BodyHandling::Buffer(BodyLimit {
                setting: "snowflake_body_bytes",
                bytes: context.policy.limits.snowflake_body_bytes,
            }),
        };
        Ok((permit, kind))
    }

    /// Checks the decoded `document` of a request of `kind`, and completes its `permit`.
    pub fn authorize_body(
        &self,
        kind: &RequestKind,
        head: &Parts,
        document: &[u8],
        permit: &mut Permit,
    ) -> Result<(), Refusal> {
        let parse_body = || JsonObject::parse_request(&head.headers, document);
        match kind {
            RequestKind::Login => permit.injections.push(self.authorize_login(parse_body()?)?),
            RequestKind::Renewal { session_token } => {
                if session_token.is_none() {
                    return Err(Refusal::foreign_credential("the renewal", "Snowflake"));
                }
                self.authorize_renewal(parse_body()?, permit)?;
            }
            _ => {
                let mut body = parse_body()?;
                self.context.check_document(&body)?;
                let pinned_role = self.role.as_deref().unwrap_or_default();
                body.set_string("role", &role::resolve_name(pinned_role));
                permit.overrides.body = Some(body.serialize());
            }
        }
        Ok(())
    }

    /// Adds the bearer token and its headers to `permit`, if `route` accepts one.
    fn add_bearer_token(
        &self,
        route: ApiRoute,
        prefix: &Bytes,
        head: &Parts,
        permit: &mut Permit,
    ) -> Result<(), Refusal> {
        match route {
            ApiRoute::Statement | ApiRoute::StatementStatus => {}
            ApiRoute::Rest(access) => {
                if let Some(cause) = access.get_denial(self.role.is_some()) {
                    return Err(Reason::PlaceholderMisuse.with_message(format!(
                        "the placeholder is not accepted as a bearer token here: this route {cause}"
                    )));
                }
                method_override::check_query(&head.uri)?;
                permit.depends_on_method = true;
                if let Some(role) = &self.role {
                    let value = HeaderValue::from_str(role).map_err(|_| {
                        Reason::RouteNotAllowed
                            .with_message("the policy's `role` is not a valid header value")
                    })?;
                    (permit.overrides.headers).push((HeaderName::from_static(ROLE_HEADER), value));
                }
            }
            _ => return Ok(()),
        }
        let target = InjectionTarget::Header(AUTHORIZATION);
        let parts = (prefix.clone(), Bytes::new());
        let injection = (self.context).create_injection(target, AUTHORIZATION_LABEL, parts);
        permit.injections.push(injection);
        let token_type = HeaderValue::from_static(self.get_token_type());
        (permit.overrides.headers).push((TOKEN_TYPE_HEADER, token_type));
        Ok(())
    }

    /// Applies the policy's `routes`, which can only narrow the built-in rules.
    fn check_routes(&self, head: &Parts, permit: &mut Permit) -> Result<(), Refusal> {
        if self.routes.is_empty() {
            return Ok(());
        }
        permit.depends_on_method |= self.routes.depends_on_method();
        let origin = Origin::tls(permit.upstream.host.clone(), permit.upstream.port);
        routes::check_route(&self.routes, &origin, head, || {
            let (name, route) = (&self.context.name, remedy::suggest_route(None, head)?);
            Some(format!("[service.{name}] routes.allow = [{route}]"))
        })
    }

    /// Describes the rule that permits `head`.
    pub fn describe_rule(&self, head: &Parts) -> RuleDescription {
        let session_only = "Snowflake, with a session that this sandbox logged in for";
        let (label, rule) = match ApiRoute::classify(&head.method, head.uri.path()) {
            Ok(ApiRoute::Login) => (Some(login::TOKEN_LABEL), "Snowflake's login".into()),
            Ok(ApiRoute::Statement | ApiRoute::StatementStatus) => {
                (Some(AUTHORIZATION_LABEL), "Snowflake's SQL API".into())
            }
            Ok(ApiRoute::Rest(access)) => match access.get_denial(self.role.is_some()) {
                None => (Some(AUTHORIZATION_LABEL), "Snowflake's REST API".into()),
                Some(cause) => (
                    None,
                    format!("{session_only}. A bearer token is refused: this route {cause}"),
                ),
            },
            Ok(ApiRoute::Unknown) => (None, "Snowflake's account host, with no credential".into()),
            _ => (None, session_only.into()),
        };
        RuleDescription {
            rule,
            injection_labels: label.map(str::to_owned),
        }
    }

    fn parse_authorization<'h>(&self, head: &'h Parts) -> AuthorizationHeader<'h> {
        let mut values = head.headers.get_all(AUTHORIZATION).iter();
        let value = match (values.next(), values.next()) {
            (None, _) => return AuthorizationHeader::Absent,
            (Some(value), None) => value,
            _ => return AuthorizationHeader::Other,
        };
        let placeholder = self.context.placeholder.as_str();
        if let Some(prefix) = get_placeholder_prefix(value, Some("Bearer"), placeholder) {
            return AuthorizationHeader::Placeholder { prefix };
        }
        let token = strip_scheme(value.as_bytes(), "Snowflake").and_then(|parameter| {
            let parameter = str::from_utf8(parameter).ok()?;
            parameter.strip_prefix("Token=\"")?.strip_suffix('"')
        });
        match (token, value.as_bytes()) {
            // Drivers send these before they have a session.
            (Some("None" | ""), _) | (_, b"Basic" | b"") => AuthorizationHeader::Absent,
            (Some(token), _) => AuthorizationHeader::Session(token),
            (None, _) => AuthorizationHeader::Other,
        }
    }

    /// The REST API also takes an account and a role from headers.
    fn check_context_headers(&self, head: &Parts) -> Result<(), Refusal> {
        for (name, value) in &head.headers {
            let get_text = || value.to_str().unwrap_or_default();
            if is_same_header(name, ACCOUNT_HEADER) {
                self.check_account_name(get_text())?;
            } else if is_same_header(name, ROLE_HEADER)
                && let Some(role) = &self.role
                && role::resolve_name(role) != role::resolve_name(get_text())
            {
                let message = format!("the policy pins the role {role}");
                return Err(Reason::RouteNotAllowed.with_message(message));
            }
        }
        Ok(())
    }
}
