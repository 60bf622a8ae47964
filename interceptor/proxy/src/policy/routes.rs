//! Evaluates a request's method and path against `routes.allow` and `routes.deny`.
//!
//! A deny rule applies if any decoding of the path matches it. An allow rule applies only if every
//! decoding is allowed.

use std::borrow::Cow;
use std::sync::Arc;

use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::PolicyError;
use super::route::{Case, PathSegments, Route, Segment, SlashDecoding};
use super::text::OneOrMany;
use crate::base::case::case_fold;
use crate::base::host::Host;
use crate::base::path::{
    DecodedPath, PathError, is_padded, percent_decode, split_segments, trim_padding,
};

/// Limits requests by method and path, as in "GET|POST /repos/acme/*/issues/**". `deny` takes precedence.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table like { allow = [\"GET /**\"], deny = [] }"
)]
#[schemars(rename = "Routes")]
pub(super) struct RoutesTable {
    /// If present, only requests that match one of these routes are allowed.
    #[schemars(with = "Option<OneOrMany<Route>>")]
    pub allow: Option<Vec<Route>>,
    /// Requests that match one of these routes are denied.
    #[schemars(with = "OneOrMany<Route>")]
    pub deny: Vec<Route>,
}

impl RoutesTable {
    /// Rejects an empty `allow` list, and any route with a host for which `is_served` returns
    /// false.
    pub fn validate(&self, is_served: impl Fn(&Host) -> bool) -> Result<(), PolicyError> {
        if self.allow.as_ref().is_some_and(Vec::is_empty) {
            let message = "an empty list is ambiguous; list at least one route or remove the key";
            return Err(PolicyError::at_key("allow", message).prepend_key("routes"));
        }
        let allow = self.allow.as_deref().unwrap_or_default();
        for (key, routes) in [("allow", allow), ("deny", &self.deny)] {
            let has_unlisted_host =
                |route: &Route| route.host().is_some_and(|host| !is_served(host));
            if let Some(index) = routes.iter().position(has_unlisted_host) {
                let error = PolicyError::new("this route names a host that isn't listed here");
                return Err(error.prepend_item(key, index).prepend_key("routes"));
            }
        }
        Ok(())
    }

    /// Builds the route indexes.
    pub fn build(&self) -> Routes {
        Routes {
            allow: self.allow.as_deref().map(RouteSet::new),
            deny: (!self.deny.is_empty()).then(|| RouteSet::new(&self.deny)),
        }
    }
}

/// The allow and deny rules of a service or host. The default value allows every request.
#[derive(Clone, Debug, Default)]
pub struct Routes {
    allow: Option<Arc<RouteSet>>,
    deny: Option<Arc<RouteSet>>,
}

/// The result of [`Routes::evaluate`].
#[derive(Clone, Copy, Debug)]
pub enum Verdict<'a> {
    /// Allowed by this route, or with `None` because there is no allowlist.
    Allowed(Option<&'a Route>),
    /// Denied by this route.
    Denied(&'a Route),
    /// No route in the allowlist matches.
    NoMatch,
    /// The result depends on how the server decodes the path.
    Ambiguous(PathError),
}

impl Routes {
    /// Returns the rules for the constant routes `allow` and `deny`. Panics if one is invalid.
    pub(crate) fn from_built_in<T: AsRef<str>>(
        allow: impl IntoIterator<Item = T>,
        deny: impl IntoIterator<Item = T>,
    ) -> Self {
        let parse = |text: T| text.as_ref().parse().expect("built-in routes are valid");
        let table = RoutesTable {
            allow: Some(allow.into_iter().map(parse).collect()),
            deny: deny.into_iter().map(parse).collect(),
        };
        table.build()
    }

    /// Returns whether there are no rules.
    pub fn is_empty(&self) -> bool {
        self.allow.is_none() && self.deny.is_none()
    }

    /// Returns whether there is an `allow` list.
    pub(super) fn has_allow_list(&self) -> bool {
        self.allow.is_some()
    }

    /// Returns the deny rules alone.
    pub fn to_denials(&self) -> Self {
        Self {
            allow: None,
            deny: self.deny.clone(),
        }
    }

    /// Returns whether a request could get another verdict under another method.
    pub fn depends_on_method(&self) -> bool {
        self.allow
            .iter()
            .chain(&self.deny)
            .any(|set| set.has_method_filter)
    }

    /// Returns the verdict for a request. `raw_path` is percent-encoded and has no query.
    pub fn evaluate(&self, method: &Method, host: &Host, raw_path: &str) -> Verdict<'_> {
        if self.is_empty() {
            return Verdict::Allowed(None);
        }
        let path = match DecodedPath::parse(raw_path) {
            Ok(path) => path,
            Err(error) => return self.evaluate_unparsable_path(method, host, error),
        };
        let mut literal_segments: Vec<Cow<'_, str>> = Vec::new();
        if path.has_encoded_slash {
            literal_segments.extend(split_segments(raw_path).flat_map(percent_decode));
        }
        let literal_segments = literal_segments.iter().map(|segment| &**segment);

        if let Some(deny) = &self.deny {
            let double_decoded = Some(&*path.double_decoded)
                .filter(|double_decoded| *double_decoded != path.decoded);
            let mut decodings = [Some(&*path.decoded), double_decoded, path.find_truncated()]
                .into_iter()
                .flatten();
            let deny_rule =
                decodings.find_map(|path| deny.find_deny_rule(method, host, split_segments(path)));
            if let Some(route) = deny_rule {
                return Verdict::Denied(route);
            }
            if path.has_encoded_slash
                && let Some(route) = deny.find_deny_rule(method, host, literal_segments.clone())
            {
                return Verdict::Denied(route);
            }
        }
        if raw_path.starts_with("//") {
            return self.evaluate_unparsable_path(method, host, PathError::LeadingSlashes);
        }

        let Some(allow) = &self.allow else {
            return Verdict::Allowed(None);
        };
        let decoded_segments = split_segments(&path.decoded);
        if !path.has_encoded_slash {
            let route =
                allow.find_allow_rule(method, host, SlashDecoding::Literal, decoded_segments);
            return route.map_or(Verdict::NoMatch, |route| Verdict::Allowed(Some(route)));
        }
        let literal_match =
            allow.find_allow_rule(method, host, SlashDecoding::Literal, literal_segments);
        let split_match = allow.find_allow_rule(
            method,
            host,
            SlashDecoding::Separator,
            split_segments(&path.double_decoded),
        );
        match (literal_match, split_match) {
            (Some(route), Some(_)) => Verdict::Allowed(Some(route)),
            (None, None) => Verdict::NoMatch,
            _ => Verdict::Ambiguous(PathError::EncodedSeparator),
        }
    }

    /// Evaluates a path that failed to parse. Returns `Ambiguous(error)` unless every path would
    /// get the same verdict.
    fn evaluate_unparsable_path(
        &self,
        method: &Method,
        host: &Host,
        error: PathError,
    ) -> Verdict<'_> {
        let deny_rules = self.deny.iter().flat_map(|set| &set.routes);
        let mut deny_rules =
            deny_rules.filter(|route| route.applies_to(method, host, Case::Ignored));
        let allow_rules = self.allow.iter().flat_map(|set| &set.routes);
        let mut allow_rules =
            allow_rules.filter(|route| route.applies_to(method, host, Case::Exact));

        if let Some(route) = deny_rules.clone().find(|route| route.is_catch_all()) {
            return Verdict::Denied(route);
        }
        if self.allow.is_some() && allow_rules.clone().next().is_none() {
            return Verdict::NoMatch;
        }
        let catch_all = allow_rules.find(|route| route.is_catch_all());
        if deny_rules.next().is_none() && (self.allow.is_none() || catch_all.is_some()) {
            return Verdict::Allowed(catch_all);
        }
        Verdict::Ambiguous(error)
    }
}

#[derive(Debug)]
struct RouteSet {
    routes: Vec<Route>,
    index: TrieNode,
    has_method_filter: bool,
}

impl RouteSet {
    fn new(routes: &[Route]) -> Arc<Self> {
        let mut index = TrieNode::default();
        for route in routes {
            for decoding in route.iter_slash_decodings() {
                index.insert(route.get_pattern(decoding), route);
            }
        }
        Arc::new(Self {
            routes: routes.to_vec(),
            index,
            has_method_filter: routes.iter().any(Route::has_method_filter),
        })
    }

    fn find_allow_rule<'a>(
        &self,
        method: &Method,
        host: &Host,
        decoding: SlashDecoding,
        path: impl Iterator<Item = &'a str>,
    ) -> Option<&Route> {
        let path: PathSegments<'_> = path.collect();
        self.index.find(&path, &|route| {
            route.applies_to(method, host, Case::Exact)
                && route.matches_path(decoding, &path, Case::Exact)
        })
    }

    fn find_deny_rule<'a>(
        &self,
        method: &Method,
        host: &Host,
        path: impl Iterator<Item = &'a str>,
    ) -> Option<&Route> {
        let path: PathSegments<'_> = path.collect();
        let has_padding = path.iter().any(|segment| is_padded(segment));
        let trimmed: Option<PathSegments<'_>> =
            has_padding.then(|| path.iter().copied().map(trim_padding).collect());
        self.index
            .find(trimmed.as_ref().unwrap_or(&path), &|route| {
                route.applies_to(method, host, Case::Ignored)
                    && route.iter_slash_decodings().any(|decoding| {
                        let mut variants = std::iter::once(&path).chain(&trimmed);
                        variants.any(|path| route.matches_path(decoding, path, Case::Ignored))
                    })
            })
    }
}

/// A trie of leading path segments. It only selects candidates, which are then matched in full.
#[derive(Debug, Default)]
struct TrieNode {
    /// The routes that end at this node or continue with `**`.
    routes: Vec<Route>,
    /// Sorted by [`to_trie_key`].
    literals: Vec<(Box<str>, TrieNode)>,
    glob: Option<Box<TrieNode>>,
}

fn to_trie_key(segment: &str) -> impl Iterator<Item = char> {
    case_fold(trim_padding(segment))
}

impl TrieNode {
    /// Returns the index of `segment` in `literals`, or the insertion index as the error.
    fn find_literal_index(&self, segment: &str) -> Result<usize, usize> {
        let segment = trim_padding(segment);
        self.literals
            .binary_search_by(|(key, _)| key.chars().cmp(to_trie_key(segment)))
    }

    fn insert(&mut self, pattern: &[Segment], route: &Route) {
        match pattern {
            [] | [Segment::AnyDepth, ..] => self.routes.push(route.clone()),
            [Segment::Glob { .. } | Segment::GitLabId, rest @ ..] => {
                self.glob.get_or_insert_default().insert(rest, route);
            }
            [Segment::Literal(text), rest @ ..] => {
                let index = self
                    .find_literal_index(text)
                    .unwrap_or_else(|insertion_index| {
                        let key = to_trie_key(text).collect();
                        self.literals
                            .insert(insertion_index, (key, Self::default()));
                        insertion_index
                    });
                self.literals[index].1.insert(rest, route);
            }
        }
    }

    /// Returns the most specific candidate for `path` that satisfies `predicate`.
    fn find(&self, path: &[&str], predicate: &dyn Fn(&Route) -> bool) -> Option<&Route> {
        let child_match = path.split_first().and_then(|(segment, rest)| {
            let literal = self
                .find_literal_index(segment)
                .ok()
                .map(|index| &self.literals[index].1);
            let mut children = literal.into_iter().chain(self.glob.as_deref());
            children.find_map(|node| node.find(rest, predicate))
        });
        child_match.or_else(|| self.routes.iter().find(|route| predicate(route)))
    }
}
