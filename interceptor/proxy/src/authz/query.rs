//! Parses a query's parameters, with their byte ranges in the URL.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use http::Uri;
use http::uri::PathAndQuery;
use percent_encoding::percent_decode;

use crate::base::parameter::split_pairs;

pub(crate) struct Parameter<'u> {
    pub name: Cow<'u, str>,
    pub value: Cow<'u, str>,
    /// The parameter's byte range in the path and query.
    pub range: Range<usize>,
    /// The value's byte range in the query.
    pub value_range: Range<usize>,
}

pub(crate) fn get_path_and_query(uri: &Uri) -> &str {
    uri.path_and_query().map_or("/", |target| target.as_str())
}

/// Replaces the path and query of `url`. After an error, `url` is `/`.
pub(super) fn set_path_and_query(url: &mut Uri, path_and_query: Bytes) -> http::Result<()> {
    let mut parts = std::mem::take(url).into_parts();
    parts.path_and_query = Some(PathAndQuery::from_maybe_shared(path_and_query)?);
    *url = Uri::from_parts(parts)?;
    Ok(())
}

/// Returns the decoded parameters of `uri`, which is split at `;` as well as `&`.
pub(crate) fn parse_parameters(uri: &Uri) -> impl Iterator<Item = Parameter<'_>> {
    let query = uri.query().unwrap_or_default().as_bytes();
    let offset = get_path_and_query(uri).len() - query.len();
    split_pairs(query).map(move |pair| Parameter {
        range: offset + pair.name.start..offset + pair.value.end,
        name: percent_decode(&query[pair.name]).decode_utf8_lossy(),
        value: percent_decode(&query[pair.value.clone()]).decode_utf8_lossy(),
        value_range: pair.value,
    })
}

pub(crate) fn find_parameters<'u>(
    uri: &'u Uri,
    name: &'u str,
) -> impl Iterator<Item = Parameter<'u>> {
    parse_parameters(uri).filter(move |parameter| parameter.name.trim().eq_ignore_ascii_case(name))
}
