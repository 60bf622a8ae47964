//! One rule about methods and paths, such as `GET /repos/acme/*/issues/**`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use http::Method;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use smallvec::SmallVec;

use crate::base::case::case_fold;
use crate::base::host::{Host, LooseUrl, is_name_byte};
use crate::base::path::{DecodedPath, percent_decode, split_segments};
use crate::base::value::ValueError;
use crate::base::value::format_suggestion;
use crate::base::value::impl_serde_via_str;

const MAX_PATH_BYTES: usize = 1024;

/// The accepted methods, including WebDAV's. The list is closed so that a misspelled deny rule is
/// an error.
const METHODS: &[&str] = &[
    "get",
    "head",
    "post",
    "put",
    "patch",
    "delete",
    "options",
    "trace",
    "query",
    "propfind",
    "proppatch",
    "mkcol",
    "copy",
    "move",
    "lock",
    "unlock",
    "report",
    "search",
    "purge",
];

/// The characters that are special in a route or in a TOML string.
const ROUTE_SYNTAX: &AsciiSet = &CONTROLS.add(b'*').add(b'{').add(b'}').add(b'"').add(b' ');

/// A request path, split once for all routes. Up to 16 segments need no allocation.
pub(super) type PathSegments<'a> = SmallVec<[&'a str; 16]>;

/// `[METHOD[|METHOD…]] [host]/path`. In the path, `*` is any text within a segment and `**` is any
/// number of segments.
#[derive(Clone, Debug)]
pub struct Route(Arc<ParsedRoute>);
impl_serde_via_str!(Route);

#[derive(Debug)]
struct ParsedRoute {
    text: Box<str>,
    /// Empty for any method.
    methods: Vec<&'static str>,
    host: Option<Host>,
    /// The pattern with each encoded `/` kept inside its segment.
    literal_pattern: Vec<Segment>,
    /// The pattern with each encoded `/` as a separator. `None` if it has no encoded `/`.
    split: Option<Vec<Segment>>,
}

/// How a server decodes `%2F`.
#[derive(Clone, Copy)]
pub(super) enum SlashDecoding {
    /// As a character of its segment.
    Literal,
    /// As a segment separator.
    Separator,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Case {
    Exact,
    Ignored,
}

#[derive(Debug, PartialEq)]
pub(super) enum Segment {
    Literal(Box<str>),
    Glob {
        prefix: Box<str>,
        suffix: Box<str>,
    },
    /// `{gitlab_id}`: anything but a plain name. GitLab finds a project only by its number or its
    /// whole path, so `acme%2Fvariables` is not the `variables` of `acme` under any decoding.
    GitLabId,
    AnyDepth,
}

impl Route {
    /// Returns the route that matches `method` and `raw_path` literally, on `host` if that is given.
    /// Returns `None` if the method isn't a known one, or the path is ambiguous or too long.
    pub fn for_request(method: &Method, host: Option<&Host>, raw_path: &str) -> Option<Self> {
        let is_method = |known: &&str| method.as_str() == known.to_ascii_uppercase();
        if !METHODS.iter().any(is_method)
            || raw_path.len() > MAX_PATH_BYTES
            || !raw_path.starts_with('/')
            || raw_path.starts_with("//")
        {
            return None;
        }
        let path = utf8_percent_encode(raw_path, ROUTE_SYNTAX).to_string();
        let path = path.replace("/:", "/%3A");
        let host = host.map_or("", Host::as_str);
        format!("{method} {host}{path}").parse().ok()
    }

    /// Returns whether the request matches this route with exact case. An ambiguous `raw_path`
    /// never matches.
    pub fn matches(&self, method: &Method, host: &Host, raw_path: &str) -> bool {
        self.applies_to(method, host, Case::Exact)
            && !raw_path.contains("//")
            && DecodedPath::parse(raw_path).is_ok_and(|path| {
                let is_match = |decoded: &str| {
                    let actual: PathSegments<'_> = split_segments(decoded).collect();
                    self.matches_path(SlashDecoding::Literal, &actual, Case::Exact)
                };
                !path.has_encoded_slash
                    && is_match(&path.decoded)
                    && path.find_truncated().is_none_or(is_match)
            })
    }

    /// Returns whether `method` and `host` match. `GET` also matches `HEAD`, which servers dispatch
    /// to the same handler.
    pub(super) fn applies_to(&self, method: &Method, host: &Host, case: Case) -> bool {
        let actual = method.as_str();
        let matches_method = |expected: &&str| {
            expected.eq_ignore_ascii_case(actual)
                || (*expected == "get" && actual.eq_ignore_ascii_case("head"))
        };
        let is_case_accepted = case == Case::Ignored || !actual.contains(char::is_lowercase);
        self.host().is_none_or(|expected| expected == host)
            && (self.0.methods.is_empty()
                || is_case_accepted && self.0.methods.iter().any(matches_method))
    }

    pub(super) fn host(&self) -> Option<&Host> {
        self.0.host.as_ref()
    }

    pub(super) fn get_pattern(&self, decoding: SlashDecoding) -> &[Segment] {
        match (decoding, &self.0.split) {
            (SlashDecoding::Separator, Some(split)) => split,
            _ => &self.0.literal_pattern,
        }
    }

    /// Returns the slash decodings that give this route distinct patterns.
    pub(super) fn iter_slash_decodings(&self) -> impl Iterator<Item = SlashDecoding> {
        let split = self.0.split.as_ref().map(|_| SlashDecoding::Separator);
        std::iter::once(SlashDecoding::Literal).chain(split)
    }

    pub(super) fn is_catch_all(&self) -> bool {
        self.0.literal_pattern == [Segment::AnyDepth]
    }

    pub(super) fn has_method_filter(&self) -> bool {
        !self.0.methods.is_empty()
    }

    /// Returns whether the route lists a method and has no `**`.
    pub(super) fn is_single_endpoint(&self) -> bool {
        !self.0.methods.is_empty() && !self.0.literal_pattern.contains(&Segment::AnyDepth)
    }

    /// Returns whether one path could match both this route and `other`. Neither may have `**`.
    pub(super) fn may_overlap(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|route| &route.0.literal_pattern);
        own.len() == other.len()
            && own.iter().zip(other).all(|pair| match pair {
                (Segment::Literal(text), segment) | (segment, Segment::Literal(text)) => {
                    segment.matches(text, Case::Ignored)
                }
                _ => true,
            })
    }

    /// Returns whether `path` matches the pattern. The parts before the first and after the last
    /// `**` are compared with the ends of `path`. The other parts are searched for in one pass.
    pub(super) fn matches_path(&self, decoding: SlashDecoding, path: &[&str], case: Case) -> bool {
        let is_match = |part: &[Segment], actual: &[&str]| {
            let mut pairs = part.iter().zip(actual);
            part.len() == actual.len()
                && pairs.all(|(expected, actual)| expected.matches(actual, case))
        };
        let pattern = self.get_pattern(decoding);
        let mut parts = pattern.split(|expected| matches!(expected, Segment::AnyDepth));
        let first = parts.next().unwrap_or_default();
        let Some(last) = parts.next_back() else {
            return is_match(first, path);
        };
        if path.len() < first.len() + last.len() {
            return false;
        }
        let (start, rest) = path.split_at(first.len());
        let (mut middle, end) = rest.split_at(rest.len() - last.len());
        if !is_match(first, start) || !is_match(last, end) {
            return false;
        }
        for part in parts.filter(|part| !part.is_empty()) {
            let mut windows = middle.windows(part.len());
            match windows.position(|window| is_match(part, window)) {
                Some(index) => middle = &middle[index + part.len()..],
                None => return false,
            }
        }
        true
    }
}

#[cfg(test)]
thread_local! {
    pub(super) static COMPARISON_COUNT: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

impl Segment {
    fn parse(raw: &str) -> Result<Self, ValueError> {
        let literal = |raw| match percent_decode(raw) {
            Ok(text) => Ok(Box::from(text)),
            Err(error) => Err(ValueError::new(error.to_string())),
        };
        if raw == "{gitlab_id}" {
            return Ok(Self::GitLabId);
        }
        if raw.contains(['{', '}']) || raw.starts_with(':') {
            return Err(ValueError::new("write `*` for a variable segment"));
        }
        match raw.split_once('*') {
            None => literal(raw).map(Self::Literal),
            Some(("", "*")) => Ok(Self::AnyDepth),
            Some((_, suffix)) if suffix.contains('*') => Err(ValueError::new(
                "a segment has at most one `*`, unless it is `**` alone",
            )),
            Some((prefix, suffix)) => Ok(Self::Glob {
                prefix: literal(prefix)?,
                suffix: literal(suffix)?,
            }),
        }
    }

    fn matches(&self, actual: &str, case: Case) -> bool {
        #[cfg(test)]
        COMPARISON_COUNT.set(COMPARISON_COUNT.get() + 1);
        // The running time depends only on the length of `expected`.
        let is_equal = |expected: &str, actual: &str| match case {
            Case::Exact => expected == actual,
            // Each character of `expected` needs one in `actual`, and only ASCII is single-byte.
            Case::Ignored if actual.len() <= expected.len() && expected.is_ascii() => {
                expected.eq_ignore_ascii_case(actual)
            }
            Case::Ignored => case_fold(expected).eq(case_fold(actual)),
        };
        match self {
            Self::Literal(expected) => is_equal(expected, actual),
            Self::Glob { prefix, suffix } => {
                let mut characters = actual.chars();
                prefix.chars().for_each(|_| _ = characters.next());
                let head = &actual[..actual.len() - characters.as_str().len()];
                let rest = characters.as_str();
                suffix.chars().for_each(|_| _ = characters.next_back());
                is_equal(prefix, head) && is_equal(suffix, &rest[characters.as_str().len()..])
            }
            Self::GitLabId => {
                !actual.starts_with(|first: char| first.is_ascii_alphabetic())
                    || !actual.bytes().all(|it| is_name_byte(it) || it == b'.')
            }
            Self::AnyDepth => true,
        }
    }
}

fn parse_methods(text: &str) -> Result<Vec<&'static str>, ValueError> {
    if text.trim() == "*" {
        return Ok(Vec::new());
    }
    let names = text.split(['|', ',', ' ', '\t']);
    let methods = names
        .filter(|method_name| !method_name.is_empty())
        .map(|method_name| {
            let known = METHODS
                .iter()
                .find(|name| name.eq_ignore_ascii_case(method_name));
            let unknown = || {
                ValueError::new(format!(
                    "unknown method; {}",
                    format_suggestion(method_name, METHODS)
                ))
            };
            known.copied().ok_or_else(unknown)
        });
    methods.collect()
}

impl FromStr for Route {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let text = text.trim();
        let (methods, target) = text.rsplit_once([' ', '\t']).unwrap_or(("", text));
        let url = LooseUrl::split(target);
        if !url.rest.starts_with('/') || methods.contains('/') {
            return Err(ValueError::new(
                "expected a method and a path, like \"GET /v1/items/**\"",
            ));
        }
        if url.rest.len() > MAX_PATH_BYTES {
            return Err(ValueError::new(
                "the route's path exceeds the limit of 1024 bytes",
            ));
        }
        if url.rest.contains(['?', '#']) {
            return Err(ValueError::new(
                "a route matches only the path, not a query or fragment",
            ));
        }
        let address = (!target.starts_with('/')).then(|| url.address::<Host>());
        let path =
            DecodedPath::parse(url.rest).map_err(|error| ValueError::new(error.to_string()))?;
        let parse = |path: &str| {
            split_segments(path)
                .map(Segment::parse)
                .collect::<Result<_, _>>()
        };
        let split = || parse(&url.rest.replace("%2F", "/").replace("%2f", "/"));
        Ok(Self(Arc::new(ParsedRoute {
            text: text.into(),
            methods: parse_methods(methods)?,
            host: address.transpose()?.map(|address| address.host),
            literal_pattern: parse(url.rest)?,
            split: path.has_encoded_slash.then(split).transpose()?,
        })))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.text)
    }
}
