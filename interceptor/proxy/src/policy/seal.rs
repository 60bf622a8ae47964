//! The `seal` key: the response fields that hold a credential, which is replaced with a handle.

use std::fmt;
use std::sync::Arc;

use http::{HeaderName, Method};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::PolicyError;
use super::injection::{format_json_path, parse_json_path};
use super::route::Route;
use super::routes::{Routes, RoutesTable, Verdict};
use super::text::{NonEmptyString, OneOrMany};
use crate::base::host::{Endpoint, HTTP_PORT, Host};

/// Headers that frame a response, and `Set-Cookie`, which has its own key.
const FORBIDDEN_HEADERS: [&str; 6] = [
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "set-cookie",
    "transfer-encoding",
];

/// What is sealed in the responses of one service.
#[derive(Clone, Debug, Default)]
pub struct Sealing {
    /// Whether OAuth token responses and login cookies are sealed without a rule.
    pub has_defaults: bool,
    rules: Vec<SealRule>,
    /// Denies what any rule could match, so that other requests need only one lookup.
    prefilter: Routes,
}

/// One entry of `seal`.
#[derive(Clone, Debug)]
pub struct SealRule {
    /// Never empty.
    pub fields: Vec<Arc<SealField>>,
    /// If not empty, the only endpoints that accept the rule's handles.
    pub hosts: Vec<Endpoint>,
    /// Allows the requests that every server dispatches to one of the rule's routes.
    exact: Routes,
    /// Denies the requests that some server could.
    variants: Routes,
}

/// A part of a response that holds a credential.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SealField {
    /// The keys from the root of a JSON body. [`Self::ANY_ITEM`] is each item of an array.
    Json(Vec<String>),
    /// A whole header, or the parameter `query` of the URL in it.
    Header {
        name: HeaderName,
        query: Option<String>,
    },
    /// The value that `Set-Cookie` gives to this name.
    Cookie(String),
}

impl SealField {
    /// The step of a JSON path that stands for each item of an array.
    pub const ANY_ITEM: &str = "*";
}

/// Formats the field as the keys of a `seal` entry.
impl fmt::Display for SealField {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Json(path) => write!(formatter, "json = {:?}", format_json_path(path)),
            Self::Header { name, query: None } => write!(formatter, "header = {name:?}"),
            Self::Header {
                name,
                query: Some(query),
            } => write!(formatter, "header = {name:?}, query = {query:?}"),
            Self::Cookie(name) => write!(formatter, "cookie = {name:?}"),
        }
    }
}

impl Sealing {
    /// Validates the `entries` of a service that has `hosts`, and adds those of its preset.
    pub(super) fn build(
        entries: Option<&[SealTable]>,
        preset_entries: &[SealTable],
        hosts: &[Endpoint],
    ) -> Result<Self, PolicyError> {
        let list_entries = || entries.into_iter().flatten().chain(preset_entries);
        let rules = list_entries().enumerate().map(|(index, entry)| {
            (entry.build(hosts)).map_err(|error| error.prepend_item("seal", index))
        });
        Ok(Self {
            has_defaults: entries.is_none_or(|entries| !entries.is_empty()),
            rules: rules.collect::<Result<_, _>>()?,
            prefilter: build_variants(list_entries().flat_map(|entry| &entry.route)),
        })
    }

    /// Returns each rule whose route a request could have, and whether it certainly has it.
    pub fn find_rules<'s>(
        &'s self,
        method: &Method,
        host: &Host,
        raw_path: &str,
    ) -> Vec<(&'s SealRule, bool)> {
        let is_allowed = |routes: &Routes| {
            matches!(routes.evaluate(method, host, raw_path), Verdict::Allowed(_))
        };
        if is_allowed(&self.prefilter) {
            return Vec::new();
        }
        let rules = self.rules.iter().filter(|rule| !is_allowed(&rule.variants));
        rules.map(|rule| (rule, is_allowed(&rule.exact))).collect()
    }

    /// Returns whether a request could match other rules under another method.
    pub fn depends_on_method(&self) -> bool {
        self.prefilter.depends_on_method()
    }

    /// Returns the `hosts` of all rules.
    pub fn list_hosts(&self) -> impl Iterator<Item = &Endpoint> {
        self.rules.iter().flat_map(|rule| &rule.hosts)
    }
}

/// Returns deny rules for `routes`, which match under any decoding, and with a format suffix.
fn build_variants<'r>(routes: impl Iterator<Item = &'r Route>) -> Routes {
    let deny = routes.flat_map(|route| {
        // A suffix doesn't parse after a `*`, which already covers it.
        let with_suffix = format!("{}.*", route.to_string().trim_end_matches('/'));
        with_suffix.parse().into_iter().chain([route.clone()])
    });
    let deny = deny.collect();
    RoutesTable { allow: None, deny }.build()
}

/// Has `route`, and at least one of `json`, `header` and `cookie`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "a table like { route = \"POST /login\", json = \"session.id\" }"
)]
#[schemars(rename = "Seal")]
pub(super) struct SealTable {
    /// The endpoints that issue the credential, such as "POST /login".
    #[schemars(with = "OneOrMany<Route>")]
    route: Vec<Route>,
    /// Fields of a JSON body, as "session.id" or as the pointer "/session/id". `*` is each item of
    /// an array.
    #[schemars(with = "Option<OneOrMany<NonEmptyString>>")]
    json: Option<Vec<NonEmptyString>>,
    /// Names of headers.
    #[schemars(with = "Option<OneOrMany<NonEmptyString>>")]
    header: Option<Vec<NonEmptyString>>,
    /// With `header`: the header is a URL, and this parameter of it is the credential.
    query: Option<NonEmptyString>,
    /// Names of cookies.
    #[schemars(with = "Option<OneOrMany<NonEmptyString>>")]
    cookie: Option<Vec<NonEmptyString>>,
    /// The only hosts that accept the handle. They never get the service's own token unless its
    /// `hosts` has them too. The default is the service's `hosts`.
    #[schemars(with = "Option<OneOrMany<Endpoint>>")]
    hosts: Option<Vec<Endpoint>>,
}

impl SealTable {
    /// Adds `service_hosts` to the entry's `hosts`, if it has any. A self-hosted server is its own
    /// storage.
    pub fn extend_hosts(&mut self, service_hosts: &[Endpoint]) {
        if let Some(hosts) = &mut self.hosts {
            hosts.extend_from_slice(service_hosts);
        }
    }

    fn build(&self, service_hosts: &[Endpoint]) -> Result<SealRule, PolicyError> {
        let hosts = self.hosts.clone().unwrap_or_default();
        if self.hosts.is_some() && hosts.is_empty() {
            let message = "an empty list is ambiguous; list at least one host or remove the key";
            return Err(PolicyError::at_key("hosts", message));
        }
        if hosts.iter().any(|endpoint| endpoint.port == HTTP_PORT) {
            let message = "a credential is never sent over plain HTTP; give the https host";
            return Err(PolicyError::at_key("hosts", message));
        }
        if self.route.is_empty() {
            let message = "list at least one route, like \"POST /login\"";
            return Err(PolicyError::at_key("route", message));
        }
        for route in &self.route {
            if (route.host()).is_some_and(|host| service_hosts.iter().all(|it| it.host != *host)) {
                return Err(PolicyError::at_key("route", "this host isn't in `hosts`"));
            }
        }
        let exact = RoutesTable {
            allow: Some(self.route.clone()),
            deny: Vec::new(),
        };
        Ok(SealRule {
            fields: self.build_fields()?.into_iter().map(Arc::new).collect(),
            hosts,
            exact: exact.build(),
            variants: build_variants(self.route.iter()),
        })
    }

    fn build_fields(&self) -> Result<Vec<SealField>, PolicyError> {
        if self.query.is_some() && self.header.is_none() {
            return Err(PolicyError::at_key("query", "`query` requires `header`"));
        }
        let mut fields = Vec::new();
        for NonEmptyString(field) in self.json.iter().flatten() {
            fields.push(SealField::Json(parse_json_path(field)?));
        }
        for NonEmptyString(name) in self.header.iter().flatten() {
            let name = HeaderName::try_from(name)
                .map_err(|_| PolicyError::at_key("header", "expected only a header name"))?;
            if FORBIDDEN_HEADERS.contains(&name.as_str()) {
                let message = "this header is reserved by HTTP; for a cookie, use `cookie`";
                return Err(PolicyError::at_key("header", message));
            }
            let query = self.query.as_ref().map(NonEmptyString::to_string);
            fields.push(SealField::Header { name, query });
        }
        for NonEmptyString(name) in self.cookie.iter().flatten() {
            if name.contains(['=', ';', ' ']) {
                return Err(PolicyError::at_key("cookie", "expected only a cookie name"));
            }
            fields.push(SealField::Cookie(name.clone()));
        }
        if fields.is_empty() {
            return Err(PolicyError::new(
                "give at least one of `json`, `header` and `cookie`",
            ));
        }
        Ok(fields)
    }
}
