//! The requests in which a body field or a path segment authenticates.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use http::Method;

use super::route::Route;
use super::routes::{Routes, RoutesTable, Verdict};
use crate::base::host::Host;
use crate::base::value::{ValueError, impl_serde_via_str};

/// A route, with the other spellings that a server could dispatch to the same handler.
#[derive(Clone, Debug)]
pub struct FieldRoute {
    route: Route,
    /// Has only deny rules, because those match under any decoding and letter case.
    variants: Routes,
}

/// How a request relates to a [`FieldRoute`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteMatch {
    /// Every server dispatches it to the route, so the field may get the token.
    Exact,
    /// Some server could, so the field must be empty.
    Variant,
    None,
}

impl FieldRoute {
    /// Returns `route`, whose variants include a format suffix such as `.json`.
    pub(crate) fn new(route: Route) -> Self {
        let with_suffix = format!("{}.*", route.to_string().trim_end_matches('/'));
        Self::with_variants(route, [with_suffix])
    }

    /// Like [`Self::new`], but the variants also include other methods and longer paths.
    pub(super) fn including_subpaths(route: Route) -> Self {
        let text = route.to_string();
        let target = text.split_whitespace().next_back().unwrap_or_default();
        let target = target.trim_end_matches('/');
        Self::with_variants(route, [format!("* {target}/**"), format!("* {target}.*")])
    }

    /// A suffix doesn't parse after a `*`, which already covers it.
    fn with_variants<const N: usize>(route: Route, variants: [String; N]) -> Self {
        let variants = variants.iter().filter_map(|text| text.parse().ok());
        let table = RoutesTable {
            allow: None,
            deny: variants.chain([route.clone()]).collect(),
        };
        Self {
            route,
            variants: table.build(),
        }
    }

    /// Returns the route as the policy has it.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// Returns how a request relates to the route. `raw_path` is percent-encoded.
    pub fn classify(&self, method: &Method, host: &Host, raw_path: &str) -> RouteMatch {
        if self.route.matches(method, host, raw_path) {
            return RouteMatch::Exact;
        }
        match self.variants.evaluate(method, host, raw_path) {
            Verdict::Allowed(_) => RouteMatch::None,
            _ => RouteMatch::Variant,
        }
    }
}

/// A path pattern with `{token}` in one segment, such as `/bot{token}/**`.
#[derive(Clone, Debug)]
pub struct PathTemplate {
    text: Box<str>,
    /// The pattern, with `*` for the token.
    route: FieldRoute,
    /// The index of the token's segment. The empty text before the first `/` has index 0.
    segment_index: usize,
    prefix: Box<str>,
    suffix: Box<str>,
}
impl_serde_via_str!(PathTemplate);

/// Where a request's path has the field of a [`PathTemplate`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathField {
    Absent,
    /// The byte range of the value, which is not empty.
    At(Range<usize>),
    /// Servers could disagree about whether or where the path has the field.
    Ambiguous,
}

impl PathTemplate {
    /// Stands for the token in a template, and in the audit log.
    pub const MARKER: &str = "{token}";

    /// Returns where `raw_path`, which is percent-encoded, has the field.
    pub fn locate_field(&self, method: &Method, host: &Host, raw_path: &str) -> PathField {
        match self.route.classify(method, host, raw_path) {
            RouteMatch::Exact => {}
            RouteMatch::Variant => return PathField::Ambiguous,
            RouteMatch::None => return PathField::Absent,
        }
        let mut segments = raw_path.split('/');
        let preceding = segments.by_ref().take(self.segment_index);
        let start = preceding.map(|it| it.len() + 1).sum::<usize>() + self.prefix.len();
        let value = (segments.next())
            .and_then(|segment| segment.strip_prefix(&*self.prefix))
            .and_then(|rest| rest.strip_suffix(&*self.suffix));
        match value {
            None => PathField::Ambiguous,
            Some("") => PathField::Absent,
            Some(value) => PathField::At(start..start + value.len()),
        }
    }

    /// Returns whether some path has the fields of both templates in one segment.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let [own_segments, other_segments] = [self, other].map(|it| it.text.split('/'));
        let mut preceding = own_segments.zip(other_segments).take(self.segment_index);
        self.segment_index == other.segment_index
            && (self.prefix.starts_with(&*other.prefix) || other.prefix.starts_with(&*self.prefix))
            && preceding.all(|(own, other)| {
                own.eq_ignore_ascii_case(other) || own.contains('*') || other.contains('*')
            })
    }
}

impl FromStr for PathTemplate {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let parts = text.split_once(Self::MARKER);
        let Some((before, after)) = parts
            .filter(|(before, after)| before.starts_with('/') && !after.contains(Self::MARKER))
        else {
            return Err(ValueError::new(
                "expected a path with one {token}, like \"/bot{token}/**\"",
            ));
        };
        let prefix = before.rsplit('/').next().unwrap_or_default();
        let suffix = after.split('/').next().unwrap_or_default();
        if before.contains("**") || prefix.contains('*') || suffix.contains('*') {
            return Err(ValueError::new(
                "{token} needs a fixed position: no `**` before it, and no `*` in its segment",
            ));
        }
        if text.contains("//") || text.contains(['%', ' ', '\t']) {
            return Err(ValueError::new(
                "a path with {token} can't have `//`, `%` or a space",
            ));
        }
        Ok(Self {
            text: text.into(),
            route: FieldRoute::new(format!("{before}*{after}").parse()?),
            segment_index: before.matches('/').count(),
            prefix: prefix.into(),
            suffix: suffix.into(),
        })
    }
}

impl fmt::Display for PathTemplate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}
