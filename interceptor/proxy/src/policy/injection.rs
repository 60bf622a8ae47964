//! The `inject` key: the request fields in which a placeholder is replaced with the token.

use std::fmt;

use http::HeaderName;
use http::header::AUTHORIZATION;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::PolicyError;
use super::field_route::{FieldRoute, PathTemplate};
use super::route::Route;
use super::text::{NonEmptyString, StringOrTable};
use crate::base::host::is_name_byte;
use crate::base::parameter::may_be_named;

/// Headers that must not carry a token: they route or frame a request, or servers commonly reflect
/// them.
const FORBIDDEN_HEADERS: &[&str] = &[
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "expect",
    "host",
    "keep-alive",
    "origin",
    "proxy-authorization",
    "sec-websocket-protocol",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// A request field in which a placeholder is replaced with the token.
#[derive(Clone, Debug)]
pub enum AuthField {
    /// `name: scheme token`, or `name: token`.
    Header {
        name: HeaderName,
        scheme: Option<String>,
    },
    /// `Authorization: Basic`.
    Basic(BasicField),
    /// The query parameter `name`.
    Query { name: String },
    /// A field of a JSON body, only in requests that match `route`. `path` lists the keys from the
    /// root.
    Json {
        path: Vec<String>,
        route: FieldRoute,
    },
    /// The field `name` of a URL-encoded body, only in requests that match `route`.
    Form { name: String, route: FieldRoute },
    /// The cookie `name`.
    Cookie { name: String },
    /// A part of one segment of the path.
    Path(PathTemplate),
}

impl AuthField {
    /// Returns the route of a field in the body.
    pub fn route(&self) -> Option<&FieldRoute> {
        match self {
            Self::Json { route, .. } | Self::Form { route, .. } => Some(route),
            _ => None,
        }
    }

    /// Returns whether a server could take this field and `other` for the same one.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let has_common_route = match (self.route(), other.route()) {
            (Some(own), Some(other)) => own.route().may_overlap(other.route()),
            _ => true,
        };
        match (self, other) {
            (
                Self::Header { name, scheme },
                Self::Header {
                    name: other_name,
                    scheme: other_scheme,
                },
            ) => {
                let to_lower = |it: &Option<String>| it.as_deref().map(str::to_ascii_lowercase);
                may_be_named(name.as_ref(), other_name.as_str())
                    && to_lower(scheme) == to_lower(other_scheme)
            }
            (Self::Basic(own), Self::Basic(other)) => {
                own == other || [own, other].contains(&&BasicField::Either)
            }
            (Self::Path(own), Self::Path(other)) => own.overlaps(other),
            (Self::Json { path, .. }, Self::Json { path: other, .. }) => {
                has_common_route && path.join("/").eq_ignore_ascii_case(&other.join("/"))
            }
            (Self::Cookie { name }, Self::Cookie { name: other })
            | (
                Self::Query { name } | Self::Form { name, .. },
                Self::Query { name: other } | Self::Form { name: other, .. },
            ) => has_common_route && may_be_named(name.as_bytes(), other),
            _ => false,
        }
    }
}

/// Formats the field as an entry of `inject`.
impl fmt::Display for AuthField {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = match self {
            Self::Header { name, scheme: None } => format!("header = {name:?}"),
            Self::Header {
                name,
                scheme: Some(scheme),
            } => {
                if name == AUTHORIZATION && scheme.eq_ignore_ascii_case("bearer") {
                    return formatter.write_str("\"bearer\"");
                }
                format!("header = {name:?}, scheme = {scheme:?}")
            }
            Self::Basic(BasicField::Either) => return formatter.write_str("\"basic\""),
            Self::Basic(BasicField::User) => "basic = \"user\"".to_owned(),
            Self::Basic(BasicField::Password) => "basic = \"password\"".to_owned(),
            Self::Query { name } => format!("query = {name:?}"),
            Self::Json { path, route } => {
                let (field, route) = (format_json_path(path), route.route().to_string());
                format!("json = {field:?}, route = {route:?}")
            }
            Self::Form { name, route } => {
                format!("form = {name:?}, route = {:?}", route.route().to_string())
            }
            Self::Cookie { name } => format!("cookie = {name:?}"),
            Self::Path(template) => format!("path = {:?}", template.to_string()),
        };
        write!(formatter, "{{ {keys} }}")
    }
}

/// The field of HTTP Basic authentication that contains the token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BasicField {
    User,
    Password,
    Either,
}

pub(super) type InjectEntry = StringOrTable<InjectKeyword, InjectTable>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(super) enum InjectKeyword {
    Bearer,
    Basic,
}

/// Has one of `header`, `basic`, `cookie`, `path`, `query`, `form` and `json`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Injection")]
pub(super) struct InjectTable {
    /// A header's name.
    header: Option<NonEmptyString>,
    /// With `header`: the authentication scheme, such as "Bearer".
    scheme: Option<NonEmptyString>,
    basic: Option<BasicField>,
    /// A query parameter's name.
    query: Option<NonEmptyString>,
    /// A field of a JSON body, as "auth.token" or as the pointer "/auth/token".
    json: Option<NonEmptyString>,
    /// A field of a URL-encoded body.
    form: Option<NonEmptyString>,
    /// A cookie's name.
    cookie: Option<NonEmptyString>,
    /// A path with {token} in one segment, such as "/bot{token}/**".
    #[schemars(with = "Option<String>")]
    path: Option<PathTemplate>,
    /// With `json` or `form`: the one endpoint at which that field authenticates, such as "POST /login".
    route: Option<Route>,
}

impl InjectEntry {
    pub fn build(&self) -> Result<AuthField, PolicyError> {
        match self {
            Self::String(InjectKeyword::Bearer) => Ok(AuthField::Header {
                name: AUTHORIZATION,
                scheme: Some("Bearer".to_owned()),
            }),
            Self::String(InjectKeyword::Basic) => Ok(AuthField::Basic(BasicField::Either)),
            Self::Table(table) => table.build(),
        }
    }
}

impl InjectTable {
    fn build(&self) -> Result<AuthField, PolicyError> {
        if self.scheme.is_some() && self.header.is_none() {
            return Err(PolicyError::at_key("scheme", "`scheme` requires `header`"));
        }
        if self.route.is_some() && self.json.is_none() && self.form.is_none() {
            let message = "`route` requires `json` or `form`; use the service's `routes` to restrict other requests";
            return Err(PolicyError::at_key("route", message));
        }
        let fields = [
            (self.header.as_ref()).map(|NonEmptyString(name)| self.build_header_field(name)),
            self.basic.map(|field| Ok(AuthField::Basic(field))),
            (self.cookie.as_ref()).map(|NonEmptyString(name)| build_cookie_field(name)),
            self.path.clone().map(|path| Ok(AuthField::Path(path))),
            (self.query.clone()).map(|NonEmptyString(name)| Ok(AuthField::Query { name })),
            self.form.clone().map(|NonEmptyString(name)| {
                let route = FieldRoute::including_subpaths(self.require_route("form")?);
                Ok(AuthField::Form { name, route })
            }),
            (self.json.as_ref()).map(|NonEmptyString(field)| self.build_json_field(field)),
        ];
        let mut fields = fields.into_iter().flatten();
        match (fields.next(), fields.next()) {
            (Some(field), None) => field,
            _ => Err(PolicyError::new(
                "give exactly one of `header`, `basic`, `cookie`, `path`, `query`, `form` and \
                 `json`; for several, make `inject` a list",
            )),
        }
    }

    fn build_header_field(&self, name: &str) -> Result<AuthField, PolicyError> {
        let name = HeaderName::try_from(name).map_err(|_| {
            let message = "expected only a header name; put a scheme such as Bearer in `scheme`";
            PolicyError::at_key("header", message)
        })?;
        if FORBIDDEN_HEADERS.contains(&name.as_str()) {
            let message = "this header is reserved by HTTP and can't carry a token";
            return Err(PolicyError::at_key("header", message));
        }
        let scheme = self.scheme.as_ref().map(NonEmptyString::to_string);
        match scheme.as_deref() {
            Some(scheme_name) if !scheme_name.bytes().all(is_name_byte) => Err(
                PolicyError::at_key("scheme", "expected a single scheme name, such as Bearer"),
            ),
            Some(scheme_name)
                if name == AUTHORIZATION && scheme_name.eq_ignore_ascii_case("basic") =>
            {
                Err(PolicyError::at_key(
                    "scheme",
                    "Basic is encoded; write inject = \"basic\"",
                ))
            }
            _ => Ok(AuthField::Header { name, scheme }),
        }
    }

    fn build_json_field(&self, field: &str) -> Result<AuthField, PolicyError> {
        let path = parse_json_path(field)?;
        let route = FieldRoute::new(self.require_route("json")?);
        Ok(AuthField::Json { path, route })
    }

    /// Returns the `route` that the body field under `key` requires.
    fn require_route(&self, key: &str) -> Result<Route, PolicyError> {
        let route = self.route.clone().filter(Route::is_single_endpoint);
        route.ok_or_else(|| {
            let message = format!(
                "`{key}` requires one `route`, with a method and no `**`, like \
                 route = \"POST /login\": another endpoint could store the token and return it"
            );
            PolicyError::at_key("route", message)
        })
    }
}

/// Returns the keys of `field`, which is like "auth.token" or the pointer "/auth/token".
pub(super) fn parse_json_path(field: &str) -> Result<Vec<String>, PolicyError> {
    let path: Vec<String> = match field.strip_prefix('/') {
        Some(pointer) => {
            let keys = pointer.split('/');
            keys.map(|key| key.replace("~1", "/").replace("~0", "~"))
                .collect()
        }
        None => field.split('.').map(str::to_owned).collect(),
    };
    if path.iter().any(String::is_empty) || field.starts_with("$.") {
        let message = "expected a field like \"auth.token\"";
        return Err(PolicyError::at_key("json", message));
    }
    Ok(path)
}

/// The inverse of [`parse_json_path`].
pub(super) fn format_json_path(path: &[String]) -> String {
    if path.iter().all(|key| !key.contains(['.', '/', '$'])) {
        return path.join(".");
    }
    let format_key = |key: &String| format!("/{}", key.replace('~', "~0").replace('/', "~1"));
    path.iter().map(format_key).collect()
}

fn build_cookie_field(name: &str) -> Result<AuthField, PolicyError> {
    // A cookie's name has the syntax of a header's.
    if name.contains('%') || HeaderName::try_from(name).is_err() {
        return Err(PolicyError::at_key(
            "cookie",
            "expected only a cookie's name, like \"sid\"",
        ));
    }
    let name = name.to_owned();
    Ok(AuthField::Cookie { name })
}
