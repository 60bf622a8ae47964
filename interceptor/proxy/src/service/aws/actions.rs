//! Recognizes the actions that return a credential.
//!
//! An action can be named in the query, a form, `X-Amz-Target` or the path. Which of those a server
//! reads is unknown, so each is checked in every request.

use std::borrow::Cow;

use http::request::Parts;
use percent_encoding::percent_decode;

use crate::authz::head::is_same_header;
use crate::base::parameter::split_pairs;
use crate::base::path::{DecodedPath, split_segments};
use crate::base::refusal::{Reason, Refusal};
use crate::policy::{AwsApi, CredentialAction};

const TARGET_HEADER: &str = "x-amz-target";
const ACTION_PARAMETERS: [&str; 3] = ["Action", "Operation", TARGET_HEADER];

/// Refuses `head` if it names an action whose credential can't be sealed. Returns whether it names
/// one whose credential can.
pub(super) fn check_head(api: &AwsApi, head: &Parts, is_signed: bool) -> Result<bool, Refusal> {
    if api.credential_actions.is_empty() {
        return Ok(false);
    }
    let query = head.uri.query().unwrap_or_default().as_bytes();
    let mut issues_keys = check_parameters(api, parse_form(query), is_signed)?;
    let targets = head
        .headers
        .iter()
        .filter(|(name, _)| is_same_header(name, TARGET_HEADER));
    for (_, value) in targets {
        issues_keys |= check_words(api, &decode_text(value.as_bytes()), is_signed)?;
    }
    let raw_path = head.uri.path();
    let path = DecodedPath::parse(raw_path).map_err(Refusal::ambiguous_path)?;
    // The path of Smithy's RPC protocol is `/service/NAME/operation/ACTION`.
    if let Some((_, action)) = path
        .double_decoded
        .to_ascii_lowercase()
        .split_once("/operation/")
    {
        issues_keys |= check_words(api, action, is_signed)?;
    }
    for action in &api.credential_actions {
        if let Some((method, template)) = action.route
            && method.eq_ignore_ascii_case(head.method.as_str())
            && [raw_path, &path.decoded, &path.double_decoded]
                .iter()
                .any(|path| matches_template(template, path))
        {
            issues_keys |= check_action(api, action, is_signed)?;
        }
    }
    Ok(issues_keys)
}

/// Like [`check_head`], for the `parameters` of a query or a form.
pub(super) fn check_parameters(
    api: &AwsApi,
    parameters: impl Iterator<Item = (String, String)>,
    is_signed: bool,
) -> Result<bool, Refusal> {
    let mut issues_keys = false;
    for (name, value) in parameters {
        if ACTION_PARAMETERS
            .iter()
            .any(|it| it.eq_ignore_ascii_case(name.trim()))
        {
            issues_keys |= check_words(api, &value, is_signed)?;
        }
    }
    Ok(issues_keys)
}

/// Returns the decoded name and value of each parameter in `form`.
pub(super) fn parse_form(form: &[u8]) -> impl Iterator<Item = (String, String)> + Clone {
    split_pairs(form).map(|pair| {
        (
            decode_text(&form[pair.name]),
            decode_text(&form[pair.value]),
        )
    })
}

/// Keeps only ASCII without NULs, so that text in UTF-16 or after a byte order mark is read too.
fn decode_text(text: &[u8]) -> String {
    let text = Vec::from_iter(
        text.iter()
            .filter(|byte| **byte != 0)
            .map(|byte| match byte {
                b'+' => b' ',
                _ => *byte,
            }),
    );
    let decoded = Cow::from(percent_decode(&text));
    decoded
        .iter()
        .filter(|byte| matches!(byte, 1..=127))
        .map(|byte| char::from(*byte))
        .collect()
}

fn check_words(api: &AwsApi, text: &str, is_signed: bool) -> Result<bool, Refusal> {
    let mut issues_keys = false;
    for word in text.split(|character: char| !character.is_ascii_alphanumeric()) {
        let mut actions = api.credential_actions.iter();
        if let Some(action) = actions.find(|action| action.name.eq_ignore_ascii_case(word)) {
            issues_keys |= check_action(api, action, is_signed)?;
        }
    }
    Ok(issues_keys)
}

fn check_action(api: &AwsApi, action: &CredentialAction, is_signed: bool) -> Result<bool, Refusal> {
    let cause = match (action.is_sealed, is_signed) {
        (true, true) => return Ok(true),
        (true, false) => "without the sandbox's signature, it could return anyone's keys",
        (false, _) => "it returns or sets a credential that would work outside the sandbox",
    };
    let message = format!("{}:{} is denied: {cause}", api.signing_name, action.name);
    Err(Reason::RouteNotAllowed.with_message(message))
}

/// A segment may still have escapes, because an ARN in a path has an encoded `/`.
fn matches_template(template: &str, path: &str) -> bool {
    let mut segments = split_segments(path);
    split_segments(template).all(|expected| {
        segments.next().is_some_and(|segment| {
            expected == "*" || decode_text(segment.as_bytes()).eq_ignore_ascii_case(expected)
        })
    }) && segments.next().is_none()
}
