//! Classifies a request by the part of Snowflake's API that it calls.

use http::Method;

use super::rest_api::BearerAccess;
use crate::base::path;
use crate::base::refusal::{Reason, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ApiRoute {
    Login,
    Renewal,
    /// `POST /session`, which can end one.
    Session,
    /// A driver's query, whose result may list chunks or a stage.
    Query,
    /// A new statement on the SQL API.
    Statement,
    /// A statement's status, or its cancellation.
    StatementStatus,
    /// Cortex and the rest of the REST API. Each route accepts a session.
    Rest(BearerAccess),
    /// Any other route that accepts a session.
    SessionScoped,
    /// A read of any other path, which may carry no credential.
    Unknown,
}

impl ApiRoute {
    /// Routes that get the token, or whose bodies are parsed, have one spelling each. Any other
    /// spelling of them is refused, so that it can't pass as a route with fewer checks.
    pub fn classify(method: &Method, raw_path: &str) -> Result<Self, Refusal> {
        if method == Method::POST && raw_path == "/api/v2/statements" {
            return Ok(Self::Statement);
        }
        if !method
            .as_str()
            .bytes()
            .all(|byte| byte.is_ascii_uppercase())
            || method == Method::TRACE
        {
            return Err(
                Reason::RouteNotAllowed.with_message(format!("Snowflake has no method {method}"))
            );
        }
        let normalized = path::parse_unambiguous(raw_path)
            .map_err(Refusal::ambiguous_path)?
            .double_decoded
            .to_ascii_lowercase();
        let segments: Vec<_> = normalized
            .split('/')
            .map(str::trim)
            .filter(|segment| !segment.is_empty())
            .collect();
        let is_canonical =
            normalized == raw_path && !raw_path.contains("//") && !raw_path.ends_with('/');
        let is_post = method == Method::POST;
        let refuse = |cause| {
            Err(Reason::RouteNotAllowed.with_message(format!("{method} {raw_path} {cause}")))
        };
        let classify_rest = || Self::Rest(BearerAccess::classify(method, raw_path, &normalized));
        let issues_credentials = "hands out credentials, which a sandbox must not have";
        match segments[..] {
            ["session", "v1", "login-request"] if is_canonical && is_post => Ok(Self::Login),
            ["session", "token-request"] if is_canonical && is_post => Ok(Self::Renewal),
            ["session"] if is_canonical && is_post => Ok(Self::Session),
            ["session"]
            | ["session", "heartbeat"]
            | ["monitoring", "queries", ..]
            | ["telemetry", ..] => Ok(Self::SessionScoped),
            ["session" | "oauth", ..] => refuse(issues_credentials),
            ["queries", ..] => Ok(Self::Query),
            ["api", "v2", "statements", _]
                if method == Method::GET && has_statement_handle(raw_path, "") =>
            {
                Ok(Self::StatementStatus)
            }
            ["api", "v2", "statements", _, "cancel"]
                if is_post && has_statement_handle(raw_path, "/cancel") =>
            {
                Ok(Self::StatementStatus)
            }
            ["api", "v2", "statements", ..] => refuse("isn't part of the SQL API"),
            // The segments after this are user-defined names, and a table may be called `tokens`.
            ["api", "v2", "databases", ..] => Ok(classify_rest()),
            ["api", "v2", ref rest @ ..] if mentions_token(rest) => refuse(issues_credentials),
            ["api", "v2", ..] => Ok(classify_rest()),
            _ if matches!(*method, Method::GET | Method::HEAD) => Ok(Self::Unknown),
            _ => refuse("isn't part of Snowflake's driver protocol or its REST API"),
        }
    }
}

fn has_statement_handle(raw_path: &str, suffix: &str) -> bool {
    let handle = raw_path
        .strip_prefix("/api/v2/statements/")
        .and_then(|rest| rest.strip_suffix(suffix));
    handle.is_some_and(|handle| {
        handle
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    })
}

fn mentions_token(segments: &[&str]) -> bool {
    let mut words = segments
        .iter()
        .flat_map(|segment| segment.split(['-', ':', '.']));
    words.any(|word| matches!(word, "token" | "tokens"))
}
