//! Finds the buckets that a request to S3 names.

use std::borrow::Cow;

use http::Method;
use http::request::Parts;
use percent_encoding::percent_decode;

use crate::authz::head::is_same_header;
use crate::authz::query;
use crate::base::refusal::{Reason, Refusal};

const COPY_SOURCE: &str = "x-amz-copy-source";
/// The settings of a bucket that make S3 write to another, which only their body names.
const EXPORT_SETTINGS: [&str; 4] = ["analytics", "inventory", "logging", "replication"];

/// Returns the bucket that `head` addresses, if any, and then those that it copies from.
/// `host_bucket` is the bucket in the host name.
pub(crate) fn list_buckets(
    host_bucket: Option<&str>,
    head: &Parts,
) -> Result<Vec<String>, Refusal> {
    let mut buckets = Vec::new();
    match (host_bucket, head.uri.path()) {
        (Some(bucket), _) => buckets.push(bucket.to_owned()),
        // ListBuckets.
        (None, "/") if matches!(head.method, Method::GET | Method::HEAD) => {}
        (None, path) => buckets.push(parse_bucket(path.as_bytes())?),
    }
    let headers = head
        .headers
        .iter()
        .filter(|(name, _)| is_same_header(name, COPY_SOURCE));
    for (_, value) in headers {
        buckets.push(parse_bucket(value.as_bytes())?);
    }
    // Servers differ in whether `;` separates parameters, so the query is read both ways.
    let parameters = query::parse_parameters(&head.uri).map(|it| (it.name, it.value));
    let query = head.uri.query().unwrap_or_default().as_bytes();
    for (name, value) in parameters.chain(form_urlencoded::parse(query)) {
        let name = name.trim().to_ascii_lowercase();
        if name == COPY_SOURCE {
            buckets.push(parse_bucket(value.as_bytes())?);
        } else if name == "session" {
            let message = "CreateSession returns a credential, so it is denied";
            return Err(Reason::RouteNotAllowed.with_message(message));
        } else if head.method == Method::PUT && EXPORT_SETTINGS.contains(&name.as_str()) {
            return Err(Reason::RouteNotAllowed.with_message(format!(
                "a bucket's {name} setting can send data to a bucket that the policy doesn't list"
            )));
        }
    }
    Ok(buckets)
}

/// Returns the bucket of `location`, which is `[/]BUCKET/KEY` with percent escapes.
///
/// A key may have `..` segments. S3 rejects one that has more of those than preceding names, and
/// so does this, so that no server that normalizes paths can reach another bucket.
fn parse_bucket(location: &[u8]) -> Result<String, Refusal> {
    let decoded = Cow::from(percent_decode(location));
    if !stays_in_bucket(location) || !stays_in_bucket(&decoded) {
        let message = "the object key has a `..` that leaves its bucket";
        return Err(Reason::MalformedRequest.with_message(message));
    }
    let bucket = split_location(&decoded).next().unwrap_or_default();
    Ok(String::from_utf8_lossy(bucket).into_owned())
}

fn split_location(location: &[u8]) -> impl Iterator<Item = &[u8]> {
    location
        .strip_prefix(b"/")
        .unwrap_or(location)
        .split(|byte| *byte == b'/')
}

fn stays_in_bucket(location: &[u8]) -> bool {
    let mut segments = split_location(location).skip(1);
    let depth = segments.try_fold(0_usize, |depth, segment| {
        match &*Cow::from(percent_decode(segment)) {
            b"" | b"." => Some(depth),
            b".." => depth.checked_sub(1),
            _ => Some(depth + 1),
        }
    });
    depth.is_some()
}
